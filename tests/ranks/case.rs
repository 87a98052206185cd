//! One collective call as data, with a serial reference for its result.

use std::marker::Send;

use allhands::Operation::{self, *};
use allhands::{Buffer, BufferMut, Communicator, Number, Op, Reduction, Result};

pub const COLLECTIVES: &[Operation] = Operation::WITH_PATHS.split_last().unwrap().1;
/// What an output holds before the call.
const UNWRITTEN: u32 = 0xdead_beef;

/// The element at `index` of the input of `rank`.
pub fn input(rank: usize, index: usize) -> u32 {
    (index as u32).wrapping_mul(0x9e37_79b9).wrapping_add((rank as u32 + 1).wrapping_mul(0x85eb_ca6b))
}

pub fn inputs(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| input(rank, index)).collect()
}

/// An all-reduce in the memory that this rank's cases use.
pub fn all_reduce<T: allhands::Pod + Send>(
    comm: &Communicator,
    own: &[T],
    op: impl Reduction<T> + Send + 'static,
) -> Vec<T> {
    #[cfg(feature = "nccl")]
    if crate::device::is_in_use() {
        let mut all = vec![T::zeroed(); own.len()];
        crate::device::call(comm, own, &mut all, false, |comm, own, all| comm.all_reduce(own, all, op)).unwrap();
        return all;
    }
    comm.all_reduce_vec(own, op).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combine {
    Sum,
    Xor,
    /// Neither commutative nor associative, so that any other order shows.
    Closure,
}

impl Combine {
    fn apply(self, left: u32, right: u32) -> u32 {
        match self {
            Self::Sum => left.wrapping_add(right),
            Self::Xor => left ^ right,
            Self::Closure => left.rotate_left(5).wrapping_sub(right),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain,
    /// Where the operation has such a form, and else plain.
    InPlace,
    NonBlocking,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub operation: Operation,
    pub form: Form,
    /// The elements of one rank's part, which the variable-count calls vary.
    pub len: usize,
    pub root: usize,
    pub combine: Combine,
    /// Pass `i32` instead of `u32`.
    pub signed: bool,
    /// Pass a `recv` that is one element too long.
    pub long_recv: bool,
}

/// Room for the buffers of any case up to some length.
pub struct Arena<'a>(pub &'a mut [u32], pub &'a mut [u32]);

impl Arena<'_> {
    pub fn len_for(len: usize, size: usize) -> usize {
        (len + 8) * size + 2
    }
}

pub struct Outcome {
    pub result: Result<()>,
    pub untouched: bool,
    pub right: bool,
}

/// The buffers' lengths and the counts that one rank passes.
#[derive(Clone)]
struct Shape {
    send: usize,
    recv: usize,
    send_counts: Vec<usize>,
    recv_counts: Vec<usize>,
}

impl Case {
    pub fn new(operation: Operation, len: usize) -> Self {
        Self { operation, form: Form::Plain, len, root: 0, combine: Combine::Sum, signed: false, long_recv: false }
    }

    pub fn has_root(&self) -> bool {
        matches!(self.operation, Broadcast | Reduce | Gather | GatherV | Scatter | ScatterV)
    }

    pub fn reduces(&self) -> bool {
        matches!(self.operation, Reduce | AllReduce | ReduceScatter | ReduceScatterV | Scan | ExclusiveScan)
    }

    /// The elements that go from one rank to another. Some are zero.
    pub fn count(&self, from: usize, to: usize) -> usize {
        let varied = |key: usize| if key % 4 == 2 { 0 } else { self.len + key % 7 };
        match self.operation {
            GatherV | AllGatherV => varied(from),
            ScatterV | ReduceScatterV => varied(to),
            AllToAllV => varied(from * 3 + to),
            _ => self.len,
        }
    }

    fn shape(&self, rank: usize, size: usize) -> Shape {
        let send_counts: Vec<usize> = (0..size).map(|to| self.count(rank, to)).collect();
        let recv_counts: Vec<usize> = (0..size).map(|from| self.count(from, rank)).collect();
        let (all_sent, all_received) = (send_counts.iter().sum(), recv_counts.iter().sum());
        let on_root = |len| if rank == self.root { len } else { 0 };
        let (send, recv) = match self.operation {
            Barrier => (0, 0),
            Reduce => (self.len, on_root(self.len)),
            ReduceScatter | ReduceScatterV => (all_sent, recv_counts[0]),
            Gather | GatherV => (send_counts[0], on_root(all_received)),
            AllGather | AllGatherV => (send_counts[0], all_received),
            Scatter | ScatterV => (on_root(all_sent), recv_counts[0]),
            AllToAll | AllToAllV => (all_sent, all_received),
            _ => (self.len, self.len),
        };
        Shape { send, recv: recv + usize::from(self.long_recv), send_counts, recv_counts }
    }

    /// The result on `rank`, or none where the output is left as it was.
    fn expected(&self, rank: usize, size: usize) -> Option<Vec<u32>> {
        let offset = |from: usize| (0..rank).map(|to| self.count(from, to)).sum::<usize>();
        let part =
            |from: usize, start: usize| (start..start + self.count(from, rank)).map(move |index| input(from, index));
        let reduced = |ranks: usize, start: usize| {
            let element = |index| (0..ranks).map(|from| input(from, index)).reduce(|a, b| self.combine.apply(a, b));
            (start..start + self.count(0, rank)).map(element).collect()
        };
        match self.operation {
            Reduce | Gather | GatherV if rank != self.root => None,
            Broadcast => Some(part(self.root, 0).collect()),
            Reduce | AllReduce => reduced(size, 0),
            ReduceScatter | ReduceScatterV => reduced(size, offset(0)),
            Scan => reduced(rank + 1, 0),
            ExclusiveScan => reduced(rank, 0),
            Gather | GatherV | AllGather | AllGatherV => Some((0..size).flat_map(|from| part(from, 0)).collect()),
            Scatter | ScatterV => Some(part(self.root, offset(self.root)).collect()),
            AllToAll | AllToAllV => Some((0..size).flat_map(|from| part(from, offset(from))).collect()),
            _ => None,
        }
    }

    pub fn perform(&self, comm: &Communicator, arena: &mut Arena<'_>) -> Outcome {
        let (rank, size) = (comm.rank(), comm.size());
        let shape = self.shape(rank, size);
        let own_offset = |counts: &[usize]| counts[..rank].iter().sum::<usize>();
        let in_place = self.operation == Broadcast || (self.form == Form::InPlace && self.has_in_place_form());
        // Starting one element in keeps the buffers off the alignment of their allocations.
        let send = &mut arena.0[1..=shape.send];
        let recv = &mut arena.1[1..=if in_place { shape.send.max(shape.recv) } else { shape.recv }];
        send.copy_from_slice(&inputs(rank, shape.send));
        recv.fill(UNWRITTEN);
        if in_place {
            let start =
                if matches!(self.operation, AllGather | AllGatherV) { own_offset(&shape.recv_counts) } else { 0 };
            recv[start..][..send.len()].copy_from_slice(send);
        }
        let before = recv.to_vec();
        let result = match self.signed {
            true => {
                self.with_op::<i32>(comm, &shape, in_place, bytemuck::cast_slice(send), bytemuck::cast_slice_mut(recv))
            }
            false => self.with_op::<u32>(comm, &shape, in_place, send, recv),
        };
        let right = result.is_ok() && {
            let mut expected = before.clone();
            let start = if in_place && self.operation == ReduceScatter { own_offset(&shape.send_counts) } else { 0 };
            self.expected(rank, size).inspect(|output| expected[start..][..output.len()].copy_from_slice(output));
            *recv == expected
        };
        Outcome { result, untouched: *recv == before, right }
    }

    fn has_in_place_form(&self) -> bool {
        matches!(
            self.operation,
            Reduce | AllReduce | ReduceScatter | Scan | ExclusiveScan | AllGather | AllGatherV | AllToAll
        )
    }

    fn with_op<T: Number + Send>(
        &self,
        comm: &Communicator,
        shape: &Shape,
        in_place: bool,
        send: &[T],
        recv: &mut [T],
    ) -> Result<()> {
        let closure =
            |a: T, b: T| bytemuck::cast::<u32, T>(Combine::Closure.apply(bytemuck::cast(a), bytemuck::cast(b)));
        match self.combine {
            Combine::Closure => self.call(comm, shape, in_place, send, recv, closure),
            other => {
                self.call(comm, shape, in_place, send, recv, if other == Combine::Sum { Op::Sum } else { Op::BitXor })
            }
        }
    }

    fn call<T: Number + Send>(
        &self,
        comm: &Communicator,
        shape: &Shape,
        in_place: bool,
        send: &[T],
        recv: &mut [T],
        op: impl Reduction<T> + Send + 'static,
    ) -> Result<()> {
        #[cfg(feature = "nccl")]
        if crate::device::is_in_use() {
            let (case, shape) = (*self, shape.clone());
            return crate::device::call(comm, send, recv, self.form == Form::NonBlocking, move |comm, send, recv| {
                case.block(comm, &shape, in_place, send, recv, op)
            });
        }
        match self.form {
            Form::NonBlocking => self.start(comm, shape, send.to_vec(), recv, op),
            _ => self.block(comm, shape, in_place, send, recv, op),
        }
    }

    fn block<T: Number>(
        &self,
        comm: &Communicator,
        shape: &Shape,
        in_place: bool,
        send: &(impl Buffer<T> + ?Sized),
        recv: &mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (root, sends, recvs) = (self.root, &shape.send_counts[..], &shape.recv_counts[..]);
        match (self.operation, in_place) {
            (Broadcast, _) => comm.broadcast(recv, root),
            (Reduce, false) => comm.reduce(send, recv, op, root),
            (Reduce, true) => comm.reduce_in_place(recv, op, root),
            (AllReduce, false) => comm.all_reduce(send, recv, op),
            (AllReduce, true) => comm.all_reduce_in_place(recv, op),
            (ReduceScatter, false) => comm.reduce_scatter(send, recv, op),
            (ReduceScatter, true) => comm.reduce_scatter_in_place(recv, op),
            (ReduceScatterV, _) => comm.reduce_scatter_v(send, sends, recv, op),
            (Scan, false) => comm.scan(send, recv, op),
            (Scan, true) => comm.scan_in_place(recv, op),
            (ExclusiveScan, false) => comm.exclusive_scan(send, recv, op),
            (ExclusiveScan, true) => comm.exclusive_scan_in_place(recv, op),
            (Gather, _) => comm.gather(send, recv, root),
            (GatherV, _) => comm.gather_v(send, recv, recvs, root),
            (AllGather, false) => comm.all_gather(send, recv),
            (AllGather, true) => comm.all_gather_in_place(recv),
            (AllGatherV, false) => comm.all_gather_v(send, recv, recvs),
            (AllGatherV, true) => comm.all_gather_v_in_place(recv, recvs),
            (Scatter, _) => comm.scatter(send, recv, root),
            (ScatterV, _) => comm.scatter_v(send, sends, recv, root),
            (AllToAll, false) => comm.all_to_all(send, recv),
            (AllToAll, true) => comm.all_to_all_in_place(recv),
            (AllToAllV, _) => comm.all_to_all_v(send, sends, recv, recvs),
            _ => comm.barrier(),
        }
    }

    fn start<T: Number + Send>(
        &self,
        comm: &Communicator,
        shape: &Shape,
        send: Vec<T>,
        output: &mut [T],
        op: impl Reduction<T> + Send + 'static,
    ) -> Result<()> {
        let (root, recv, sends, recvs) =
            (self.root, output.to_vec(), shape.send_counts.clone(), shape.recv_counts.clone());
        let request = match self.operation {
            Broadcast => {
                let outcome = comm.start_broadcast(recv, root).wait();
                output.copy_from_slice(outcome.as_ref().unwrap_or_else(|failed| &failed.buffers));
                return Ok(outcome.map(drop)?);
            }
            Reduce => comm.start_reduce(send, recv, op, root),
            AllReduce => comm.start_all_reduce(send, recv, op),
            ReduceScatter => comm.start_reduce_scatter(send, recv, op),
            ReduceScatterV => comm.start_reduce_scatter_v(send, recv, sends, op),
            Scan => comm.start_scan(send, recv, op),
            ExclusiveScan => comm.start_exclusive_scan(send, recv, op),
            Gather => comm.start_gather(send, recv, root),
            GatherV => comm.start_gather_v(send, recv, recvs, root),
            AllGather => comm.start_all_gather(send, recv),
            AllGatherV => comm.start_all_gather_v(send, recv, recvs),
            Scatter => comm.start_scatter(send, recv, root),
            ScatterV => comm.start_scatter_v(send, recv, sends, root),
            AllToAll => comm.start_all_to_all(send, recv),
            AllToAllV => comm.start_all_to_all_v(send, recv, sends, recvs),
            _ => return Ok(comm.start_barrier().wait()?),
        };
        let outcome = request.wait();
        output.copy_from_slice(&outcome.as_ref().unwrap_or_else(|failed| &failed.buffers).1);
        Ok(outcome.map(drop)?)
    }

    #[track_caller]
    pub fn verify(&self, comm: &Communicator, arena: &mut Arena<'_>) {
        let outcome = self.perform(comm, arena);
        assert!(outcome.right, "{comm:?}, {self:?}: {:?}", outcome.result);
    }
}

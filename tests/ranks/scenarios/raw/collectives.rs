//! Random raw collectives against a serial reference. All ranks draw the same call, with every rank's arguments.

use std::ops::Range;

use allhands::raw::{self, Collective, DataType, Input, Layout, Output, Reducer};
use allhands::{Communicator, Op, Operation, Result};
use fastrand::Rng;

/// Makes a call with these bytes as `send` and `recv`, in some kind of memory.
pub type Perform<'a> = &'a mut dyn FnMut(Collective<'_>, DataType, Option<&[u8]>, &mut [u8]) -> Result<()>;

/// Each is drawn with and without counts, if it has them.
const OPERATIONS: [Operation; 10] = {
    use Operation::*;
    [Broadcast, Reduce, AllReduce, ReduceScatter, Scan, ExclusiveScan, Gather, AllGather, Scatter, AllToAll]
};

/// Where the parts of one buffer lie, in elements.
#[derive(Debug, Default)]
struct Parts {
    counts: Vec<usize>,
    displacements: Vec<usize>,
    is_displaced: bool,
    len: usize,
}

impl Parts {
    /// Places parts in rank order with no gaps or, if `is_displaced`, in any order with gaps.
    fn draw(rng: &mut Rng, counts: Vec<usize>, is_displaced: bool, may_overlap: bool) -> Self {
        let (mut order, mut displacements, mut len) = (Vec::from_iter(0..counts.len()), vec![0; counts.len()], 0);
        match rng.u8(..3) {
            0 if is_displaced => order.reverse(),
            1 if is_displaced => rng.shuffle(&mut order),
            _ => {}
        }
        for rank in order {
            displacements[rank] = match (is_displaced, counts[rank]) {
                (false, _) => len,
                (true, 0) => usize::MAX - rng.usize(..3),
                _ if may_overlap && rng.bool() => rng.usize(..=len),
                _ => len + rng.choice([0, 1, 70]).unwrap(),
            };
            len = len.max(if counts[rank] > 0 { displacements[rank] + counts[rank] } else { 0 });
        }
        Self { counts, displacements, is_displaced, len: len + if is_displaced { rng.usize(..3) } else { 0 } }
    }

    fn of(&self, rank: usize) -> Range<usize> {
        if self.counts[rank] == 0 {
            0..0
        } else {
            self.displacements[rank]..self.displacements[rank] + self.counts[rank]
        }
    }

    fn layout(&self, has_counts: bool) -> Layout<'_> {
        match (has_counts, self.is_displaced) {
            (false, _) => Layout::Even,
            (true, false) => Layout::Counts(&self.counts),
            (true, true) => Layout::Displaced { counts: &self.counts, displacements: &self.displacements },
        }
    }
}

/// One rank's buffers. One that has no parts for the ranks is divided into a single part.
#[derive(Debug)]
struct Buffers {
    send: Parts,
    recv: Parts,
    is_in_place: bool,
}

#[derive(Debug)]
struct Call {
    operation: Operation,
    has_counts: bool,
    root: usize,
    data_type: DataType,
    /// Without one, a reduction uses [`affine`] in a callback.
    op: Option<Op>,
    ranks: Vec<Buffers>,
}

/// It is neither commutative nor associative.
fn affine(left: u64, right: u64) -> u64 {
    left.wrapping_mul(3).wrapping_add(right ^ 5)
}

fn decode(element: &[u8]) -> u64 {
    element.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn encode(elements: impl IntoIterator<Item = u64>, size: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    elements.into_iter().for_each(|element| bytes.extend_from_slice(&element.to_le_bytes()[..size]));
    bytes
}

impl Call {
    /// A call whose parts have about `bytes`.
    fn draw(rng: &mut Rng, operation: Operation, has_counts: bool, size: usize, bytes: usize, is_brief: bool) -> Self {
        use Operation::*;
        let types = [DataType::U32, DataType::opaque("rgb", 3), DataType::U8, DataType::U64];
        let data_type = types[rng.usize(..if is_brief { 2 } else { types.len() })];
        let ops = [None, Some(Op::LogicalXor), Some(Op::LogicalAnd), Some(Op::LogicalOr), None, Some(Op::Sum)];
        let op = rng.choice(ops).unwrap().filter(|_| data_type.size() != 3);
        let (root, len) = (rng.usize(..size), bytes.div_ceil(data_type.size()));
        let mut count = || if has_counts { rng.choice([0, 1, len / 3, len, len]).unwrap() } else { len };
        let counts: Vec<Vec<usize>> = (0..size).map(|_| (0..size).map(|_| count()).collect()).collect();
        let buffers = |rank: usize| {
            let (whole, own, is_root) = (counts[0].clone(), vec![counts[0][rank]], rank == root);
            let on_root = |parts| if is_root { parts } else { Vec::new() };
            let (send, recv, allows_in_place) = match operation {
                Reduce => (vec![len], on_root(vec![len]), true),
                Gather => (own, on_root(whole), is_root),
                AllGather => (own, whole, true),
                Scatter => (on_root(whole), own, is_root),
                ReduceScatter => (whole, own, true),
                AllToAll => (counts[rank].clone(), counts.iter().map(|row| row[rank]).collect(), !has_counts),
                _ => (vec![len], vec![len], true),
            };
            let is_in_place = operation == Broadcast || (allows_in_place && rng.bool());
            let mut displaces =
                |operations: &[Operation]| has_counts && operations.contains(&operation) && rng.u8(..4) > 0;
            let (sends_displaced, receives_displaced) =
                (displaces(&[Scatter, AllToAll]), displaces(&[Gather, AllGather, AllToAll]));
            let send = Parts::draw(rng, send, sends_displaced, !is_in_place);
            Buffers { send, recv: Parts::draw(rng, recv, receives_displaced, false), is_in_place }
        };
        Self { operation, has_counts, root, data_type, op, ranks: (0..size).map(buffers).collect() }
    }

    /// The elements that `from` reads for `to`, and those of `to` that they go to.
    fn transfer(&self, from: usize, to: usize) -> Option<(Range<usize>, Range<usize>)> {
        use Operation::*;
        let (sender, receiver) = (&self.ranks[from], &self.ranks[to]);
        let takes_place = match self.operation {
            Broadcast | Scatter => from == self.root,
            Reduce | Gather => to == self.root,
            Scan => from <= to,
            ExclusiveScan => from < to,
            _ => true,
        };
        takes_place.then(|| match self.operation {
            Gather | AllGather if sender.is_in_place => (sender.recv.of(from), receiver.recv.of(from)),
            Gather | AllGather => (sender.send.of(0), receiver.recv.of(from)),
            Scatter | ReduceScatter if receiver.is_in_place => (sender.send.of(to), receiver.send.of(to)),
            Scatter | ReduceScatter => (sender.send.of(to), receiver.recv.of(0)),
            AllToAll => (sender.send.of(to), receiver.recv.of(from)),
            _ => (sender.send.of(0), receiver.recv.of(0)),
        })
    }

    /// What `rank` has at `index` of the buffer that it reads. A third are 0, for the logical operations.
    fn element(&self, rank: usize, index: usize) -> u64 {
        let hash = ((index * 64 + rank + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        if hash.is_multiple_of(3) { 0 } else { hash >> (64 - 8 * self.data_type.size()) }
    }

    /// The reference: what `recv` must hold on `rank` afterwards, if it held `elements` before.
    fn expected(&self, rank: usize, mut elements: Vec<u64>) -> Vec<u64> {
        use Operation::*;
        let reduces = matches!(self.operation, Reduce | AllReduce | ReduceScatter | Scan | ExclusiveScan);
        for from in 0..self.ranks.len() {
            let Some((source, target)) = self.transfer(from, rank) else { continue };
            for (index, result) in source.zip(&mut elements[target]) {
                let operand = self.element(from, index);
                *result = match (self.op, from) {
                    _ if !reduces => operand,
                    (None | Some(Op::Sum), 0) => operand,
                    (_, 0) => (operand != 0).into(),
                    (None, _) => affine(*result, operand),
                    (Some(Op::Sum), _) => result.wrapping_add(operand),
                    (Some(Op::LogicalAnd), _) => *result & u64::from(operand != 0),
                    (Some(Op::LogicalOr), _) => *result | u64::from(operand != 0),
                    _ => *result ^ u64::from(operand != 0),
                };
            }
        }
        elements
    }

    fn verify(&self, rank: usize, perform: Perform<'_>) {
        let (Buffers { send, recv, is_in_place }, size) = (&self.ranks[rank], self.data_type.size());
        let callback = |accumulator: &mut [u8], operand: &[u8]| {
            assert!(accumulator.len() == operand.len() && operand.len().is_multiple_of(size));
            assert!((accumulator.as_ptr().addr() | operand.as_ptr().addr()).is_multiple_of(64));
            for (left, right) in accumulator.chunks_mut(size).zip(operand.chunks(size)) {
                left.copy_from_slice(&affine(decode(left), decode(right)).to_le_bytes()[..size]);
            }
        };
        let reducer =
            self.op.map_or(Reducer::callback(self.data_type, &callback), |op| Reducer::new(op, self.data_type));
        let (sends, receives) = (send.layout(self.has_counts), recv.layout(self.has_counts));
        let collective = match self.operation {
            Operation::Broadcast => Collective::Broadcast(self.root),
            Operation::Reduce => Collective::Reduce(reducer, self.root),
            Operation::AllReduce => Collective::AllReduce(reducer),
            Operation::ReduceScatter => Collective::ReduceScatter(reducer, sends),
            Operation::Scan => Collective::Scan(reducer),
            Operation::ExclusiveScan => Collective::ExclusiveScan(reducer),
            Operation::Gather => Collective::Gather(receives, self.root),
            Operation::AllGather => Collective::AllGather(receives),
            Operation::Scatter => Collective::Scatter(sends, self.root),
            _ => Collective::AllToAll(sends, receives),
        };
        let own = |len| (0..len).map(|index| self.element(rank, index));
        let (input, before) = match is_in_place {
            // The buffer with a part for each rank is the larger one.
            true => (None, own(send.len.max(recv.len)).collect()),
            false => (Some(encode(own(send.len), size)), vec![0xa5a5_a5a5; recv.len]),
        };
        let mut output = encode(before.iter().copied(), size);
        let outcome = perform(collective, self.data_type, input.as_deref(), &mut output);
        let is_right = output == encode(self.expected(rank, before), size);
        assert!(outcome.is_ok() && is_right, "rank {rank} got {outcome:?} from {self:?}");
    }
}

/// Draws each form of each collective once for each of `lens`, the bytes of a part. A brief run has fewer types.
pub fn random_calls(comm: &Communicator, lens: &[usize], seed: u64, is_brief: bool, perform: Perform<'_>) {
    let rng = &mut Rng::with_seed(seed);
    for (&bytes, operation) in lens.iter().flat_map(|bytes| OPERATIONS.map(|operation| (bytes, operation))) {
        use Operation::*;
        let has_parts = matches!(operation, ReduceScatter | Gather | AllGather | Scatter | AllToAll);
        // A buffer with no parts is made as long as all the parts together.
        let bytes = if has_parts || bytes < 1000 { bytes } else { bytes * comm.size() };
        for &has_counts in if has_parts { &[false, true, true][..] } else { &[false] } {
            Call::draw(rng, operation, has_counts, comm.size(), bytes, is_brief).verify(comm.rank(), perform);
        }
    }
}

/// Random calls in host memory: unaligned, and private or shared, differently on each rank.
pub fn in_host_memory(comm: &Communicator, lens: &[usize], seed: u64) {
    let room = (lens.iter().max().unwrap() + 1000) * comm.size();
    let (mut private, mut shared) =
        ([(); 2].map(|()| vec![0; room]), [(); 2].map(|()| comm.alloc::<u8>(room).unwrap()));
    let (mut common, mut own) = (Rng::with_seed(!seed), Rng::with_seed(seed << 16 | comm.rank() as u64));
    random_calls(comm, lens, seed, false, &mut |collective, data_type, send, recv| {
        // Some algorithms are taken only if all buffers are shared.
        let all_are_shared = common.u8(..3) == 0;
        let [source, target] = std::array::from_fn(|_| own.bool() || all_are_shared);
        let ([private_source, private_target], [shared_source, shared_target]) = (&mut private, &mut shared);
        let source = &mut (if source { &mut **shared_source } else { private_source })[own.usize(..9)..];
        let target = &mut (if target { &mut **shared_target } else { private_target })[own.usize(..9)..][..recv.len()];
        let input = send.map(|send| {
            source[..send.len()].copy_from_slice(send);
            Input::new(data_type, &source[..send.len()]).unwrap()
        });
        target.copy_from_slice(recv);
        raw::collective(comm, collective, input, Output::new(data_type, target).unwrap())?;
        recv.copy_from_slice(target);
        assert!(send.is_none_or(|send| source.starts_with(send)), "{collective:?} wrote its input");
        Ok(())
    });
}

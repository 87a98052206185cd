//! One call on `f32` data that can be timed and verified.
//!
//! Each rank rewrites its input before every call, as a program would, so that no copy is served by a cache that
//! still holds the call before. Up to 1 KiB the rewrite is part of a loop that is timed as a whole; above that each
//! call is timed alone, after a barrier.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use allhands::Operation::{self, *};
use allhands::{Communicator, Op, Result};

const TIMED_AS_A_LOOP: usize = 1 << 10;

/// A send and a receive buffer.
pub struct Buffers([Box<dyn DerefMut<Target = [f32]>>; 2]);

impl Buffers {
    /// Room for calls of up to `bytes`, from `alloc` if `shared`.
    pub fn new(comm: &Communicator, bytes: usize, shared: bool) -> Result<Self> {
        let len = bytes / size_of::<f32>() + comm.size();
        // Ordinary buffers must fit too, and a refusal is better than being killed.
        let buffers = [comm.alloc::<f32>(len)?, comm.alloc::<f32>(len)?];
        Ok(Self(buffers.map(|buffer| if shared { Box::new(buffer) as _ } else { Box::new(vec![0f32; len]) as _ })))
    }
}

/// A call, where `bytes` is the largest buffer of a rank.
pub struct Workload<'a> {
    pub comm: &'a Communicator,
    pub operation: Operation,
    pub send: &'a mut [f32],
    pub recv: &'a mut [f32],
    /// Equal, for the calls that take counts.
    counts: Vec<usize>,
    round: usize,
}

impl<'a> Workload<'a> {
    pub fn new(comm: &'a Communicator, operation: Operation, bytes: usize, buffers: &'a mut Buffers) -> Self {
        let (size, len) = (comm.size(), bytes / size_of::<f32>());
        let part = (len / size).max(1);
        let (send_len, recv_len) = match operation {
            Barrier => (0, 0),
            Gather | GatherV | AllGather | AllGatherV => (part, part * size),
            Scatter | ScatterV | ReduceScatter | ReduceScatterV => (part * size, part),
            AllToAll | AllToAllV => (part * size, part * size),
            _ => (len, len),
        };
        let [send, recv] = &mut buffers.0;
        Self {
            comm,
            operation,
            send: &mut send[..send_len],
            recv: &mut recv[..recv_len],
            counts: vec![part; size],
            round: 0,
        }
    }

    /// Each rank in turn.
    pub fn root(&self) -> usize {
        self.round % self.comm.size()
    }

    fn input(&self, rank: usize) -> f32 {
        (self.round % 1000 + rank) as f32
    }

    /// Makes the call.
    #[inline]
    pub fn call(&mut self) -> Result<()> {
        let root = self.root();
        let Self { comm, send, recv, counts, .. } = self;
        match self.operation {
            Broadcast => comm.broadcast(send, root),
            Reduce => comm.reduce(send, recv, Op::Sum, root),
            AllReduce => comm.all_reduce(send, recv, Op::Sum),
            ReduceScatter => comm.reduce_scatter(send, recv, Op::Sum),
            ReduceScatterV => comm.reduce_scatter_v(send, counts, recv, Op::Sum),
            Scan => comm.scan(send, recv, Op::Sum),
            ExclusiveScan => comm.exclusive_scan(send, recv, Op::Sum),
            Gather => comm.gather(send, recv, root),
            GatherV => comm.gather_v(send, recv, counts, root),
            AllGather => comm.all_gather(send, recv),
            AllGatherV => comm.all_gather_v(send, recv, counts),
            Scatter => comm.scatter(send, recv, root),
            ScatterV => comm.scatter_v(send, counts, recv, root),
            AllToAll => comm.all_to_all(send, recv),
            AllToAllV => comm.all_to_all_v(send, counts, recv, counts),
            SendRecv => {
                let (rank, size) = (comm.rank(), comm.size());
                comm.send_recv(
                    send,
                    if rank + 1 == size { 0 } else { rank + 1 },
                    recv,
                    rank.checked_sub(1).unwrap_or(size - 1),
                )
            }
            _ => comm.barrier(),
        }
    }

    /// The time that `rounds` of `call` take on the slowest rank.
    pub fn time(&mut self, rounds: u64, mut call: impl FnMut(&mut Self) -> Result<()>) -> Result<Duration> {
        let as_a_loop = size_of_val(self.send).max(size_of_val(self.recv)) <= TIMED_AS_A_LOOP;
        self.comm.barrier()?;
        let (mut start, mut spent) = (Instant::now(), Duration::ZERO);
        for _ in 0..rounds {
            self.round += 1;
            if !matches!(self.operation, Broadcast | Scatter | ScatterV) || self.root() == self.comm.rank() {
                let input = self.input(self.comm.rank());
                self.send.fill(input);
            }
            if !as_a_loop {
                self.comm.barrier()?;
                start = Instant::now();
            }
            call(self)?;
            if !as_a_loop {
                spent += start.elapsed();
            }
        }
        let spent = if as_a_loop { start.elapsed() } else { spent };
        self.comm.all_reduce_one(spent.as_secs_f64(), Op::Max).map(Duration::from_secs_f64)
    }

    /// Fails on all ranks unless the output of the last call is right on all.
    pub fn verify(&self) -> Result<()> {
        let (rank, size, part) = (self.comm.rank(), self.comm.size(), self.counts[0]);
        let sum = |ranks: usize| (0..ranks).map(|rank| self.input(rank)).sum::<f32>();
        let is = |data: &[f32], expected: f32| data.iter().all(|&element| element == expected);
        let is_right = match self.operation {
            Reduce | Gather | GatherV if rank != self.root() => true,
            Broadcast => is(self.send, self.input(self.root())),
            Scatter | ScatterV => is(self.recv, self.input(self.root())),
            Reduce | AllReduce | ReduceScatter | ReduceScatterV => is(self.recv, sum(size)),
            Scan => is(self.recv, sum(rank + 1)),
            ExclusiveScan => rank == 0 || is(self.recv, sum(rank)),
            SendRecv => is(self.recv, self.input((rank + size - 1) % size)),
            _ => self.recv.chunks(part).enumerate().all(|(from, data)| is(data, self.input(from))),
        };
        self.comm.require(if is_right { Ok(()) } else { Err(format!("{} gave a wrong result", self.operation)) })
    }
}

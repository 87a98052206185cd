//! Making an NCCL communicator, and proving that it moves data.
//!
//! NCCL connects its ranks only when they first send, so joining succeeds with a `/dev/shm` that is too small or an
//! interface that leads nowhere. Those must show while there is still another transport to choose.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_transports::Fault;
use allhands_transports::gpu::nccl::{self, Call, Reduction};
use allhands_transports::gpu::{self, Arithmetic, Number, Queue, Region, View};
use bytemuck::Zeroable;

use super::connection::Verdict;
use crate::Result;
use crate::algorithms::Executor;
use allhands_transports::gpu::cudarc::driver::{CudaContext, CudaStream};

/// The longest that each call of the proof may take, unless the timeout is shorter.
const PROOF_PATIENCE: Duration = Duration::from_secs(60);
/// The bytes of each of its buffers.
const PROOF_LEN: usize = 1024;

/// Gives what a step gave, or returns why it failed on some rank.
macro_rules! agreed {
    ($verdict:expr) => {
        match $verdict? {
            Ok(value) => value,
            Err(problem) => return Ok(Err(problem)),
        }
    };
}

/// What `rank` contributes to the proof.
fn pattern(rank: usize) -> Vec<u8> {
    (0..PROOF_LEN).map(|index| (index + index / 7 * rank + 1) as u8).collect()
}

impl Executor<'_> {
    pub(super) fn join_nccl(&mut self, context: &Arc<CudaContext>) -> Result<Verdict<nccl::Communicator>> {
        let group = self.group;
        let version = agreed!(self.verdict(nccl::version()));
        let versions = self.all_gather(version)?;
        if let Some(odd) = versions.iter().position(|version| *version != versions[0]) {
            return Ok(Err(format!("rank 0 has NCCL {:?} and rank {odd} has {:?}", versions[0], versions[odd])));
        }
        let devices = self.all_gather(context.cu_device())?;
        agreed!(self.verdict(gpu::open_pool_to(context, if group.links.ranks_are_threads() { &devices } else { &[] })));
        let id = agreed!(self.verdict(if group.rank == 0 { nccl::Id::new() } else { Ok(nccl::Id::zeroed()) }));
        let id = self.all_gather(id)?[0];
        let nccl = agreed!(self.verdict(nccl::Communicator::join(context, id, group.rank, group.size())));
        agreed!(self.await_all("NCCL's ranks did not meet", group.job.settings.timeout, || nccl.is_ready()));
        agreed!(self.prove(context, &nccl));
        Ok(Ok(nccl))
    }

    /// Polls until all ranks are done. They keep comparing notes, since one that fails would leave the others waiting
    /// for it in NCCL.
    fn await_all(
        &mut self,
        complaint: &str,
        patience: Duration,
        is_done: impl Fn() -> Result<bool, Fault>,
    ) -> Result<Verdict<()>> {
        let start = Instant::now();
        loop {
            let is_done = agreed!(self.verdict(match is_done() {
                Ok(false) if start.elapsed() > patience => {
                    Err(Fault::System(format!("{complaint} within {:.1} s", patience.as_secs_f64())))
                }
                state => state,
            }));
            if !self.all_gather(u8::from(is_done))?.contains(&0) {
                return Ok(Ok(()));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Has `nccl` sum the ranks' patterns and pass each to the next rank, in memory of the kind that programs use.
    fn prove(&mut self, context: &Arc<CudaContext>, nccl: &nccl::Communicator) -> Result<Verdict<()>> {
        let (rank, size) = (self.group.rank, self.group.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let contents = [pattern(rank), vec![0; 2 * PROOF_LEN]].concat();
        // cudarc does not wait for a copy, and the driver need not, even with pageable memory.
        let upload = |stream: Arc<CudaStream>| {
            stream.clone_htod(&contents).and_then(|memory| stream.synchronize().map(|()| memory))
        };
        let allocated = context.new_stream().and_then(upload);
        let mut memory = agreed!(self.verdict(allocated.map_err(Fault::from)));
        let run = |queue: &Queue, regions: &[Region<'_>]| {
            let [source, sum, passed] = [0, 1, 2].map(|index| regions[0].piece(index, PROOF_LEN));
            let reduction = Reduction::of(Arithmetic { number: Number::Unsigned(8), op: "sum" }).expect("NCCL has it");
            let reduce = [Call::Reduce { source, target: sum, reduction, root: None }];
            let pass = [Call::Send { data: source, to: next }, Call::Receive { data: passed, from: previous }];
            let outcome = self.run_groups(nccl, queue, [&reduce, &pass]);
            if !matches!(outcome, Ok(Ok(()))) {
                nccl.abort();
            }
            outcome
        };
        let outcome = gpu::on_stream(&mut [View::Output(memory.slice_mut(..))], run);
        agreed!(outcome.map_err(|fault| self.fail(fault))?);
        let add = |sum: Vec<u8>, other: Vec<u8>| sum.iter().zip(other).map(|(a, b)| a.wrapping_add(b)).collect();
        let expected = [pattern(rank), (0..size).map(pattern).fold(vec![0; PROOF_LEN], add), pattern(previous)];
        let stream = memory.stream();
        self.verdict(match stream.clone_dtoh(&memory).and_then(|found| stream.synchronize().map(|()| found)) {
            Ok(found) if found == expected.concat() => Ok(()),
            Ok(_) => Err(Fault::System("NCCL gave wrong data in a first message".into())),
            Err(error) => Err(error.into()),
        })
    }

    /// Runs each of `groups` to its end. Unless that succeeds, the caller must abort `nccl` while it has their memory.
    fn run_groups(
        &mut self,
        nccl: &nccl::Communicator,
        queue: &Queue,
        groups: [&[Call<'_>]; 2],
    ) -> Result<Verdict<()>> {
        let complaint = "NCCL did not move a first message";
        let patience = PROOF_PATIENCE.min(self.group.job.settings.timeout);
        for calls in groups {
            // SAFETY: it is ready, and is so again or is aborted before the caller lets go of the regions.
            unsafe { nccl.start(queue, calls.iter().copied()) };
            agreed!(self.await_all(complaint, patience, || nccl.is_ready()));
            let end = agreed!(self.verdict(queue.mark()));
            agreed!(self.await_all(complaint, patience, || Ok(nccl.is_ready()? && end.try_is_complete()?)));
        }
        Ok(Ok(()))
    }
}

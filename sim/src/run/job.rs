//! One run: the ranks agree on it, choose where its states live, explore it and pool what they found.

use std::hash::{BuildHasher, RandomState};

use allhands::{Communicator, Op as Reduction};

use super::capacity::Capacity;
use super::draws::sampling_bytes;
use super::explore::{Halt, Task, Turns, Walk};
use super::files::Files;
use super::hardware::Hardware;
use super::readout::Findings;
use super::start::{Start, fingerprint};
use super::{Counts, Outcome, Simulator};
use crate::Error;
use crate::agree::{all_succeed, concatenate};
use crate::circuit::Circuit;
use crate::cpu::ThreadPool;
use crate::plan::Geometry;
use crate::state::{Environment, Team};

/// Each thread gets about this many turns or more at a circuit's branches, which evens out their sizes.
const TURNS_EACH: u64 = 4;

pub(super) struct Job<'a> {
    settings: &'a Simulator<'a>,
    seed: u64,
    hardware: Hardware,
    geometry: Geometry,
    /// The most threads that any rank has.
    threads: u64,
    task: Task<'a>,
    progress: &'a (dyn Fn(f64) + Sync),
}

impl<'a> Job<'a> {
    /// Checks that all ranks can run the same thing, and settles what their machines may differ in.
    pub fn agree(
        settings: &'a Simulator,
        circuit: &'a Circuit,
        progress: &'a (dyn Fn(f64) + Sync),
    ) -> Result<Self, Error> {
        let Simulator { comm, precision, ref requests, .. } = *settings;
        let root = all_succeed(comm, Start::root(settings, circuit))?;
        let all = comm.all_gather_one([
            if comm.size() > 1 { fingerprint(settings, &root) } else { 0 },
            // Fresh seeds stay below 2^53, so that any JSON reader returns them whole.
            settings.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 11),
            settings.thread_pool().threads() as u64,
        ])?;
        if let Some(rank) = all.iter().position(|other| other[0] != all[0][0]) {
            return Err(Error::DifferentJobs { rank });
        }
        let (seed, threads) = (all[0][1], all.iter().fold(1, |most, row| most.max(row[2])));
        let (hardware, geometry) = Hardware::open(settings)?;
        let start = all_succeed(comm, Start::new(settings, root, seed))?;
        let files = Files::open(
            comm,
            settings.initial_state.as_deref(),
            requests.save.as_deref(),
            circuit.qubits(),
            precision,
        )?;
        let task = Task { start, requests, files, parameters: settings.parameters.len() };
        Ok(Self { settings, seed, hardware, geometry, threads, task, progress })
    }

    /// A branch can turn out wider than the start of the circuit. The run then begins again with that much room.
    pub fn run(self) -> Result<Outcome, Error> {
        let mut width = self.task.start.root.wires().slots();
        let (findings, bytes_exchanged) = loop {
            match self.attempt(width) {
                Ok(result) => break result,
                Err(Halt::Wider(slots)) => width = slots,
                Err(Halt::Failed(error)) => return Err(error),
            }
        };
        self.task.files.commit(self.settings.comm)?;
        Ok(Outcome::new(self.settings, findings, self.seed, self.task.start.is_random(), bytes_exchanged))
    }

    /// Also returns the bytes that the ranks exchanged.
    fn attempt(&self, width: u32) -> Result<(Findings, u64), Halt> {
        let comm = self.settings.comm;
        let branches = self.task.start.first.split.is_some();
        if let Some(limit) = self.settings.replicated_width(comm.size(), branches).filter(|&limit| width <= limit) {
            return Ok((self.replicated(limit, usize::MAX)?, 0));
        }
        if comm.size() == 1 || (comm.hosts() == 1 && self.settings.shares_memory()) {
            // No messages are sent, and collectives cannot meet any.
            return self.distributed(comm, width, branches);
        }
        self.settings.duplicate.with(comm, |own| self.distributed(own, width, branches))
    }

    /// As [`Self::attempt`], for a state too large to be replicated unasked. `comm` has the caller's ranks.
    fn distributed(&self, comm: &Communicator, width: u32, branches: bool) -> Result<(Findings, u64), Halt> {
        let Simulator { shots, precision, ref requests, ref tuning, ref noise, .. } = *self.settings;
        let (pool_of, available) = self.hardware.pools(comm)?;
        let group_of = if self.settings.shares_memory() { pool_of.clone() } else { (0..comm.size()).collect() };
        let capacity = Capacity {
            precision,
            geometry: self.geometry,
            group_of,
            pool_of,
            available,
            limit: tuning.memory_limit,
            sampling: sampling_bytes(shots, width),
        };

        // Noise makes about as many branches as shots, and those are best run apart if each thread has room to.
        let many = branches && noise.has_channels() && shots >= TURNS_EACH * self.threads * comm.size() as u64;
        if let Some(copies @ 2..) = capacity.private_states(width, self.threads).checked_sub(1).filter(|_| many) {
            tracing::info!(qubits = width, "each thread simulates its own trajectories");
            return Ok((self.replicated(width, copies)?, 0));
        }

        let (partition, copies) = capacity.partition(width, 1 + u32::from(requests.gradient))?;
        tracing::info!(
            qubits = width,
            global_qubits = partition.global_bits,
            block_qubits = partition.block_bits,
            "the state is partitioned among the ranks"
        );
        let (task, progress, thread_pool) = (&self.task, self.progress, self.settings.thread_pool());
        let env = Environment::new(
            comm,
            precision,
            self.geometry,
            &thread_pool.planner,
            Some(Team { comm, partition: &partition }),
        );
        let walk = Walk { task, width: partition.width, copies, turns: Turns::ALL, progress };
        let findings = self.hardware.explore(&env, thread_pool, walk)?;
        Ok((findings, comm.all_reduce_one(env.bytes_sent.get(), Reduction::Sum)?))
    }

    /// Runs with whole states on every rank. If the circuit branches, ranks and threads each take some of its branches.
    fn replicated(&self, width: u32, copies: usize) -> Result<Findings, Halt> {
        let Simulator { comm, shots, precision, ref requests, .. } = *self.settings;
        let Self { ref hardware, geometry, progress, ref task, .. } = *self;
        let thread_pool = self.settings.thread_pool();
        let explore = |thread_pool: &ThreadPool, turns, progress: &dyn Fn(f64)| {
            let env = Environment::new(comm, precision, geometry, &thread_pool.planner, None);
            hardware.explore(&env, thread_pool, Walk { task, width, copies, turns, progress })
        };
        let branches = self.task.start.first.split.is_some();
        let (rank, ranks) = (comm.rank() as u64, comm.size() as u64);
        let few = (shots / (TURNS_EACH * self.threads * ranks)).max(1);
        let parts = if branches {
            thread_pool.run(shots > 1, |worker| {
                let turns = Turns { own: rank + ranks * worker.index as u64, period: ranks * worker.count as u64, few };
                let progress: &dyn Fn(f64) = if worker.index == 0 { progress } else { &|_| {} };
                explore(&ThreadPool::new(1), turns, progress)
            })
        } else {
            vec![explore(thread_pool, Turns::ALL, progress)]
        };

        let (mut found, mut failed, mut wider) = (Vec::new(), Ok(()), 0_u32);
        for part in parts {
            match part {
                Ok(part) => found.push(part),
                Err(Halt::Wider(slots)) => wider = wider.max(slots),
                Err(Halt::Failed(error)) => failed = failed.and(Err(error)),
            }
        }
        all_succeed(comm, failed)?;
        if let slots @ 1.. = comm.all_reduce_one(wider, Reduction::Max)? {
            return Err(Halt::Wider(slots));
        }
        let mut findings = found.pop().unwrap_or_else(|| Findings::new(requests));
        found.iter().for_each(|part| findings.merge(part));
        Ok(if branches { pool(comm, findings)? } else { findings })
    }
}

/// Combines what the ranks found in different branches.
fn pool(comm: &Communicator, mut findings: Findings) -> Result<Findings, Error> {
    let Counts { keys, shots } = &findings.counts;
    findings.counts = Counts { keys: concatenate(comm, keys)?, shots: comm.all_gather_vec(shots)? };
    for means in &mut findings.means {
        comm.all_reduce_in_place(means, Reduction::Sum)?;
    }
    Ok(findings)
}

//! Runs a task with its states in the best place: one state partitioned over the ranks, or whole states for each.

use allhands::{Communicator, Op};

use super::backend::{Room, VectorBackend};
use super::capacity::Capacity;
use super::files::StateFiles;
use super::hardware::Hardware;
use super::sampling::sampling_bytes;
use super::settings::StateVector;
use crate::Error;
use crate::agree::all_succeed;
use crate::cpu::{Cpu, Kernels, ThreadPool};
use crate::lower::Lowering;
use crate::method::{Halt, Share, Task, Workload};
use crate::state::{Environment, Team};

/// Each thread gets about this many of a circuit's branches or more, which evens out their different sizes.
const BRANCHES_PER_THREAD: u64 = 4;

impl StateVector {
    /// Runs `task`, whose first batch came from `first`, and also returns the bytes that the ranks exchanged. It is
    /// collective.
    pub fn run<T: Task<Lowering>>(
        &self,
        comm: &Communicator,
        workload: Workload,
        first: &Lowering,
        task: &T,
    ) -> Result<(T::Output, u64), Error> {
        let hardware = Hardware::open(self, comm, workload.gradient)?;
        let files = StateFiles::open(self, comm, workload.qubits)?;
        let run = Run { settings: self, comm, workload, hardware, files, task };
        let mut slots = first.wires.slots();
        loop {
            match run.attempt(slots) {
                Ok(result) => return run.files.commit(comm).map(|()| result),
                Err(Halt::TooNarrow(needed)) => slots = needed,
                Err(Halt::Failed(error)) => return Err(error),
            }
        }
    }
}

struct Run<'a, T> {
    settings: &'a StateVector,
    comm: &'a Communicator,
    workload: Workload,
    hardware: Hardware,
    files: StateFiles,
    task: &'a T,
}

impl<T: Task<Lowering>> Run<'_, T> {
    fn attempt(&self, slots: u32) -> Result<(T::Output, u64), Halt> {
        let Self { settings, comm, workload, .. } = *self;
        if let Some(limit) = settings.replicated_slots(comm.size(), workload.forks).filter(|&limit| slots <= limit) {
            return Ok((self.replicated(Room { slots: limit, checkpoints: usize::MAX })?, 0));
        }
        if comm.size() == 1 || (comm.hosts() == 1 && settings.shares_memory()) {
            // No point-to-point messages are sent, so none can be mistaken for the caller's.
            return self.large(comm, slots);
        }
        settings.duplicate.with(comm, |duplicate| self.large(duplicate, slots))
    }

    /// Runs with a state whose size must be checked against the memory. `comm` has the caller's ranks.
    fn large(&self, comm: &Communicator, slots: u32) -> Result<(T::Output, u64), Halt> {
        let Self { settings, ref hardware, workload: Workload { shots, forks, noisy, gradient, .. }, .. } = *self;
        let capacity = Capacity::measure(settings, comm, hardware, sampling_bytes(shots, slots))?;

        // Noise makes about as many branches as shots, and those are best run apart if each thread has room to.
        let many = forks && noisy && shots >= BRANCHES_PER_THREAD * hardware.threads * comm.size() as u64;
        if let states @ 3.. = capacity.states_per_thread(slots)
            && many
        {
            tracing::info!(qubits = slots, "each thread simulates its own trajectories");
            return Ok((self.replicated(Room { slots, checkpoints: states - 1 })?, 0));
        }

        let (partition, checkpoints) = capacity.partition(slots, 1 + u32::from(gradient))?;
        tracing::info!(
            qubits = slots,
            global_qubits = partition.global_bits,
            block_qubits = partition.block_bits,
            "the state is partitioned among the ranks"
        );
        let (pool, team) = (settings.thread_pool(self.comm), Some(Team { comm, partition: &partition }));
        let env = Environment::new(comm, settings.precision, hardware.geometry, &pool.planner, team);
        let room = Room { slots: partition.width, checkpoints };
        let output = self.on_device(&env, pool, room, Share::ALL)?;
        Ok((output, comm.all_reduce_one(env.bytes_sent.get(), Op::Sum)?))
    }

    /// Runs with whole states on every rank. If the circuit forks, ranks and threads each take some of its branches.
    fn replicated(&self, room: Room) -> Result<T::Output, Halt> {
        let Self { settings, comm, ref hardware, workload: Workload { shots, forks, .. }, .. } = *self;
        let run = |pool: &ThreadPool, share| {
            let env = Environment::new(comm, settings.precision, hardware.geometry, &pool.planner, None);
            self.on_device(&env, pool, room, share)
        };
        let (pool, rank, ranks) = (settings.thread_pool(comm), comm.rank() as u64, comm.size() as u64);
        let few_shots = (shots / (BRANCHES_PER_THREAD * hardware.threads * ranks)).max(1);
        let results = if forks {
            pool.run(shots > 1, |thread| {
                let (worker, workers) = (rank + ranks * thread.index as u64, ranks * thread.count as u64);
                run(&ThreadPool::new(1), Share { worker, workers, few_shots })
            })
        } else {
            vec![run(pool, Share::ALL)]
        };

        let (mut outputs, mut failure, mut slots_needed) = (Vec::new(), Ok(()), 0_u32);
        for result in results {
            match result {
                Ok(output) => outputs.push(output),
                Err(Halt::TooNarrow(slots)) => slots_needed = slots_needed.max(slots),
                Err(Halt::Failed(error)) => failure = failure.and(Err(error)),
            }
        }
        all_succeed(comm, failure)?;
        match comm.all_reduce_one(slots_needed, Op::Max)? {
            0 if forks => Ok(self.task.combine(outputs)?),
            0 => Ok(outputs.remove(0)),
            slots => Err(Halt::TooNarrow(slots)),
        }
    }

    fn on_device(&self, env: &Environment, pool: &ThreadPool, room: Room, share: Share) -> Result<T::Output, Halt> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.hardware.gpu {
            return self.task.run(VectorBackend::new(crate::gpu::Gpu::new(env, gpu)?, &self.files, room)?, share);
        }
        // In bits. A vector is two registers, of real and of imaginary parts, so one has 4 bits for each of its bytes.
        let register_width = (4 * env.precision.amplitude_bytes() as u32) << env.geometry.lane_bits;
        let engine = Cpu { env, kernels: Kernels::new(env.precision, register_width), thread_pool: pool };
        self.task.run(VectorBackend::new(engine, &self.files, room)?, share)
    }
}

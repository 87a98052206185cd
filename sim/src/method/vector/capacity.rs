//! What the hosts, or their GPUs, have memory for. Every rank reaches the same verdict, from figures that were shared.

use allhands::Communicator;

use super::hardware::Hardware;
use super::settings::StateVector;
use crate::lower::MAX_SLOTS;
use crate::state::Partition;
use crate::{Device, Error, TooLarge};

/// What a rank needs beside the state: tiles, tables of phases and the buffers of exchanges.
const OVERHEAD: u64 = 32 << 20;
/// The same on a GPU, for each rank up to this many: buffers and partial sums, and then what NCCL allocates for each
/// new peer. On 8 H100s an all-to-all has been reported to take 3.3 GB.
const GPU_OVERHEAD: u64 = 512 << 20;
const GPU_PEERS: usize = 8;

pub(super) struct Capacity<'a> {
    settings: &'a StateVector,
    hardware: &'a Hardware,
    /// For each rank, the number of the memory that its states are in: a host's, or the rank's own share of a GPU's.
    memory_of: Vec<usize>,
    /// The bytes that states may take in each memory.
    budgets: Vec<u64>,
}

impl<'a> Capacity<'a> {
    /// It is collective. Each rank keeps `sampling` bytes of its host's memory free for drawing shots.
    pub fn measure(
        settings: &'a StateVector,
        comm: &Communicator,
        hardware: &'a Hardware,
        sampling: u64,
    ) -> Result<Self, Error> {
        let hosts = Vec::from_iter((0..comm.size()).map(|rank| comm.host_of(rank)));
        let (memory_of, available) = match hardware {
            #[cfg(feature = "cuda")]
            Hardware { gpu: Some(gpu), .. } => ((0..comm.size()).collect(), gpu.available(comm)?),
            _ => (hosts, allhands::available_memory()),
        };
        let overhead = |available: u64| match settings.device {
            Device::Cpu => OVERHEAD + sampling,
            // A small GPU holds only a small state, whose buffers are small too.
            Device::Gpu => (GPU_OVERHEAD * comm.size().min(GPU_PEERS) as u64).min(available / 4 * 3),
        };
        // For each memory, the least that any of its ranks found free, and the overhead of them all.
        let mut memories = vec![(u64::MAX, 0_u64); memory_of.iter().max().map_or(0, |last| last + 1)];
        for (&memory, available) in memory_of.iter().zip(comm.all_gather_one(available)?) {
            let (free, reserved) = memories[memory];
            memories[memory] = (free.min(available), reserved.saturating_add(overhead(available)));
        }
        let budget = |(free, reserved): (u64, u64)| free.saturating_sub(reserved).min(settings.tuning.memory_limit);
        Ok(Self { settings, hardware, memory_of, budgets: memories.into_iter().map(budget).collect() })
    }

    /// The partition of a state of `qubits`, if this many `states` fit, and how many more would.
    pub fn partition(&self, qubits: u32, states: u32) -> Result<(Partition, usize), TooLarge> {
        let (geometry, StateVector { precision, device, .. }) = (&self.hardware.geometry, self.settings);
        let group_of =
            if self.settings.shares_memory() { &self.memory_of } else { &(0..self.memory_of.len()).collect() };
        let fit = |qubits: u32| {
            let partition =
                (qubits <= MAX_SLOTS).then(|| Partition::new(qubits.max(geometry.min_width()), group_of, geometry))?;
            let spare = self.states(|rank| partition.amplitudes(rank)).checked_sub(states as usize)?;
            Some((partition, spare))
        };
        fit(qubits).ok_or_else(|| {
            let fitting = (0..qubits.min(MAX_SLOTS)).rfind(|&qubits| fit(qubits).is_some()).unwrap_or(0);
            let available = self.budgets.iter().fold(0_u64, |sum, &bytes| sum.saturating_add(bytes));
            TooLarge { qubits, precision: *precision, device: *device, states, available, fitting }
        })
    }

    /// How many whole states each thread of each rank could have.
    pub fn states_per_thread(&self, qubits: u32) -> usize {
        self.states(|_| self.hardware.threads.saturating_mul(1 << qubits.min(63)))
    }

    /// How many states fit in all memories, if one state takes `amplitudes(rank)` on each rank.
    fn states(&self, amplitudes: impl Fn(usize) -> u64) -> usize {
        let mut needs = vec![0_u128; self.budgets.len()];
        for (rank, &memory) in self.memory_of.iter().enumerate() {
            needs[memory] += u128::from(amplitudes(rank)) * self.settings.precision.amplitude_bytes() as u128;
        }
        let states = self.budgets.iter().zip(needs).filter_map(|(&budget, need)| u128::from(budget).checked_div(need));
        states.min().unwrap_or(0) as usize
    }
}

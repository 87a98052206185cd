//! What the hosts, or their GPUs, have memory for. Every rank reaches the same verdict, from figures that were shared.

use crate::error::TooLarge;
use crate::lower::MAX_SLOTS;
use crate::plan::Geometry;
use crate::state::Partition;
use crate::{Device, Precision};

/// What a rank needs beside the state: tiles, tables and chunks.
const OVERHEAD: u64 = 32 << 20;
/// The same on a GPU, for each rank up to this many: chunks and partial sums, and then what NCCL allocates for each
/// new peer. On 8 H100s an all-to-all has been reported to take 3.3 GB.
const GPU_OVERHEAD: u64 = 512 << 20;
const GPU_PEERS: usize = 8;

pub(super) struct Capacity {
    pub precision: Precision,
    pub geometry: Geometry,
    /// Each rank's group, and its pool of memory: a host's, or its own share of a GPU's.
    pub group_of: Vec<usize>,
    pub pool_of: Vec<usize>,
    /// The bytes that each rank found available in its pool, and the most that the caller allows states there.
    pub available: Vec<u64>,
    pub limit: u64,
    /// What each rank needs for sampling.
    pub sampling: u64,
}

impl Capacity {
    /// The partition for `qubits` if `needed` states fit, and how many more would.
    pub fn partition(&self, qubits: u32, needed: u32) -> Result<(Partition, usize), TooLarge> {
        let partition =
            |qubits: u32| Partition::new(qubits.max(self.geometry.min_width()), &self.group_of, &self.geometry);
        let spare = |partition: &Partition| self.states(|rank| partition.amplitudes(rank)).checked_sub(needed as usize);
        if qubits <= MAX_SLOTS
            && let partition = partition(qubits)
            && let Some(copies) = spare(&partition)
        {
            return Ok((partition, copies));
        }
        let fitting = (0..qubits.min(MAX_SLOTS)).rev().find(|&qubits| spare(&partition(qubits)).is_some()).unwrap_or(0);
        let available = self.budgets().iter().fold(0_u64, |sum, &bytes| sum.saturating_add(bytes));
        Err(TooLarge {
            qubits,
            precision: self.precision,
            device: self.geometry.device,
            states: needed,
            available,
            fitting,
        })
    }

    /// How many whole states each thread of each rank could have.
    pub fn private_states(&self, qubits: u32, threads: u64) -> usize {
        self.states(|_| threads.saturating_mul(1 << qubits.min(63)))
    }

    /// The bytes that states may take in each pool.
    fn budgets(&self) -> Vec<u64> {
        let overhead = |available: u64| match self.geometry.device {
            Device::Cpu => OVERHEAD + self.sampling,
            // A small state has small buffers.
            Device::Gpu => (GPU_OVERHEAD * self.pool_of.len().min(GPU_PEERS) as u64).min(available / 4 * 3),
        };
        let mut pools = vec![(u64::MAX, 0_u64); self.pool_of.iter().max().map_or(0, |last| last + 1)];
        for (&pool, &available) in self.pool_of.iter().zip(&self.available) {
            pools[pool] = (pools[pool].0.min(available), pools[pool].1.saturating_add(overhead(available)));
        }
        pools.into_iter().map(|(available, overhead)| available.saturating_sub(overhead).min(self.limit)).collect()
    }

    /// How many times the fullest pool can give each of its ranks `amplitudes`.
    fn states(&self, amplitudes: impl Fn(usize) -> u64) -> usize {
        let budgets = self.budgets();
        let mut needs = vec![0_u128; budgets.len()];
        for (rank, &pool) in self.pool_of.iter().enumerate() {
            needs[pool] += u128::from(amplitudes(rank)) * self.precision.amplitude_bytes() as u128;
        }
        budgets
            .into_iter()
            .zip(needs)
            .filter_map(|(budget, need)| u128::from(budget).checked_div(need))
            .min()
            .unwrap_or(0) as usize
    }
}

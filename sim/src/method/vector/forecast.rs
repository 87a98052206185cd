//! What a run would take, worked out from its plans without any state.

use allhands::Communicator;

use super::backend::on_slots;
use super::sampling::sampling_bytes;
use super::settings::StateVector;
use crate::Error;
use crate::lower::{Batch, Lowering, MAX_SLOTS};
use crate::method::{WeightedString, Workload};
use crate::plan::{Layout, Planner, Stage, reverse};
use crate::state::{Environment, Partition, Team, share};

/// The memory and the data movement of a run. Of a circuit that branches, the passes, exchanges and bytes are those of
/// the branch in which every measurement gives 0, and the memory is for the wider of that and the one of all 1s.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The qubits that need storage.
    pub stored_qubits: u32,
    /// How many states are held at once: one, one more for a gradient, and up to log2(shots) more for branches. With
    /// too little memory for the branches' states, a run recomputes them.
    pub states: u32,
    /// The peak for states, buffers and samples on the fullest rank. A noisy run uses spare memory too, if there is
    /// enough to give each thread states of its own.
    pub bytes_per_rank: u64,
    /// Passes through memory that apply gates.
    pub passes: u64,
    /// Times that qubits are swapped between hosts, or between GPUs.
    pub exchanges: u64,
    /// As in [`Outcome::bytes_exchanged`](crate::Outcome::bytes_exchanged).
    pub bytes_exchanged: u64,
}

impl StateVector {
    /// Each of `branches` has its batches, and its compiler after them. All count for the memory, and the first for the
    /// rest. `terms` are the strings that are measured at its end, and those whose sum is differentiated.
    pub fn forecast(
        &self,
        comm: &Communicator,
        Workload { qubits, shots, forks, gradient, .. }: Workload,
        branches: &[(&[Batch], &Lowering)],
        terms: [&[WeightedString]; 2],
        [ranks, hosts]: [usize; 2],
    ) -> Result<Forecast, Error> {
        let slots = branches.iter().map(|(_, lowering)| lowering.wires.slots()).max().unwrap_or(0);
        if slots > MAX_SLOTS {
            let message =
                format!("the circuit needs a state of {slots} qubits, and none can have more than {MAX_SLOTS}");
            return Err(Error::Request(message));
        }
        let geometry = self.geometry(self.own_limits(), gradient);
        let partitioned = self.replicated_slots(ranks, forks).is_none_or(|limit| slots > limit);
        let groups = if self.shares_memory() { hosts } else { ranks };
        let group_of = (0..groups).flat_map(|group| share(ranks as u64, group, groups).map(move |_| group));
        let group_of: Vec<_> = if partitioned { group_of.collect() } else { vec![0] };
        let (partition, planner) =
            (Partition::new(slots.max(geometry.min_width()), &group_of, &geometry), Planner::default());
        // Nothing is sent, so it does not matter that `comm` has other ranks than the partition is for.
        let env =
            Environment::new(comm, self.precision, geometry, &planner, Some(Team { comm, partition: &partition }));

        let (batches, Lowering { wires, .. }) = branches[0];
        let (mut layout, mut stages) = (Layout::new(partition.width, &geometry), Vec::new());
        if self.initial_state.is_some() {
            layout.fill(qubits as u32);
        }
        for batch in batches {
            if batch.restart {
                layout = Layout::new(partition.width, &geometry);
            }
            stages.extend(env.plan(batch, &mut layout, &mut 1.0));
        }
        let bytes_to_measure = |layout: &Layout, terms| env.bytes_to_traverse(layout, &on_slots(wires, terms));
        let bytes_exchanged = bytes_to_measure(&layout, terms[0]);
        let mut forecast = Forecast { stored_qubits: slots, bytes_exchanged, ..Forecast::default() };
        if self.save_state.is_some() {
            stages.extend(env.exchange_for_storing(&mut layout, wires).map(Stage::Exchange));
        }
        stages.iter().for_each(|stage| forecast.count(&env, stage, 1));
        if gradient {
            forecast.bytes_exchanged = forecast.bytes_exchanged.saturating_add(bytes_to_measure(&layout, terms[1]));
            reverse(stages, 1.0).for_each(|stage| forecast.count(&env, &stage, 2));
        }

        let most_forks = branches.iter().map(|(batches, _)| batches.len() as u32 - 1).max().unwrap_or(0);
        forecast.states = 1 + u32::from(gradient) + most_forks.min(shots.max(1).ilog2());
        let amplitudes = (0..group_of.len()).map(|rank| partition.amplitudes(rank)).max().unwrap_or(0);
        let states = (amplitudes * self.precision.amplitude_bytes() as u64).saturating_mul(forecast.states.into());
        let buffers = env.buffer_bytes(self.threads.unwrap_or(1), gradient);
        forecast.bytes_per_rank = states.saturating_add(buffers).saturating_add(sampling_bytes(shots, slots));
        Ok(forecast)
    }
}

impl Forecast {
    /// Adds the cost of running `stage` on this many states.
    fn count(&mut self, env: &Environment, stage: &Stage, states: u64) {
        match stage {
            Stage::Pass(_) => self.passes += states,
            Stage::Exchange(exchange) => {
                self.exchanges += states;
                self.bytes_exchanged = self.bytes_exchanged.saturating_add(states * env.bytes_to_exchange(exchange));
            }
        }
    }
}

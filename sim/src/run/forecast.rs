//! What a run would take, worked out from its plans without any state.

use super::Simulator;
use super::branch::{Branch, Segment, Split};
use super::draws::sampling_bytes;
use super::hardware::Limits;
use super::start::Start;
use crate::bits::low;
use crate::lower::{MAX_SLOTS, drop_final_phases};
use crate::plan::{Layout, Planner, Stage, reverse};
use crate::state::{Environment, Partition, Sample, Team, share};
use crate::{Circuit, Error};

/// A loop that repeats until some outcome is followed for this many splits.
const MAX_SPLITS: usize = 1000;

/// The memory and the data movement of a run. Of a circuit that branches, the passes, exchanges and bytes are those of
/// the branch in which every measurement gives 0, and the memory is for the wider of that and the one of all 1s.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    /// As in [`Outcome::bytes_exchanged`](super::Outcome::bytes_exchanged).
    pub bytes_exchanged: u64,
}

pub(super) fn forecast(settings: &Simulator, circuit: &Circuit, ranks: usize, hosts: usize) -> Result<Forecast, Error> {
    const MAX_RANKS: usize = 1 << 16;
    if !(1..=ranks).contains(&hosts) || ranks > MAX_RANKS {
        return Err(Error::Request(format!(
            "a plan takes 1 to {MAX_RANKS} ranks on 1 to as many hosts, not {ranks} on {hosts}"
        )));
    }
    let Simulator { comm, precision, shots, ref requests, .. } = *settings;
    let start = Start::new(settings, Start::root(settings, circuit)?, settings.seed.unwrap_or(0))?;
    let (root, segments) = follow(&start, 0)?;
    // The branch in which every measurement gives 1 may be wider. It may also be impossible, and so fail.
    let other = start.first.split.as_ref().and_then(|_| follow(&start, 1).ok());
    let qubits = root.wires().slots().max(other.as_ref().map_or(0, |other| other.0.wires().slots()));
    let splits = segments.len().max(other.map_or(0, |other| other.1.len())) as u32 - 1;
    if qubits > MAX_SLOTS {
        return Err(Error::Request(format!(
            "the circuit needs a state of {qubits} qubits, and none can have more than {MAX_SLOTS}"
        )));
    }

    let geometry = Limits::of(settings).geometry(settings);
    let partitioned = settings.replicated_width(ranks, splits > 0).is_none_or(|limit| qubits > limit);
    let groups = if settings.shares_memory() { hosts } else { ranks };
    let group_of = (0..groups).flat_map(|group| share(ranks as u64, group, groups).map(move |_| group));
    let group_of: Vec<_> = if partitioned { group_of.collect() } else { vec![0] };
    let (partition, planner) =
        (Partition::new(qubits.max(geometry.min_width()), &group_of, &geometry), Planner::default());
    // The environment only does sums here, so it does not matter that the partition is for other ranks than its own.
    let env = Environment::new(comm, precision, geometry, &planner, Some(Team { comm, partition: &partition }));

    let mut layout = Layout::new(partition.width, &geometry);
    if settings.initial_state.is_some() {
        layout.fill(circuit.qubits() as u32);
    }
    let mut stages = Vec::new();
    for mut segment in segments {
        if segment.split.is_none() && !requests.need_phases() {
            drop_final_phases(&mut segment.batch.ops);
        }
        if segment.batch.restart {
            layout = Layout::new(partition.width, &geometry);
        }
        stages.extend(env.plan(&segment.batch, &mut layout, &mut 1.0));
    }
    let mut forecast = Forecast { stored_qubits: qubits, ..Forecast::default() };
    forecast.bytes_exchanged = env.bytes_to_traverse(&layout, &requests.terms(&root).0);
    stages.extend(
        requests.save.as_ref().and_then(|_| env.exchange_for_storing(&mut layout, root.wires())).map(Stage::Exchange),
    );
    stages.iter().for_each(|stage| forecast.count(&env, stage, 1));
    if requests.gradient {
        let bytes = env.bytes_to_traverse(&layout, &requests.objective(&root).0);
        forecast.bytes_exchanged = forecast.bytes_exchanged.saturating_add(bytes);
        reverse(stages, 1.0).for_each(|stage| forecast.count(&env, &stage, 2));
    }

    forecast.states = 1 + u32::from(requests.gradient) + splits.min(shots.max(1).ilog2());
    let fullest = (0..group_of.len()).map(|rank| partition.amplitudes(rank)).max().unwrap_or(0);
    let buffers = env
        .buffer_bytes(settings.threads.unwrap_or(1), requests.gradient)
        .saturating_add(sampling_bytes(shots, qubits));
    forecast.bytes_per_rank =
        (fullest * precision.amplitude_bytes() as u64).saturating_mul(forecast.states.into()).saturating_add(buffers);
    Ok(forecast)
}

/// The end of the branch without noise in which all measurements give `bit`, and the segments on the way.
fn follow<'c>(start: &Start<'c>, bit: u64) -> Result<(Branch<'c>, Vec<Segment<'c>>), Error> {
    let (mut branch, mut segments) = (start.root.clone(), vec![start.first.clone()]);
    while let Some(split) =
        segments.last().and_then(|segment| segment.split.clone()).filter(|_| segments.len() <= MAX_SPLITS)
    {
        let outcome = if let Split::Measure(qubits) = &split {
            bit * low(qubits.len().min(MAX_SLOTS as usize) as u32)
        } else {
            0
        };
        branch.follow(&split, Sample { outcome, shots: branch.shots, weight: 1.0 });
        segments.push(branch.segment()?);
    }
    Ok((branch, segments))
}

impl Forecast {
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

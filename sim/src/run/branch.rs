//! A *branch* is one history of outcomes, of measurements and of noise, with the shots that have it.
//!
//! It takes steps from the circuit's cursor and gives them to the method's compiler, until it reaches a *fork*, where
//! its shots may get different outcomes. The steps between two forks are a *segment*, and become one batch.
//!
//! A measurement commutes with gates that only read its qubit, as a control or through a phase. So it is *deferred*,
//! and causes no fork, until the program needs its outcome, a gate or noise may change the qubit, or the qubit is
//! reset.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::random::{NoiseRng, Stream};
use super::settings::Settings;
use crate::Error;
use crate::circuit::{Circuit, CircuitError, Cursor, QubitValue, Step};
use crate::matrix::NOT;
use crate::method::{Compiler, Readout, Sample};
use crate::noise::{Channel, DEPENDS_ON_STATE, Kraus, PAULIS};

/// A segment looks past this many steps that wait for a collapse, for other work and other qubits to collapse at once.
const MAX_WAITING: usize = 256;

/// A measurement whose result the cursor has not been told.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measurement {
    pub id: usize,
    pub qubit: u32,
    /// Once the qubit has collapsed, its value, which a readout error may yet flip.
    pub value: Option<bool>,
}

/// Whether a qubit has a deferred measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deferred {
    No,
    /// It is the last thing that happened to the qubit. If it stays so, results are taken before it.
    Final,
    /// Gates have read the qubit since, so results are taken after it, when the qubit has lost its coherence.
    ThenRead,
}

#[derive(Clone)]
pub(super) struct Branch<'a, C> {
    pub settings: &'a Settings,
    pub cursor: Cursor<'a>,
    pub compiler: C,
    /// The cursor's latest steps, and the measurement whose outcome it needs to go on, unless the circuit ends there.
    pub steps: Arc<Vec<Step>>,
    pub needed: Option<usize>,
    /// The indices of the steps still to compile: those that wait for a collapse, then all from `next` on.
    waiting: Vec<usize>,
    next: usize,
    /// How many of the channels at the step `next` have been applied.
    channels_done: usize,
    /// What the last fork decided for the next noise event: its outcome, and the squared norm that this leaves if the
    /// state was asked.
    decided: Option<(u64, Option<f64>)>,
    /// The qubit and the id of each deferred measurement.
    uncollapsed: BTreeSet<(u32, usize)>,
    /// The measurements whose qubit has collapsed, and whose readout error has not been drawn.
    unread: Vec<Measurement>,
    /// By qubit.
    pub deferred: Vec<Deferred>,
    pub has_measured: bool,
    pub shots: u64,
    pub stream: Stream,
}

#[derive(Clone)]
pub(super) struct Segment<'a, C: Compiler> {
    pub batch: C::Batch,
    /// Nothing at the end of the circuit.
    pub fork: Option<Fork<'a>>,
}

#[derive(Clone)]
pub(super) enum Fork<'a> {
    /// These qubits, descending, must collapse.
    Collapse(Vec<u32>),
    /// Noise whose probabilities do not depend on the state has given the shots these outcomes.
    Noise(Vec<Sample>),
    /// The state decides which operator of this channel acts on these qubits.
    Kraus(&'a Kraus, Vec<u32>),
}

impl<'a, C: Compiler> Branch<'a, C> {
    /// The branch of all shots at the start of the circuit, if the settings suit that.
    pub fn root(settings: &'a Settings, circuit: &'a Circuit, compiler: C) -> Result<Self, Error> {
        settings.check(circuit)?;
        let mut root = Self {
            settings,
            cursor: Cursor::new(circuit, &settings.parameters, settings.gradient, settings.noise.named_gates())?,
            compiler,
            steps: Arc::default(),
            needed: None,
            waiting: Vec::new(),
            next: 0,
            channels_done: 0,
            decided: None,
            uncollapsed: BTreeSet::new(),
            unread: Vec::new(),
            deferred: vec![Deferred::No; circuit.qubits()],
            has_measured: false,
            shots: settings.shots,
            stream: Stream::new(0),
        };
        root.fetch_steps()?;
        Ok(root)
    }

    fn fetch_steps(&mut self) -> Result<(), CircuitError> {
        // The runs of steps between measurements tend to be equally long.
        self.cursor.steps.reserve(self.steps.len().min(MAX_WAITING));
        self.needed = self.cursor.advance()?;
        let mut steps = std::mem::take(&mut self.cursor.steps);
        self.compiler.simplify(&mut steps);
        (self.steps, self.next) = (Arc::new(steps), 0);
        Ok(())
    }

    /// Compiles the circuit up to the next fork, or to its end.
    pub fn next_segment(&mut self) -> Result<Segment<'a, C>, CircuitError> {
        let mut rng = NoiseRng::new(self.stream);
        let fork = loop {
            if let Err(fork) = self.compile_steps(&mut rng) {
                break Some(fork);
            }
            let Some(id) = self.needed else { break None };
            if let Err(fork) = self.tell_cursor(id, &mut rng) {
                break Some(fork);
            }
            self.fetch_steps()?;
        };
        let readout = match fork {
            Some(Fork::Noise(_)) => Readout::Nothing,
            None if !self.settings.needs_phases() => Readout::Probabilities,
            _ => Readout::Everything,
        };
        Ok(Segment { batch: self.compiler.take_batch(readout), fork })
    }

    /// Compiles all the steps that need no fork, and returns the fork that the others need.
    fn compile_steps(&mut self, rng: &mut NoiseRng) -> Result<(), Fork<'a>> {
        let (steps, retries) = (Arc::clone(&self.steps), std::mem::take(&mut self.waiting));
        // A qubit is blocked once a step on it waits, since later steps on it must not overtake that one.
        let (mut blocked, mut collapsing) = (vec![false; self.deferred.len()], Vec::new());
        for index in retries.into_iter().chain(self.next..steps.len()) {
            // Noise overtakes nothing, so the segment ends before it if any step waits.
            let most_waiting = if matches!(steps[index], Step::NoiseSite { .. }) { 1 } else { MAX_WAITING };
            if index >= self.next && self.waiting.len() >= most_waiting {
                break;
            }
            if let Step::NoiseSite { gate, qubits } = &steps[index] {
                self.apply_channels(gate, qubits, rng)?;
            }
            self.next = self.next.max(index + 1);
            let (target, controls) = match &steps[index] {
                Step::Gate(gate) => (gate.target, &gate.controls[..]),
                Step::Measure { qubit, .. } | Step::Reset { qubit } => (*qubit, &[][..]),
                Step::GlobalPhase(angle) => {
                    self.compiler.global_phase(*angle);
                    continue;
                }
                Step::NoiseSite { .. } => continue,
            };
            let qubits = || controls.iter().map(|control| control.qubit as usize).chain([target as usize]);
            let is_costly =
                || matches!(&steps[index], Step::Gate(gate) if self.compiler.is_costly_before_collapse(gate));
            let waits = !collapsing.is_empty() && (qubits().any(|qubit| blocked[qubit]) || is_costly());
            if waits || !self.try_compile(&steps[index]) {
                collapsing.extend((!waits).then_some(target));
                self.waiting.push(index);
                qubits().for_each(|qubit| blocked[qubit] = true);
            }
        }
        collapsing.sort_unstable_by(|a, b| b.cmp(a));
        if collapsing.is_empty() { Ok(()) } else { Err(Fork::Collapse(collapsing)) }
    }

    /// Returns false, having done nothing, if the step's target must collapse first.
    fn try_compile(&mut self, step: &Step) -> bool {
        match *step {
            Step::Gate(ref gate) if self.is_deferred(gate.target) && !gate.is_diagonal() => return false,
            Step::Gate(ref gate) => {
                for qubit in gate.qubits() {
                    if self.is_deferred(qubit) {
                        self.deferred[qubit as usize] = Deferred::ThenRead;
                    }
                }
                self.compiler.gate(gate);
            }
            Step::Measure { qubit, id } => {
                self.has_measured = true;
                let value = self.compiler.prepare_measurement(qubit);
                if value.is_none() && !self.is_deferred(qubit) {
                    self.deferred[qubit as usize] = Deferred::Final;
                }
                self.record(Measurement { id, qubit, value });
            }
            Step::Reset { qubit } => {
                match self.compiler.prepare_measurement(qubit).filter(|_| !self.is_deferred(qubit)) {
                    Some(true) => self.compiler.unitary(qubit, &NOT),
                    Some(false) => {}
                    None => return false,
                }
            }
            Step::GlobalPhase(_) | Step::NoiseSite { .. } => {}
        }
        true
    }

    fn is_deferred(&self, qubit: u32) -> bool {
        self.deferred[qubit as usize] != Deferred::No
    }

    fn record(&mut self, measurement @ Measurement { id, qubit, value }: Measurement) {
        match (value, self.settings.noise.readout_error(qubit)) {
            (Some(value), None) => self.cursor.resolve(id, value),
            (Some(_), Some(_)) => self.unread.push(measurement),
            (None, _) => _ = self.uncollapsed.insert((qubit, id)),
        }
    }

    /// The measurements whose results the cursor has not been told.
    pub fn open_measurements(&self) -> Vec<Measurement> {
        let deferred = self.uncollapsed.iter().map(|&(qubit, id)| Measurement { id, qubit, value: None });
        deferred.chain(self.unread.iter().copied()).collect()
    }

    /// Tells the cursor the result of a measurement, with its readout error, unless that takes a fork.
    fn tell_cursor(&mut self, id: usize, rng: &mut NoiseRng) -> Result<(), Fork<'a>> {
        let mut deferred = (0..self.deferred.len() as u32).filter(|&qubit| self.is_deferred(qubit));
        if let Some(qubit) = deferred.find(|&qubit| self.uncollapsed.contains(&(qubit, id))) {
            return Err(Fork::Collapse(vec![qubit]));
        }
        let Some(index) = self.unread.iter().rposition(|measurement| measurement.id == id) else { return Ok(()) };
        let (qubit, value) = (self.unread[index].qubit, self.unread[index].value == Some(true));
        let probability = self.settings.noise.readout_error(qubit).map_or(0.0, |flips| flips[usize::from(value)]);
        let (flipped, _) = self.noise_outcome(rng, probability, |_| 1)?;
        self.cursor.resolve(id, value ^ (flipped == 1));
        self.unread.swap_remove(index);
        Ok(())
    }

    /// Applies the channels that follow a gate. After a fork, it goes on with the channel that caused that.
    fn apply_channels(&mut self, gate: &str, qubits: &[u32], rng: &mut NoiseRng) -> Result<(), Fork<'a>> {
        let mut seen = 0;
        self.settings.noise.try_each_after(gate, qubits, |channel, qubits| {
            seen += 1;
            if seen > self.channels_done {
                self.apply_channel(channel, qubits, rng)?;
                self.channels_done = seen;
            }
            Ok(())
        })?;
        self.channels_done = 0;
        Ok(())
    }

    fn apply_channel(&mut self, channel: &'a Channel, qubits: &[u32], rng: &mut NoiseRng) -> Result<(), Fork<'a>> {
        if let Some(&qubit) = qubits.iter().find(|&&qubit| self.is_deferred(qubit)) {
            return Err(Fork::Collapse(vec![qubit]));
        }
        let error = |draw| channel.error(qubits.len(), draw);
        match (self.noise_outcome(rng, channel.error_probability(qubits.len()), error)?, channel) {
            ((DEPENDS_ON_STATE, _), Channel::Kraus(kraus)) => return Err(Fork::Kraus(kraus, qubits.to_vec())),
            ((outcome, squared_norm), Channel::Kraus(kraus)) => {
                let (operator, bounds) = kraus.normalised_operator(outcome, squared_norm);
                self.compiler.kraus(qubits, &operator, bounds);
            }
            ((0, _), _) => {}
            ((paulis, _), _) => (0..).zip(qubits).for_each(|(digit, &qubit)| {
                self.compiler.unitary(qubit, &PAULIS[(paulis >> (2 * digit) & 3) as usize])
            }),
        }
        Ok(())
    }

    /// The outcome of a noise event, if all shots have the same. Each has 0 or, with this `probability`, the `error`
    /// that a uniform draw selects.
    fn noise_outcome(
        &mut self,
        rng: &mut NoiseRng,
        probability: f64,
        error: impl Fn(f64) -> u64,
    ) -> Result<(u64, Option<f64>), Fork<'a>> {
        if let Some(decided) = self.decided.take() {
            return Ok(decided);
        }
        match rng.errors(self.shots, probability, error) {
            None => Ok((0, None)),
            Some(outcomes) if outcomes.len() == 1 => Ok((outcomes[0].outcome, None)),
            Some(outcomes) => Err(Fork::Noise(outcomes)),
        }
    }

    /// Those of `qubits` whose value is not certain.
    pub fn uncertain(&self, qubits: &[u32]) -> Vec<u32> {
        qubits.iter().copied().filter(|&qubit| self.compiler.known_value(qubit).is_none()).collect()
    }

    /// Goes on with the shots that have one outcome of a fork. That of a collapse has a bit for each uncertain qubit.
    pub fn follow(&mut self, fork: &Fork, Sample { outcome, shots, weight }: Sample) {
        (self.stream, self.shots) = (self.stream.child(outcome), shots);
        match fork {
            Fork::Collapse(qubits) => self.collapse(qubits, outcome, weight),
            Fork::Noise(_) => self.decided = Some((outcome, None)),
            Fork::Kraus(..) => self.decided = Some((outcome, Some(weight))),
        }
    }

    fn collapse(&mut self, qubits: &[u32], outcome: u64, squared_norm: f64) {
        let mut sampled = Vec::new();
        for &qubit in qubits.iter().rev() {
            let value = self.compiler.known_value(qubit).unwrap_or_else(|| {
                let value = outcome.unbounded_shr(sampled.len() as u32) & 1 == 1;
                sampled.push(QubitValue { qubit, value });
                value
            });
            self.deferred[qubit as usize] = Deferred::No;
            let measured: Vec<_> = self.uncollapsed.extract_if((qubit, 0)..(qubit + 1, 0), |_| true).collect();
            measured.into_iter().for_each(|(_, id)| self.record(Measurement { id, qubit, value: Some(value) }));
        }
        self.compiler.collapse(&sampled, squared_norm);
    }
}

//! One history of outcomes, followed through a circuit a *segment* at a time.
//!
//! A measurement commutes with gates that only read its qubit, so it stays *pending* until the program needs its
//! outcome, a gate mixes the qubit or the qubit is reset. Only then, or where noise treats the branch's shots
//! differently, does a segment end and the branch split.

use std::collections::BTreeSet;
use std::sync::Arc;

use num_complex::Complex64;

use super::draws::{Dice, Stream};
use crate::circuit::{CircuitError, Control, Cursor, Step, Stop};
use crate::lower::{Batch, Lowering, Place, Script, Wires};
use crate::matrix::NOT;
use crate::noise::{Channel, Kraus, Noise, UNSURE};
use crate::state::Sample;

/// A segment looks past this many steps that wait for a split, for other work and other qubits to split on at once.
const MAX_HELD: usize = 256;
/// From this many slots, doubling the state costs more than a segment does. No qubit then joins while a split is due,
/// so the ancillas of a round of syndrome measurements take turns in one slot.
const THRIFTY_SLOTS: u32 = 12;

/// A measurement whose result the cursor has not been told.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub id: usize,
    pub qubit: u32,
    /// Once the qubit has collapsed, its value, which may yet be misread.
    pub value: Option<bool>,
}

/// What measurements have done to a qubit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Watch {
    #[default]
    Unmeasured,
    /// A measurement is pending, and is the last thing that happened to the qubit.
    Final,
    /// A measurement is pending, and gates have read the qubit since.
    Read,
}

#[derive(Clone)]
pub(super) struct Branch<'c> {
    pub cursor: Cursor<'c>,
    pub noise: &'c Noise,
    lowering: Lowering,
    /// The cursor's latest steps, and why it stopped after them.
    script: Arc<Script>,
    stop: Stop,
    /// The steps still to do: those that were held back, then those from `next` on.
    held: Vec<usize>,
    next: usize,
    /// How many of the channels at the step `next` have been applied.
    channels_done: usize,
    /// The outcome, and perhaps its weight, that a split gave the next piece of noise.
    verdict: Option<(u64, Option<f64>)>,
    /// The qubit and the id of each reading that waits for a collapse.
    pending: BTreeSet<(u32, usize)>,
    /// The readings that have a value.
    settled: Vec<Reading>,
    pub watch: Vec<Watch>,
    pub has_measured: bool,
    pub shots: u64,
    pub stream: Stream,
}

#[derive(Clone)]
pub(super) struct Segment<'c> {
    pub batch: Batch,
    /// Nothing at the end of the circuit.
    pub split: Option<Split<'c>>,
}

#[derive(Clone)]
pub(super) enum Split<'c> {
    /// These qubits, descending, must collapse.
    Measure(Vec<u32>),
    /// Noise has given the shots these outcomes.
    Chance(Vec<Sample>),
    /// The state must decide what this channel does to these qubits.
    Kraus(&'c Kraus, Vec<u32>),
}

impl<'c> Branch<'c> {
    pub fn root(mut cursor: Cursor<'c>, noise: &'c Noise, wires: Wires, shots: u64) -> Result<Self, CircuitError> {
        cursor.keep_whole(noise.named_gates());
        let mut steps = Vec::new();
        let stop = cursor.advance(&mut steps)?;
        Ok(Self {
            cursor,
            noise,
            watch: vec![Watch::Unmeasured; wires.qubits()],
            script: Arc::new(Script::new(steps, wires.qubits())),
            lowering: Lowering::new(wires),
            stop,
            held: Vec::new(),
            next: 0,
            channels_done: 0,
            verdict: None,
            pending: BTreeSet::new(),
            settled: Vec::new(),
            has_measured: false,
            shots,
            stream: Stream::new(0),
        })
    }

    pub fn wires(&self) -> &Wires {
        &self.lowering.wires
    }

    /// Whether the ways out of `split` all start afresh, as every qubit is classical after it.
    pub fn restarts_at(&self, split: &Split) -> bool {
        matches!(split, Split::Measure(qubits) if self.wires().all_stored_among(qubits))
    }

    pub fn steps(&self) -> &[Step] {
        &self.script.steps
    }

    /// Lowers as much of the circuit as can run without a split.
    pub fn segment(&mut self) -> Result<Segment<'c>, CircuitError> {
        let mut lowering = std::mem::replace(&mut self.lowering, Lowering::new(Wires::new(0)));
        let mut dice = Dice::new(self.stream);
        lowering.wires.reserve();
        let split = loop {
            if let Err(split) = self.lower_steps(&mut lowering, &mut dice) {
                break Some(split);
            }
            let Stop::Needs(id) = self.stop else { break None };
            if let Err(split) = self.report(id, &mut dice) {
                break Some(split);
            }
            // Stretches between measurements tend to be alike.
            let mut steps = Vec::with_capacity(self.steps().len().min(MAX_HELD));
            self.stop = self.cursor.advance(&mut steps)?;
            (self.script, self.next) = (Arc::new(Script::new(steps, self.watch.len())), 0);
        };
        // Chance does not look at the state, which may therefore lag behind.
        let batch = if matches!(split, Some(Split::Chance(_))) { lowering.pause() } else { lowering.finish() };
        self.lowering = lowering;
        Ok(Segment { batch, split })
    }

    fn lower_steps(&mut self, lowering: &mut Lowering, dice: &mut Dice) -> Result<(), Split<'c>> {
        let (script, retries) = (Arc::clone(&self.script), std::mem::take(&mut self.held));
        let steps = &script.steps;
        let (mut blocked, mut collapsing) = (vec![false; self.watch.len()], Vec::new());
        for index in retries.into_iter().chain(self.next..steps.len()) {
            // Noise is never held back, so it waits here until nothing else is.
            let noisy = matches!(steps[index], Step::Applied { .. });
            if index >= self.next && self.held.len() >= if noisy { 1 } else { MAX_HELD } {
                break;
            }
            if let Step::Applied { name, qubits } = &steps[index] {
                let mut seen = 0;
                self.noise.try_each_after(name, qubits, |channel, qubits| {
                    seen += 1;
                    if seen > self.channels_done {
                        self.disturb(lowering, dice, channel, qubits)?;
                        self.channels_done = seen;
                    }
                    Ok(())
                })?;
                self.channels_done = 0;
            }
            self.next = self.next.max(index + 1);
            let (target, controls) = match &steps[index] {
                Step::Gate(gate) => (gate.target, &gate.controls[..]),
                Step::Measure { qubit, .. } | Step::Reset { qubit } => (*qubit, &[][..]),
                Step::Phase(angle) => {
                    lowering.scale(Complex64::cis(*angle));
                    continue;
                }
                Step::Applied { .. } => continue,
            };
            let qubits = || controls.iter().map(|control| control.qubit as usize).chain([target as usize]);
            let thrifty = !collapsing.is_empty() && !controls.is_empty() && lowering.wires.slots() >= THRIFTY_SLOTS;
            let joins = |qubit: usize| matches!(lowering.wires.place(qubit as u32), Place::Classical(_));
            let waits = qubits().any(|qubit| blocked[qubit] || thrifty && joins(qubit));
            if waits || !self.lower_step(lowering, &script, index) {
                collapsing.extend((!waits).then_some(target));
                self.held.push(index);
                qubits().for_each(|qubit| blocked[qubit] = true);
            }
        }
        collapsing.sort_unstable_by(|a, b| b.cmp(a));
        if collapsing.is_empty() { Ok(()) } else { Err(Split::Measure(collapsing)) }
    }

    /// Says false, having done nothing, if the step's target must collapse first.
    fn lower_step(&mut self, lowering: &mut Lowering, script: &Script, index: usize) -> bool {
        match script.steps[index] {
            Step::Gate(ref gate) => {
                if self.watch[gate.target as usize] != Watch::Unmeasured && !gate.is_diagonal() {
                    return false;
                }
                for qubit in gate.controls.iter().map(|control| control.qubit).chain([gate.target]) {
                    if self.watch[qubit as usize] == Watch::Final {
                        self.watch[qubit as usize] = Watch::Read;
                    }
                }
                if script.is_folded(index) { lowering.folded(gate) } else { lowering.gate(gate) }
            }
            Step::Measure { qubit, id } => {
                self.has_measured = true;
                let value = lowering.classical(qubit);
                if value.is_none() && self.watch[qubit as usize] == Watch::Unmeasured {
                    self.watch[qubit as usize] = Watch::Final;
                }
                self.record(Reading { id, qubit, value });
            }
            Step::Reset { qubit } => {
                match lowering.classical(qubit).filter(|_| self.watch[qubit as usize] == Watch::Unmeasured) {
                    Some(true) => lowering.single(qubit, &NOT),
                    Some(false) => {}
                    None => return false,
                }
            }
            Step::Phase(_) | Step::Applied { .. } => {}
        }
        true
    }

    fn record(&mut self, reading: Reading) {
        match (reading.value, self.noise.misreading(reading.qubit)) {
            (Some(value), None) => self.cursor.resolve(reading.id, value),
            (Some(_), Some(_)) => self.settled.push(reading),
            (None, _) => _ = self.pending.insert((reading.qubit, reading.id)),
        }
    }

    pub fn readings(&self) -> Vec<Reading> {
        let pending = self.pending.iter().map(|&(qubit, id)| Reading { id, qubit, value: None });
        pending.chain(self.settled.iter().copied()).collect()
    }

    /// Tells the cursor the result that it waits for.
    fn report(&mut self, id: usize, dice: &mut Dice) -> Result<(), Split<'c>> {
        let mut watched = (0..).zip(&self.watch).filter(|(_, watch)| **watch != Watch::Unmeasured);
        if let Some((qubit, _)) = watched.find(|&(qubit, _)| self.pending.contains(&(qubit, id))) {
            return Err(Split::Measure(vec![qubit]));
        }
        let Some(index) = self.settled.iter().rposition(|reading| reading.id == id) else { return Ok(()) };
        let (qubit, value) = (self.settled[index].qubit, self.settled[index].value == Some(true));
        let chance = self.noise.misreading(qubit).map_or(0.0, |chances| chances[usize::from(value)]);
        let (misread, _) = self.decide(dice, chance, |_| 1)?;
        self.cursor.resolve(id, value ^ (misread == 1));
        self.settled.swap_remove(index);
        Ok(())
    }

    fn disturb(
        &mut self,
        lowering: &mut Lowering,
        dice: &mut Dice,
        channel: &'c Channel,
        qubits: &[u32],
    ) -> Result<(), Split<'c>> {
        if let Some(&qubit) = qubits.iter().find(|&&qubit| self.watch[qubit as usize] != Watch::Unmeasured) {
            return Err(Split::Measure(vec![qubit]));
        }
        match (
            self.decide(dice, channel.unusual(qubits.len()), |draw| channel.unusual_outcome(qubits.len(), draw))?,
            channel,
        ) {
            ((UNSURE, _), Channel::Kraus(kraus)) => return Err(Split::Kraus(kraus, qubits.to_vec())),
            ((outcome, weight), _) => channel.apply(outcome, weight, qubits, lowering),
        }
        Ok(())
    }

    /// The outcome that all shots have: 0, or with the probability `chance`, what `unusual` makes of a uniform draw.
    fn decide(
        &mut self,
        dice: &mut Dice,
        chance: f64,
        unusual: impl Fn(f64) -> u64,
    ) -> Result<(u64, Option<f64>), Split<'c>> {
        if let Some(verdict) = self.verdict.take() {
            return Ok(verdict);
        }
        match dice.outcomes(self.shots, chance, unusual) {
            None => Ok((0, None)),
            Some(outcomes) if outcomes.len() == 1 => Ok((outcomes[0].outcome, None)),
            Some(outcomes) => Err(Split::Chance(outcomes)),
        }
    }

    /// The slots of those `qubits` that are not classical.
    pub fn slots(&self, qubits: &[u32]) -> Vec<u32> {
        let slot =
            |&qubit: &u32| if let Place::Slot(slot) = self.lowering.wires.place(qubit) { Some(slot) } else { None };
        qubits.iter().filter_map(slot).collect()
    }

    /// Takes one way out of a split. For a measurement, the outcome has a bit for each of [`Self::slots`].
    pub fn follow(&mut self, split: &Split, Sample { outcome, shots, weight }: Sample) {
        (self.stream, self.shots) = (self.stream.child(outcome), shots);
        match split {
            Split::Measure(qubits) => self.collapse(qubits, outcome, weight),
            Split::Chance(_) => self.verdict = Some((outcome, None)),
            Split::Kraus(..) => self.verdict = Some((outcome, Some(weight))),
        }
    }

    fn collapse(&mut self, qubits: &[u32], mut outcome: u64, weight: f64) {
        let mut collapsed = Vec::new();
        for &qubit in qubits.iter().rev() {
            let value = self.lowering.wires.classical(qubit).unwrap_or_else(|| {
                let value = outcome & 1 == 1;
                outcome >>= 1;
                collapsed.push(Control { qubit, value });
                value
            });
            self.watch[qubit as usize] = Watch::Unmeasured;
            let decided: Vec<_> = self.pending.extract_if((qubit, 0)..(qubit + 1, 0), |_| true).collect();
            decided.into_iter().for_each(|(_, id)| self.record(Reading { id, qubit, value: Some(value) }));
        }
        self.lowering.wires.collapse(&collapsed, weight.sqrt().recip());
    }
}

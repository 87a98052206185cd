//! Where in an expansion each gate that takes noise ends, for [`Step::Applied`](super::Step::Applied).
//!
//! A call is *marked* as a whole if its gate is built in, or if the noise model names it. Otherwise the calls in its
//! body are, as if the body were written out with the call's modifiers.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Fault;
use super::limits::Budget;
use super::program::{Body, Definition};

#[derive(Clone, Debug)]
pub(super) struct Mark {
    /// The part of the expansion that the call became.
    pub gates: Range<usize>,
    pub name: Arc<str>,
    pub qubits: SmallVec<u32, 3>,
}

/// Decides which calls are marked.
#[derive(Clone, Debug, Default)]
pub(super) struct Marker<'a> {
    /// Marks are wanted, and no enclosing call has one.
    pub active: bool,
    /// The gates that the noise model names.
    pub named: &'a [String],
    /// The qubits of the control modifiers around the running call, outermost first.
    pub controls: Vec<u32>,
}

impl Marker<'_> {
    /// The name to mark a call of this gate with, if it is marked as a whole.
    pub fn name<'d>(&self, definition: &'d Definition) -> Option<&'d Arc<str>> {
        let name = self.active.then(|| definition.noise_name(self.controls.len()))?;
        let is_named = || self.named.iter().any(|named| named.eq_ignore_ascii_case(name));
        (!matches!(definition.body, Body::Defined(_)) || is_named()).then_some(name)
    }
}

/// Follows the reversal of an expansion of this length.
pub(super) fn reverse(marks: &mut [Mark], length: usize) {
    marks.reverse();
    marks.iter_mut().for_each(|mark| mark.gates = length - mark.gates.end..length - mark.gates.start);
}

/// Follows a whole power of an expansion of this length.
pub(super) fn repeat(marks: &mut Vec<Mark>, length: usize, exponent: f64, budget: &mut Budget) -> Result<(), Fault> {
    if exponent < 0.0 {
        reverse(marks, length);
    }
    let turns = exponent.abs() as usize;
    // A mark takes memory as a gate does, even if its own gate is empty.
    budget.steps(marks.len().saturating_mul(turns.saturating_sub(1)))?;
    budget.work(marks.iter().map(|mark| mark.qubits.len()).sum::<usize>().saturating_mul(turns))?;
    let once = std::mem::take(marks);
    for start in (0..turns).map(|turn| turn * length) {
        marks.extend(once.iter().map(|mark| mark.moved(0, start)));
    }
    Ok(())
}

impl Mark {
    /// The mark after its gates have moved from one offset to another.
    pub fn moved(&self, from: usize, to: usize) -> Self {
        Self { gates: self.gates.start - from + to..self.gates.end - from + to, ..self.clone() }
    }
}

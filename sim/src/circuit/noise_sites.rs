//! Where in a gate's expansion noise can act.
//!
//! A call is one *noise site* if its gate is built in, or if the noise model names it. Otherwise the calls in its body
//! are, as if the body were written out with the call's modifiers.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Fault;
use super::limits::Budget;
use super::program::{Body, Definition};

#[derive(Clone, Debug)]
pub(super) struct NoiseSite {
    /// The part of the expansion that the call became.
    pub gates: Range<usize>,
    pub name: Arc<str>,
    pub qubits: SmallVec<u32, 3>,
}

/// The name of the site, if a call of this gate under so many control modifiers is one. The noise model has `named`.
pub(super) fn site_name<'d>(definition: &'d Definition, controls: usize, named: &[String]) -> Option<&'d Arc<str>> {
    let name = definition.noise_name(controls);
    let is_named = || named.iter().any(|named| named.eq_ignore_ascii_case(name));
    (!matches!(definition.body, Body::Defined(_)) || is_named()).then_some(name)
}

/// Moves the sites with their gates, when an expansion of this length is inverted.
pub(super) fn reverse(sites: &mut [NoiseSite], length: usize) {
    sites.reverse();
    sites.iter_mut().for_each(|site| site.gates = length - site.gates.end..length - site.gates.start);
}

/// Copies the sites with their gates, when an expansion of this length is repeated for an integer power.
pub(super) fn repeat(
    sites: &mut Vec<NoiseSite>,
    length: usize,
    exponent: f64,
    budget: &mut Budget,
) -> Result<(), Fault> {
    if exponent < 0.0 {
        reverse(sites, length);
    }
    let times = exponent.abs() as usize;
    // A site takes memory as a gate does, even if its own gate is empty.
    budget.steps(sites.len().saturating_mul(times.saturating_sub(1)))?;
    budget.work(sites.iter().map(|site| site.qubits.len()).sum::<usize>().saturating_mul(times))?;
    let once = std::mem::take(sites);
    for start in (0..times).map(|copy| copy * length) {
        sites.extend(once.iter().map(|site| site.moved(0, start)));
    }
    Ok(())
}

impl NoiseSite {
    /// The site after its gates have moved from one offset to another.
    pub fn moved(&self, from: usize, to: usize) -> Self {
        Self { gates: self.gates.start - from + to..self.gates.end - from + to, ..self.clone() }
    }
}

//! Requests the next tile from memory a few cache lines at a time, so that it arrives while this one is computed.

use super::program::Program;
use super::{Blocks, Line};

/// More requests than this at once would stall the computation that they should overlap.
const MAX_LINES: usize = 48;

pub(super) struct Prefetch<'a> {
    /// The runs still to request, and the next line of the first.
    runs: &'a [(u64, usize)],
    line: usize,
    states: &'a [&'a Blocks],
    tile_start: u64,
    run_lines: usize,
    lines_per_call: usize,
}

impl<'a> Prefetch<'a> {
    pub fn new(program: &'a Program, states: &'a [&'a Blocks], tile_start: Option<u64>, vector_bytes: usize) -> Self {
        let runs = if tile_start.is_some() { &program.gather.runs[..] } else { &[] };
        let run_lines = (program.gather.vectors.len() * vector_bytes).div_ceil(Line::BYTES);
        let calls: usize = program.groups.iter().map(|group| group.sweeps.len() << group.subtiles.count_ones()).sum();
        let lines_per_call = (runs.len() * run_lines).div_ceil(calls.max(1)).min(MAX_LINES);
        Self { runs, line: 0, states, tile_start: tile_start.unwrap_or(0), run_lines, lines_per_call }
    }

    /// Requests the next few lines. It is called before each sweep over a subtile.
    #[inline(always)]
    pub fn advance(&mut self) {
        let mut left = self.lines_per_call;
        while let Some(&(run, _)) = self.runs.first()
            && left > 0
        {
            let end = self.run_lines.min(self.line + left);
            for start in self.states.iter().map(|blocks| blocks.address(self.tile_start | run)) {
                (self.line..end).for_each(|line| request(start.wrapping_add(line * Line::BYTES)));
            }
            left -= end - self.line;
            self.line = end;
            if end == self.run_lines {
                (self.runs, self.line) = (&self.runs[1..], 0);
            }
        }
    }
}

/// Asks for the line at `address` to be fetched into the second-level cache. On other processors than x86-64 it does
/// nothing.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn request(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

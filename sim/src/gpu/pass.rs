//! Launches the programs of a pass, forwards or backwards.

use num_complex::Complex64;

use super::Gpu;
use super::abi::SELECTED_BYTES;
use super::program::{Compiled, compile};
use super::queue::{Buffer, Grid};
use crate::Error;
use crate::bits::Condition;
use crate::plan::Pass;

/// A grid has at most this many blocks, each of which then takes several tiles.
const MAX_BLOCKS: u64 = 1 << 30;

pub(super) struct CompiledPass<'a> {
    pass: &'a Pass,
    /// Each with a copy of its data on the GPU.
    programs: Vec<(Buffer, Compiled<'a>)>,
}

impl Gpu<'_> {
    pub(super) fn compile<'a>(&self, pass: &'a Pass) -> Result<CompiledPass<'a>, Error> {
        let programs = compile(pass, self.env.precision).into_iter();
        let uploaded = programs.map(|compiled| Ok((self.queue.upload(&compiled.data)?, compiled)));
        Ok(CompiledPass { pass, programs: uploaded.collect::<Result<_, Error>>()? })
    }

    /// Runs on this rank's tiles that meet `slice`. Only a backward pass uses the second of `states`, and `gradient`.
    pub(super) fn run_pass(
        &self,
        CompiledPass { pass, programs }: &CompiledPass,
        states: [&Buffer; 2],
        slice: Condition,
        gradient: &mut [f64],
    ) -> Result<(), Error> {
        let (local, outer) = (self.region.local(), pass.outer() & self.region.local() & !slice.mask);
        for &(ref data, Compiled { ref program, threads, ref overlaps, .. }) in programs {
            let sums = (!overlaps.is_empty()).then(|| self.warp_sums(threads, 2 * overlaps.len())).transpose()?;
            let (most, sums_at) =
                sums.as_ref().map_or((MAX_BLOCKS, 0), |sums| (self.card.resident_blocks, sums.address));
            let (blocks, shared_bytes) =
                (most.min(1 << outer.count_ones()), program.selected as usize + SELECTED_BYTES);
            for slab in self.region.slabs(pass.outer()) {
                let [state, adjoint] = states.map(|memory| self.address(memory, slab));
                let words = [data.address, state, adjoint, sums_at, outer, slab | slice.value, local];
                // SAFETY: tiles are within the slab, the program made the data, and a program with probes has a row of
                // sums for each warp. An exchange that runs meanwhile is at another slice.
                unsafe {
                    self.queue.launch(&self.card.pass, Grid { blocks, threads, shared_bytes }, &**program, &words)
                }?;
            }
            if let Some(sums) = sums {
                for (overlap, sum) in overlaps.iter().zip(self.totals(sums, 2 * overlaps.len())?.chunks(2)) {
                    overlap.add_derivatives(Complex64::new(sum[0], sum[1]), gradient);
                }
            }
        }
        Ok(())
    }
}

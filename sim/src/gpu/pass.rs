//! Runs passes, forwards and backwards.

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

/// A program whose data is on the GPU.
pub(super) struct Launch<'a> {
    compiled: Compiled<'a>,
    data: Buffer,
}

impl Gpu<'_> {
    pub(super) fn prepare<'a>(&self, pass: &'a Pass) -> Result<Vec<Launch<'a>>, Error> {
        let upload = |mut compiled: Compiled<'a>| {
            Ok(Launch { data: self.queue.upload(&std::mem::take(&mut compiled.data))?, compiled })
        };
        compile(pass, self.env.precision).into_iter().map(upload).collect()
    }

    /// Updates this rank's tiles that meet `slice`.
    pub(super) fn sweep(
        &self,
        memory: &mut Buffer,
        pass: &Pass,
        launches: &[Launch],
        slice: Condition,
    ) -> Result<(), Error> {
        launches.iter().try_for_each(|launch| self.run(launch, [memory; 2], None, pass, slice))
    }

    pub(super) fn sweep_back(
        &self,
        state: &mut Buffer,
        image: &mut Buffer,
        pass: &Pass,
        gradient: &mut [f64],
    ) -> Result<(), Error> {
        for launch in self.prepare(pass)? {
            let Compiled { threads, ref overlaps, .. } = launch.compiled;
            let sums = (!overlaps.is_empty()).then(|| self.warp_sums(threads, 2 * overlaps.len())).transpose()?;
            self.run(&launch, [state, image], sums.as_ref(), pass, Condition::default())?;
            if let Some(sums) = sums {
                for (overlap, sum) in overlaps.iter().zip(self.totals(sums, 2 * overlaps.len())?.chunks(2)) {
                    overlap.add_derivatives(Complex64::new(sum[0], sum[1]), gradient);
                }
            }
        }
        Ok(())
    }

    fn run(
        &self,
        launch: &Launch,
        memories: [&Buffer; 2],
        sums: Option<&Buffer>,
        pass: &Pass,
        slice: Condition,
    ) -> Result<(), Error> {
        let Compiled { ref program, threads, .. } = launch.compiled;
        let outer = pass.outer() & self.near() & !slice.mask;
        let blocks = u64::min(1 << outer.count_ones(), sums.map_or(MAX_BLOCKS, |_| self.card.resident_blocks));
        for slab in self.slabs(pass.outer()) {
            let grid = Grid { blocks, threads, shared_bytes: program.selected as usize + SELECTED_BYTES };
            let [state, image] = memories.map(|memory| self.address(memory, slab));
            let sums = sums.map_or(0, |sums| sums.address);
            let words = [launch.data.address, state, image, sums, outer, slab | slice.value, self.near()];
            // SAFETY: tiles are within the slab, the program made the data, and a program with probes has a row of sums
            // for each warp. An exchange that runs meanwhile is at another slice.
            unsafe { self.queue.launch(&self.card.pass, grid, &**program, &words) }?;
        }
        Ok(())
    }
}

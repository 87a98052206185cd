//! The gradient of an energy by the adjoint method: a second state, the Hamiltonian times the first, is taken back
//! through the plan beside it, and the plan's probes read the derivatives on the way.

use num_complex::Complex64;

use super::pauli::{Group, Term, Visitor};
use super::{Machine, State, THREADED_BITS};
use crate::Error;
use crate::kernels::{Blocks, Kernels, Line, Operands, Program, Tally, Tile};
use crate::plan::{Pass, Stage, reverse};

/// Adds the terms, times the state, to `image`.
struct Acting<'a> {
    kernels: &'a Kernels,
    coefficients: &'a [f64],
    image: &'a Blocks,
}

impl Visitor for Acting<'_> {
    /// One vector of factors for each bin.
    type Work = Vec<Line>;

    const SYMMETRIC: bool = false;

    fn prepare(&self, group: &Group) -> Vec<Line> {
        let mut factors = vec![Complex64::ZERO; group.entries(self.kernels)];
        let unit = if group.imaginary { Complex64::I } else { Complex64::ONE };
        for (term, sign) in group.signs(self.kernels) {
            factors
                .iter_mut()
                .enumerate()
                .for_each(|(entry, factor)| *factor += unit * (self.coefficients[term] * sign(entry)));
        }
        let mut lines =
            vec![Line::ZERO; (factors.len() * self.kernels.precision.amplitude_bytes()).div_ceil(Line::BYTES)];
        self.kernels.precision.write(&factors, self.kernels.lane_bits, &mut lines);
        lines
    }

    unsafe fn visit(&self, factors: &mut Vec<Line>, tally: &Tally, index: u64, operands: Operands) {
        // SAFETY: the caller's promise is passed on. The image is laid out like the state, and only this thread visits
        // the chunk at `index` during a trip.
        unsafe { self.kernels.act(tally, operands, factors, self.image.address(index)) }
    }
}

impl Machine<'_> {
    /// The derivatives of `Σ coefficient · <term>`. `state` must be what `stages` made of |0…0> or of a loaded state,
    /// and is used up.
    pub fn gradient(
        &self,
        state: &mut State,
        stages: Vec<Stage>,
        terms: &[Term],
        coefficients: &[f64],
        parameters: usize,
    ) -> Result<Vec<f64>, Error> {
        let mut image = self.blank(state.layout.clone())?;
        self.visit(&mut image.memory, 0, |view| {
            let acting = Acting { kernels: &self.kernels, coefficients, image: &view.blocks };
            self.traverse(state, terms.iter().copied(), &acting, |_, _, _| {})
        })??;
        let mut gradient = vec![0.0; parameters];
        for stage in reverse(stages, state.gain) {
            match &stage {
                Stage::Pass(pass) => self.undo(state, &mut image, pass, &mut gradient)?,
                Stage::Exchange(exchange) => {
                    self.exchange(state, exchange)?;
                    self.exchange(&mut image, exchange)?;
                }
            }
        }
        self.add_up(gradient)
    }

    fn undo(&self, state: &mut State, image: &mut State, pass: &Pass, gradient: &mut [f64]) -> Result<(), Error> {
        let (program, kernels) = (Program::new(pass, &self.kernels, self.block_bits()), &self.kernels);
        let parts = self.visit(&mut image.memory, 0, |second| {
            self.visit(&mut state.memory, 0, |view| {
                let tiles = view.indices(pass.outer());
                self.crew.run(
                    tiles.count() > 1 && (pass.stored | pass.tile).count_ones() + 2 >= THREADED_BITS,
                    |hand| {
                        let (mut sums, share) = (program.probe_sums(), view.share(tiles.count(), &hand));
                        for number in share.clone() {
                            let next = (number + 1 < share.end).then(|| tiles.get(number + 1));
                            let tile = Tile {
                                program: &program,
                                states: &[&view.blocks, &second.blocks],
                                index: tiles.get(number),
                                next,
                            };
                            // SAFETY: the program is for these kernels and made these sums, and the shares are disjoint.
                            unsafe { kernels.update(tile, hand.scratch, &mut sums) };
                        }
                        sums
                    },
                )
            })
        })??;
        parts.iter().for_each(|sums| program.add_derivatives(sums, gradient));
        Ok(())
    }
}

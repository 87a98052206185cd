//! Applies operations one at a time to a state that fits the first-level cache, where that takes less time than
//! planning them would.
//!
//! The unsafe functions here have one reason: they follow `data`, which must be a state of the layout's width in
//! vectors of the precision `T` and the instruction set `S`, for the caller's sole use.

use fearless_simd::prelude::*;
use num_complex::Complex64;

use super::vector::{Real, Vector, shuffle};
use crate::bits::{Condition, Parity, bit, mask_of, subsets};
use crate::lower::{Op, Phase};
use crate::matrix::{Matrix4, ONE};
use crate::plan::{Layout, MAX_GAIN};

struct Interpreter<'a, T, S> {
    simd: S,
    data: *mut T,
    layout: &'a mut Layout,
    /// The positions above the lanes that can be 1 in an amplitude that is not zero.
    occupied: u64,
}

/// # Safety
/// See the module. `ops` must be within the layout's width.
#[inline(always)]
pub(super) unsafe fn apply_unplanned<T: Real, S: Simd>(
    simd: S,
    data: *mut u8,
    ops: &[Op],
    layout: &mut Layout,
    gain: &mut f64,
) {
    let occupied = layout.positions(layout.placed) & layout.stored & !Interpreter::<T, S>::LANES;
    let mut state = Interpreter { simd, data: data.cast::<T>(), layout, occupied };
    let (mut ops, mut squared_gain) = (ops.iter().peekable(), *gain * *gain);
    // SAFETY: the caller's promise is passed on.
    unsafe {
        while let Some(mut op) = ops.next() {
            // Most rotations follow a phase on their own slot, and the two share their loads and stores.
            let mut before = ONE;
            if let Op::Phase(Phase { when, factor }) = op
                && let Some(next) = ops.next_if(
                    |next| matches!(next, Op::Rotate { slot, .. } if *when == Condition::default().and(*slot, true)),
                )
            {
                (op, before) = (next, *factor);
            }
            match *op {
                Op::Phase(phase) => state.phase(phase),
                Op::Parity(parity, factor) => state.parity(parity, factor),
                Op::Rotate { slot, tan } => {
                    state.rotate(slot, before, tan);
                    squared_gain *= 1.0 + tan * tan;
                }
                Op::Flip { slot, when } => state.flip(slot, when),
                Op::Dense { slots, ref matrix } => {
                    let positions = [state.join(slots[0]), state.join(slots[1])];
                    match (mask_of(positions) & state.occupied).count_ones() {
                        0 => state.dense::<1, 4>(positions, matrix),
                        1 => state.dense::<2, 2>(positions, matrix),
                        _ => state.dense::<4, 1>(positions, matrix),
                    }
                }
                Op::Probe(_) => {}
            }
            if squared_gain > MAX_GAIN * MAX_GAIN {
                let factor = std::mem::replace(&mut squared_gain, 1.0).sqrt().recip().into();
                state.phase(Phase { when: Condition::default(), factor });
            }
        }
    }
    *gain = squared_gain.sqrt();
}

impl<T: Real, S: Simd> Interpreter<'_, T, S> {
    /// The mask of the lane positions.
    const LANES: u64 = Vector::<T, S>::LANES as u64 - 1;

    /// The byte offset of the vector at `index`, whose lane bits are zero.
    #[inline(always)]
    fn offset(index: u64) -> usize {
        index as usize * 2 * size_of::<T>()
    }

    /// Calls `visit` with each vector of `occupied` that meets `when`.
    #[inline(always)]
    fn for_each_vector(&self, occupied: u64, when: Condition, mut visit: impl FnMut(*mut u8)) {
        let start = self.data.cast::<u8>().wrapping_add(Self::offset(when.value & !Self::LANES));
        let (mask, mut offset) = (Self::offset(occupied & !when.mask), 0_usize);
        loop {
            visit(start.wrapping_add(offset));
            offset = offset.wrapping_sub(mask) & mask;
            if offset == 0 {
                return;
            }
        }
    }

    /// The position of a slot that is about to be mixed. If that is not stored yet, the new half is zeroed first.
    #[inline(always)]
    unsafe fn join(&mut self, slot: u32) -> u32 {
        if self.layout.placed & bit(slot) == 0 {
            self.layout.place(&[slot]);
        }
        let position = self.layout.position(slot);
        if self.layout.stored & bit(position) == 0 {
            let (half, zero) = (Condition::default().and(position, true), Vector::<T, S>::zero(self.simd));
            self.for_each_vector(
                self.layout.stored & !Self::LANES,
                half,
                #[inline(always)]
                // SAFETY: the position is within the width.
                |at| unsafe { zero.store(at) },
            );
            self.layout.stored |= bit(position);
        }
        self.occupied |= bit(position) & !Self::LANES;
        position
    }

    /// `when` on positions, or nothing if only amplitudes that are zero meet it.
    #[inline(always)]
    fn placed(&self, when: Condition) -> Option<Condition> {
        let when = when.map(|slots| self.layout.positions(slots));
        (when.value & !(self.occupied | Self::LANES) == 0).then_some(when)
    }

    #[inline(always)]
    unsafe fn phase(&self, Phase { when, factor }: Phase) {
        let (simd, Some(when)) = (self.simd, self.placed(when)) else { return };
        let factors = Vector::<T, S>::from_fn(
            simd,
            #[inline(always)]
            |lane| if when.within(Self::LANES).holds(lane) { factor } else { ONE },
        );
        self.for_each_vector(
            self.occupied,
            when,
            #[inline(always)]
            // SAFETY: the occupied is stored.
            |at| unsafe { Vector::load(simd, at).times(factors).store(at) },
        );
    }

    #[inline(always)]
    unsafe fn parity(&self, parity: Parity, factor: Complex64) {
        let (simd, parity) = (self.simd, parity.map(|slots| self.layout.positions(slots)));
        let mut factors = [Vector::<T, S>::zero(simd); 2];
        for (factors, is_odd) in factors.iter_mut().zip([false, true]) {
            *factors = Vector::from_fn(
                simd,
                #[inline(always)]
                |lane| if parity.holds(lane) != is_odd { factor } else { ONE },
            );
        }
        let counted = Self::offset(parity.mask & !Self::LANES);
        self.for_each_vector(
            self.occupied,
            Condition::default(),
            #[inline(always)]
            // SAFETY: the occupied is stored.
            |at| unsafe {
                let count = ((at.addr() - self.data.addr()) & counted).count_ones();
                Vector::load(simd, at).times(factors[count as usize % 2]).store(at);
            },
        );
    }

    /// Multiplies by `before` where the slot is 1, and then rotates.
    #[inline(always)]
    unsafe fn rotate(&mut self, slot: u32, before: Complex64, tan: f64) {
        // SAFETY: the caller's promise is passed on.
        let (simd, position) = (self.simd, unsafe { self.join(slot) });
        let is_upper = |lane: u64| (lane | !Self::LANES) & bit(position) != 0;
        let factors = Vector::<T, S>::from_fn(
            simd,
            #[inline(always)]
            |lane| if is_upper(lane) { before } else { ONE },
        );
        let tans = T::Lanes::<S>::from_fn(
            simd,
            #[inline(always)]
            |lane| T::narrow(if is_upper(lane as u64) { tan } else { -tan }),
        );
        // For a lane position both amplitudes of a pair are in one vector, and otherwise they are in two.
        if bit(position) & Self::LANES != 0 {
            let partners = shuffle::<T, S>(simd, |lane| lane ^ 1 << position);
            return self.for_each_vector(
                self.occupied,
                Condition::default(),
                #[inline(always)]
                // SAFETY: the occupied is stored.
                |at| unsafe {
                    let own = Vector::load(simd, at).times(factors);
                    own.plus_scaled(tans, own.shuffled(partners)).store(at);
                },
            );
        }
        let (distance, negated) = (Self::offset(bit(position)), -tans);
        self.for_each_vector(
            self.occupied & !bit(position),
            Condition::default(),
            #[inline(always)]
            // SAFETY: the occupied is stored, and has the position.
            |at| unsafe {
                let (zero, one) = (Vector::<T, S>::load(simd, at), Vector::load(simd, at.add(distance)).times(factors));
                zero.plus_scaled(negated, one).store(at);
                one.plus_scaled(tans, zero).store(at.add(distance));
            },
        );
    }

    #[inline(always)]
    unsafe fn flip(&mut self, slot: u32, when: Condition) {
        // SAFETY: the caller's promise is passed on.
        let (simd, position) = (self.simd, unsafe { self.join(slot) });
        let Some(when) = self.placed(when) else { return };
        // The lanes of a vector are followed by those of its partner, which is itself if the slot is in the lanes.
        let (distance, step) = match bit(position) & Self::LANES {
            0 => (Self::offset(bit(position)), Vector::<T, S>::LANES),
            lane => (0, lane as usize),
        };
        let sources = shuffle::<T, S>(
            simd,
            #[inline(always)]
            |lane| if when.within(Self::LANES).holds(lane as u64) { lane ^ step } else { lane },
        );
        self.for_each_vector(
            self.occupied & !bit(position),
            when,
            #[inline(always)]
            // SAFETY: the occupied is stored, and has the position.
            |at| unsafe {
                let (zero, one) = (Vector::<T, S>::load(simd, at), Vector::load(simd, at.add(distance)));
                zero.merged(one, sources).store(at);
                if distance != 0 {
                    one.merged(zero, sources).store(at.add(distance));
                }
            },
        );
    }

    /// The four amplitudes that the gate combines lie in `VECTORS` vectors, in `PLACES` lanes of each.
    #[inline(always)]
    unsafe fn dense<const VECTORS: usize, const PLACES: usize>(&self, positions: [u32; 2], matrix: &Matrix4) {
        let (simd, both) = (self.simd, mask_of(positions));
        let member = |mask: u64, number: usize| subsets(mask).nth(number).unwrap_or(0);
        let vectors: [u64; VECTORS] = std::array::from_fn(|number| member(both & !Self::LANES, number));
        let flips: [u64; PLACES] = std::array::from_fn(|number| member(both & Self::LANES, number));
        let entry = |index: u64| (index >> positions[0] & 1 | (index >> positions[1] & 1) << 1) as usize;
        let mut factors = [[[Vector::<T, S>::zero(simd); VECTORS]; PLACES]; VECTORS];
        let mut shuffles = [shuffle::<T, S>(simd, |lane| lane); PLACES];
        for (place, flip) in flips.into_iter().enumerate() {
            shuffles[place] = shuffle::<T, S>(simd, |lane| lane ^ flip as usize);
            for from in 0..VECTORS {
                for to in 0..VECTORS {
                    factors[from][place][to] = Vector::from_fn(
                        simd,
                        #[inline(always)]
                        |lane| {
                            let lane = if PLACES == 1 { 0 } else { lane };
                            matrix[entry(vectors[to] | lane)][entry(vectors[from] | lane ^ flip)]
                        },
                    );
                }
            }
        }
        self.for_each_vector(
            self.occupied & !both,
            Condition::default(),
            #[inline(always)]
            // SAFETY: the occupied is stored, and has both positions.
            |at| unsafe {
                let mut sums = [Vector::<T, S>::zero(simd); VECTORS];
                for from in 0..VECTORS {
                    let loaded = Vector::<T, S>::load(simd, at.add(Self::offset(vectors[from])));
                    for place in 0..PLACES {
                        let source = if place == 0 { loaded } else { loaded.shuffled(shuffles[place]) };
                        for to in 0..VECTORS {
                            sums[to] = sums[to].plus_product(factors[from][place][to], source);
                        }
                    }
                }
                for to in 0..VECTORS {
                    sums[to].store(at.add(Self::offset(vectors[to])));
                }
            },
        );
    }
}

//! The loops over pairs of an amplitude `a[i]` and its *partner* `a[i ^ flip]`.
//!
//! Marginal probabilities and Pauli expectations are both sums of `conj(partner) · amplitude`, kept apart by lane and
//! by *bin*, a number that is linear in the bits of `i`. Applying Pauli strings takes a factor for each bin instead.

use fearless_simd::prelude::*;

use super::vector::{Real, Vector, shuffle};
use super::{Kernels, Line};
use crate::bits::{bit, low, ones};

/// A loop over some positions of one block.
pub(crate) struct ProductLoop {
    /// After vector `n`, the byte offset and the bin each change by XOR with entry `n.trailing_ones()`.
    steps: Vec<(usize, usize)>,
    /// The flip, as a byte offset between vectors and as lane positions.
    flip_offset: usize,
    flip_lanes: usize,
    /// Whether the imaginary parts of the products are summed, and not the real ones.
    imaginary: bool,
}

impl ProductLoop {
    /// A loop over `positions`, which are above the lanes. A bin is the XOR of `bin` of each position that is 1.
    pub fn new(kernels: &Kernels, positions: u64, bin: impl Fn(u64) -> usize, flip: u64, imaginary: bool) -> Self {
        let (lanes, bytes) = (low(kernels.lane_bits), kernels.precision.amplitude_bytes());
        let mut step = (0, 0);
        let steps = ones(positions).map(bit).map(|position| {
            step = (step.0 ^ (position as usize * bytes), step.1 ^ bin(position));
            step
        });
        let steps = steps.chain([(0, 0)]).collect();
        Self { steps, flip_offset: (flip & !lanes) as usize * bytes, flip_lanes: (flip & lanes) as usize, imaginary }
    }

    /// Calls `visit` with the byte offset and the bin of each vector, and with its partner.
    #[inline(always)]
    unsafe fn run<T: Real, S: Simd>(&self, simd: S, from: Operands, mut visit: impl FnMut(usize, usize, Vector<T, S>)) {
        let Self { ref steps, flip_offset, flip_lanes, .. } = *self;
        let flip = shuffle::<T, S>(simd, |lane| lane ^ flip_lanes);
        let (mut offset, mut bin) = (0, from.bin);
        for count in 0..1_usize << (steps.len() - 1) {
            // SAFETY: the caller promises that the partners are readable at all the loop's positions.
            let partner = unsafe { Vector::<T, S>::load(simd, from.partners.add(offset ^ flip_offset)) };
            visit(offset, bin, if flip_lanes == 0 { partner } else { partner.shuffled(flip) });
            let step = steps[count.trailing_ones() as usize];
            (offset, bin) = (offset ^ step.0, bin ^ step.1);
        }
    }
}

/// Where a loop starts.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub amplitudes: *const u8,
    /// The start of the partners, before the loop's flip is applied.
    pub partners: *const u8,
    pub bin: usize,
}

/// # Safety
/// See [`Kernels::sum_products`].
#[inline(always)]
pub(super) unsafe fn sum_products<T: Real, S: Simd>(simd: S, products: &ProductLoop, from: Operands, sums: &mut [f64]) {
    let (lanes, imaginary) = (Vector::<T, S>::LANES, products.imaginary);
    // SAFETY: by the caller's promise.
    unsafe {
        products.run::<T, S>(
            simd,
            from,
            #[inline(always)]
            |offset, bin, other| {
                let own = Vector::<T, S>::load(simd, from.amplitudes.add(offset));
                let product = if imaginary {
                    other.re.mul_sub(own.im, other.im * own.re)
                } else {
                    other.re.mul_add(own.re, other.im * own.im)
                };
                debug_assert!((bin + 1) * lanes <= sums.len());
                T::accumulate(simd, product, sums.as_mut_ptr().add(bin * lanes));
            },
        );
    }
}

/// # Safety
/// See [`Kernels::add_products`].
#[inline(always)]
pub(super) unsafe fn add_products<T: Real, S: Simd>(
    simd: S,
    products: &ProductLoop,
    from: Operands,
    factors: &[Line],
    target: *mut u8,
) {
    let factors = factors.as_ptr().cast::<u8>();
    // SAFETY: by the caller's promise.
    unsafe {
        products.run::<T, S>(
            simd,
            from,
            #[inline(always)]
            |offset, bin, other| {
                let term = other.times(Vector::load(simd, factors.add(bin * Vector::<T, S>::BYTES)));
                let sum = Vector::<T, S>::load(simd, target.add(offset));
                Vector::<T, S> { re: sum.re + term.re, im: sum.im + term.im }.store(target.add(offset));
            },
        );
    }
}

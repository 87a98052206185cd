//! The loops that read amplitudes. Marginal probabilities and Pauli expectations are both sums, kept apart by bin and
//! by lane, of `conj(amplitude[i ^ flip]) · amplitude[i]`.

use fearless_simd::prelude::*;

use super::vector::{Real, Vector, shuffle};
use crate::bits::{bit, low, ones};

/// Sums over some positions of one block.
pub(crate) struct ProductLoop {
    /// After turn `n`, the byte offset and the bin each change by XOR with entry `n.trailing_ones()`.
    steps: Vec<(usize, usize)>,
    flip_offset: usize,
    flip_lanes: usize,
    imaginary: bool,
}

impl ProductLoop {
    /// Sums over `positions`, which are above the lanes. A bin is the XOR of `bin` of each position that is 1.
    pub fn new(
        kernels: &super::Kernels,
        positions: u64,
        bin: impl Fn(u32) -> usize,
        flip: u64,
        imaginary: bool,
    ) -> Self {
        let (lanes, bytes) = (low(kernels.lane_bits), kernels.precision.amplitude_bytes());
        let mut step = (0, 0);
        let steps = ones(positions).map(|position| {
            step = (step.0 ^ (bit(position) as usize * bytes), step.1 ^ bin(position));
            step
        });
        let steps = steps.chain([(0, 0)]).collect();
        Self { steps, flip_offset: (flip & !lanes) as usize * bytes, flip_lanes: (flip & lanes) as usize, imaginary }
    }
}

/// Where a tally starts.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub amplitudes: *const u8,
    /// The amplitudes that the flip is applied to.
    pub partners: *const u8,
    pub bin: usize,
}

/// Calls `turn` with the byte offset and the bin of each vector, and with its partner.
#[inline(always)]
unsafe fn walk<T: Real, S: Simd>(
    simd: S,
    tally: &ProductLoop,
    operands: Operands,
    mut turn: impl FnMut(usize, usize, Vector<T, S>),
) {
    let ProductLoop { ref steps, flip_offset, flip_lanes, .. } = *tally;
    let flip = shuffle::<T, S>(simd, |lane| lane ^ flip_lanes);
    let (mut offset, mut bin) = (0, operands.bin);
    for count in 0..1_usize << (steps.len() - 1) {
        // SAFETY: the callers' callers promise that the partners are readable.
        let partner = unsafe { Vector::<T, S>::load(simd, operands.partners.add(offset ^ flip_offset)) };
        turn(offset, bin, if flip_lanes == 0 { partner } else { partner.shuffled(flip) });
        let step = steps[count.trailing_ones() as usize];
        (offset, bin) = (offset ^ step.0, bin ^ step.1);
    }
}

/// # Safety
/// The tally must be made for `T` and `S`, the amplitudes at all its positions must be readable from both operands,
/// and `sums` must have one number per lane for every bin that is reached.
#[inline(always)]
pub(super) unsafe fn tally<T: Real, S: Simd>(simd: S, tally: &ProductLoop, operands: Operands, sums: &mut [f64]) {
    let (lanes, imaginary) = (Vector::<T, S>::LANES, tally.imaginary);
    // SAFETY: by the caller's promise.
    unsafe {
        walk::<T, S>(
            simd,
            tally,
            operands,
            #[inline(always)]
            |offset, bin, other| {
                let own = Vector::<T, S>::load(simd, operands.amplitudes.add(offset));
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
/// As for [`tally`], with one vector of `factors` for every bin, and `image` writable at all the tally's positions.
#[inline(always)]
pub(super) unsafe fn act<T: Real, S: Simd>(
    simd: S,
    tally: &ProductLoop,
    operands: Operands,
    factors: *const u8,
    image: *mut u8,
) {
    // SAFETY: by the caller's promise.
    unsafe {
        walk::<T, S>(
            simd,
            tally,
            operands,
            #[inline(always)]
            |offset, bin, other| {
                let term = other.times(Vector::load(simd, factors.add(bin * Vector::<T, S>::BYTES)));
                let sum = Vector::<T, S>::load(simd, image.add(offset));
                Vector::<T, S> { re: sum.re + term.re, im: sum.im + term.im }.store(image.add(offset));
            },
        );
    }
}

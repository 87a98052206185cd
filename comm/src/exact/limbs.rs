//! Fixed-point numbers wide enough for any product of two doubles.
//!
//! A number is a row of *limbs*, 64 bits apart in weight and 128 bits wide. The spare bits take the carries of 2^63
//! additions, so adding never propagates a carry, and two numbers are added limb by limb.

use bytemuck::Pod;

/// The weight of limb 0 is 2 to this power, which is below the square of the smallest double.
const LOWEST_EXPONENT: i32 = -34 * 64;
/// Enough limbs for the square of the largest double.
pub(super) const LIMBS: usize = 67;

pub(super) const FRACTION_BITS: u32 = 52;
pub(super) const FRACTION_MASK: u64 = (1 << FRACTION_BITS) - 1;

/// `f32` or `f64`.
pub trait Float: Pod + Into<f64> + Format {}

impl<T: Pod + Into<f64> + Format> Float for T {}

/// The layout of a float type. Programs cannot name it, and so cannot add a [`Float`].
pub trait Format {
    /// The bits of a significand.
    const PRECISION: i32;
    /// The smallest positive value is 2 to this power.
    const LEAST_EXPONENT: i32;

    /// The value whose exponent and fraction fields are `bits`, or infinity if the exponent overflows.
    fn from_magnitude(bits: u128, is_negative: bool) -> Self;
    fn from_non_finite(value: f64) -> Self;
}

macro_rules! formats {
    ($($float:ty)*) => {$(
        impl Format for $float {
            const PRECISION: i32 = Self::MANTISSA_DIGITS as i32;
            const LEAST_EXPONENT: i32 = Self::MIN_EXP - Self::PRECISION;

            fn from_magnitude(bits: u128, is_negative: bool) -> Self {
                let magnitude = Self::from_bits(bits.min(Self::INFINITY.to_bits().into()) as _);
                if is_negative { -magnitude } else { magnitude }
            }

            fn from_non_finite(value: f64) -> Self {
                if value.is_nan() { Self::NAN } else { value as Self }
            }
        }
    )*};
}

formats!(f32 f64);

/// The flags that record infinite terms. A NaN sets both, since +∞ and −∞ add up to NaN.
pub(super) const POSITIVE_INFINITY: u8 = 1;
pub(super) const NEGATIVE_INFINITY: u8 = 2;

pub(super) fn infinities_of(non_finite: f64) -> u8 {
    match non_finite {
        f64::INFINITY => POSITIVE_INFINITY,
        f64::NEG_INFINITY => NEGATIVE_INFINITY,
        _ => POSITIVE_INFINITY | NEGATIVE_INFINITY,
    }
}

/// The power of two that the last bit stands for in a double with this exponent field.
#[inline]
pub(super) fn unit_exponent(field: u64) -> i32 {
    (field & 0x7ff).max(1) as i32 - 1 + f64::LEAST_EXPONENT
}

/// A finite double as a signed significand and its power of two.
#[inline]
pub(super) fn decompose(value: f64) -> (i128, i32) {
    let bits = value.to_bits();
    let significand = (bits & FRACTION_MASK | u64::from(value.is_normal()) << FRACTION_BITS) as i64;
    // Signs are often random, so this must not be a branch.
    let sign = bits as i64 >> 63;
    (((significand ^ sign) - sign).into(), unit_exponent(bits >> FRACTION_BITS))
}

/// What one addition puts in two adjacent limbs.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// The lower limb.
    pub limb: usize,
    parts: [i128; 2],
}

impl Term {
    /// `significand` × 2^`exponent`. The significand's magnitude is below 2^64.
    #[inline]
    pub fn new((significand, exponent): (i128, i32)) -> Self {
        let position = (exponent - LOWEST_EXPONENT) as usize;
        let shifted = significand << (position % 64);
        Self { limb: position / 64, parts: [(shifted as u64).into(), shifted >> 64] }
    }

    /// Adds it to `limbs`, of which the first is limb `first`.
    #[inline]
    pub fn add_to(self, limbs: &mut [i128], first: usize) {
        add(&mut limbs[self.limb - first..][..2], &self.parts);
    }
}

#[inline]
pub(super) fn add(sum: &mut [i128], addend: &[i128]) {
    sum.iter_mut().zip(addend).for_each(|(sum, addend)| *sum += addend);
}

/// Moves carries up, which leaves 64 unsigned bits in all limbs but the last.
pub(super) fn carry(limbs: &mut [i128]) {
    for index in 1..limbs.len() {
        limbs[index] += limbs[index - 1] >> 64;
        limbs[index - 1] &= i128::from(u64::MAX);
    }
}

/// Rounds the number in `limbs`, of which the first is limb `first`. It overwrites them.
pub(super) fn round<T: Float>(limbs: &mut [i128], first: usize, infinities: u8) -> T {
    if infinities != 0 {
        return T::from_non_finite([f64::INFINITY, f64::NEG_INFINITY, f64::NAN][usize::from(infinities & 3) - 1]);
    }
    let used = limbs.iter().rposition(|&limb| limb != 0).map_or(0, |last| last + 1);
    let unused = limbs[..used].iter().take_while(|&&limb| limb == 0).count();
    let (limbs, first) = (&mut limbs[unused..used], first + unused);
    carry(limbs);
    let is_negative = limbs.last().is_some_and(|&last| last < 0);
    if is_negative {
        limbs.iter_mut().for_each(|limb| *limb = -*limb);
        carry(limbs);
    }
    let Some(mut lowest) = limbs.iter().rposition(|&limb| limb != 0) else { return T::zeroed() };
    let mut leading = limbs[lowest] as u128;
    let mut exponent = (first + lowest) as i32 * 64 + LOWEST_EXPONENT;
    // Once `leading` has more than 64 bits, its lowest lies below the rounding bit and can serve as the sticky bit.
    if leading >> 64 == 0 {
        (leading, exponent) = (leading << 64, exponent - 64);
        if lowest > 0 {
            lowest -= 1;
            leading |= limbs[lowest] as u128;
        }
    }
    leading |= u128::from(limbs[..lowest].iter().any(|&limb| limb != 0));
    let unit = (exponent + leading.ilog2() as i32 + 1 - T::PRECISION).max(T::LEAST_EXPONENT);
    let below_half = (unit - exponent - 1) as u32;
    let halves = leading.unbounded_shr(below_half);
    let rounds_up = halves & 1 == 1 && (halves & 2 == 2 || leading.trailing_zeros() < below_half);
    // The significand's leading bit, and a carry out of it, each add one to the exponent field.
    let field = ((unit - T::LEAST_EXPONENT) as u128) << (T::PRECISION - 1);
    T::from_magnitude(field + (halves >> 1) + u128::from(rounds_up), is_negative)
}

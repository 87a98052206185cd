//! Between the 16-bit floats and `f32`. The conversions of `half` do not inline into the kernels, which makes them
//! many times slower than these.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    _MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps, _mm512_cvtps_ph,
};

#[cfg(target_arch = "x86_64")]
use bytemuck::Pod;
use bytemuck::{bytes_of, pod_read_unaligned};
use half::{bf16, f16};

use super::kernel::{Accumulate, Vectors, convert};

/// Converts an array as so many whole vectors.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn in_vectors<T: Pod, U: Pod, V: Pod, W: Pod, const N: usize>(from: [T; N], each: impl Fn(V) -> W) -> [U; N] {
    let mut to = [U::zeroed(); N];
    let targets = bytemuck::bytes_of_mut(&mut to).chunks_exact_mut(size_of::<W>());
    for (to, from) in targets.zip(bytes_of(&from).chunks_exact(size_of::<V>())) {
        to.copy_from_slice(bytes_of(&each(pod_read_unaligned(from))));
    }
    to
}

/// Rounds to nearest, ties to even, and leaves the `bf16` in the high half.
#[inline(always)]
fn round(result: f32) -> u32 {
    // Here a NaN takes its payload from an operand or has none, so its low half is zero and nothing carries.
    const KEEPS_PAYLOADS: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
    let bits = if !KEEPS_PAYLOADS && result.is_nan() { f32::NAN } else { result }.to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

/// The two halves of a word are widened where they lie, which takes no shuffle.
impl Accumulate<f32> for bf16 {
    #[inline(always)]
    fn widen<const N: usize>(elements: [Self; N], _: Vectors) -> [f32; N] {
        if N != 32 {
            return convert(elements, |element| f32::from_bits(u32::from(element.to_bits()) << 16));
        }
        let words: [u32; 16] = pod_read_unaligned(bytes_of(&elements));
        pod_read_unaligned(bytes_of(&[convert(words, |word| word << 16), convert(words, |word| word & 0xffff_0000)]))
    }

    #[inline(always)]
    fn narrow<const N: usize>(results: [f32; N], _: Vectors) -> [Self; N] {
        if N != 32 {
            return convert(results, |result| Self::from_bits((round(result) >> 16) as u16));
        }
        let mut words = [0; 16];
        for lane in 0..16 {
            words[lane] = round(results[lane]) >> 16 | round(results[16 + lane]) & 0xffff_0000;
        }
        pod_read_unaligned(bytes_of(&words))
    }
}

/// Returns `$array` converted by the instruction for the widest of `$vectors`, if it fills whole ones.
macro_rules! return_converted {
    ($array:ident, $vectors:ident, $($bits:literal => $instruction:expr),*) => {
        #[cfg(target_arch = "x86_64")]
        match ($vectors.bits(), N % 16) {
            // SAFETY: the processor has vectors of so many bits.
            $(($bits, 0) => return in_vectors($array, #[inline(always)] |vector| unsafe { $instruction(vector) }),)*
            _ => {}
        }
    };
}

#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
impl Accumulate<f32> for f16 {
    #[inline(always)]
    fn widen<const N: usize>(elements: [Self; N], vectors: Vectors) -> [f32; N] {
        return_converted!(elements, vectors, 512 => _mm512_cvtph_ps, 256 => _mm256_cvtph_ps);
        elements.map(Self::to_f32)
    }

    #[inline(always)]
    fn narrow<const N: usize>(results: [f32; N], vectors: Vectors) -> [Self; N] {
        return_converted!(results, vectors, 512 => _mm512_cvtps_ph::<NEAREST>, 256 => _mm256_cvtps_ph::<NEAREST>);
        results.map(Self::from_f32)
    }
}

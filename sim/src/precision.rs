//! The two precisions, and how amplitudes lie in memory: in *vectors* of some lanes, all real parts and then all
//! imaginary parts. With one lane that is the usual pair of numbers.

use num_complex::Complex64;

/// A cache line, the unit in which amplitudes are allocated.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; 64]);

impl Line {
    pub const BYTES: usize = 64;
    pub const ZERO: Self = Self([0; 64]);
}

/// The floating-point type of the amplitudes. Sums of probabilities are always in `f64`.
#[derive(derive_more::Display, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[display(rename_all = "lowercase")]
pub enum Precision {
    /// Half the memory and about twice the speed, to about six digits.
    F32,
    /// Sixteen bytes per amplitude.
    #[default]
    F64,
}

impl Precision {
    /// The size of one complex amplitude.
    pub const fn amplitude_bytes(self) -> usize {
        match self {
            Self::F32 => 8,
            Self::F64 => 16,
        }
    }

    /// How many lines hold `amplitudes`.
    pub(crate) const fn lines(self, amplitudes: u64) -> usize {
        (amplitudes as usize * self.amplitude_bytes()).div_ceil(Line::BYTES)
    }

    /// The log2 of the most amplitudes that fit in `bytes`, rounded down.
    pub(crate) fn bits_within(self, bytes: usize) -> u32 {
        (bytes / self.amplitude_bytes()).max(1).ilog2()
    }

    /// Appends `numbers` to `lines` as [`Self::write`] stores them, and returns their offset in bytes.
    pub(crate) fn append(self, numbers: &[Complex64], lane_bits: u32, lines: &mut Vec<Line>) -> usize {
        let first = lines.len();
        lines.resize(first + self.lines(numbers.len() as u64), Line::ZERO);
        self.write(numbers, lane_bits, &mut lines[first..]);
        first * Line::BYTES
    }

    /// Stores `amplitudes` at the start of `lines`, as vectors of 2^`lane_bits` lanes.
    pub(crate) fn write(self, amplitudes: &[Complex64], lane_bits: u32, lines: &mut [Line]) {
        fn write<T>(amplitudes: &[Complex64], lanes: usize, numbers: &mut [T], narrow: impl Fn(f64) -> T) {
            if lanes == 1 {
                let pairs = numbers.as_chunks_mut().0.iter_mut().zip(amplitudes);
                return pairs.for_each(|(pair, amplitude)| *pair = [amplitude.re, amplitude.im].map(&narrow));
            }
            for (amplitudes, vector) in amplitudes.chunks(lanes).zip(numbers.chunks_mut(2 * lanes)) {
                let (re, im) = vector.split_at_mut(lanes);
                for (amplitude, (re, im)) in amplitudes.iter().zip(re.iter_mut().zip(im)) {
                    (*re, *im) = (narrow(amplitude.re), narrow(amplitude.im));
                }
            }
        }
        match self {
            Self::F32 => write(amplitudes, 1 << lane_bits, bytemuck::cast_slice_mut(lines), |number| number as f32),
            Self::F64 => write(amplitudes, 1 << lane_bits, bytemuck::cast_slice_mut(lines), |number| number),
        }
    }

    /// The amplitude at `index` among vectors of 2^`lane_bits` lanes.
    pub(crate) fn read(self, lines: &[Line], lane_bits: u32, index: usize) -> Complex64 {
        let number = |index: usize| match self {
            Self::F32 => bytemuck::cast_slice::<_, f32>(lines)[index].into(),
            Self::F64 => bytemuck::cast_slice::<_, f64>(lines)[index],
        };
        let re = index + (index >> lane_bits << lane_bits);
        Complex64::new(number(re), number(re + (1 << lane_bits)))
    }
}

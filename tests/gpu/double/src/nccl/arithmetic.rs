//! NCCL's reductions, in the ways that they differ from the host's: not in rank order, rounded after every step, with
//! a minimum that drops NaN, and with an average whose sum wraps.

use half::{bf16, f16};

/// The bytes of an element of an `ncclDataType_t`.
pub fn size(data_type: u32) -> Option<usize> {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(data_type as usize).copied()
}

pub fn reduce(data_type: u32, op: u32, parts: &[Vec<u8>], target: &mut [u8]) {
    macro_rules! fold {
        ($type:ty, $add:expr, $multiply:expr, $divide:expr) => {{
            let combine = [$add, $multiply, <$type>::max, <$type>::min, $add][op as usize];
            for (index, result) in target.as_chunks_mut::<{ size_of::<$type>() }>().0.iter_mut().enumerate() {
                let operands = parts.iter().rev().map(|part| <$type>::from_ne_bytes(part.as_chunks().0[index]));
                let total = operands.reduce(combine).expect("there is a rank");
                *result = if op == 4 { $divide(total) } else { total }.to_ne_bytes();
            }
        }};
        (integer $type:ty) => {
            fold!($type, <$type>::wrapping_add, <$type>::wrapping_mul, |sum: $type| sum / parts.len() as $type)
        };
        (float $type:ty) => {
            fold!($type, std::ops::Add::add, std::ops::Mul::mul, |sum: $type| sum / <$type>::from(parts.len() as u8))
        };
    }
    match data_type {
        0 => fold!(integer i8),
        1 => fold!(integer u8),
        2 => fold!(integer i32),
        3 => fold!(integer u32),
        4 => fold!(integer i64),
        5 => fold!(integer u64),
        6 => fold!(float f16),
        7 => fold!(float f32),
        8 => fold!(float f64),
        _ => fold!(float bf16),
    }
}

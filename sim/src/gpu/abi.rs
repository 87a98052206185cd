//! The kernels' source, and the host's side of their limits and structs. The kernels describe the fields.

use allhands::cudarc::driver::DeviceRepr;
use bytemuck::{Pod, Zeroable};

use crate::plan::{GPU_REGISTER_BITS, GPU_TILE_BYTES};
use crate::precision::{Line, Precision};

/// One module that needs no header and no linking.
pub const SOURCE: &str = concat!(
    include_str!("kernels/common.cu"),
    include_str!("kernels/pass.cu"),
    include_str!("kernels/pauli.cu"),
    include_str!("kernels/sums.cu"),
    include_str!("kernels/moves.cu"),
);

pub const REGISTER_BITS: usize = GPU_REGISTER_BITS as usize;
pub const WARP_BITS: usize = 5;
const MAX_THREAD_BITS: usize = 9;
/// All kernels but `pass` have 2^this threads in a block.
pub const PLAIN_THREAD_BITS: usize = 8;
pub const PLAIN_THREADS: u32 = 1 << PLAIN_THREAD_BITS;
pub const PLAIN_DIGITS: usize = PLAIN_THREAD_BITS + REGISTER_BITS;
pub const MAX_DIGITS: usize = 24;
/// A program travels as a kernel's parameter, which puts it in constant memory and limits it to 32 KiB.
pub const MAX_STEPS: usize = 128;
/// 24 dense gates in `f64`.
pub const NUMBER_BYTES: usize = 9 << 10;
/// A word of shared memory for each step.
pub const SELECTED_BYTES: usize = 4 * MAX_STEPS;
pub const MAX_TERMS: usize = 128;

#[derive(Clone, Copy)]
pub enum Kind {
    Rotate,
    Dense,
    Table,
    Phase,
    Barrier,
    Spill,
    Fill,
    FillMoved,
    Probe,
}

/// The compiler's options.
pub fn options(precision: Precision) -> Vec<String> {
    let values = [
        ("REGISTER_BITS", REGISTER_BITS),
        ("MAX_THREAD_BITS", MAX_THREAD_BITS),
        ("PASS_THREADS", (GPU_TILE_BYTES / precision.amplitude_bytes()) >> REGISTER_BITS),
        ("PLAIN_THREADS", PLAIN_THREADS as usize),
        ("MAX_DIGITS", MAX_DIGITS),
        ("MAX_STEPS", MAX_STEPS),
        ("NUMBER_BYTES", NUMBER_BYTES),
        ("MAX_TERMS", MAX_TERMS),
        ("ROTATE", Kind::Rotate as usize),
        ("DENSE", Kind::Dense as usize),
        ("TABLE", Kind::Table as usize),
        ("PHASE", Kind::Phase as usize),
        ("BARRIER", Kind::Barrier as usize),
        ("SPILL", Kind::Spill as usize),
        ("FILL", Kind::Fill as usize),
        ("FILL_MOVED", Kind::FillMoved as usize),
        ("PROBE", Kind::Probe as usize),
        ("SELECTOR_BYTES", size_of::<Selector>()),
        ("PROGRAM_BYTES", size_of::<Program>()),
        ("TRIP_BYTES", size_of::<Trip>()),
        ("WEIGHING_BYTES", size_of::<Weighing>()),
        ("COPY_BYTES", size_of::<Copying>()),
    ];
    let real = if precision == Precision::F32 { "float" } else { "double" };
    values.iter().map(|(name, value)| format!("-D{name}={value}")).chain([format!("-DREAL={real}")]).collect()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Spread {
    registers: [u64; REGISTER_BITS],
    threads: [u64; MAX_THREAD_BITS],
    absent_registers: u32,
    absent_threads: u32,
}

impl Spread {
    /// From the mask of each digit, or nothing for one that is absent.
    pub fn new(
        registers: impl IntoIterator<Item = Option<u64>>,
        threads: impl IntoIterator<Item = Option<u64>>,
    ) -> Self {
        fn fill(masks: &mut [u64], digits: impl IntoIterator<Item = Option<u64>>) -> u32 {
            digits.into_iter().enumerate().fold(0, |absent, (digit, mask)| {
                masks[digit] = mask.unwrap_or(0);
                absent | u32::from(mask.is_none()) << digit
            })
        }
        let mut spread = Self::zeroed();
        spread.absent_registers = fill(&mut spread.registers, registers);
        spread.absent_threads = fill(&mut spread.threads, threads);
        spread
    }

    /// For a block of [`PLAIN_THREADS`], whose thread digits come first. The digits past `masks` are absent.
    pub fn plain(masks: &[u64]) -> Self {
        let mask = |digit| masks.get(digit).copied();
        Self::new((PLAIN_THREAD_BITS..PLAIN_DIGITS).map(mask), (0..PLAIN_THREAD_BITS).map(mask))
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Map {
    pub threads: u32,
    pub registers: [u32; REGISTER_BITS],
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    pub kind: u32,
    pub place: Map,
    pub entry: Map,
    pub thread_mask: u32,
    pub thread_value: u32,
    pub registers: u32,
    pub counted_threads: u32,
    pub number: u32,
    pub partner: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Selector {
    pub mask: u64,
    pub value: u64,
    pub counted: u64,
    pub keys: u64,
    pub start: u32,
    pub stride: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Program {
    pub numbers: [Line; NUMBER_BYTES / Line::BYTES],
    pub load: Spread,
    pub store: Spread,
    pub image_threads: u32,
    pub selectors: u32,
    pub selected: u32,
    pub step_count: u32,
    pub sum_count: u32,
    zero: [u32; 3],
    pub steps: [Step; MAX_STEPS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Term {
    pub signs: u64,
    pub thread_signs: u32,
    pub register_signs: u32,
    pub partner: u32,
    pub imaginary: u32,
    pub coefficient: f64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Trip {
    pub spread: Spread,
    pub partner_spread: Spread,
    pub outer: u64,
    pub partner_outer: u64,
    pub term_count: u64,
    pub terms: [Term; MAX_TERMS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Weighing {
    pub positions: [u64; MAX_DIGITS],
    pub strides: [u64; MAX_DIGITS],
    pub digit_count: u64,
    pub inner: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Copying {
    pub from: Spread,
    pub to: Spread,
    pub from_blocks: [u64; MAX_DIGITS],
    pub to_blocks: [u64; MAX_DIGITS],
    pub factor: [f64; 2],
}

// SAFETY: these are plain data, laid out as the kernels' structs, which assert their sizes.
unsafe impl DeviceRepr for Program {}
// SAFETY: as above.
unsafe impl DeviceRepr for Trip {}
// SAFETY: as above.
unsafe impl DeviceRepr for Weighing {}
// SAFETY: as above.
unsafe impl DeviceRepr for Copying {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_kernels_compile_for_the_oldest_gpus_and_for_hopper() {
        for (precision, architecture) in [Precision::F32, Precision::F64]
            .into_iter()
            .flat_map(|precision| [(precision, "sm_75"), (precision, "sm_90")])
        {
            let cubin = allhands::gpu::compile(SOURCE, &options(precision), architecture).unwrap();
            assert!(cubin.starts_with(b"\x7fELF"), "{precision} on {architecture}");
        }
    }
}

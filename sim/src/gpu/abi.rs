//! The kernels' source, and the constants and structs that they share with the host, each declared once for both.
//!
//! `kernels/common.cu` defines the words register and digit.

use allhands::cudarc::driver::DeviceRepr;
use bytemuck::{Pod, Zeroable};

use crate::plan::{GPU_REGISTER_BITS, GPU_TILE_BYTES};
use crate::precision::{Line, Precision};
use crate::state::{GPU_SCAN_BITS, GPU_SCAN_TERMS};

pub const REGISTER_BITS: usize = GPU_REGISTER_BITS as usize;
pub const WARP_BITS: usize = 5;
const MAX_THREAD_BITS: usize = 9;
/// A block of any kernel but `pass` holds 2^this amplitudes, in 2^`BLOCK_THREAD_BITS` threads.
pub const BLOCK_DIGITS: usize = GPU_SCAN_BITS;
pub const BLOCK_THREAD_BITS: usize = BLOCK_DIGITS - REGISTER_BITS;
pub const BLOCK_THREADS: u32 = 1 << BLOCK_THREAD_BITS;
const MAX_DIGITS: usize = 24;
/// A program travels as a kernel's parameter, which puts it in constant memory and limits it to 32 KiB.
pub const MAX_INSTRUCTIONS: usize = 128;
/// A program's room for angles and matrices: 24 dense gates in `f64`.
pub const NUMBER_BYTES: usize = 9 << 10;
/// A word of shared memory for each instruction, for the result of its [`Selector`].
pub const SELECTED_BYTES: usize = 4 * MAX_INSTRUCTIONS;

type Numbers = [Line; NUMBER_BYTES / Line::BYTES];

/// The kernels, as one module that needs no header and no linking, and the options to compile it with.
pub fn module(precision: Precision) -> (String, Vec<String>) {
    const KERNELS: &str = concat!(
        include_str!("kernels/common.cu"),
        include_str!("kernels/pass.cu"),
        include_str!("kernels/pauli.cu"),
        include_str!("kernels/sums.cu"),
        include_str!("kernels/copy.cu"),
    );
    macro_rules! define {
        ($($name:ident),*) => { vec![$(format!("-D{}={}", stringify!($name), $name)),*] };
    }
    let mut options = define!(REGISTER_BITS, MAX_THREAD_BITS, BLOCK_THREADS, NUMBER_BYTES, MAX_DIGITS);
    options.push(format!("-DPASS_THREADS={}", (GPU_TILE_BYTES / precision.amplitude_bytes()) >> REGISTER_BITS));
    options.push(format!("-DREAL={}", if precision == Precision::F32 { "float" } else { "double" }));
    (format!("#define SHARED_TYPES {}\n{KERNELS}", shared_types()), options)
}

/// A field's declaration in C++.
macro_rules! cpp_field {
    ($field:ident: [$element:ident; $length:expr]) => {
        format!("{} {}[{}];", stringify!($element), stringify!($field), $length)
    };
    ($field:ident: $type:ident) => {
        format!("{} {};", stringify!($type), stringify!($field))
    };
}

/// Declares types in Rust, and a function `shared_types` that gives the same declarations in C++.
macro_rules! shared_types {
    (
        enum Kind { $($kind:ident),* }
        $($(#[$doc:meta])* struct $name:ident { $($(#[$note:meta])* $field:ident: $type:tt,)* })*
    ) => {
        #[derive(Clone, Copy)]
        pub enum Kind { $($kind),* }
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$note])* pub $field: $type),* }
            // SAFETY: it is plain data without padding, and the kernels declare the same fields and assert its size.
            unsafe impl DeviceRepr for $name {}
        )*
        fn shared_types() -> String {
            let mut text = format!("namespace Kind {{ enum {{ {} }}; }}", [$(stringify!($kind)),*].join(", "));
            $(
                let (name, fields) = (stringify!($name), [$(cpp_field!($field: $type)),*].concat());
                let bytes = size_of::<$name>();
                text += &format!("struct {name} {{ {fields} }}; static_assert(sizeof({name}) == {bytes});");
            )*
            text
        }
    };
}

shared_types! {
    enum Kind { Rotate, Dense, Table, Phase, Barrier, Spill, Fill, FillMoved, Probe }

    /// Where a tile's amplitudes are in memory: what each digit XORs into the index of the first.
    struct TileMasks {
        registers: [u64; REGISTER_BITS],
        threads: [u64; MAX_THREAD_BITS],
        /// An amplitude with a 1 in one of these digits is zero, and has no memory.
        absent_registers: u32,
        absent_threads: u32,
    }

    /// A byte offset for each amplitude of a tile.
    struct OffsetMap {
        /// Where the program's data has an offset for each lane of a warp, and then one for each warp.
        threads: u32,
        registers: [u32; REGISTER_BITS],
    }

    struct Instruction {
        kind: u32,
        /// Where the amplitudes are in shared memory, and where their entries are in a table.
        place: OffsetMap,
        entry: OffsetMap,
        /// It acts in the threads whose number has this value under this mask.
        thread_mask: u32,
        thread_value: u32,
        /// The set of registers that it acts on or, for a gate, of register digits.
        registers: u32,
        /// It acts on the other registers where these digits and the selector's `counted` have an odd number of 1s.
        counted_threads: u32,
        /// The index of its first pair of numbers or, for a probe, of its pair of sums.
        number: u32,
        /// The offset in shared memory from an amplitude of the adjoint state to its partner in the state.
        partner: u32,
    }

    /// How an instruction depends on the positions outside the tile. It skips tiles without `value` under `mask`.
    struct Selector {
        mask: u64,
        value: u64,
        counted: u64,
        /// The values at these positions pick a part of the table, each `stride` bytes long, from `start` on.
        keys: u64,
        start: u32,
        stride: u32,
    }

    struct Program {
        numbers: Numbers,
        load: TileMasks,
        store: TileMasks,
        /// The thread digit that is 1 in the adjoint state, if there is one.
        adjoint_threads: u32,
        /// Where the data has a selector for each instruction, and where in shared memory their results go.
        selectors: u32,
        selected: u32,
        instruction_count: u32,
        sum_count: u32,
        /// Padding, and a zero that the compiler cannot see through.
        zero: [u32; 3],
        instructions: [Instruction; MAX_INSTRUCTIONS],
    }

    /// A Pauli string.
    struct Term {
        /// The positions whose parity in a tile's first index negates the term, and the digits that do so.
        signs: u64,
        thread_signs: u32,
        register_signs: u32,
        /// The offset in shared memory from an amplitude to its partner.
        partner: u32,
        imaginary: u32,
        coefficient: f64,
    }

    struct Scan {
        masks: TileMasks,
        partner_masks: TileMasks,
        /// The tiles, and those of their partners, start at the subsets of these.
        outer: u64,
        partner_outer: u64,
        term_count: u64,
        terms: [Term; GPU_SCAN_TERMS],
    }

    struct Marginals {
        /// For each bit of a thread's number within its condition: its position, and how far apart it puts the sums.
        positions: [u64; MAX_DIGITS],
        strides: [u64; MAX_DIGITS],
        digit_count: u64,
        /// The positions that one thread sums over.
        inner: u64,
    }

    struct Copying {
        from: TileMasks,
        to: TileMasks,
        /// What each bit of a block's number adds to the two indices.
        from_blocks: [u64; MAX_DIGITS],
        to_blocks: [u64; MAX_DIGITS],
        factor: [f64; 2],
    }
}

impl TileMasks {
    /// From the mask of each digit, or nothing for one that is absent.
    pub fn new(registers: impl Iterator<Item = Option<u64>>, threads: impl Iterator<Item = Option<u64>>) -> Self {
        fn fill(masks: &mut [u64], digits: impl Iterator<Item = Option<u64>>) -> u32 {
            digits.enumerate().fold(0, |absent, (digit, mask)| {
                masks[digit] = mask.unwrap_or(0);
                absent | u32::from(mask.is_none()) << digit
            })
        }
        let mut masks = Self::zeroed();
        masks.absent_registers = fill(&mut masks.registers, registers);
        masks.absent_threads = fill(&mut masks.threads, threads);
        masks
    }

    /// For a block of [`BLOCK_THREADS`], whose thread digits come first. The digits past `masks` are absent.
    pub fn of_block(masks: &[u64]) -> Self {
        let mask = |digit| masks.get(digit).copied();
        Self::new((BLOCK_THREAD_BITS..BLOCK_DIGITS).map(mask), (0..BLOCK_THREAD_BITS).map(mask))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_kernels_compile_for_the_oldest_gpus_and_for_hopper() {
        for (source, options) in [Precision::F32, Precision::F64].map(module) {
            for architecture in ["sm_75", "sm_90"] {
                let cubin = allhands::gpu::compile(&source, &options, architecture).unwrap();
                assert!(cubin.starts_with(b"\x7fELF"), "{options:?} on {architecture}");
            }
        }
    }
}

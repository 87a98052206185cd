//! The CPU kernels: one source, generic over precision and vector width, with the instruction set picked at run time.
//!
//! [`Kernels`] hides both choices, so that everything above it deals in bytes and positions. For a pass, `program`
//! computes offsets and tables once, `tile` copies each tile to scratch memory and back, and `sweep` has the loops.

mod moves;
mod prefetch;
mod products;
mod program;
mod sweep;
mod tile;
mod unplanned;
mod vector;

use fearless_simd::{Level, dispatch};

pub(crate) use products::{Operands, ProductLoop};
pub(crate) use program::Program;
pub(crate) use tile::TileJob;

use self::products::{add_products, sum_products};
use self::tile::run_tile;
use self::unplanned::apply_unplanned;
use crate::Device;
use crate::bits::low;
use crate::lower::Op;
use crate::plan::{Geometry, Layout, MAX_REGISTER_BITS};
use crate::precision::{Line, Precision};

/// Calls a kernel with the instruction set and in the precision of `$kernels`.
macro_rules! call {
    ($kernels:ident, $kernel:ident($($argument:expr),*)) => {
        dispatch!($kernels.level, simd => match $kernels.precision {
            Precision::F32 => $kernel::<f32, _>(simd, $($argument),*),
            Precision::F64 => $kernel::<f64, _>(simd, $($argument),*),
        })
    };
}

/// Where the blocks of a state start in this process. Those of other groups are null.
pub(crate) struct Blocks {
    pub starts: Vec<*mut u8>,
    /// The positions below this are within a block.
    pub block_bits: u32,
    pub amplitude_bytes: usize,
}

// SAFETY: this only computes addresses; whoever follows one answers for the access.
unsafe impl Sync for Blocks {}

impl Blocks {
    /// The start of the vector at `index`, whose lane bits are zero.
    #[inline(always)]
    pub fn address(&self, index: u64) -> *mut u8 {
        self.starts[(index >> self.block_bits) as usize]
            .wrapping_add((index & low(self.block_bits)) as usize * self.amplitude_bytes)
    }
}

/// No cache that tiles are meant for is larger.
const MAX_TILE_BYTES: usize = 16 << 20;
/// Shorter runs waste memory bandwidth; longer ones leave a tile less choice of qubits.
const RUN_BYTES: usize = 1 << 10;
/// Large enough that a message runs at full bandwidth, and small enough that both buffers stay in cache.
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    level: Level,
    pub precision: Precision,
    pub lane_bits: u32,
}

impl Kernels {
    /// The kernels for the widest registers that this processor has, up to `max_bits`.
    pub fn new(precision: Precision, max_bits: u32) -> Self {
        let level = Level::new();
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        let level = match max_bits {
            512.. => Some(level),
            256.. => level.as_avx2().map(Level::Avx2),
            _ => level.as_sse4_2().map(Level::Sse4_2),
        }
        .unwrap_or(level);
        #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
        let _ = max_bits;
        let vector_bytes = dispatch!(level, simd => vector_bytes(simd));
        Self { level, precision, lane_bits: (vector_bytes / precision.amplitude_bytes()).ilog2() }
    }

    pub fn vector_bytes(&self) -> usize {
        self.precision.amplitude_bytes() << self.lane_bits
    }

    /// In bits. A vector is two registers.
    pub fn register_width(&self) -> u32 {
        self.vector_bytes() as u32 * 4
    }

    /// The sizes that suit these kernels, on one host.
    pub fn geometry(&self, tile_bytes: usize) -> Geometry {
        let bits = |bytes| self.precision.bits_within(bytes);
        let tile_bits = bits(tile_bytes.min(MAX_TILE_BYTES)).max(self.lane_bits + 4);
        let run_bits = bits(RUN_BYTES).min(tile_bits - 4).max(bits(Line::BYTES));
        Geometry {
            lane_bits: self.lane_bits,
            register_bits: if many_registers(self.vector_bytes()) { MAX_REGISTER_BITS } else { MAX_REGISTER_BITS - 1 },
            run_bits,
            tile_bits,
            global_bits: 0,
            chunk_bits: bits(CHUNK_BYTES),
            device: Device::Cpu,
        }
    }

    /// Runs a pass on one tile, growing `scratch` to hold it. Probes add to `sums`.
    ///
    /// # Safety
    /// The program must be compiled for these kernels and have made `sums`, and the caller must have sole use of the
    /// tile's amplitudes.
    pub unsafe fn run_tile(&self, tile: TileJob, scratch: &mut Vec<Line>, sums: &mut [f64]) {
        let lines = tile.program.scratch_bytes.div_ceil(Line::BYTES);
        scratch.resize(scratch.len().max(lines * tile.states.len()), Line::ZERO);
        let first = scratch.as_mut_ptr();
        let scratches = &[first, first.wrapping_add(lines)].map(<*mut Line>::cast)[..tile.states.len()];
        // SAFETY: there is now a scratch for each state, and the caller promises the rest.
        unsafe { call!(self, run_tile(tile, scratches, sums)) }
    }

    /// Applies `ops` one by one to a whole `state`, and updates its `layout` and `gain`.
    pub fn apply_unplanned(&self, state: &mut [Line], ops: &[Op], layout: &mut Layout, gain: &mut f64) {
        let data = state[..self.precision.lines(1 << layout.width)].as_mut_ptr().cast();
        assert!(ops.iter().all(|op| op.mixes() >> layout.width == 0), "a state is widened before its batch");
        // SAFETY: the state is borrowed, and has been seen to hold the layout and the operations.
        unsafe { call!(self, apply_unplanned(data, ops, layout, gain)) }
    }

    /// Adds `conj(partner) · amplitude`, its real or its imaginary part, to the sum of each amplitude's bin and lane.
    ///
    /// # Safety
    /// The loop must be made for these kernels. Both operands must be readable at all its positions, and nothing may
    /// write them meanwhile. `sums` must have one number per lane for every bin that is reached.
    pub unsafe fn sum_products(&self, products: &ProductLoop, operands: Operands, sums: &mut [f64]) {
        // SAFETY: the caller's promise is passed on.
        unsafe { call!(self, sum_products(products, operands, sums)) }
    }

    /// Adds to each amplitude at `target` its partner, times the factor of its bin and lane.
    ///
    /// # Safety
    /// As for [`Self::sum_products`], with a vector of `factors` for every bin. The caller must have sole use of
    /// `target` at all the loop's positions.
    pub unsafe fn add_products(&self, products: &ProductLoop, operands: Operands, factors: &[Line], target: *mut u8) {
        // SAFETY: the caller's promise is passed on.
        unsafe { call!(self, add_products(products, operands, factors, target)) }
    }
}

fn vector_bytes<S: fearless_simd::Simd>(_: S) -> usize {
    vector::Vector::<f32, S>::BYTES
}

/// Whether the instruction set with vectors of this size has 32 registers and not 16.
const fn many_registers(vector_bytes: usize) -> bool {
    vector_bytes == 128 || cfg!(target_arch = "aarch64")
}

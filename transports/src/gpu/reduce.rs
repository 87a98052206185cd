//! The reduction kernels of reduce.cu. Each element type is compiled when it is first used.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, CudaFunction, CudaModule, DeviceRepr, LaunchConfig, PushKernelArg};

use super::{Queue, Region, load_kernels};
use crate::{Fault, lock};

const THREADS: usize = 256;
/// Many times what any GPU runs at once, so that the last wave costs little. Larger arrays take several strides.
const MAX_BLOCKS: usize = 1 << 16;
/// The bytes of the widest load.
const WORD: usize = 16;

/// An element type that kernels can reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    /// A signed integer of so many bits.
    Signed(usize),
    /// An unsigned integer of so many bits.
    Unsigned(usize),
    /// A float of 16, 32 or 64 bits.
    Float(usize),
    /// The upper half of a float of 32 bits.
    Bf16,
    /// Two floats of 32 or 64 bits each.
    Complex(usize),
}

impl Number {
    /// The bytes of an element.
    pub fn size(self) -> usize {
        match self {
            Self::Signed(bits) | Self::Unsigned(bits) | Self::Float(bits) => bits / 8,
            Self::Bf16 => 2,
            Self::Complex(bits) => bits / 4,
        }
    }

    /// The source of its kernels, and the options to compile that with.
    fn program(self) -> (&'static str, Vec<String>) {
        let integer = |sign: char, bits: usize| {
            let wide = if bits < 32 { 32 } else { (2 * bits).min(128) };
            format!("--device-int128 -DINTEGER={sign}{bits} -DWRAPPING=u{} -DWIDE={sign}{wide}", bits.max(32))
        };
        let float = |bits| if bits == 32 { "float" } else { "double" };
        let own = match self {
            Self::Signed(bits) => integer('i', bits),
            Self::Unsigned(bits) => integer('u', bits),
            Self::Float(16) => "-DF16".into(),
            Self::Float(bits) => format!("-DFLOAT={}", float(bits)),
            Self::Bf16 => "-DBF16".into(),
            Self::Complex(bits) => format!("-DCOMPLEX={}", float(bits)),
        };
        // A fused multiply-add would round a complex product otherwise than the host does.
        let all = format!("--std=c++17 --fmad=false -DTHREADS={THREADS} -DMAX_SOURCES={} {own}", Kernel::MAX_SOURCES);
        (include_str!("reduce.cu"), all.split(' ').map(String::from).collect())
    }
}

/// A built-in reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// What it combines.
    pub number: Number,
    /// The name of one of the reductions at the end of reduce.cu, such as `sum`.
    pub op: &'static str,
}

/// As in reduce.cu.
#[repr(C)]
struct Operands {
    target: u64,
    count: u64,
    source_count: u32,
    is_aligned: u32,
    sources: [u64; Kernel::MAX_SOURCES],
}

// SAFETY: it is plain data with the layout of the kernels' parameter.
unsafe impl DeviceRepr for Operands {}

/// The kernel of one reduction on one GPU.
pub struct Kernel {
    function: CudaFunction,
    unit: usize,
}

impl Kernel {
    /// The most arrays that it combines. Their pointers are its parameter.
    pub const MAX_SOURCES: usize = 128;

    /// Loads it, unless that has been done.
    pub fn new(context: &Arc<CudaContext>, arithmetic: Arithmetic) -> Result<Self, Fault> {
        static MODULES: Mutex<Vec<(usize, Number, Arc<CudaModule>)>> = Mutex::new(Vec::new());
        let (key, number) = (context.cu_ctx() as usize, arithmetic.number);
        let known =
            lock(&MODULES).iter().find(|known| (known.0, known.1) == (key, number)).map(|known| known.2.clone());
        let module = match known {
            Some(module) => module,
            // Loading may wait for the GPU, and so for other ranks, which must not be kept waiting for the lock.
            None => {
                let (source, options) = number.program();
                let module = load_kernels(context, source, &options)?;
                lock(&MODULES).push((key, number, module.clone()));
                module
            }
        };
        context.bind_to_thread()?;
        Ok(Self { function: module.load_function(&format!("reduce_{}", arithmetic.op))?, unit: number.size() })
    }

    /// Enqueues `target = sources[0] ∘ sources[1] ∘ …`. A source is the target or does not overlap it.
    pub fn launch(&self, queue: &Queue, target: Region<'_>, sources: &[Region<'_>]) -> Result<(), Fault> {
        if target.is_empty() {
            return Ok(());
        }
        assert!((1..=Self::MAX_SOURCES).contains(&sources.len()) && sources.iter().all(|s| s.len() == target.len()));
        let is_aligned = sources.iter().chain([&target]).all(|region| region.address.is_multiple_of(WORD as u64));
        let operands = Operands {
            target: target.address,
            count: (target.len() / self.unit) as u64,
            source_count: sources.len() as u32,
            is_aligned: is_aligned.into(),
            sources: std::array::from_fn(|index| sources.get(index).map_or(0, |source| source.address)),
        };
        let blocks = target.len().div_ceil(THREADS * if is_aligned { WORD } else { self.unit }).min(MAX_BLOCKS);
        let config =
            LaunchConfig { grid_dim: (blocks as u32, 1, 1), block_dim: (THREADS as u32, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the parameter is the kernel's, and all regions hold `count` elements.
        unsafe { queue.0.launch_builder(&self.function).arg(&operands).launch(config) }?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Number::*;

    #[test]
    #[ignore = "it needs NVIDIA's NVRTC"]
    fn every_kernel_compiles_with_the_real_nvrtc() {
        let integers = [8, 16, 32, 64, 128].into_iter().flat_map(|bits| [Signed(bits), Unsigned(bits)]);
        let all = integers.chain([Float(16), Float(32), Float(64), Bf16, Complex(32), Complex(64)]);
        // The second is the oldest that NVRTC 13 has.
        for (number, architecture) in all.map(|number| (number, "sm_90")).chain([(Float(16), "sm_75")]) {
            let (source, options) = number.program();
            let cubin = crate::gpu::compile(source, &options, architecture).unwrap();
            assert!(
                cubin.starts_with(b"\x7fELF") && cubin.windows(11).any(|name| name == b"reduce_sum\0"),
                "{number:?}"
            );
        }
    }
}

//! A rank's GPU, with the kernels loaded.

use std::sync::{Arc, OnceLock};

use allhands::Communicator;
use allhands::cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use allhands::cudarc::driver::{CudaContext, CudaFunction};

use super::abi::{self, SELECTED_BYTES};
use crate::agree::all_succeed;
use crate::plan::GPU_TILE_BYTES;
use crate::{Error, Precision};

/// What the driver keeps for itself of the shared memory, for each block.
const RESERVED_BYTES: usize = 1 << 10;

pub(crate) struct Card {
    pub(super) context: Arc<CudaContext>,
    /// How many blocks of a kernel that works on tiles run at once.
    pub(super) resident_blocks: u64,
    /// The largest tile of which two fit a multiprocessor.
    pub tile_bytes: usize,
    pub(super) pass: CudaFunction,
    pub(super) sum_terms: CudaFunction,
    pub(super) apply_terms: CudaFunction,
    pub(super) probabilities: CudaFunction,
    pub(super) sum_rows: CudaFunction,
    pub(super) copy: CudaFunction,
    pub(super) read_amplitudes: CudaFunction,
}

/// A rank's card for each precision, which lasts from one run to the next.
#[derive(Default)]
pub(crate) struct Cards([OnceLock<allhands::Result<Arc<Card>>>; 2]);

impl Cards {
    /// Loads the kernels on first use. It is collective, and fails on all ranks if it fails on one.
    pub fn open(&self, comm: &Communicator, precision: Precision) -> Result<Arc<Card>, Error> {
        let load = || Card::load(allhands::gpu::context(comm)?, precision).map(Arc::new);
        let card = self.0[precision as usize].get_or_init(load).clone();
        all_succeed(comm, card.map_err(|error| Error::NoGpu(error.to_string())))
    }
}

impl Card {
    fn load(context: Arc<CudaContext>, precision: Precision) -> allhands::Result<Self> {
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let shared = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?;
        let tile_bytes = GPU_TILE_BYTES.min(1 << (shared as usize / 2 - RESERVED_BYTES - SELECTED_BYTES).ilog2());
        let (source, options) = abi::module(precision);
        let module = allhands::gpu::load_kernels(&context, &source, &options)?;
        let with_shared_memory = |name, bytes: usize| {
            let function = module.load_function(name)?;
            function
                .set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as i32)?;
            Ok::<_, allhands::Error>(function)
        };
        let scan_bytes = precision.amplitude_bytes() << abi::BLOCK_DIGITS;
        Ok(Self {
            pass: with_shared_memory("pass", tile_bytes + SELECTED_BYTES)?,
            sum_terms: with_shared_memory("sum_terms", scan_bytes)?,
            apply_terms: with_shared_memory("apply_terms", scan_bytes)?,
            probabilities: module.load_function("probabilities")?,
            sum_rows: module.load_function("sum_rows")?,
            copy: module.load_function("copy")?,
            read_amplitudes: module.load_function("read_amplitudes")?,
            resident_blocks: 2 * multiprocessors as u64,
            context,
            tile_bytes,
        })
    }

    /// This rank's share of the free memory, once the ranks are connected. It is collective.
    pub fn available(&self, comm: &Communicator) -> Result<u64, Error> {
        if comm.size() > 1 {
            allhands::gpu::connect(comm)?;
        }
        let sharers = allhands::gpu::ranks_sharing(comm)?;
        all_succeed(comm, self.context.mem_get_info().map(|(free, _)| (free / sharers) as u64).map_err(Error::from))
    }
}

//! Device memory. CUDA's libraries are loaded when they are first needed, and a missing one is an error.
//!
//! A call borrows its buffers [on one stream](on_stream), and works on [`Region`]s of them through a [`Queue`]. Data
//! leaves the GPU through [`nccl`], through an [`Arena`] that peers have imported, or through [`Pinned`] memory.
//! Nothing here waits for a GPU: callers poll, so that they can keep a deadline.

mod arena;
mod compiler;
mod library;
pub mod nccl;
mod pinned;
mod queue;
mod reduce;

use std::sync::{Arc, OnceLock};

pub use arena::{Arena, Export, Import};
pub use compiler::{compile, compiler_version, load_kernels};
pub use cudarc;
use cudarc::driver::{CudaContext, DriverError, result, sys};
pub use pinned::Pinned;
pub use queue::{Queue, Region, View, on_stream};
pub use reduce::{Arithmetic, Kernel, Number};

use crate::{Fault, Worker};

/// The oldest version of the driver and of NVRTC. Kernel parameters of more than 4 KiB came with it.
const OLDEST_CUDA: (i32, i32) = (12, 1);

impl From<DriverError> for Fault {
    fn from(error: DriverError) -> Self {
        let text = error.error_string().map_or("no description".into(), |text| text.to_string_lossy());
        Self::System(format!("the CUDA driver reports {:?} ({text})", error.0))
    }
}

/// How many GPUs this process sees. It is at least 1.
pub fn device_count() -> Result<usize, Fault> {
    static COUNT: OnceLock<Result<usize, Fault>> = OnceLock::new();
    let count = || {
        let absent = |reason: &dyn std::fmt::Display| Fault::system("no GPU can be used", reason);
        // SAFETY: loading the driver runs only its own initialisers. Without this probe, cudarc panics.
        if !unsafe { sys::is_culib_present() } {
            return Err(absent(&"the NVIDIA driver (libcuda.so.1) was not found"));
        }
        let count = CudaContext::device_count().map_err(|error| absent(&Fault::from(error)))?;
        let (major, minor) = driver_version().map(|version| (version / 1000, version % 1000 / 10))?;
        match count {
            _ if (major, minor) < OLDEST_CUDA => Err(absent(&format!(
                "the NVIDIA driver is for CUDA {major}.{minor}, but 12.1 is needed; install driver 530 or later"
            ))),
            ..=0 => Err(absent(&"the NVIDIA driver sees no device")),
            _ => Ok(count as usize),
        }
    };
    COUNT.get_or_init(count).clone()
}

/// The newest CUDA that the driver supports, such as 13000. The driver must have been [found](device_count).
pub fn driver_version() -> Result<i32, Fault> {
    let mut version = 0;
    // SAFETY: the pointer is valid.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

/// The primary context of the GPU that falls to the `local_rank`th rank of this machine.
pub fn open(local_rank: usize) -> Result<Arc<CudaContext>, Fault> {
    Ok(CudaContext::new(local_rank % device_count()?)?)
}

/// Starts a thread with the GPU of `context` current, so that its caller can keep a deadline on calls that may hang.
pub fn start_worker(name: &str, context: &Arc<CudaContext>) -> Result<Worker, Fault> {
    let worker = Worker::spawn(std::thread::Builder::new().name(name.into())).map_err(Fault::no_thread)?;
    let context = context.clone();
    // SAFETY: the context lives. cudarc's own way would take an error that it keeps for the program.
    worker.run(move || _ = unsafe { result::ctx::set_current(context.cu_ctx()) });
    Ok(worker)
}

/// What tells the GPU of `context` from all others, whichever of them a process is allowed to see.
pub fn identity(context: &CudaContext) -> Result<[u8; 16], Fault> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the pointer is valid. The first version of the call gives all MIG instances of a GPU the same answer.
    unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, context.cu_device()) }.result()?;
    Ok(bytemuck::cast(uuid.bytes))
}

/// Lets the GPUs `peers` of this process use the stream-ordered memory of `context`, old and new, if they can reach it.
///
/// Within a process NCCL reads and writes a peer's buffer directly, and enabling peer access does not cover a pool.
pub fn open_pool_to(context: &CudaContext, peers: &[sys::CUdevice]) -> Result<(), Fault> {
    let own = context.cu_device();
    for &peer in peers.iter().filter(|&&peer| peer != own && context.has_async_alloc()) {
        let device = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, peer];
        // SAFETY: a location is a type and a number. How cudarc names the number depends on its features.
        let location = unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(device) };
        let access =
            sys::CUmemAccessDesc { location, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        let (mut can_reach, mut pool) = (0, std::ptr::null_mut());
        // SAFETY: the pointers are valid, and there is one description.
        unsafe {
            sys::cuDeviceCanAccessPeer(&mut can_reach, peer, own).result()?;
            if can_reach != 0 {
                sys::cuDeviceGetMemPool(&mut pool, own).result()?;
                sys::cuMemPoolSetAccess(pool, &access, 1).result()?;
            }
        }
    }
    Ok(())
}

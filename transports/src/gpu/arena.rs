//! The library's own device memory, which peers on the host can map through CUDA IPC.
//!
//! A program's buffers come from the stream-ordered pool, which IPC cannot export, so data passes through here.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};

use super::{Queue, Region};
use crate::{Fault, lock};

/// Arenas that no communicator uses. None is ever freed: that is undefined while a peer has it mapped, and a peer that
/// has stalled or died never says that it has let go.
static SPARE: Mutex<Vec<(u64, Arc<CudaEvent>)>> = Mutex::new(Vec::new());

/// One communicator's device memory. Its uses are ordered, whichever streams they are on.
pub struct Arena {
    address: u64,
    /// It completes with the last use.
    used: Arc<CudaEvent>,
    last_stream: Option<Arc<CudaStream>>,
}

/// What a peer needs to map an [`Arena`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Export {
    handle: [u8; 64],
    /// These two serve within the process, where a handle cannot be opened.
    address: u64,
    context: u64,
}

impl Arena {
    /// Its bytes. A copy of half of them takes about as long as the waits around it.
    pub const LEN: usize = 32 << 20;

    /// An arena on the GPU of `context`.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Fault> {
        context.bind_to_thread()?;
        let spare = lock(&SPARE).extract_if(.., |(_, used)| used.context() == context && used.is_complete()).next();
        let (address, used) = match spare {
            Some(spare) => spare,
            // SAFETY: the context is current.
            None => (unsafe { result::malloc_sync(Self::LEN) }?, Arc::new(context.new_event(None)?)),
        };
        Ok(Self { address, used, last_stream: None })
    }

    /// Runs `body`, whose work on `queue` comes after that of the last use.
    pub fn with<R>(&mut self, queue: &Queue, body: impl FnOnce(Region<'_>) -> R) -> Result<R, Fault> {
        if self.last_stream.as_ref() != Some(&queue.0) {
            queue.0.wait(&self.used)?;
            self.last_stream = Some(queue.0.clone());
        }
        let outcome = body(Region::new(self.address, Self::LEN));
        // Whoever watches an earlier use must be able to see it end.
        if Arc::strong_count(&self.used) > 1 {
            self.used = Arc::new(queue.context().new_event(None)?);
        }
        self.used.record(&queue.0)?;
        Ok(outcome)
    }

    /// An event that completes with the uses so far.
    pub fn uses(&self) -> Arc<CudaEvent> {
        self.used.clone()
    }

    /// Describes it for peers, which are threads of this process or else other processes.
    pub fn export(&self, to_threads: bool) -> Result<Export, Fault> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        if !to_threads {
            // SAFETY: the address is that of a whole allocation.
            unsafe { sys::cuIpcGetMemHandle(&mut handle, self.address) }.result()?;
        }
        let context = self.used.context().cu_ctx() as u64;
        Ok(Export { handle: bytemuck::cast(handle.reserved), address: self.address, context })
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        lock(&SPARE).push((self.address, self.used.clone()));
    }
}

/// A rank's arena, as this rank sees it.
pub struct Import {
    address: u64,
    /// The context in which a handle was opened, if one was.
    opened_in: Option<Arc<CudaContext>>,
}

impl Import {
    /// Maps the arena of `export` into `context`. It fails if the two GPUs cannot reach each other.
    ///
    /// # Safety
    /// `export` came from [`Arena::export`], in this process if and only if `is_of_this_process`.
    pub unsafe fn new(context: &Arc<CudaContext>, export: Export, is_of_this_process: bool) -> Result<Self, Fault> {
        context.bind_to_thread()?;
        if is_of_this_process {
            if export.context != context.cu_ctx() as u64 {
                // SAFETY: the context lives, since its arena is never freed.
                match unsafe { sys::cuCtxEnablePeerAccess(export.context as sys::CUcontext, 0) } {
                    sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
                    other => other.result()?,
                }
            }
            return Ok(Self { address: export.address, opened_in: None });
        }
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(export.handle) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the handle is another process's.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result()?;
        Ok(Self { address, opened_in: Some(context.clone()) })
    }

    /// Its memory. Work on it must have ended before the import is dropped.
    pub fn region(&self) -> Region<'_> {
        Region::new(self.address, Arena::LEN)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.opened_in.as_ref().is_some_and(|context| context.bind_to_thread().is_ok()) {
            // SAFETY: it was opened in this context, and is not used again.
            unsafe { sys::cuIpcCloseMemHandle(self.address) };
        }
    }
}

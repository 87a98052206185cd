//! Streams, the memory that is ordered on them, and launches.

use std::cell::RefCell;
use std::sync::Arc;

use allhands::cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
};
use bytemuck::Pod;

use super::abi::BLOCK_THREADS;
use crate::Error;

/// Memory on the GPU. It is freed in the order of the queue that made it; another that uses it must be joined first.
pub(crate) struct Buffer {
    pub(super) bytes: CudaSlice<u8>,
    pub(super) address: u64,
}

/// How a kernel is launched.
pub(super) struct Grid {
    pub blocks: u64,
    pub threads: u32,
    pub shared_bytes: usize,
}

impl Grid {
    /// At least `threads` threads.
    pub fn covering(threads: u64) -> Self {
        Self { blocks: threads.div_ceil(BLOCK_THREADS.into()), threads: BLOCK_THREADS, shared_bytes: 0 }
    }
}

/// The host waits for the queue when the copies that it has kept reach this size.
const KEPT_BYTES: usize = 16 << 20;

/// A CUDA stream. Work is done in the order in which it is queued, while the host goes on.
pub(super) struct Queue {
    pub stream: Arc<CudaStream>,
    /// The sources of the copies that may still be queued, which the driver may read as late as that, and their total
    /// size.
    kept: RefCell<(Vec<Box<[u8]>>, usize)>,
}

impl Queue {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { stream, kept: RefCell::default() }
    }

    /// Waits for all that is queued. A queue that was written through must do so before it is dropped.
    pub fn wait(&self) -> Result<(), DriverError> {
        self.stream.synchronize().map(|()| drop(self.kept.take()))
    }

    /// Memory with arbitrary contents.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        // SAFETY: any bytes are valid, and the kernels use none that was not written.
        let bytes = unsafe { self.stream.alloc(bytes.max(1)) }?;
        let address = bytes.device_ptr(&self.stream).0;
        Ok(Buffer { bytes, address })
    }

    pub fn zeros(&self, bytes: usize) -> Result<Buffer, Error> {
        let mut buffer = self.allocate(bytes)?;
        self.stream.memset_zeros(&mut buffer.bytes)?;
        Ok(buffer)
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer, Error> {
        let mut buffer = self.allocate(size_of_val(values))?;
        self.write(values, &mut buffer, 0)?;
        Ok(buffer)
    }

    /// Copies `values` to `offset` bytes into `buffer`.
    pub fn write<T: Pod>(&self, values: &[T], buffer: &mut Buffer, offset: usize) -> Result<(), Error> {
        if self.kept.borrow().1 >= KEPT_BYTES {
            self.wait()?;
        }
        let (sources, bytes) = &mut *self.kept.borrow_mut();
        let source = sources.push_mut(bytemuck::cast_slice(values).into());
        *bytes += source.len();
        Ok(self.stream.memcpy_htod(&source[..], &mut buffer.bytes.slice_mut(offset..))?)
    }

    /// Waits for the queue, and fills `values` from the start of `buffer`.
    pub fn read<T: Pod>(&self, buffer: &Buffer, values: &mut [T]) -> Result<(), Error> {
        self.stream
            .memcpy_dtoh(&buffer.bytes.slice(..size_of_val(values)), bytemuck::cast_slice_mut::<_, u8>(values))?;
        Ok(self.wait()?)
    }

    /// Launches a kernel whose parameters are `first` and then addresses, masks and counts.
    ///
    /// # Safety
    /// The kernel must have those parameters. All that it reaches through them must be inside buffers that outlive the
    /// launch in this queue's order, and that no other queue writes meanwhile, or reads if the kernel writes them.
    pub unsafe fn launch(
        &self,
        kernel: &CudaFunction,
        grid: Grid,
        first: &impl DeviceRepr,
        rest: &[u64],
    ) -> Result<(), Error> {
        let blocks = u32::try_from(grid.blocks).expect("no GPU holds 2^32 blocks' worth of amplitudes");
        let config = LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (grid.threads, 1, 1),
            shared_mem_bytes: grid.shared_bytes as u32,
        };
        let mut launch = self.stream.launch_builder(kernel);
        launch.arg(first);
        for word in rest {
            launch.arg(word);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { launch.launch(config) }?;
        Ok(())
    }
}

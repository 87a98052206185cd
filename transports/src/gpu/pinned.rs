//! Page-locked host memory, which a GPU copies to and from while the host goes on.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaEvent, result, sys};

use super::{Queue, Region};
use crate::{Fault, lock};

/// Smaller blocks would save little, and be of many sizes.
const SMALLEST: usize = 64 << 10;

/// Blocks that no call uses. They are kept, since pinning takes milliseconds and freeing waits for the whole GPU.
static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());

#[derive(Clone)]
struct Block {
    address: usize,
    len: usize,
    /// It completes with the last copy to or from the block.
    copied: Arc<CudaEvent>,
}

/// A block of pinned memory, for copies on one queue.
pub struct Pinned<'a> {
    block: Block,
    queue: &'a Queue,
}

impl<'a> Pinned<'a> {
    /// A block of at least `len` bytes.
    pub fn new(queue: &'a Queue, len: usize) -> Result<Self, Fault> {
        let (len, context) = (len.max(SMALLEST).next_power_of_two(), queue.context());
        let fits =
            |block: &mut Block| block.len == len && block.copied.context() == context && block.copied.is_complete();
        if let Some(block) = lock(&SPARE).extract_if(.., fits).next() {
            return Ok(Self { block, queue });
        }
        let copied = Arc::new(context.new_event(None)?);
        // SAFETY: the context is current, and the block is this long. Without flags it is not write-combined, which
        // would be slow to read.
        let address = unsafe { result::malloc_host(len, 0).inspect(|start| start.cast::<u8>().write_bytes(0, len)) }?;
        Ok(Self { block: Block { address: address as usize, len, copied }, queue })
    }

    fn at(&self, offset: usize, len: usize) -> *mut std::ffi::c_void {
        assert!(offset + len <= self.block.len);
        (self.block.address + offset) as *mut _
    }

    /// Enqueues a copy of `source` to `offset`.
    pub fn download(&mut self, offset: usize, source: Region<'_>) -> Result<(), Fault> {
        let (target, stream) = (self.at(offset, source.len()), &self.queue.0);
        if !source.is_empty() {
            // SAFETY: both sides are this long, and `bytes` waits for the event before it lends the block.
            unsafe { sys::cuMemcpyDtoHAsync_v2(target, source.address, source.len(), stream.cu_stream()) }.result()?;
            self.block.copied.record(stream)?;
        }
        Ok(())
    }

    /// Enqueues a copy from `offset` to `target`.
    pub fn upload(&mut self, offset: usize, target: Region<'_>) -> Result<(), Fault> {
        let (source, stream) = (self.at(offset, target.len()), &self.queue.0);
        if !target.is_empty() {
            // SAFETY: as for a download.
            unsafe { sys::cuMemcpyHtoDAsync_v2(target.address, source, target.len(), stream.cu_stream()) }.result()?;
            self.block.copied.record(stream)?;
        }
        Ok(())
    }

    /// An event that completes with its copies.
    pub fn copies(&self) -> &CudaEvent {
        &self.block.copied
    }

    /// Its first `len` bytes. It blocks unless its [copies](Self::copies) have ended.
    pub fn bytes(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        self.block.copied.synchronize()?;
        // SAFETY: the bytes are initialised, no copy is under way, and none can start while they are borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.at(0, len).cast(), len) })
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        lock(&SPARE).push(self.block.clone());
    }
}

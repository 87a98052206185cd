//! The stream that a call runs on, and the device memory that it may touch.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaEvent, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, result,
};

use crate::{Fault, Span};

/// The handle that stands for each thread's own default stream.
const PER_THREAD_STREAM: usize = 2;

/// A program's device buffer.
#[derive(Debug)]
pub enum View<'a> {
    /// One that is only read.
    Input(CudaView<'a, u8>),
    /// One that may be written.
    Output(CudaViewMut<'a, u8>),
}

impl View<'_> {
    /// The same buffer, borrowed for one call.
    pub fn reborrow(&mut self) -> View<'_> {
        match self {
            Self::Input(view) => View::Input(view.slice(..)),
            Self::Output(view) => View::Output(view.slice_mut(..)),
        }
    }

    /// The stream that its memory was allocated on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        match self {
            Self::Input(view) => view.stream(),
            Self::Output(view) => view.stream(),
        }
    }
}

/// Device memory that stays allocated for all work that is enqueued while `'a` lasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region<'a> {
    pub(super) address: u64,
    len: usize,
    memory: PhantomData<&'a ()>,
}

impl Region<'_> {
    pub(super) fn new(address: u64, len: usize) -> Self {
        Self { address, len, memory: PhantomData }
    }

    /// Its bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A part of it. A mistake in an algorithm is a panic here, and never a stray access.
    #[must_use]
    pub fn slice(self, span: Span) -> Self {
        assert!(span.is_empty() || span.end <= self.len);
        Self::new(self.address + span.start as u64, span.len())
    }

    /// The `index`th piece of `step` bytes, which is shorter at the end and empty beyond it.
    #[must_use]
    pub fn piece(self, index: usize, step: usize) -> Self {
        self.slice(self.len.min(index * step)..self.len.min((index + 1) * step))
    }
}

/// The stream of a call. Its context is current.
pub struct Queue(pub(super) Arc<CudaStream>);

impl Queue {
    /// The stream's context.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.context()
    }

    /// An event that completes with the work that has been enqueued so far.
    pub fn mark(&self) -> Result<CudaEvent, Fault> {
        Ok(self.0.record_event(None)?)
    }

    /// Enqueues a copy between regions of one length, which are the same or do not overlap.
    pub fn copy(&self, target: Region<'_>, source: Region<'_>) -> Result<(), Fault> {
        assert_eq!(target.len, source.len);
        if target.len > 0 && target.address != source.address {
            // SAFETY: both regions are allocated, and this long.
            unsafe { result::memcpy_dtod_async(target.address, source.address, source.len, self.0.cu_stream()) }?;
        }
        Ok(())
    }
}

/// Runs `body` on the stream of the first output, or else of the first input, with a region for each of `views`.
///
/// What it enqueues comes after the earlier work on every view's stream, and before the later. Where cudarc tracks the
/// use of buffers with events, the work counts as such a use.
///
/// # Panics
/// If there is no view.
pub fn on_stream<R>(views: &mut [View<'_>], body: impl FnOnce(&Queue, &[Region<'_>]) -> R) -> Result<R, Fault> {
    let first = views.iter().find(|view| matches!(view, View::Output(_))).unwrap_or(&views[0]).stream();
    // NCCL launches from a thread of its own, to which that handle would mean another stream.
    let is_per_thread = first.cu_stream() as usize == PER_THREAD_STREAM;
    let queue = Queue(if is_per_thread { first.context().default_stream() } else { first.clone() });
    let mut others: Vec<Arc<CudaStream>> = Vec::new();
    for stream in views.iter().map(View::stream) {
        if *stream != queue.0 && !others.contains(stream) {
            queue.0.join(stream)?;
            others.push(stream.clone());
        }
    }
    queue.context().bind_to_thread()?;
    let (mut regions, mut uses) = (Vec::with_capacity(views.len()), Vec::with_capacity(views.len()));
    for view in views {
        let (len, (address, usage)) = match view {
            View::Input(view) => (view.len(), view.device_ptr(&queue.0)),
            View::Output(view) => (view.len(), view.device_ptr_mut(&queue.0)),
        };
        regions.push(Region::new(address, len));
        uses.push(usage);
    }
    let outcome = body(&queue, &regions);
    drop(uses);
    others.iter().try_for_each(|other| other.join(&queue.0))?;
    // cudarc keeps the errors of its own waits and records for the next to ask.
    queue.context().check_err()?;
    Ok(outcome)
}

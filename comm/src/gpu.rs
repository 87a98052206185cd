//! GPUs: picking one, waiting for it, and compiling kernels for it.
//!
//! **Nothing here has run on a GPU.** It has been tested against a double of CUDA and NCCL.
//!
//! The collectives, the point-to-point calls and [`reduce_local`](crate::reduce_local) take cudarc's slices and views
//! as they take host buffers. Ranks agree on the host first, and then the work goes on a stream: that of the receive
//! buffer, or without one that of the send buffer. It comes after what was enqueued earlier on the stream of every
//! buffer of the call, and before what is enqueued there later, whether or not cudarc tracks events.
//!
//! ```no_run
//! use allhands::{Op, gpu};
//!
//! let comm = allhands::init()?;
//! let stream = gpu::context(&comm)?.new_stream()?;
//! let mut data = stream.clone_htod(&[1.0f32; 1024])?;
//! comm.all_reduce_in_place(&mut data, Op::Sum)?;
//! gpu::wait(&comm, &stream)?;
//! let sums = stream.clone_dtoh(&data)?;
//! stream.synchronize()?;
//! assert_eq!(sums[0], comm.size() as f32);
//! # Ok::<(), allhands::Error>(())
//! ```

use std::mem::ManuallyDrop;
use std::sync::Arc;

use allhands_transports::{DeviceView, gpu};
use bytemuck::Pod;

use crate::algorithms::Work;
use crate::base::{DataType, Input, Output, RawBuffer};
use crate::call::Signature;
use crate::cudarc::driver::{CudaContext, CudaModule, CudaSlice, CudaStream, CudaView, CudaViewMut};
use crate::device::cuda::refused;
use crate::typed::buffer::{Readable, Writable};
use crate::{Buffer, BufferMut, Call, Communicator, Error, Operation, Path, Result};

/// This rank's GPU, made current on the calling thread. The ranks of a machine take the GPUs that they see in turn.
///
/// It is a local call, and gives the same context for all communicators of a rank. Without a driver or a GPU it is an
/// [`Error::Gpu`].
pub fn context(comm: &Communicator) -> Result<Arc<CudaContext>> {
    comm.device().context()
}

/// How many ranks of `comm`, this one included, have this rank's GPU as their [`context`].
///
/// It is collective, since ranks may see different GPUs. If one rank has no GPU, all get an error that says why.
#[track_caller]
pub fn ranks_sharing(comm: &Communicator) -> Result<usize> {
    let own = context(comm).and_then(|context| gpu::identity(&context).map_err(refused));
    let signature = Signature::NONE.with_form("gpu::ranks_sharing");
    let all = comm.begin_call(Operation::Agree)?.gather(signature, own.map_err(|error| error.to_string()))?;
    Ok(all.iter().filter(|&&other| other == all[comm.rank()]).count())
}

/// Sets up NCCL or CUDA IPC for `comm`, unless that has been done. It is collective.
///
/// The first collective on device buffers does so too. Point-to-point calls cannot, and go through pinned host memory
/// until then.
#[track_caller]
pub fn connect(comm: &Communicator) -> Result<()> {
    let mut guard = comm.begin_call(Operation::Connect)?;
    guard.run(Signature::NONE, Ok(Work::nothing()))?;
    comm.device().connect(&mut guard).map(drop)
}

/// The path that `operation` takes when a rank's largest device buffer has `bytes`, once `comm` is [connected](connect).
///
/// A reduction that no kernel has, such as a closure, goes through pinned host memory whatever this says.
pub fn path(comm: &Communicator, operation: Operation, bytes: usize) -> Option<Path> {
    comm.device().path(operation, bytes)
}

/// Waits for the work on `stream`, and tells whether the calls of `comm` among it succeeded.
///
/// Use it instead of `stream.synchronize()`, which also returns after a peer has died or the timeout has passed, but
/// does not say so. It is a local call.
#[track_caller]
pub fn wait(comm: &Communicator, stream: &CudaStream) -> Result<()> {
    let (tracer, call) = (&comm.group().tracer, Call::new(Operation::Wait));
    let _probe = tracer.probe(call);
    tracer.note_whole(None, 0, || "for a stream".into());
    comm.device().await_stream(call, stream)
}

/// Compiles the CUDA C++ in `source` with NVRTC for the GPU of `context`, and loads it.
///
/// The result is kept, in this process and under `allhands/kernels` in the user's cache directory, by source, options,
/// architecture and version of NVRTC. Files that the source includes are no part of that key.
pub fn load_kernels(context: &Arc<CudaContext>, source: &str, options: &[String]) -> Result<Arc<CudaModule>> {
    gpu::load_kernels(context, source, options).map_err(refused)
}

/// Compiles `source` to a cubin for an `architecture` such as `sm_90`. It needs NVRTC, but no GPU and no driver.
pub fn compile(source: &str, options: &[String], architecture: &str) -> Result<Vec<u8>> {
    gpu::compile(source, options, architecture).map_err(refused)
}

/// Device memory that another library owns, as a buffer for the [raw API](crate::raw).
#[derive(Debug)]
pub struct DevicePointer {
    bytes: ManuallyDrop<CudaSlice<u8>>,
    data_type: DataType,
    count: usize,
}

impl DevicePointer {
    /// The `count` elements at `address`. Calls on them are ordered with the other work on `stream`.
    ///
    /// It fails if the address is not aligned as kernels need it for a number of `data_type`.
    ///
    /// # Safety
    /// The memory is on the stream's GPU, and stays allocated until the work of all calls on it has ended. Nothing else
    /// writes it while a call reads it, or uses it while a call writes it.
    pub unsafe fn new(stream: &Arc<CudaStream>, address: u64, data_type: DataType, count: usize) -> Result<Self> {
        let alignment = match data_type {
            DataType::COMPLEX_F32 | DataType::COMPLEX_F64 => data_type.size / 2,
            // The types that are neither real nor complex numbers have no kernels, and are only copied.
            DataType { id, size, .. } if id <= DataType::F64.id => size,
            _ => 1,
        };
        if !address.is_multiple_of(alignment as u64) {
            return Err(Error::Gpu(format!("the address {address:#x} is not aligned for {}", data_type.name)));
        }
        let too_long = || Error::Gpu(format!("no memory holds {count} × {}", data_type.name));
        let len = count.checked_mul(data_type.size).ok_or_else(too_long)?;
        // SAFETY: the caller vouches for the memory, and the slice is never dropped, which would free it.
        let bytes = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
        Ok(Self { bytes, data_type, count })
    }

    /// The elements, for a call to read.
    pub fn input(&self) -> Input<'_> {
        on_device(self.data_type, self.count, Some(DeviceView::Input(self.bytes.slice(..))))
    }

    /// The elements, for a call to write.
    pub fn output(&mut self) -> Output<'_> {
        on_device(self.data_type, self.count, Some(DeviceView::Output(self.bytes.slice_mut(..))))
    }
}

impl Drop for DevicePointer {
    fn drop(&mut self) {
        // SAFETY: the field is not used again. Leaking a slice releases its events and its stream, but not its memory.
        let _address = unsafe { ManuallyDrop::take(&mut self.bytes) }.leak();
    }
}

fn on_device<Bytes: Default>(
    data_type: DataType,
    count: usize,
    device: Option<DeviceView<'_>>,
) -> RawBuffer<'_, Bytes> {
    RawBuffer { data_type, count, host: Bytes::default(), device }
}

macro_rules! buffers {
    ($($type:ty),*; $($writable:ty),*) => {
        $(impl<T: Pod> Buffer<T> for $type {}

        impl<T: Pod> Readable<T> for $type {
            fn input(&self) -> Input<'_> {
                // SAFETY: these are all its bytes, and they are plain data.
                let bytes = unsafe { self.transmute(self.len() * size_of::<T>()) };
                on_device(DataType::of::<T>(), self.len(), bytes.map(DeviceView::Input))
            }
        })*

        $(impl<T: Pod> BufferMut<T> for $writable {}

        impl<T: Pod> Writable<T> for $writable {
            fn output(&mut self) -> Output<'_> {
                let count = self.len();
                // SAFETY: as for an input.
                let bytes = unsafe { self.transmute_mut(count * size_of::<T>()) };
                on_device(DataType::of::<T>(), count, bytes.map(DeviceView::Output))
            }
        })*
    };
}

buffers!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; CudaSlice<T>, CudaViewMut<'_, T>);

//! NCCL called directly, as a program without allhands would: a blocking communicator, and no checks.

use std::ffi::{c_int, c_void};

use allhands::Operation::{self, *};
use allhands::cudarc::driver::sys::CUstream;
use allhands::cudarc::driver::{CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut};
use allhands::{Communicator, Result};
use libloading::Library;

const FLOAT: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
struct Id([u8; 128]);

pub struct RawNccl {
    library: Library,
    comm: *mut c_void,
    rank: usize,
    size: usize,
}

/// Calls the function `$name`, whose parameters have the types of the arguments.
macro_rules! nccl {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        static FUNCTION: std::sync::OnceLock<unsafe extern "C" fn($($type),*) -> c_int> = std::sync::OnceLock::new();
        // SAFETY: the types are those of nccl.h, the library stays loaded, and the buffers hold what NCCL moves.
        let code = unsafe { FUNCTION.get_or_init(|| *$library.get(stringify!($name)).unwrap())($($argument),*) };
        assert_eq!(code, 0, stringify!($name));
    }};
}

impl RawNccl {
    /// Joins the ranks of `world`, whose GPUs are current.
    pub fn new(world: &Communicator) -> Result<Self> {
        // SAFETY: loading runs only NCCL's initialisers.
        let library = unsafe { Library::new("libnccl.so.2") }.expect("allhands has loaded it");
        let (mut id, mut comm, rank, size) = (Id([0; 128]), std::ptr::null_mut(), world.rank(), world.size());
        if rank == 0 {
            nccl!(library, ncclGetUniqueId(&mut id => *mut Id));
        }
        world.broadcast(&mut id.0, 0)?;
        nccl!(library, ncclCommInitRank(&mut comm => *mut *mut c_void, size as c_int => c_int, id => Id, rank as c_int => c_int));
        Ok(Self { library, comm, rank, size })
    }

    pub fn call(
        &self,
        operation: Operation,
        send: &CudaView<'_, f32>,
        recv: &mut CudaViewMut<'_, f32>,
        stream: &CudaStream,
    ) {
        let (sent, received) = (send.len(), recv.len());
        let ((send, _read), (recv, _written)) = (send.device_ptr(stream), recv.device_ptr_mut(stream));
        macro_rules! on_stream {
            ($name:ident($($buffer:expr),+; $count:expr $(, $more:expr)*)) => {
                nccl!(self.library, $name($($buffer => u64,)+ $count => usize, FLOAT => c_int, $($more as c_int => c_int,)*
                    self.comm => *mut c_void, stream.cu_stream() => CUstream))
            };
        }
        let exchange = |parts: &mut dyn Iterator<Item = (usize, usize, usize)>, count: usize| {
            nccl!(self.library, ncclGroupStart());
            for (part, to, from) in parts {
                let offset = (part * count * size_of::<f32>()) as u64;
                on_stream!(ncclSend(send + offset; count, to));
                on_stream!(ncclRecv(recv + offset; count, from));
            }
            nccl!(self.library, ncclGroupEnd());
        };
        let (rank, size) = (self.rank, self.size);
        match operation {
            AllReduce => on_stream!(ncclAllReduce(send, recv; sent, SUM)),
            AllGather => on_stream!(ncclAllGather(send, recv; sent)),
            ReduceScatter => on_stream!(ncclReduceScatter(send, recv; received, SUM)),
            Broadcast => on_stream!(ncclBroadcast(recv, recv; received, 0)),
            AllToAll => exchange(&mut (0..size).map(|peer| (peer, peer, peer)), sent / size),
            _ => exchange(&mut [(0, (rank + 1) % size, (rank + size - 1) % size)].into_iter(), sent),
        }
    }
}

impl Drop for RawNccl {
    fn drop(&mut self) {
        nccl!(self.library, ncclCommDestroy(self.comm => *mut c_void));
    }
}

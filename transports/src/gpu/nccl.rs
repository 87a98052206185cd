//! NCCL.
//!
//! The library is loaded here and not by cudarc, which never tries the name `libnccl.so.2`, and panics in the middle
//! of a run over a missing symbol. Communicators are non-blocking, as NCCL requires of those that may be aborted.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUstream;

use super::library::library;
use super::{Arithmetic, Number, Queue, Region};
use crate::{Fault, lock};

/// The oldest version that is accepted, as `ncclGetVersion` gives it. Earlier ones keep the address of the new handle
/// after a non-blocking `ncclCommInitRankConfig` has returned.
const OLDEST: c_int = 21_800;
/// An abort can wait for peers, or for the program's own kernels. After this long it goes on in the background.
const ABORT_PATIENCE: Duration = Duration::from_secs(5);

type Code = c_int;
const SUCCESS: Code = 0;
const IN_PROGRESS: Code = 7;
/// `ncclUint8`
const BYTE: c_int = 1;

/// What the ranks of a communicator meet by.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Id([u8; 128]);

/// `ncclConfig_t` as of 2.17. Later versions read `size` bytes, and give their further fields the defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size_and_cta_limits: [c_int; 3],
    net_name: *const c_char,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: any thread may use a communicator, one at a time.
unsafe impl Send for Handle {}

library! {
    version = ncclGetVersion(&mut c_int) -> Code;
    error_string = ncclGetErrorString(Code) -> *const c_char;
    last_error = ncclGetLastError(Handle) -> *const c_char;
    unique_id = ncclGetUniqueId(&mut Id) -> Code;
    init = ncclCommInitRankConfig(&mut Handle, c_int, Id, c_int, &mut Config) -> Code;
    state = ncclCommGetAsyncError(Handle, &mut Code) -> Code;
    finalize = ncclCommFinalize(Handle) -> Code;
    destroy = ncclCommDestroy(Handle) -> Code;
    abort = ncclCommAbort(Handle) -> Code;
    group_start = ncclGroupStart() -> Code;
    group_end = ncclGroupEnd() -> Code;
    send = ncclSend(u64, usize, c_int, c_int, Handle, CUstream) -> Code;
    receive = ncclRecv(u64, usize, c_int, c_int, Handle, CUstream) -> Code;
    broadcast = ncclBroadcast(u64, u64, usize, c_int, c_int, Handle, CUstream) -> Code;
    all_gather = ncclAllGather(u64, u64, usize, c_int, Handle, CUstream) -> Code;
    reduce = ncclReduce(u64, u64, usize, c_int, c_int, c_int, Handle, CUstream) -> Code;
    all_reduce = ncclAllReduce(u64, u64, usize, c_int, c_int, Handle, CUstream) -> Code;
    reduce_scatter = ncclReduceScatter(u64, u64, usize, c_int, c_int, Handle, CUstream) -> Code;
}

fn library() -> Result<&'static Library, Fault> {
    static LIBRARY: OnceLock<Result<Library, Fault>> = OnceLock::new();
    let load = || Library::load("libnccl.so.2").map_err(|cause| Fault::system("NCCL cannot be loaded", cause));
    LIBRARY.get_or_init(load).as_ref().map_err(Fault::clone)
}

impl Library {
    /// Whether the call that gave `code` has ended, unless it failed.
    fn check(&self, code: Code) -> Result<bool, Fault> {
        if let SUCCESS | IN_PROGRESS = code {
            return Ok(code == SUCCESS);
        }
        // SAFETY: both give C strings, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.error_string)(code), (self.last_error)(Handle(std::ptr::null_mut()))]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let separator = if detail.is_empty() { "" } else { ": " };
        Err(Fault::System(format!("NCCL reports {kind}{separator}{detail}")))
    }
}

/// The version of NCCL, such as `[2, 28, 9]`, if there is one that will do. It needs no GPU.
pub fn version() -> Result<[c_int; 3], Fault> {
    let (library, mut code) = (library()?, 0);
    // SAFETY: it only writes the number.
    library.check(unsafe { (library.version)(&mut code) })?;
    match [code / 10_000, code / 100 % 100, code % 100] {
        [major, minor, _] if code < OLDEST => {
            Err(Fault::System(format!("NCCL {major}.{minor} was found, but 2.18 or later is needed")))
        }
        version => Ok(version),
    }
}

impl Id {
    /// A new one. This process starts to listen for the other ranks.
    pub fn new() -> Result<Self, Fault> {
        let (library, mut id) = (library()?, Self([0; 128]));
        // SAFETY: it only writes the id.
        library.check(unsafe { (library.unique_id)(&mut id) }).map(|_| id)
    }
}

/// A reduction that NCCL has.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    data_type: c_int,
    op: c_int,
    unit: usize,
}

impl Reduction {
    /// NCCL's form of `arithmetic`, if that differs from ours in nothing but rounding. So there is none for the minimum
    /// of floats, where NCCL drops a NaN, or for the average of integers, where its sum wraps.
    pub fn of(arithmetic: Arithmetic) -> Option<Self> {
        use Number::{Bf16, Complex, Float, Signed, Unsigned};
        let number = match (arithmetic.number, arithmetic.op) {
            (Complex(bits), "sum" | "average") => Float(bits),
            (number, _) => number,
        };
        // In the order of `ncclDataType_t`.
        let types = [
            Signed(8),
            Unsigned(8),
            Signed(32),
            Unsigned(32),
            Signed(64),
            Unsigned(64),
            Float(16),
            Float(32),
            Float(64),
            Bf16,
        ];
        let op = match (arithmetic.op, matches!(number, Signed(_) | Unsigned(_))) {
            ("sum", _) => 0,
            ("product", _) => 1,
            ("max", true) => 2,
            ("min", true) => 3,
            ("average", false) => 4,
            _ => return None,
        };
        Some(Self { data_type: types.iter().position(|&known| known == number)? as c_int, op, unit: number.size() })
    }
}

/// One call of NCCL. A source and a target are apart, or in place as NCCL defines that.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are NCCL's arguments")]
pub enum Call<'a> {
    Send { data: Region<'a>, to: usize },
    Receive { data: Region<'a>, from: usize },
    Broadcast { data: Region<'a>, root: usize },
    AllGather { source: Region<'a>, target: Region<'a> },
    Reduce { source: Region<'a>, target: Region<'a>, reduction: Reduction, root: Option<usize> },
    ReduceScatter { source: Region<'a>, target: Region<'a>, reduction: Reduction },
}

/// One rank's end of an NCCL communicator. Dropping it aborts it.
pub struct Communicator {
    library: &'static Library,
    context: Arc<CudaContext>,
    rank: usize,
    size: usize,
    /// None once it has been ended. The lock keeps an abort apart from every other call.
    handle: Mutex<Option<Handle>>,
}

impl Communicator {
    /// Starts to join the ranks that were given `id`. It can be used once it [is ready](Self::is_ready).
    pub fn join(context: &Arc<CudaContext>, id: Id, rank: usize, size: usize) -> Result<Self, Fault> {
        let (library, mut handle) = (library()?, Handle(std::ptr::null_mut()));
        let config = &mut Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21_700,
            blocking: 0,
            cluster_size_and_cta_limits: [c_int::MIN; 3],
            net_name: std::ptr::null(),
        };
        context.bind_to_thread()?;
        // SAFETY: the configuration is laid out as it says, and the rank's GPU is current.
        let code = unsafe { (library.init)(&mut handle, size as c_int, id, rank as c_int, config) };
        let handle = Mutex::new((!handle.0.is_null()).then_some(handle));
        let joining = Self { library, context: context.clone(), rank, size, handle };
        library.check(code).map(|_| joining)
    }

    fn with_handle<R>(&self, call: impl FnOnce(Handle) -> Result<R, Fault>) -> Result<R, Fault> {
        let handle = lock(&self.handle);
        call(handle.ok_or_else(|| Fault::System("the NCCL communicator has been aborted".into()))?)
    }

    /// Whether the last call has taken effect, such as by putting its kernels on the stream. It fails after an
    /// asynchronous error.
    pub fn is_ready(&self) -> Result<bool, Fault> {
        let mut state = SUCCESS;
        // SAFETY: the communicator lives.
        self.with_handle(|handle| self.library.check(unsafe { (self.library.state)(handle, &mut state) }))?;
        self.library.check(state)
    }

    /// Starts `calls` as one group, leaving out those without data, as their peers do too.
    ///
    /// # Safety
    /// The communicator is ready, and the regions stay borrowed until it is ready again or has been aborted.
    pub unsafe fn start<'a>(&self, queue: &Queue, calls: impl IntoIterator<Item = Call<'a>>) -> Result<(), Fault> {
        let library = self.library;
        // SAFETY: the caller vouches for the state and the regions. A group is ended whatever happens in it.
        self.with_handle(|handle| unsafe {
            library.check((library.group_start)())?;
            let add = |call| library.check(self.add(call, handle, queue.0.cu_stream())).map(drop);
            let added = calls.into_iter().try_for_each(add);
            added.and(library.check((library.group_end)()).map(drop))
        })
    }

    /// # Safety
    /// As for [`Self::start`].
    unsafe fn add(&self, call: Call<'_>, handle: Handle, stream: CUstream) -> Code {
        let library = self.library;
        // SAFETY: each region is as long as NCCL takes it to be.
        unsafe {
            match call {
                Call::Send { data, .. }
                | Call::Receive { data, .. }
                | Call::Broadcast { data, .. }
                | Call::AllGather { source: data, .. }
                | Call::Reduce { source: data, .. }
                | Call::ReduceScatter { source: data, .. }
                    if data.is_empty() =>
                {
                    SUCCESS
                }
                Call::Send { data, to } => (library.send)(data.address, data.len(), BYTE, to as c_int, handle, stream),
                Call::Receive { data, from } => {
                    (library.receive)(data.address, data.len(), BYTE, from as c_int, handle, stream)
                }
                Call::Broadcast { data, root } => {
                    (library.broadcast)(data.address, data.address, data.len(), BYTE, root as c_int, handle, stream)
                }
                Call::AllGather { source, target } => {
                    assert_eq!(target.len(), source.len() * self.size);
                    (library.all_gather)(source.address, target.address, source.len(), BYTE, handle, stream)
                }
                Call::Reduce { source, target, reduction: Reduction { data_type, op, unit }, root } => {
                    assert!(target.len() == source.len() || root.is_some_and(|root| root != self.rank));
                    let (source, target, count) = (source.address, target.address, source.len() / unit);
                    match root {
                        Some(root) => {
                            (library.reduce)(source, target, count, data_type, op, root as c_int, handle, stream)
                        }
                        None => (library.all_reduce)(source, target, count, data_type, op, handle, stream),
                    }
                }
                Call::ReduceScatter { source, target, reduction: Reduction { data_type, op, unit } } => {
                    assert_eq!(source.len(), target.len() * self.size);
                    let count = target.len() / unit;
                    (library.reduce_scatter)(source.address, target.address, count, data_type, op, handle, stream)
                }
            }
        }
    }

    /// Starts to flush what is still on its way to peers. That is done once it [is ready](Self::is_ready) again.
    pub fn finalize(&self) -> Result<(), Fault> {
        self.context.bind_to_thread()?;
        // SAFETY: the communicator lives.
        self.with_handle(|handle| self.library.check(unsafe { (self.library.finalize)(handle) }).map(drop))
    }

    /// Frees a communicator that has been finalized.
    pub fn destroy(&self) {
        self.end(self.library.destroy);
    }

    /// Makes its kernels give up, and frees it.
    pub fn abort(&self) {
        self.end(self.library.abort);
    }

    fn end(&self, function: unsafe extern "C" fn(Handle) -> Code) {
        // Holding the lock keeps a second thread that fails from returning its buffers before the abort has happened.
        let mut held = lock(&self.handle);
        let Some(handle) = held.take() else { return };
        let (context, (alive, ended)) = (self.context.clone(), mpsc::channel::<()>());
        let end = move || {
            let (_alive, _bound) = (alive, context.bind_to_thread());
            // SAFETY: no other call is under way, and the handle is not used again.
            unsafe { function(handle) };
        };
        if std::thread::Builder::new().name("allhands-nccl".into()).spawn(end).is_ok() {
            let _or_in_the_background = ended.recv_timeout(ABORT_PATIENCE);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "it needs NVIDIA's NCCL"]
    fn the_real_nccl_has_every_symbol() {
        assert_eq!(super::version().unwrap()[0], 2);
        let refusal = super::library().unwrap().check(5).unwrap_err().to_string();
        assert!(refusal.starts_with("NCCL reports invalid usage (run with"), "{refusal}");
    }
}

//! NCCL.
//!
//! The library is loaded here and not by cudarc, which never tries the name `libnccl.so.2`, and panics in the middle
//! of a run over a missing symbol.
//!
//! No call here waits for a peer: it is started, and the caller polls until the communicator is ready. From NCCL 2.27
//! the communicator is non-blocking for that. Before, it is blocking, and a thread of its own makes its calls.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUstream;

use super::library::library;
use super::{Arithmetic, Number, Queue, Region, start_worker};
use crate::{Fault, Worker, lock};

/// The oldest version that is accepted, as `ncclGetVersion` gives it.
const OLDEST: c_int = 21_800;
/// Before this version non-blocking mode is broken. From 2.19 to 2.25 a thread's second communicator crashes the
/// process, and 2.26 can hang.
const NON_BLOCKING_FROM: [c_int; 3] = [2, 27, 0];
/// How long an abort waits for a call that is under way. One that takes longer is stuck.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// An abort can wait for peers, or for the program's own kernels. After this long it goes on in the background.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

type Code = c_int;
const SUCCESS: Code = 0;
const IN_PROGRESS: Code = 7;
/// `ncclUint8`
const BYTE: c_int = 1;

/// `ncclUniqueId`, by which the ranks of a communicator find each other.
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

/// Whether communicators are blocking. NCCL lets a variable override what we configure.
fn blocks() -> Result<bool, Fault> {
    let must = version()? < NON_BLOCKING_FROM;
    match std::env::var("NCCL_COMM_BLOCKING").ok().and_then(|set| set.trim().parse().ok()) {
        Some(0) if must => {
            Err(Fault::System("NCCL_COMM_BLOCKING=0 crashes or hangs NCCL before 2.27; unset it".into()))
        }
        set => Ok(must || set == Some(1)),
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
        let integers = [8, 32, 64].into_iter().flat_map(|bits| [Signed(bits), Unsigned(bits)]);
        let mut types = integers.chain([Float(16), Float(32), Float(64), Bf16]);
        let op = match (arithmetic.op, matches!(number, Signed(_) | Unsigned(_))) {
            ("sum", _) => 0,
            ("product", _) => 1,
            ("max", true) => 2,
            ("min", true) => 3,
            ("average", false) => 4,
            _ => return None,
        };
        Some(Self { data_type: types.position(|known| known == number)? as c_int, op, unit: number.size() })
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

/// What a communicator is asked to do.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Join,
    Group,
    Finalize,
}

#[derive(Default)]
struct State {
    /// None until joining has given one, and after the end.
    handle: Option<Handle>,
    /// The step that has yet to return from NCCL.
    running: Option<Step>,
    /// What a step failed with.
    fault: Option<Fault>,
    has_ended: bool,
}

/// The part of a communicator that its threads share.
struct Shared {
    library: &'static Library,
    rank: usize,
    size: usize,
    state: Mutex<State>,
    /// Notified when a step returns.
    returned: Condvar,
}

/// One rank's end of an NCCL communicator. Dropping it aborts it.
pub struct Communicator {
    shared: Arc<Shared>,
    context: Arc<CudaContext>,
    /// The thread that runs the steps, if they block.
    caller: Option<Worker>,
    /// The thread that aborts or destroys it. It is started early, so that an abort needs no CUDA call first.
    ender: Mutex<Worker>,
}

impl Communicator {
    /// Starts to join the ranks that were given `id`. It can be used once it [is ready](Self::is_ready).
    pub fn join(context: &Arc<CudaContext>, id: Id, rank: usize, size: usize) -> Result<Self, Fault> {
        let blocks = blocks()?;
        let shared = Shared { library: library()?, rank, size, state: Mutex::default(), returned: Condvar::new() };
        let joining = Self {
            shared: Arc::new(shared),
            context: context.clone(),
            caller: blocks.then(|| start_worker("allhands/nccl", context)).transpose()?,
            ender: Mutex::new(start_worker("allhands/abort", context)?),
        };
        context.bind_to_thread()?;
        joining.run(Step::Join, move |shared, mut handle| {
            let config = &mut Config {
                size: size_of::<Config>(),
                magic: 0xcafe_beef,
                version: 21_700,
                blocking: blocks.into(),
                cluster_size_and_cta_limits: [c_int::MIN; 3],
                net_name: std::ptr::null(),
            };
            // SAFETY: the configuration is laid out as it says, and the rank's GPU is current.
            let code = unsafe { (shared.library.init)(&mut handle, size as c_int, id, rank as c_int, config) };
            lock(&shared.state).handle = (!handle.0.is_null()).then_some(handle);
            shared.library.check(code)
        });
        Ok(joining)
    }

    /// Has `call` run with the handle, unless the communicator has ended. [`Self::is_ready`] tells the outcome.
    fn run(&self, step: Step, call: impl FnOnce(&Shared, Handle) -> Result<bool, Fault> + Send + 'static) {
        let shared = self.shared.clone();
        lock(&shared.state).running = Some(step);
        let task = move || {
            let handle = {
                let state = lock(&shared.state);
                (!state.has_ended).then_some(state.handle.unwrap_or(Handle(std::ptr::null_mut())))
            };
            let fault = handle.and_then(|handle| call(&shared, handle).err());
            let mut state = lock(&shared.state);
            (state.running, state.fault) = (None, state.fault.take().or(fault));
            // Only the end waits for a step, and waking nobody still costs a system call.
            if state.has_ended {
                shared.returned.notify_all();
            }
        };
        match &self.caller {
            Some(caller) => caller.run(task),
            None => task(),
        }
    }

    /// Whether the last call has taken effect, such as by putting its kernels on the stream. It fails if that call did,
    /// and after an asynchronous error. It makes no CUDA call.
    pub fn is_ready(&self) -> Result<bool, Fault> {
        let (library, mut code) = (self.shared.library, SUCCESS);
        match &*lock(&self.shared.state) {
            State { fault: Some(fault), .. } => Err(fault.clone()),
            State { running: Some(_), has_ended: false, .. } => Ok(false),
            State { handle: Some(handle), has_ended: false, .. } => {
                // SAFETY: the communicator lives, and the lock keeps other calls from starting.
                library.check(unsafe { (library.state)(*handle, &mut code) })?;
                library.check(code)
            }
            _ => Err(Fault::System("the NCCL communicator has been aborted".into())),
        }
    }

    /// Starts `calls` as one group, leaving out those without data, as their peers do too.
    ///
    /// # Safety
    /// The communicator is ready, and the regions stay borrowed until it is ready again or has been aborted.
    pub unsafe fn start<'a>(&self, queue: &Queue, calls: impl IntoIterator<Item = Call<'a>>) {
        // SAFETY: only the lifetime changes, which the caller vouches for.
        let calls = unsafe { std::mem::transmute::<Vec<Call<'a>>, Vec<Call<'static>>>(calls.into_iter().collect()) };
        let stream = queue.0.clone();
        // SAFETY: the caller vouches for the state and the regions. A group is ended whatever happens in it.
        self.run(Step::Group, move |shared, handle| unsafe {
            let library = shared.library;
            library.check((library.group_start)())?;
            let add = |call| library.check(shared.add(call, handle, stream.cu_stream())).map(drop);
            let added = calls.into_iter().try_for_each(add);
            added.and(library.check((library.group_end)()))
        });
    }

    /// Starts to flush what is still on its way to peers. That is done once it [is ready](Self::is_ready) again.
    pub fn finalize(&self) -> Result<(), Fault> {
        self.is_ready()?;
        self.context.bind_to_thread()?;
        // SAFETY: the communicator lives.
        self.run(Step::Finalize, |shared, handle| shared.library.check(unsafe { (shared.library.finalize)(handle) }));
        Ok(())
    }

    /// Frees a communicator that has been finalized.
    pub fn destroy(&self) {
        self.end(self.shared.library.destroy);
    }

    /// Makes its kernels give up, and frees it. The calling thread makes no CUDA call.
    pub fn abort(&self) {
        self.end(self.shared.library.abort);
    }

    fn end(&self, function: unsafe extern "C" fn(Handle) -> Code) {
        // Holding this lock keeps a second thread that fails from returning its buffers before the abort has happened.
        let (ender, shared) = (lock(&self.ender), self.shared.clone());
        if std::mem::replace(&mut lock(&shared.state).has_ended, true) {
            return;
        }
        let stuck = shared.await_return();
        let end = move || {
            let handle = lock(&shared.state).handle.take();
            // SAFETY: the handle is not used again, and no call is under way but a group that is stuck. NCCL's manual
            // does not provide for that one, but nothing else ends it or the kernels before it. Its waits poll a flag
            // that the abort sets first.
            handle.map(|handle| unsafe { function(handle) })
        };
        match (&self.caller, stuck) {
            // These hold no buffer and no stream up, so the abort can come after them, if they ever return.
            (Some(caller), Some(Step::Join | Step::Finalize)) => caller.run(move || _ = end()),
            _ => {
                ender.call(ABORT_TIMEOUT, end);
                // A group that was stuck has the caller's buffers until it returns.
                self.shared.await_return();
            }
        }
    }
}

impl Shared {
    /// Gives the step that is still running after [`CALL_TIMEOUT`], if any. The communicator has ended.
    fn await_return(&self) -> Option<Step> {
        let waited = self.returned.wait_timeout_while(lock(&self.state), CALL_TIMEOUT, |state| state.running.is_some());
        waited.unwrap_or_else(std::sync::PoisonError::into_inner).0.running
    }

    /// # Safety
    /// As for [`Communicator::start`].
    unsafe fn add(&self, call: Call<'_>, handle: Handle, stream: CUstream) -> Code {
        let library = self.library;
        let (Call::Send { data, .. }
        | Call::Receive { data, .. }
        | Call::Broadcast { data, .. }
        | Call::AllGather { source: data, .. }
        | Call::Reduce { source: data, .. }
        | Call::ReduceScatter { source: data, .. }) = call;
        // SAFETY: each region is as long as NCCL takes it to be.
        unsafe {
            match call {
                _ if data.is_empty() => SUCCESS,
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

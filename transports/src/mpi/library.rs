//! The MPI calls that we make, with every return code checked.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::ThreadId;

use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::main_thread;
use crate::{Fault, lock};

/// All our calls return at once, so one lock serialises them, and MPI needs none of its own.
static CALLS: Mutex<()> = Mutex::new(());
/// The thread in which the program has called `MPI_Finalize`, and which may therefore call MPI.
static FINALISER: OnceLock<ThreadId> = OnceLock::new();

/// A communicator that returns errors. It is a pointer in Open MPI and an integer in MPICH.
#[derive(Clone, Copy)]
pub(super) struct Comm(MPI_Comm);
/// A send or receive that may not have completed.
pub(super) struct Request(MPI_Request);
/// A receive that can be started again and again, which spares MPI the making of a request for each message.
pub(super) struct PersistentReceive(Request);

// SAFETY: handles are only used through `Library`, which holds the lock.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}
// SAFETY: as above.
unsafe impl Send for Request {}

/// The other end of a message, and its tag.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub comm: Comm,
    pub rank: usize,
    pub tag: c_int,
}

/// Whether this library or the program initialised MPI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ownership {
    /// We initialised it, and finalise it.
    Own,
    /// The program did, and allows calls from any thread, or only from this one.
    Borrowed(Option<ThreadId>),
}

/// The lock under which MPI may be called, with the calls as its methods.
pub(super) struct Library(#[expect(dead_code, reason = "held for its lifetime")] MutexGuard<'static, ()>);

fn checked(name: &str, code: c_int) -> Result<(), Fault> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    // SAFETY: the buffer has the length that MPI asks for.
    let text =
        text::<{ ffi::MPI_MAX_ERROR_STRING as usize }>(|text, len| unsafe { ffi::MPI_Error_string(code, text, len) });
    Err(Fault::System(format!("{name} failed with code {code}: {text}")))
}

/// The first line of the text that `fill` writes.
fn text<const N: usize>(fill: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut bytes = [0u8; N];
    if fill(bytes.as_mut_ptr().cast(), &mut 0) != ffi::MPI_SUCCESS as c_int {
        return "(MPI gives no text)".into();
    }
    let text = String::from_utf8_lossy(&bytes);
    text.split(['\0', '\n']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Calls an MPI function and checks its code. With `-> _`, also returns what it writes through its last argument.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        checked(stringify!($name), ffi::$name($($argument),*))
    };
    ($name:ident($($argument:expr),*) -> _) => {{
        let mut result = MaybeUninit::uninit();
        call!($name($($argument,)* result.as_mut_ptr())).map(|()| result.assume_init())
    }};
}

/// The name and version of the MPI library that was loaded, which need not be the one that was built against.
pub fn library_version() -> String {
    // SAFETY: it may be called at any time, and no MPI writes more than 8192 bytes.
    text::<8192>(|text, len| unsafe { ffi::MPI_Get_library_version(text, len) })
}

/// Whether the library of this `version` needs `MPI_THREAD_MULTIPLE` even for threads that take turns. At any lower
/// level, these releases of Open MPI tell UCX that there is only one thread.
fn needs_thread_multiple(version: &str) -> bool {
    let Some(version) = version.strip_prefix("Open MPI v") else { return false };
    let numbers: Vec<u32> =
        version.split(|c: char| !c.is_ascii_digit()).map_while(|n| n.parse().ok()).take(3).collect();
    matches!(numbers[..], [..4, ..] | [4, 0, _] | [4, 1, ..=6] | [5, 0, ..=3])
}

/// The one place where a length becomes one of MPI's counts. Callers split what is longer.
fn count(len: usize) -> Result<c_int, Fault> {
    len.try_into().map_err(|_| Fault::System(format!("{len} bytes are too many for one MPI call")))
}

/// Cuts the `len` bytes at `start` into pieces of at most `max` bytes, one for each MPI call.
#[inline]
pub(super) fn pieces(start: *mut u8, len: usize, max: usize) -> impl Iterator<Item = *mut [u8]> {
    (0..len).step_by(max).map(move |at| std::ptr::slice_from_raw_parts_mut(start.wrapping_add(at), max.min(len - at)))
}

/// Ends the whole job.
pub(super) fn abort(code: c_int) -> ! {
    // SAFETY: MPI has been initialised, and nothing runs afterwards.
    unsafe {
        let _only_returns_on_failure = ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, code);
        libc::_exit(code)
    }
}

impl Library {
    /// Initialises MPI unless the program has.
    pub fn start() -> Result<Ownership, Fault> {
        let _calls = lock(&CALLS);
        // SAFETY: these calls are made in the order and with the arguments that MPI asks for.
        unsafe {
            if call!(MPI_Finalized() -> _)? != 0 {
                return Err(Fault::System("the program has already finalised MPI".into()));
            }
            if call!(MPI_Initialized() -> _)? != 0 {
                let any_thread = call!(MPI_Query_thread() -> _)? == ffi::RSMPI_THREAD_MULTIPLE;
                return Ok(Ownership::Borrowed((!any_thread).then(|| std::thread::current().id())));
            }
            let granted = main_thread::start(|| {
                let none = std::ptr::null_mut();
                let level = match needs_thread_multiple(&library_version()) {
                    true => ffi::RSMPI_THREAD_MULTIPLE,
                    false => ffi::RSMPI_THREAD_SERIALIZED,
                };
                call!(MPI_Init_thread(none, none.cast(), level) -> _)
            })?;
            if granted < ffi::RSMPI_THREAD_SERIALIZED {
                return Err(Fault::System(format!("{} does not support MPI_THREAD_SERIALIZED", library_version())));
            }
        }
        Ok(Ownership::Own)
    }

    #[inline]
    pub fn enter(ownership: Ownership) -> Result<Self, Fault> {
        if let Ownership::Borrowed(thread) = ownership {
            let current = || std::thread::current().id();
            if thread.is_some_and(|thread| thread != current() && FINALISER.get() != Some(&current())) {
                return Err(Fault::System(
                    "without MPI_THREAD_MULTIPLE, only the thread that joined may communicate".into(),
                ));
            }
            // SAFETY: it may be called at any time.
            if unsafe { call!(MPI_Finalized() -> _) }? != 0 {
                return Err(Fault::System("the program has finalised MPI".into()));
            }
        }
        Ok(Self(lock(&CALLS)))
    }

    /// Duplicates `parent`, or the world. It is collective.
    pub fn duplicate(&self, parent: Option<&dyn mpi::raw::AsRaw<Raw = MPI_Comm>>) -> Result<Comm, Fault> {
        // SAFETY: the handle is valid while it is borrowed.
        unsafe {
            let comm = call!(MPI_Comm_dup(parent.map_or(ffi::RSMPI_COMM_WORLD, |parent| parent.as_raw())) -> _)?;
            call!(MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
            Ok(Comm(comm))
        }
    }

    /// Whether the two have the same processes, in any order.
    pub fn have_same_ranks(&self, one: Comm, other: Comm) -> Result<bool, Fault> {
        // SAFETY: the handles are live.
        unsafe { Ok(call!(MPI_Comm_compare(one.0, other.0) -> _)? != ffi::RSMPI_UNEQUAL) }
    }

    /// Which of `votes` are true on all ranks. It is collective, and all have as many.
    pub fn all_agree(&self, comm: Comm, votes: &[bool]) -> Result<Vec<bool>, Fault> {
        let (mut least, len) = (vec![0u8; votes.len()], count(votes.len())?);
        let (votes, target) = (votes.as_ptr().cast(), least.as_mut_ptr().cast());
        if len > 0 {
            // SAFETY: both buffers hold so many bytes.
            unsafe { call!(MPI_Allreduce(votes, target, len, ffi::RSMPI_UINT8_T, ffi::RSMPI_MIN, comm.0)) }?;
        }
        Ok(least.into_iter().map(|vote| vote != 0).collect())
    }

    /// It is collective.
    ///
    /// # Safety
    /// `comm` is not used again.
    pub unsafe fn free_comm(&self, mut comm: Comm) -> Result<(), Fault> {
        // SAFETY: the handle is live.
        unsafe { call!(MPI_Comm_free(&mut comm.0)) }
    }

    /// Has `handler` run first thing in the program's `MPI_Finalize`, which deletes the attributes of `MPI_COMM_SELF`
    /// while MPI still works.
    pub fn at_finalize(&self, handler: fn()) -> Result<(), Fault> {
        type Opaque = *mut c_void;
        extern "C" fn copy(_: MPI_Comm, _: c_int, _: Opaque, _: Opaque, _: Opaque, keeps: *mut c_int) -> c_int {
            // SAFETY: MPI passes the place for the answer.
            unsafe { keeps.write(0) };
            ffi::MPI_SUCCESS as c_int
        }
        extern "C" fn delete(_: MPI_Comm, _: c_int, handler: *mut c_void, _: *mut c_void) -> c_int {
            FINALISER.get_or_init(|| std::thread::current().id());
            // SAFETY: it is the value that is set below.
            let handler = unsafe { std::mem::transmute::<*mut c_void, fn()>(handler) };
            handler();
            ffi::MPI_SUCCESS as c_int
        }
        // SAFETY: the callbacks have MPI's types, and are sound to call at any time.
        unsafe {
            let mut key = 0;
            call!(MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, std::ptr::null_mut()))?;
            call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, handler as *mut c_void))
        }
    }

    /// This process's rank, and the number of ranks.
    pub fn rank_and_size(&self, comm: Comm) -> Result<(usize, usize), Fault> {
        // SAFETY: a communicator is freed only after its last use.
        unsafe { Ok((call!(MPI_Comm_rank(comm.0) -> _)? as usize, call!(MPI_Comm_size(comm.0) -> _)? as usize)) }
    }

    /// The largest tag.
    pub fn tag_limit(&self) -> Result<u64, Fault> {
        let mut limit: *const c_int = std::ptr::null();
        // SAFETY: the attribute is a pointer to an integer that MPI keeps.
        unsafe {
            let found = call!(MPI_Comm_get_attr(ffi::RSMPI_COMM_WORLD, ffi::MPI_TAG_UB as c_int, (&raw mut limit).cast()) -> _)?;
            Ok(if found != 0 { *limit as u64 } else { 32767 })
        }
    }

    /// # Safety
    /// `data` stays valid and unchanged until the request has completed.
    #[inline]
    pub unsafe fn send(&self, to: Address, data: *const [u8]) -> Result<Request, Fault> {
        let (len, rank) = (count(data.len())?, count(to.rank)?);
        // SAFETY: the caller vouches for the buffer.
        unsafe { call!(MPI_Isend(data.cast(), len, ffi::RSMPI_UINT8_T, rank, to.tag, to.comm.0) -> _) }.map(Request)
    }

    /// # Safety
    /// `data` stays valid and unused until the request has completed.
    #[inline]
    pub unsafe fn receive(&self, from: Address, data: *mut [u8]) -> Result<Request, Fault> {
        let (len, rank) = (count(data.len())?, count(from.rank)?);
        // SAFETY: the caller vouches for the buffer.
        unsafe { call!(MPI_Irecv(data.cast(), len, ffi::RSMPI_UINT8_T, rank, from.tag, from.comm.0) -> _) }.map(Request)
    }

    /// Starts the receive that `persistent` keeps, and makes it the first time.
    ///
    /// # Safety
    /// As for [`Self::receive`]. Each call for one `persistent` has the same `from` and `data`, and the request of the
    /// call before has completed and is no longer used.
    #[inline]
    pub unsafe fn start_persistent(
        &self,
        persistent: &mut Option<PersistentReceive>,
        from: Address,
        data: *mut [u8],
    ) -> Result<Request, Fault> {
        let PersistentReceive(Request(handle)) = match persistent {
            Some(persistent) => persistent,
            None => {
                let (len, rank, comm) = (count(data.len())?, count(from.rank)?, from.comm.0);
                // SAFETY: the caller vouches for the buffer.
                let made =
                    unsafe { call!(MPI_Recv_init(data.cast(), len, ffi::RSMPI_UINT8_T, rank, from.tag, comm) -> _) };
                persistent.insert(PersistentReceive(Request(made?)))
            }
        };
        // SAFETY: the request is inactive. Completing it leaves the handle as it is, so a copy serves for that.
        unsafe { call!(MPI_Start(handle)) }.map(|()| Request(*handle))
    }

    /// # Safety
    /// The last request of `persistent` has completed, and is no longer used.
    pub unsafe fn free(&self, mut persistent: PersistentReceive) {
        // SAFETY: the handle is live and inactive.
        let _only_leaks_on_failure = unsafe { call!(MPI_Request_free(&mut persistent.0.0)) };
    }

    /// Whether `request` has completed. It may be asked again afterwards.
    #[inline]
    pub fn test(&self, request: &mut Request) -> Result<bool, Fault> {
        let mut done = 0;
        // SAFETY: the handle is live, or MPI has set it to null.
        unsafe { call!(MPI_Test(&mut request.0, &mut done, ffi::RSMPI_STATUS_IGNORE)) }.map(|()| done != 0)
    }

    /// Takes back a receive, and tells whether its buffer is free.
    pub fn cancel(&self, request: &mut Request) -> Result<bool, Fault> {
        if self.test(request)? {
            return Ok(true);
        }
        // SAFETY: the handle is live.
        unsafe { call!(MPI_Cancel(&mut request.0)) }?;
        self.test(request)
    }

    /// Receives a message with `tag` from any rank, if one has come. It must fit `buffer`. Returns the sender.
    pub fn take_any(&self, comm: Comm, tag: c_int, buffer: &mut [u8]) -> Result<Option<usize>, Fault> {
        let mut found = 0;
        // SAFETY: a status is plain data, and the buffer is only used during the call.
        unsafe {
            let mut status: ffi::MPI_Status = std::mem::zeroed();
            call!(MPI_Iprobe(ffi::RSMPI_ANY_SOURCE, tag, comm.0, &mut found, &mut status))?;
            if found == 0 {
                return Ok(None);
            }
            let (from, len) = (status.MPI_SOURCE, count(buffer.len())?);
            call!(MPI_Recv(buffer.as_mut_ptr().cast(), len, ffi::RSMPI_UINT8_T, from, tag, comm.0, &mut status))?;
            Ok(Some(from as usize))
        }
    }

    /// Receives and drops all that has come with `tag`, or with any. It must be no longer than a batch of envelopes.
    pub fn discard(&self, comm: Comm, tag: Option<c_int>) -> Result<(), Fault> {
        // SAFETY: it is a constant.
        let tag = tag.unwrap_or(unsafe { ffi::RSMPI_ANY_TAG });
        while self.take_any(comm, tag, &mut [0; super::mailbox::MAX_BATCH])?.is_some() {}
        Ok(())
    }

    /// Ends MPI. The lock is kept, so that no other thread calls it afterwards.
    pub fn finalize(self) -> Result<(), Fault> {
        std::mem::forget(self);
        // SAFETY: that thread initialised MPI, and we hold the lock.
        main_thread::run(|| unsafe { if call!(MPI_Finalized() -> _)? == 0 { call!(MPI_Finalize()) } else { Ok(()) } })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_affected_releases_of_open_mpi_need_thread_multiple() {
        let needs = |version| super::needs_thread_multiple(&format!("Open MPI v{version}, package: Debian 4.1.4"));
        assert!(["3.1.6", "4.0.7", "4.1.6", "5.0.0rc12", "5.0.3"].into_iter().all(needs));
        assert!(!["4.1.7", "4.1.10", "5.0.4", "5.0.11", "6.0.0"].into_iter().any(needs));
        assert!(!super::needs_thread_multiple("MPICH Version: 4.0.2"));
    }
}

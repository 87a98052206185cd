//! NCCL's communicators and calls, with its documented rules enforced.
//!
//! - A non-blocking communicator's call takes effect only when its state has been asked for twice, and no other call
//!   but an abort may come before that.
//! - Calls on one communicator come from one thread at a time, and run in order whatever their streams.
//! - Buffers are device memory, and are apart or in place as defined. Ranks' calls must match.
//! - A collective of no elements meets no peer, but a send of none does. A send ends only with its receive.
//! - A group takes effect only once the peers have begun theirs, if it is the first to use a direction of a pair.
//! - A group's sends and receives run in the order of the distance from sender to receiver, as on one of NCCL's channels.
//! - Ranks of one process use each other's buffers directly, so their pools must allow that.
//! - Two ranks cannot share a GPU unless their `NCCL_HOSTID`s differ.
//! - A dead peer is never noticed. A blocking group that waits for one returns only after an abort from another thread.
//! - Before 2.27, a thread cannot make a second non-blocking communicator.

mod arithmetic;
mod wire;

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use wire::{Kind, Operation, Wire};

use crate::device::current;
use crate::memory::expect_on_device;
use crate::stream::{Mark, Stream, is_driver_locked, lock_driver};
use crate::{Code, code, lock, setting, violation};

const UNHANDLED_CUDA_ERROR: Code = 1;
const INTERNAL_ERROR: Code = 3;
const INVALID_ARGUMENT: Code = 4;
const INVALID_USAGE: Code = 5;
const REMOTE_ERROR: Code = 6;
const IN_PROGRESS: Code = 7;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([[u8; 8]; 16]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

/// What a communicator is in the middle of.
enum Pending {
    Joining,
    Group(Arc<Stream>, Vec<Operation>),
    Finalizing,
}

#[derive(Default)]
struct State {
    /// With how often the state has been asked for since.
    pending: Option<(Pending, u32)>,
    last: Option<Mark>,
    is_finalized: bool,
    /// With a trace, the thread that the pending group waits for.
    helper: Option<JoinHandle<()>>,
}

/// It is never freed, so that a use after its end can be told.
struct Comm {
    wire: Wire,
    device: usize,
    is_blocking: bool,
    state: Mutex<State>,
    in_call: Mutex<()>,
    error: AtomicU32,
    groups: AtomicU64,
    has_ended: AtomicBool,
}

/// The calls of the current group.
#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<(&'static Comm, Arc<Stream>, Operation)>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
    static HAS_MADE_NON_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

fn version() -> i32 {
    setting("GPU_DOUBLE_NCCL_VERSION", 22_809)
}

/// The kind of fault that is set for the group `number` of `rank`.
fn fault(rank: usize, number: u64) -> Option<String> {
    let fault = std::env::var("GPU_DOUBLE_NCCL_FAULT").ok().filter(|_| rank == 0)?;
    fault.strip_suffix(&format!(",{number}")).map(String::from)
}

fn exit_if_set(rank: usize, number: u64) {
    if fault(rank, number).is_some_and(|kind| kind == "exit") {
        std::process::exit(3);
    }
}

impl Comm {
    fn enter(&self) -> MutexGuard<'_, ()> {
        if self.has_ended.load(Relaxed) {
            violation("an NCCL communicator is used after its end");
        }
        self.in_call.try_lock().unwrap_or_else(|_| violation("two threads use an NCCL communicator at once"))
    }

    fn begin(&'static self, pending: Pending) -> Code {
        let _alone = self.enter();
        exit_if_set(self.wire.rank, self.groups.load(Relaxed) + 1);
        let mut state = lock(&self.state);
        if state.is_finalized || state.pending.replace((pending, 0)).is_some() {
            violation("an NCCL communicator is used while a call is in progress, or after it was finalized");
        }
        state.helper = std::env::var_os("GPU_DOUBLE_NCCL_TRACE").map(|_| std::thread::spawn(|| ()));
        drop(state);
        loop {
            match self.advance() {
                _ if self.has_ended.load(Relaxed) => return INTERNAL_ERROR,
                IN_PROGRESS if self.is_blocking => std::thread::sleep(Duration::from_micros(50)),
                outcome => return outcome,
            }
        }
    }

    fn advance(&'static self) -> Code {
        let mut state = lock(&self.state);
        match state.pending.take() {
            None => {}
            Some((pending, polls @ ..2)) => state.pending = Some((pending, polls + 1)),
            Some((Pending::Joining, polls)) => match self.wire.have_all_joined() {
                Ok(true) => {}
                Ok(false) => state.pending = Some((Pending::Joining, polls)),
                Err(error) => self.error.store(error, Relaxed),
            },
            Some((Pending::Finalizing, polls)) if state.last.as_ref().is_some_and(|last| !last.is_done()) => {
                state.pending = Some((Pending::Finalizing, polls));
            }
            Some((Pending::Finalizing, _)) => state.is_finalized = true,
            Some((Pending::Group(stream, operations), polls))
                if state.helper.as_ref().is_some_and(|helper| !helper.is_finished())
                    || !self.wire.are_connected(&operations)
                    || is_driver_locked() =>
            {
                state.pending = Some((Pending::Group(stream, operations), polls + 1));
            }
            Some((Pending::Group(stream, operations), polls)) => {
                let (earlier, number) = (state.last.take(), self.groups.fetch_add(1, Relaxed) + 1);
                if state.helper.take().is_some() {
                    // One write, so that the ranks' lines do not mix.
                    let line = format!("group {number} has {} calls, polls: {polls}\n", operations.len());
                    eprint!("{line}");
                }
                stream.push(move || {
                    earlier.iter().for_each(Mark::wait);
                    self.run(number, &operations);
                });
                state.last = Some(stream.mark());
                if fault(self.wire.rank, number).is_some_and(|kind| kind == "freeze") {
                    lock_driver([stream.mark()]);
                }
            }
        }
        match self.error.load(Relaxed) {
            0 if state.pending.is_some() => IN_PROGRESS,
            error => error,
        }
    }

    fn run(&self, number: u64, operations: &[Operation]) {
        match fault(self.wire.rank, number).as_deref() {
            Some("wrong") => {
                self.wire.run(operations);
                operations.iter().for_each(|operation| self.wire.spoil_target(operation));
            }
            Some(kind) => {
                self.error.store(if kind == "error" { REMOTE_ERROR } else { 0 }, Relaxed);
                self.wire.wait_until(|| false);
            }
            None => self.wire.run(operations),
        }
    }

    fn end(&self) -> Code {
        self.has_ended.store(true, Relaxed);
        self.wire.close();
        0
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut i32) -> Code {
    *version = self::version();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(error: Code) -> *const c_char {
    match error {
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"an error of the double",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    if wire::FOUND_DUPLICATE.load(Relaxed) { c"Duplicate GPU detected" } else { c"" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut Id) -> Code {
    *id = Id([fastrand::u64(..).to_le_bytes(); 16]);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: &mut *const Comm,
    size: i32,
    id: Id,
    rank: i32,
    config: Option<&Config>,
) -> Code {
    let is_initialised = |config: &Config| config.size >= 20 && config.magic == 0xcafe_beef && config.version >= 21_400;
    if !(0..size).contains(&rank) || !config.is_none_or(is_initialised) {
        return INVALID_ARGUMENT;
    }
    let Ok(device) = current() else { return UNHANDLED_CUDA_ERROR };
    let is_blocking = setting("NCCL_COMM_BLOCKING", config.map_or(1, |config| config.blocking)) != 0;
    if !is_blocking && HAS_MADE_NON_BLOCKING.replace(true) && version() < 22_700 {
        violation("before NCCL 2.27, a thread's second non-blocking communicator crashes or hangs");
    }
    exit_if_set(rank as usize, 0);
    let new = Box::leak(Box::new(Comm {
        wire: Wire::join(u64::from_le_bytes(id.0[0]), rank as usize, size as usize, device),
        device,
        is_blocking,
        state: Mutex::default(),
        in_call: Mutex::default(),
        error: AtomicU32::new(0),
        groups: AtomicU64::new(0),
        has_ended: AtomicBool::new(false),
    }));
    *comm = new;
    new.begin(Pending::Joining)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(comm: &mut *const Comm, size: i32, id: Id, rank: i32) -> Code {
    ncclCommInitRankConfig(comm, size, id, rank, None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: &'static Comm, state: &mut Code) -> Code {
    let _alone = comm.enter();
    *state = comm.advance();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: &'static Comm) -> Code {
    comm.begin(Pending::Finalizing)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: &Comm) -> Code {
    if !comm.is_blocking && !lock(&comm.state).is_finalized {
        violation("a non-blocking NCCL communicator is destroyed before it has been finalized, which may hang");
    }
    let _alone = comm.enter();
    lock(&comm.state).last.iter().for_each(Mark::wait);
    comm.end()
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: &Comm) -> Code {
    let is_stuck = comm.is_blocking && matches!(lock(&comm.state).pending, Some((Pending::Group(..), _)));
    let _alone = (!is_stuck).then(|| comm.enter());
    comm.end()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    let ended = GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.checked_sub(1)?;
        Some(if group.depth == 0 { std::mem::take(&mut group.calls) } else { Vec::new() })
    });
    let Some(calls) = ended else { return INVALID_USAGE };
    let Some((comm, stream, _)) = calls.first().cloned() else { return 0 };
    if !calls.iter().all(|call| std::ptr::eq(call.0, comm) && Arc::ptr_eq(&call.1, &stream)) {
        violation("a group with several communicators or streams is not emulated");
    }
    let operations: Vec<Operation> = calls.into_iter().map(|call| call.2).collect();
    let with_self = |kind| operations.iter().filter(|operation| operation.kind == kind).count();
    if with_self(Kind::Send(comm.wire.rank)) != with_self(Kind::Receive(comm.wire.rank)) {
        return INVALID_USAGE;
    }
    comm.begin(Pending::Group(stream, operations))
}

fn add(comm: &'static Comm, stream: usize, operation: Operation) -> Code {
    let Wire { rank, size, .. } = comm.wire;
    let added = || {
        let stream = Stream::find(stream).ok().filter(|stream| stream.device == comm.device).ok_or(INVALID_ARGUMENT)?;
        let (source_len, target_len, own_offset) = operation.extent(rank, size).ok_or(INVALID_ARGUMENT)?;
        let Operation { source, target, .. } = operation;
        expect_on_device("NCCL's sendbuff", source, source_len);
        expect_on_device("NCCL's recvbuff", target, target_len);
        let overlap = source_len.min(target_len) > 0 && source < target + target_len && target < source + source_len;
        let is_in_place =
            if source_len < target_len { source == target + own_offset } else { target == source + own_offset };
        if overlap && !is_in_place {
            violation(format!("the buffers of {operation:?} overlap, but are not in place"));
        }
        if operation.count > 0 || matches!(operation.kind, Kind::Send(_) | Kind::Receive(_)) {
            GROUP.with_borrow_mut(|group| group.calls.push((comm, stream, operation)));
        }
        Ok(())
    };
    ncclGroupStart();
    let (added, ended) = (code(added), ncclGroupEnd());
    if added == 0 { ended } else { added }
}

macro_rules! calls {
    ($($name:ident($($parameter:ident: $type:ty),*) => $operation:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type,)* comm: &'static Comm, stream: usize) -> Code {
            let (kind, source, target, count, data_type) = $operation;
            add(comm, stream, Operation { kind, source, target, count, data_type })
        }
    )*};
}

calls! {
    ncclSend(data: usize, count: usize, ty: u32, peer: u32) => (Kind::Send(peer as usize), data, 0, count, ty);
    ncclRecv(data: usize, count: usize, ty: u32, peer: u32) => (Kind::Receive(peer as usize), 0, data, count, ty);
    ncclBroadcast(from: usize, to: usize, count: usize, ty: u32, root: u32)
        => (Kind::Broadcast { root: root as usize }, from, to, count, ty);
    ncclAllGather(from: usize, to: usize, count: usize, ty: u32) => (Kind::AllGather, from, to, count, ty);
    ncclReduce(from: usize, to: usize, count: usize, ty: u32, op: u32, root: u32)
        => (Kind::Reduce { op, root: Some(root as usize) }, from, to, count, ty);
    ncclAllReduce(from: usize, to: usize, count: usize, ty: u32, op: u32)
        => (Kind::Reduce { op, root: None }, from, to, count, ty);
    ncclReduceScatter(from: usize, to: usize, count: usize, ty: u32, op: u32)
        => (Kind::ReduceScatter { op }, from, to, count, ty);
}

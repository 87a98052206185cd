//! What differs between ranks that are threads and ranks that are processes, and how they come to share memory.

use std::io;
use std::sync::{Arc, RwLockReadGuard};
use std::time::{Duration, Instant};

use crate::os::Mapping;
use crate::{Departure, Fault};

/// What one rank sends another outside any segment, in order to set one up.
pub(crate) enum SetupMessage {
    Memory(Arc<Mapping>),
    Text(String),
}

/// What the transport needs from threads or processes. Ranks are local ranks. The defaults are right for threads.
pub(crate) trait Backend: Send + Sync {
    /// Makes zeroed memory and sends it to the ranks `to` under `key`.
    fn share(&self, len: usize, to: &[usize], key: u64) -> io::Result<Arc<Mapping>>;
    /// Sends a short text, unless the receiver has ended.
    fn tell(&self, to: usize, key: u64, text: &str);
    /// Takes what `from` sent under `key`, waiting at most `timeout`.
    fn receive(&self, from: usize, key: u64, timeout: Duration) -> io::Result<Option<SetupMessage>>;
    /// Whether the rank has ended, or is only waiting to exit. It may cost a system call.
    fn has_ended(&self, local_rank: usize) -> bool;
    /// Whether the rank's process is gone, so that nothing can use its buffers. Those of a thread can outlive it.
    fn has_died(&self, _rank: usize) -> bool {
        false
    }
    /// Whether this process is a forked child of the rank, and so shares memory with it.
    fn is_inherited(&self) -> bool {
        false
    }
    /// While the guard lives, peers do not see this rank as ended, since one of its threads may write their memory.
    fn guard_exit(&self) -> Option<RwLockReadGuard<'_, ()>> {
        None
    }
    /// Whether all ranks have one address buffer.
    fn is_threads(&self) -> bool;
    /// Why ranks cannot read each other's private memory, if they cannot.
    fn pull_obstacle(&self) -> Option<&str> {
        None
    }
    /// Fills the target from an address in another rank's process, with at most `max_transfer` bytes per system call.
    ///
    /// # Safety
    /// The target is valid for writes.
    unsafe fn pull(&self, _rank: usize, _address: usize, _target: *mut [u8], _max_transfer: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// The fault that names `local_rank` by its rank in the job.
    fn gone(&self, local_rank: usize, how: Departure) -> Fault {
        Fault::Gone { rank: local_rank, how }
    }
}

/// Waits for the message that rank `from` of the group sends under `key`. `check` looks for a reason to stop.
pub(super) fn receive_setup(
    backend: &dyn Backend,
    local_ranks: &[usize],
    from: usize,
    key: u64,
    check: impl Fn(Duration) -> Result<(), Fault>,
) -> Result<SetupMessage, Fault> {
    let (sender, start, mut verdict) = (local_ranks[from], Instant::now(), Ok(()));
    loop {
        let timeout = Duration::from_millis(if verdict.is_ok() { 20 } else { 0 });
        let received = backend.receive(sender, key, timeout);
        match received.map_err(|error| Fault::refused("mapping shared memory", error))? {
            Some(message) => return Ok(message),
            None => verdict?,
        }
        // Rank 0 knows who is missing, so the others wait for it a little longer, which gives it time to say so.
        verdict = check(start.elapsed().mul_f32(if from == 0 { 0.8 } else { 1.0 }))
            .map_err(|fault| fault.with_note(&format!("local rank {sender} did not arrive")));
        if backend.has_ended(sender) {
            verdict = verdict.and(Err(backend.gone(sender, Departure::Died)));
        }
    }
}

/// Gives all `local_ranks` the same fresh memory, which the first of them makes.
pub(super) fn share_memory(
    backend: &dyn Backend,
    (rank, local_ranks): (usize, &[usize]),
    key: u64,
    len: usize,
    check: impl Fn(Duration) -> Result<(), Fault>,
) -> Result<Arc<Mapping>, Fault> {
    if rank == 0 {
        let refused = |error| send_fault(backend, local_ranks, key, Fault::refused("making shared memory", error));
        return backend.share(len, &local_ranks[1..], key).map_err(refused);
    }
    match receive_setup(backend, local_ranks, 0, key, check)? {
        SetupMessage::Memory(mapping) => Ok(mapping),
        SetupMessage::Text(fault) => Err(Fault::decode(&fault)),
    }
}

/// Sends the other ranks `fault` in place of the memory that they wait for.
pub(super) fn send_fault(backend: &dyn Backend, local_ranks: &[usize], key: u64, fault: Fault) -> Fault {
    local_ranks[1..].iter().for_each(|&local_rank| backend.tell(local_rank, key, &fault.encode()));
    fault
}

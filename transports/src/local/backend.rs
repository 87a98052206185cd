//! What differs between ranks that are threads and ranks that are processes, and how they come to share memory.

use std::io;
use std::sync::{Arc, RwLockReadGuard};
use std::time::{Duration, Instant};

use crate::os::Mapping;
use crate::{Departure, Fault};

/// What one member hands to another outside any segment.
pub(crate) enum Parcel {
    Memory(Arc<Mapping>),
    Text(String),
}

/// What the transport needs from whatever runs the ranks. The defaults are right for threads.
pub(crate) trait Host: Send + Sync {
    /// Makes zeroed memory and sends it to the members `to` under `key`.
    fn share(&self, len: usize, to: &[usize], key: u64) -> io::Result<Arc<Mapping>>;
    /// Sends a short text, unless the member has ended.
    fn tell(&self, to: usize, key: u64, text: &str);
    /// Takes what `from` sent under `key`, waiting at most `nap`.
    fn receive(&self, from: usize, key: u64, nap: Duration) -> io::Result<Option<Parcel>>;
    fn has_ended(&self, member: usize) -> bool;
    /// Whether nothing of `member` is left that could use its buffers. Those of a thread can outlive it.
    fn has_died(&self, _member: usize) -> bool {
        false
    }
    /// Whether this process is a forked child of the member, and shares memory with it.
    fn is_inherited(&self) -> bool {
        false
    }
    /// Keeps this member from being seen as ended while one of its threads can still write peers' memory.
    fn stay(&self) -> Option<RwLockReadGuard<'_, ()>> {
        None
    }
    /// Whether all ranks have one address space.
    fn is_threads(&self) -> bool;
    /// Why ranks cannot read each other's private memory, if they cannot.
    fn pull_obstacle(&self) -> Option<&str> {
        None
    }
    /// Fills the target from an address in another rank's process, with at most `max_transfer` bytes per system call.
    ///
    /// # Safety
    /// The target is valid for writes.
    unsafe fn pull(&self, _member: usize, _address: usize, _target: *mut [u8], _max_transfer: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// The fault that names `member` by its rank in the job.
    fn gone(&self, member: usize, how: Departure) -> Fault {
        Fault::Gone { rank: member, how }
    }
}

/// Waits for the parcel that rank `from` of `members` sends under `key`.
pub(super) fn collect(
    host: &dyn Host,
    members: &[usize],
    from: usize,
    key: u64,
    check: impl Fn(Duration) -> Result<(), Fault>,
) -> Result<Parcel, Fault> {
    let start = Instant::now();
    let mut verdict = Ok(());
    loop {
        let nap = Duration::from_millis(if verdict.is_ok() { 20 } else { 0 });
        match host.receive(members[from], key, nap).map_err(|error| Fault::refused("mapping shared memory", error))? {
            Some(parcel) => return Ok(parcel),
            None => verdict?,
        }
        // The first rank knows who is missing, so the others give it time to say so.
        verdict = check(start.elapsed().mul_f32(if from == 0 { 0.8 } else { 1.0 }))
            .map_err(|fault| fault.noting(&format!("local rank {} did not arrive", members[from])));
        if host.has_ended(members[from]) {
            verdict = verdict.and(Err(host.gone(members[from], Departure::Died)));
        }
    }
}

/// Gives all `members` the same fresh memory, which the first of them makes.
pub(super) fn hand_round(
    host: &dyn Host,
    (rank, members): (usize, &[usize]),
    key: u64,
    len: usize,
    check: impl Fn(Duration) -> Result<(), Fault>,
) -> Result<Arc<Mapping>, Fault> {
    if rank == 0 {
        let shared = host.share(len, &members[1..], key);
        return shared.map_err(|error| refuse(host, members, key, Fault::refused("making shared memory", error)));
    }
    match collect(host, members, 0, key, check)? {
        Parcel::Memory(mapping) => Ok(mapping),
        Parcel::Text(fault) => Err(Fault::decode(&fault)),
    }
}

/// Sends the other members `fault` in place of the memory that they wait for.
pub(super) fn refuse(host: &dyn Host, members: &[usize], key: u64, fault: Fault) -> Fault {
    members[1..].iter().for_each(|&member| host.tell(member, key, &fault.encode()));
    fault
}

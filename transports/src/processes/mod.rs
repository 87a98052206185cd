//! Ranks as processes of one Linux host.
//!
//! Each process has an *inbox*, a Unix socket that it alone reads and that all the others can write. Segments are
//! sealed memfds passed through the inboxes, so they have no name that another user could open or that could be left
//! behind. A death is seen, across any namespaces, when the inbox hangs up or its owner's lock lapses.

mod cma;
mod inherit;
mod launcher;
mod liveness;
mod rendezvous;
mod socket;
mod subprocess;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, RwLock, RwLockReadGuard};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::SendFlags;

pub use cma::can_read_itself;
pub use inherit::{inherited, is_launched};
pub use launcher::{Launch, Role};
pub use rendezvous::{Meeting, parent_identity};
pub use subprocess::{Subprocess, has_further_threads};

use crate::local::{Group, Host, Parcel};
use crate::os::{self, Mapping};
use crate::{Departure, Fault, Watch, all_gather, lock};

/// One process's connections to the others of its host.
pub struct Sockets {
    rank: usize,
    inbox: OwnedFd,
    /// The writing ends of all inboxes, this process's included.
    peers: Vec<OwnedFd>,
    job_ranks: Vec<usize>,
    /// Our own launcher, if that started us.
    launcher: Option<OwnedFd>,
}

impl Sockets {
    /// The connections of a process that shares memory with no other.
    pub fn alone(job_rank: usize) -> Result<Self, Fault> {
        let (inbox, own) = socket::inbox().map_err(|error| Fault::refused("making a socket", error))?;
        Ok(Self { rank: 0, inbox, launcher: None, peers: vec![own], job_ranks: vec![job_rank] })
    }

    /// The processes' ranks in the whole job, in rising order.
    pub fn job_ranks(&self) -> &[usize] {
        &self.job_ranks
    }

    /// Joins the other processes in a group, and finds out whether all can read each other's memory.
    /// None will, unless all `try_cma`.
    pub fn join(self, try_cma: bool, watch: &dyn Watch) -> Result<Group, Fault> {
        let (rank, size) = (self.rank, self.peers.len());
        let has_claim = liveness::take(&self.peers[rank])?;
        let host = Arc::new(Processes {
            sockets: self,
            claims: OnceLock::new(),
            fork_depth: os::process::count_forks(),
            early: Mutex::default(),
            cma: OnceLock::new(),
            presence: RwLock::default(),
        });
        let weak = Arc::downgrade(&host);
        lock(&os::process::BEFORE_FINALIZE).push(Box::new(move || weak.upgrade().iter().for_each(|own| own.hang_up())));
        let group = Group::first(host.clone(), rank, size, watch)?;
        let claims = all_gather(&group, u8::from(has_claim), watch)?;
        host.claims.get_or_init(|| claims.into_iter().map(|claim| claim != 0).collect());
        let proven = cma::prove(&group, try_cma, watch)?;
        host.cma.get_or_init(|| proven);
        Ok(group)
    }
}

/// A number that no other process can guess.
pub fn random_word() -> Result<u64, Fault> {
    let mut bytes = [0; 8];
    let drawn = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    drawn.map(|_| u64::from_ne_bytes(bytes)).map_err(|error| Fault::system("drawing a random number", error))
}

/// What starts each message.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Label {
    from: usize,
    key: u64,
    /// The length of the memfd that comes with it, or zero if text follows.
    len: usize,
}

struct Processes {
    sockets: Sockets,
    /// Whether each member has claimed its inbox, once all have met.
    claims: OnceLock<Vec<bool>>,
    /// That of the process that joined.
    fork_depth: u32,
    /// Parcels that came before they were asked for, by sender and key.
    early: Mutex<HashMap<(usize, u64), io::Result<Parcel>>>,
    cma: OnceLock<Result<Vec<libc::pid_t>, String>>,
    /// Read while a peer's memory is written, and taken for good before the process hangs up.
    presence: RwLock<()>,
}

impl Processes {
    /// Shows this process to the others of its host as ended, although it still has to wait for MPI.
    fn hang_up(&self) {
        // Peers will no longer wait for this process's helper threads, so those must write no more.
        std::mem::forget(self.presence.write());
        let _best_effort = rustix::net::shutdown(&self.sockets.inbox, rustix::net::Shutdown::Both);
    }

    /// Whether `member` has given up its claim, if that can be asked. A process does not see its own.
    fn has_claim_lapsed(&self, member: usize) -> Option<bool> {
        (self.claims.get()?[member] && member != self.sockets.rank)
            .then(|| liveness::has_lapsed(&self.sockets.peers[member]))
    }

    fn send(&self, to: usize, key: u64, len: usize, text: &str, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let label = Label { from: self.sockets.rank, key, len };
        let text = &text.as_bytes()[..text.len().min(socket::MAX_MESSAGE - size_of::<Label>())];
        let sent = socket::send(&self.sockets.peers[to], &[bytemuck::bytes_of(&label), text].concat(), file);
        // A member that has ended is noticed by whoever waits for it.
        sent.or_else(|error| if self.has_ended(to) { Ok(()) } else { Err(error) })
    }
}

impl Host for Processes {
    fn share(&self, len: usize, to: &[usize], key: u64) -> io::Result<Arc<Mapping>> {
        if to.is_empty() {
            return Mapping::private(len).map(Arc::new);
        }
        let file = os::sealed_file(len)?;
        let mapping = Mapping::of_file(file.as_fd(), len)?;
        to.iter().try_for_each(|&to| self.send(to, key, len, "", Some(file.as_fd())))?;
        Ok(Arc::new(mapping))
    }

    fn tell(&self, to: usize, key: u64, text: &str) {
        // If it cannot be sent, the receiver learns of the trouble when this process ends.
        let _best_effort = self.send(to, key, 0, text, None);
    }

    fn receive(&self, from: usize, key: u64, nap: Duration) -> io::Result<Option<Parcel>> {
        loop {
            let mut early = lock(&self.early);
            if let Some(parcel) = early.remove(&(from, key)) {
                return parcel.map(Some);
            }
            let Some((message, file)) = socket::receive(&self.sockets.inbox)? else {
                drop(early);
                if socket::poll(&self.sockets.inbox, PollFlags::IN, nap) { continue } else { return Ok(None) }
            };
            let (label, text) = message.split_at_checked(size_of::<Label>()).ok_or(io::ErrorKind::InvalidData)?;
            let label: Label = bytemuck::pod_read_unaligned(label);
            let parcel = match file {
                Some(file) => Mapping::of_file(file.as_fd(), label.len).map(|mapping| Parcel::Memory(mapping.into())),
                // The kernel drops a descriptor for which this process has no room.
                None if label.len > 0 => Err(rustix::io::Errno::MFILE.into()),
                None => Ok(Parcel::Text(String::from_utf8_lossy(text).into_owned())),
            };
            early.insert((label.from, label.key), parcel);
        }
    }

    fn has_ended(&self, member: usize) -> bool {
        socket::has_hung_up(&self.sockets.peers[member]) || self.has_claim_lapsed(member) == Some(true)
    }

    fn has_died(&self, member: usize) -> bool {
        // A process that waits for MPI to end has hung up, but keeps its claim.
        self.has_claim_lapsed(member).unwrap_or_else(|| socket::has_hung_up(&self.sockets.peers[member]))
    }

    fn is_inherited(&self) -> bool {
        os::process::fork_depth() != self.fork_depth
    }

    fn stay(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.presence.read().ok()
    }

    fn is_threads(&self) -> bool {
        false
    }

    fn pull_obstacle(&self) -> Option<&str> {
        self.cma.get().map_or(Some("it has not been tried yet"), |cma| cma.as_ref().err().map(String::as_str))
    }

    unsafe fn pull(&self, member: usize, address: usize, target: *mut [u8], split: usize) -> io::Result<()> {
        let Some(Ok(pids)) = self.cma.get() else { unreachable!("all ranks agree on whether they can pull") };
        // SAFETY: the caller vouches for the target.
        unsafe { cma::read(pids[member], address, target, split) }
    }

    fn gone(&self, member: usize, how: Departure) -> Fault {
        if let Some(launcher) = &self.sockets.launcher {
            let _best_effort =
                rustix::net::send(launcher, &member.to_ne_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        Fault::Gone { rank: self.sockets.job_ranks[member], how }
    }
}

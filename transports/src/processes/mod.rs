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
pub use rendezvous::{SocketRendezvous, parent_identity};
pub use subprocess::{Subprocess, has_further_threads};

use crate::local::{Backend, Group, SetupMessage};
use crate::os::{self, Mapping};
use crate::{Departure, Fault, Watch, all_gather, lock};

/// One process's connections to the others of its host.
pub struct Sockets {
    rank: usize,
    inbox: OwnedFd,
    /// The writing ends of all inboxes, this process's included.
    peers: Vec<OwnedFd>,
    /// The processes' ranks in the whole job, in rising order.
    pub job_ranks: Vec<usize>,
    /// The socket to `allhands run`, if that started us. It is told of ranks that are gone, to know whom to blame.
    launcher: Option<OwnedFd>,
}

impl Sockets {
    /// The connections of a process that shares memory with no other.
    pub fn alone(job_rank: usize) -> Result<Self, Fault> {
        let (inbox, own) = socket::inbox().map_err(|error| Fault::refused("making a socket", error))?;
        Ok(Self { rank: 0, inbox, launcher: None, peers: vec![own], job_ranks: vec![job_rank] })
    }

    /// Joins the other processes in a group, and finds out whether all can read each other's memory.
    /// None will, unless all `try_cma`.
    pub fn join(self, try_cma: bool, watch: &dyn Watch) -> Result<Group, Fault> {
        let (rank, size) = (self.rank, self.peers.len());
        let is_locked = liveness::take(&self.peers[rank])?;
        let backend = Arc::new(ProcessBackend {
            sockets: self,
            has_lock: OnceLock::new(),
            fork_depth: os::process::count_forks(),
            early: Mutex::default(),
            cma: OnceLock::new(),
            exit_lock: RwLock::default(),
        });
        let weak = Arc::downgrade(&backend);
        lock(&os::process::BEFORE_FINALIZE).push(Box::new(move || weak.upgrade().iter().for_each(|own| own.hang_up())));
        let group = Group::first(backend.clone(), rank, size, watch)?;
        let has_lock = all_gather(&group, u8::from(is_locked), watch)?;
        backend.has_lock.get_or_init(|| has_lock.into_iter().map(|is_locked| is_locked != 0).collect());
        let proven = cma::probe_peers(&group, try_cma, watch)?;
        backend.cma.get_or_init(|| proven);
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
struct MessageHeader {
    from: usize,
    key: u64,
    /// The length of the memfd that comes with it, or zero if text follows.
    len: usize,
}

struct ProcessBackend {
    sockets: Sockets,
    /// Whether each rank holds a [`liveness`] lock, once all have joined.
    has_lock: OnceLock<Vec<bool>>,
    /// The fork depth of the process that joined.
    fork_depth: u32,
    /// Messages that came before they were asked for, by sender and key.
    early: Mutex<HashMap<(usize, u64), io::Result<SetupMessage>>>,
    /// The ranks' process ids, or why cross-memory attach cannot be used.
    cma: OnceLock<Result<Vec<libc::pid_t>, String>>,
    /// Held for reading while a peer's memory is written, and taken for good before the process hangs up.
    exit_lock: RwLock<()>,
}

impl ProcessBackend {
    /// Shows this process to the others of its host as ended, although it still has to wait for MPI.
    fn hang_up(&self) {
        // Peers will no longer wait for this process's helper threads, so those must write no more.
        std::mem::forget(self.exit_lock.write());
        let _best_effort = rustix::net::shutdown(&self.sockets.inbox, rustix::net::Shutdown::Both);
    }

    /// Whether the rank's liveness lock is gone, if that can be asked. A process does not see its own.
    fn is_lock_released(&self, local_rank: usize) -> Option<bool> {
        (self.has_lock.get()?[local_rank] && local_rank != self.sockets.rank)
            .then(|| liveness::is_released(&self.sockets.peers[local_rank]))
    }

    fn send(&self, to: usize, key: u64, len: usize, text: &str, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let header = MessageHeader { from: self.sockets.rank, key, len };
        let text = &text.as_bytes()[..text.len().min(socket::MAX_MESSAGE - size_of::<MessageHeader>())];
        let sent = socket::send(&self.sockets.peers[to], &[bytemuck::bytes_of(&header), text].concat(), file);
        // A rank that has ended is noticed by whoever waits for it.
        sent.or_else(|error| if self.has_ended(to) { Ok(()) } else { Err(error) })
    }
}

impl Backend for ProcessBackend {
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

    fn receive(&self, from: usize, key: u64, timeout: Duration) -> io::Result<Option<SetupMessage>> {
        loop {
            let mut early = lock(&self.early);
            if let Some(message) = early.remove(&(from, key)) {
                return message.map(Some);
            }
            let Some((message, file)) = socket::receive(&self.sockets.inbox)? else {
                drop(early);
                if socket::poll(&self.sockets.inbox, PollFlags::IN, timeout) { continue } else { return Ok(None) }
            };
            let (header, text) =
                message.split_at_checked(size_of::<MessageHeader>()).ok_or(io::ErrorKind::InvalidData)?;
            let header: MessageHeader = bytemuck::pod_read_unaligned(header);
            let message = match file {
                Some(file) => {
                    Mapping::of_file(file.as_fd(), header.len).map(|mapping| SetupMessage::Memory(mapping.into()))
                }
                // The kernel drops a descriptor for which this process has no room.
                None if header.len > 0 => Err(rustix::io::Errno::MFILE.into()),
                None => Ok(SetupMessage::Text(String::from_utf8_lossy(text).into_owned())),
            };
            early.insert((header.from, header.key), message);
        }
    }

    fn has_ended(&self, local_rank: usize) -> bool {
        socket::has_hung_up(&self.sockets.peers[local_rank]) || self.is_lock_released(local_rank) == Some(true)
    }

    fn has_died(&self, local_rank: usize) -> bool {
        // A process that waits for MPI to end has hung up, but keeps its lock.
        self.is_lock_released(local_rank).unwrap_or_else(|| socket::has_hung_up(&self.sockets.peers[local_rank]))
    }

    fn is_inherited(&self) -> bool {
        os::process::fork_depth() != self.fork_depth
    }

    fn guard_exit(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.exit_lock.read().ok()
    }

    fn is_threads(&self) -> bool {
        false
    }

    fn pull_obstacle(&self) -> Option<&str> {
        self.cma.get().map_or(Some("it has not been tried yet"), |cma| cma.as_ref().err().map(String::as_str))
    }

    unsafe fn pull(&self, local_rank: usize, address: usize, target: *mut [u8], max_transfer: usize) -> io::Result<()> {
        let Some(Ok(pids)) = self.cma.get() else { unreachable!("all ranks agree on whether they can pull") };
        // SAFETY: the caller vouches for the target.
        unsafe { cma::read(pids[local_rank], address, target, max_transfer) }
    }

    fn gone(&self, local_rank: usize, how: Departure) -> Fault {
        if let Some(launcher) = &self.sockets.launcher {
            let _best_effort =
                rustix::net::send(launcher, &local_rank.to_ne_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        Fault::Gone { rank: self.sockets.job_ranks[local_rank], how }
    }
}

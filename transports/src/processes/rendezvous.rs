//! Finding the other ranks of this host when a foreign launcher started them.
//!
//! Whoever first binds an abstract socket with the job's name is the *server*. The others connect and send it the
//! writing ends of their inboxes, and it sends everybody all of them. Abstract sockets have no permissions, so both
//! sides check the other's user id.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Sockets, socket};
use crate::{Fault, Watch};

const POLL_PERIOD: Duration = Duration::from_millis(20);

/// One rank's part in finding the others: it calls `open`, `connect` and `finish`, in that order.
pub struct SocketRendezvous {
    /// Its number in the whole job.
    rank: usize,
    address: SocketAddrUnix,
    socket: OwnedFd,
    /// Whether this rank is the server.
    pub is_server: bool,
    inbox: (OwnedFd, OwnedFd),
}

fn failure(error: impl Into<io::Error>) -> Fault {
    Fault::refused("meeting the other ranks of this host", error.into())
}

/// The process at the other end of `socket`. rustix cannot express the id 0 that it has in another PID namespace.
fn peer_of(socket: RawFd) -> Option<libc::ucred> {
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: u32::MAX, gid: 0 }, size_of::<libc::ucred>() as _);
    // SAFETY: the kernel writes at most `len` bytes to `peer`, and fails if the number is not an open socket.
    let code =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len) };
    (code == 0).then_some(peer)
}

fn is_same_user(socket: &OwnedFd) -> bool {
    peer_of(socket.as_raw_fd()).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// The process at the other end of the inherited socket `descriptor`, which identifies a launcher's local daemon.
pub fn parent_identity(descriptor: i32) -> Option<i32> {
    peer_of(descriptor).map(|peer| peer.pid).filter(|&pid| pid != 0)
}

/// Waits for a rank's number and the writing end of its inbox, or for an empty message.
fn read_entry(socket: &OwnedFd, watch: &dyn Watch) -> Result<Option<(usize, OwnedFd)>, Fault> {
    let start = Instant::now();
    loop {
        match socket::receive(socket).map_err(failure)? {
            Some((rank, Some(inbox))) if rank.len() == size_of::<usize>() => {
                return Ok(Some((bytemuck::pod_read_unaligned(&rank), inbox)));
            }
            Some((end, _)) if end == b"." => return Ok(None),
            // The kernel drops a descriptor for which this process has no room.
            Some((rank, None)) if rank.len() == size_of::<usize>() => return Err(failure(Errno::MFILE)),
            Some(_) => return Err(failure(io::Error::other("one of them failed or ended"))),
            None if socket::poll(socket, PollFlags::IN, POLL_PERIOD) => {}
            None => watch.check(start.elapsed())?,
        }
    }
}

impl SocketRendezvous {
    /// Becomes the server of the rendezvous called `name`, unless it has one.
    pub fn open(name: u64, rank: usize) -> Result<Self, Fault> {
        let name = format!("allhands-{name:016x}");
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failure)?;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        let socket = socket.map_err(failure)?;
        let is_server = match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => false,
            bound => bound.and_then(|()| net::listen(&socket, 4096)).map(|()| true).map_err(failure)?,
        };
        Ok(Self { rank, address, socket, is_server, inbox: socket::inbox().map_err(failure)? })
    }

    /// Introduces this rank to the server.
    pub fn connect(&self, watch: &dyn Watch) -> Result<(), Fault> {
        if self.is_server {
            return Ok(());
        }
        let start = Instant::now();
        // The server may be between binding and listening.
        while let Err(error) = net::connect(&self.socket, &self.address) {
            if !matches!(error, Errno::CONNREFUSED | Errno::INTR) || start.elapsed() > Duration::from_secs(10) {
                return Err(failure(error));
            }
            watch.check(start.elapsed())?;
            std::thread::sleep(Duration::from_micros(200));
        }
        if !is_same_user(&self.socket) {
            return Err(failure(io::Error::other("another user holds this job's socket")));
        }
        socket::send(&self.socket, bytemuck::bytes_of(&self.rank), Some(self.inbox.1.as_fd())).map_err(failure)
    }

    /// Waits until `expected` ranks have connected or, without a number, takes those that already have.
    pub fn finish(self, expected: Option<usize>, watch: &dyn Watch) -> Result<Sockets, Fault> {
        let mut entries = Vec::new();
        if self.is_server {
            entries.push((self.rank, self.inbox.1));
            let (start, mut clients) = (Instant::now(), Vec::new());
            let timeout = if expected.is_some() { POLL_PERIOD } else { Duration::ZERO };
            while Some(entries.len()) != expected {
                if socket::poll(&self.socket, PollFlags::IN, timeout) {
                    let client = net::accept_with(&self.socket, SocketFlags::CLOEXEC).map_err(failure)?;
                    if is_same_user(&client) {
                        entries.extend(read_entry(&client, watch)?);
                        clients.push(client);
                    }
                } else if let Some(expected) = expected {
                    let absent: Vec<usize> =
                        (0..expected).filter(|&rank| entries.iter().all(|e| e.0 != rank)).collect();
                    let note = format!("ranks {absent:?} did not arrive, or are in other network namespaces");
                    watch.check(start.elapsed()).map_err(|fault| fault.with_note(&note))?;
                } else {
                    break;
                }
            }
            for client in &clients {
                for (rank, inbox) in &entries {
                    socket::send(client, bytemuck::bytes_of(rank), Some(inbox.as_fd())).map_err(failure)?;
                }
                socket::send(client, b".", None).map_err(failure)?;
            }
        } else {
            while let Some(entry) = read_entry(&self.socket, watch)? {
                entries.push(entry);
            }
        }
        entries.sort_by_key(|entry| entry.0);
        let (ranks, peers): (Vec<usize>, Vec<OwnedFd>) = entries.into_iter().unzip();
        match ranks.binary_search(&self.rank) {
            Ok(rank) if ranks.windows(2).all(|pair| pair[0] != pair[1]) => {
                Ok(Sockets { rank, inbox: self.inbox.0, launcher: None, peers, job_ranks: ranks })
            }
            _ => Err(failure(io::Error::other("two processes claim the same rank of this job"))),
        }
    }
}

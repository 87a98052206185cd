//! One process's sockets, which carry the frames of all its groups. Nothing here waits, once all are connected.

use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use crate::job::eventually;

/// The queue that a frame joins at its receiver: the receiver's id for the group, a lane, and a rank of that group.
pub type Queue = [u64; 3];

/// What precedes a frame's bytes: its queue, and their number.
type Prefix = [u64; 4];

/// A socket to another process, with the bytes that it has yet to take and those that are no whole frame yet.
struct Connection {
    socket: UnixStream,
    unsent: VecDeque<u8>,
    unread: Vec<u8>,
    /// How many bytes have ever been queued for it.
    queued: usize,
    is_closed: bool,
}

pub struct Node {
    /// By rank in the job. There is none to this process.
    connections: Vec<Option<Connection>>,
    inbox: HashMap<Queue, VecDeque<Vec<u8>>>,
    /// The last id that was given to a group. The first group has 0.
    pub last_group_id: u64,
}

impl Node {
    /// Connects to each lower rank's socket in `folder`, and is connected to by each higher rank.
    pub fn connect(folder: &Path, rank: usize, size: usize) -> std::io::Result<Self> {
        let listener = UnixListener::bind(folder.join(rank.to_string()))?;
        let mut sockets: Vec<Option<UnixStream>> = (0..size).map(|_| None).collect();
        for (lower, socket) in sockets[..rank].iter_mut().enumerate() {
            eventually("a lower rank listens", Duration::from_secs(120), || {
                *socket = UnixStream::connect(folder.join(lower.to_string())).ok();
                socket.is_some()
            });
            socket.as_ref().unwrap().write_all(&rank.to_ne_bytes())?;
        }
        for _ in rank + 1..size {
            let (mut socket, mut higher) = (listener.accept()?.0, [0; _]);
            socket.read_exact(&mut higher)?;
            sockets[usize::from_ne_bytes(higher)] = Some(socket);
        }
        sockets.iter().flatten().try_for_each(|socket| socket.set_nonblocking(true))?;
        let open = |socket| Connection { socket, unsent: [].into(), unread: Vec::new(), queued: 0, is_closed: false };
        let connections = sockets.into_iter().map(|socket| socket.map(open)).collect();
        Ok(Self { connections, inbox: HashMap::new(), last_group_id: 0 })
    }

    /// Queues the frame `parts.concat()` for the process `to`, and gives its end for [`Self::has_sent`].
    pub fn send(&mut self, to: usize, queue @ [group, lane, rank]: Queue, parts: &[&[u8]]) -> usize {
        let frame = parts.concat();
        let Some(connection) = &mut self.connections[to] else {
            self.queue(queue).push_back(frame);
            return 0;
        };
        connection.unsent.extend(bytemuck::bytes_of::<Prefix>(&[group, lane, rank, frame.len() as u64]));
        connection.unsent.extend(&frame);
        connection.queued += size_of::<Prefix>() + frame.len();
        connection.write();
        connection.queued
    }

    /// Whether the frame with this `end` will reach the process `to` even if this one makes no further call.
    pub fn has_sent(&self, to: usize, end: usize) -> bool {
        self.connections[to].as_ref().is_none_or(|connection| connection.queued - connection.unsent.len() >= end)
    }

    pub fn is_closed(&self, process: usize) -> bool {
        self.connections[process].as_ref().is_some_and(|connection| connection.is_closed)
    }

    /// The frames that have arrived in `queue`, oldest first.
    pub fn queue(&mut self, queue: Queue) -> &mut VecDeque<Vec<u8>> {
        self.inbox.entry(queue).or_default()
    }

    /// Writes and reads all that the sockets allow, and tells whether a long frame has moved on.
    ///
    /// A frame that arrives in one piece does not count, or the announcements of waiting ranks would put off timeouts.
    pub fn progress(&mut self) -> bool {
        let mut has_moved = false;
        for connection in self.connections.iter_mut().flatten() {
            let before = (connection.unsent.len(), connection.unread.len());
            connection.write();
            let read = connection.socket.read_to_end(&mut connection.unread);
            connection.is_closed |= !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            while let Some((prefix, rest)) = connection.unread.split_at_checked(size_of::<Prefix>())
                && let [group, lane, rank, len] = bytemuck::pod_read_unaligned::<Prefix>(prefix)
                && let Some(frame) = rest.get(..len as usize)
            {
                self.inbox.entry([group, lane, rank]).or_default().push_back(frame.to_vec());
                connection.unread.drain(..size_of::<Prefix>() + len as usize);
            }
            has_moved |= before != (connection.unsent.len(), connection.unread.len());
        }
        has_moved
    }
}

impl Connection {
    /// A full socket is tried again later, and a broken one is noticed by reading it.
    fn write(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(len) = self.socket.write(self.unsent.as_slices().0)
        {
            self.unsent.drain(..len);
        }
    }
}

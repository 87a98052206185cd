//! What the counters and the timeline are told about messages.

use super::Message;
use crate::communicator::Core;
use crate::{Algorithm, Operation, Path, Transport};

/// How many messages of a call the timeline lists.
const LISTED: usize = 8;

impl Core {
    /// Describes the current call, which `how` says more about. A receive that may be shorter has `received` elements.
    #[cold]
    pub(super) fn note_messages(&self, messages: &[Message<'_>], received: Option<usize>, how: &str) {
        let used = || messages.iter().filter_map(|message| Some((message.label.peer?, message)));
        let bytes = |message: &Message<'_>| {
            let notice = message.label.notice;
            received.filter(|_| notice.at_most).unwrap_or(notice.count) * message.device.1
        };
        let on_device = used().any(|(_, message)| message.label.notice.on_device);
        let peers = used().map(|(peer, _)| peer);
        let path = self.message_path(peers, used().map(|(_, message)| bytes(message)).max().unwrap_or(0));
        #[cfg(feature = "nccl")]
        let path = match (on_device, self.gpus.get()) {
            (true, Some(connection)) => connection.choose(Operation::SendRecv, 0).path,
            (true, None) => Path { transport: Transport::Pinned, ..path },
            (false, _) => path,
        };
        let describe = |(peer, message): (usize, &Message<'_>)| {
            let notice = message.label.notice;
            format!("{} rank {peer} with tag {}", if notice.is_send { "to" } else { "from" }, notice.tag)
        };
        self.note_whole(Some(path), used().map(|(_, message)| bytes(message)).sum(), || {
            let listed: Vec<String> = used().take(LISTED).map(describe).collect();
            let (place, more) =
                (if on_device { "on a GPU, " } else { "" }, if used().count() > LISTED { ", …" } else { "" });
            format!("{how}{place}{}{more}", listed.join(", "))
        });
    }

    /// The path of messages of up to `bytes` with `peers`. It is hierarchical if they are on this host and on others.
    pub(crate) fn message_path(&self, peers: impl Iterator<Item = usize>, bytes: usize) -> Path {
        let (path, hosts) = (self.tables.all.choose(Operation::SendRecv, bytes), &self.topology.host_of);
        let (mut near, mut far) = (false, false);
        for peer in peers {
            let is_near = hosts.get(peer) == Some(&hosts[self.rank]) && path.transport != Transport::Mpi;
            (near, far) = (near || is_near, far || !is_near);
        }
        match (near, far) {
            (true, true) => Path { algorithm: Algorithm::Hierarchical, ..path },
            (false, true) => Path { transport: Transport::Mpi, algorithm: Algorithm::Direct, ..path },
            (_, false) => Path { algorithm: Algorithm::Direct, ..path },
        }
    }
}

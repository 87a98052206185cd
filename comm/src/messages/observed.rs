//! What the counters and the timeline are told about messages.

use super::{Message, Messenger};
use crate::{Algorithm, Operation, Path};

/// How many messages of a call the timeline lists.
const LISTED: usize = 8;

impl Messenger {
    /// Describes the current call, which `how` says more about. A receive that may be shorter has `received` elements.
    /// `device_path` is the path of those on a GPU.
    #[cold]
    pub fn note_messages(
        &self,
        messages: &[Message<'_>],
        received: Option<usize>,
        device_path: Option<Path>,
        how: &str,
    ) {
        let used = || messages.iter().filter_map(|message| Some((message.label.peer?, message)));
        let bytes = |message: &Message<'_>| {
            let notice = message.label.notice;
            received.filter(|_| notice.at_most).unwrap_or(notice.count) * message.device.1
        };
        let on_device = used().any(|(_, message)| message.label.notice.on_device);
        let peers = used().map(|(peer, _)| peer);
        let longest = used().map(|(_, message)| bytes(message)).max().unwrap_or(0);
        let path = device_path.filter(|_| on_device).unwrap_or_else(|| self.message_path(peers, longest));
        let describe = |(peer, message): (usize, &Message<'_>)| {
            let notice = message.label.notice;
            format!("{} rank {peer} with tag {}", if notice.is_send { "to" } else { "from" }, notice.tag)
        };
        self.group.tracer.note_whole(Some(path), used().map(|(_, message)| bytes(message)).sum(), || {
            let listed: Vec<String> = used().take(LISTED).map(describe).collect();
            let (place, more) =
                (if on_device { "on a GPU, " } else { "" }, if used().count() > LISTED { ", …" } else { "" });
            format!("{how}{place}{}{more}", listed.join(", "))
        });
    }

    /// The path of messages of up to `bytes` with `peers`. It is hierarchical if they are on this host and on others.
    pub(crate) fn message_path(&self, peers: impl Iterator<Item = usize>, bytes: usize) -> Path {
        let (path, hosts) = (self.group.tables.all.choose(Operation::SendRecv, bytes), &self.group.topology.host_of);
        let (mut near, mut far) = (false, false);
        for peer in peers {
            let is_near = hosts.get(peer) == Some(&hosts[self.group.rank]) && !path.transport.is_network();
            (near, far) = (near || is_near, far || !is_near);
        }
        match (near, far) {
            (true, true) => Path { algorithm: Algorithm::Hierarchical, ..path },
            (false, true) => Path {
                transport: self.group.job.network.unwrap_or(path.transport),
                algorithm: Algorithm::Direct,
                ..path
            },
            (_, false) => Path { algorithm: Algorithm::Direct, ..path },
        }
    }
}

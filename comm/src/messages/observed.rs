//! What the counters and the timeline are told about messages.

use super::{Envelope, Message, Messenger, goes_through_shared_memory};
use crate::{Algorithm, Operation, Path};

/// How many messages of a call the timeline lists.
const LISTED: usize = 8;

impl Messenger {
    /// Describes the current call to the tracer, in words that begin with `how`. A receive that may be shorter has
    /// `received` elements, and `device_path` is the path of the messages on a GPU.
    #[cold]
    pub fn note_messages(
        &self,
        messages: &[Message<'_>],
        received: Option<usize>,
        device_path: Option<Path>,
        how: &str,
    ) {
        let used = || messages.iter().filter_map(|message| Some((message.peer?, message)));
        let bytes = |message: &Message<'_>| {
            let envelope = message.envelope.get();
            received.filter(|_| envelope.has(Envelope::AT_MOST)).unwrap_or(envelope.count()) * message.data_type.size
        };
        let on_device = used().any(|(_, message)| message.is_on_device());
        let peers = used().map(|(peer, _)| peer);
        let longest = used().map(|(_, message)| bytes(message)).max().unwrap_or(0);
        let path = device_path.filter(|_| on_device).unwrap_or_else(|| self.message_path(peers, longest));
        let describe = |(peer, message): (usize, &Message<'_>)| {
            format!("{} rank {peer} with tag {}", if message.is_send() { "to" } else { "from" }, message.tag())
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
        let (path, mut is_used) = (self.group.tables.all.choose(Operation::SendRecv, bytes), [false; 2]);
        peers.for_each(|peer| is_used[usize::from(goes_through_shared_memory(&self.group, peer, bytes))] = true);
        let [on_network, in_memory] = is_used;
        let transport = self.group.job.network.filter(|_| on_network && !in_memory).unwrap_or(path.transport);
        let algorithm = if on_network && in_memory { Algorithm::Hierarchical } else { Algorithm::Direct };
        Path { transport, algorithm, ..path }
    }
}

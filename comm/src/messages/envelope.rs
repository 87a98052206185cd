//! What the two ends of a message tell each other, whether they agree, and the error if they do not.

use super::Message;
use crate::base::{DataType, Key, memory_kind};
use crate::group::Group;
use crate::{Call, Disagreement, Error};

/// What one end sends or expects, in the three words in which it travels.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    /// A program's tags have 32 bits. Longer ones, of up to 59 bits, are the library's own.
    tag_and_flags: u64,
    /// The data type's id, with the digest of the call's key mixed in if it has one.
    type_id: u64,
    count: u64,
}

impl Envelope {
    pub const SEND: u64 = 1;
    /// It is a receive that takes a shorter message too.
    pub const AT_MOST: u64 = 2;
    /// Its call has a bad argument, and the peer is to fail too.
    pub const INVALID: u64 = 4;
    pub const ON_DEVICE: u64 = 8;
    const HAS_KEY: u64 = 16;
    const FLAG_BITS: u32 = 5;

    pub fn new(is_send: bool, tag: u32, data_type: DataType, count: usize) -> Self {
        Self::decode([is_send.into(), data_type.id, count as u64]).with_tag(tag.into())
    }

    pub fn encode(self) -> [u64; 3] {
        [self.tag_and_flags, self.type_id, self.count]
    }

    /// It goes word by word. A cast would load two words that were just stored one by one, which stalls the core.
    pub fn decode([tag_and_flags, type_id, count]: [u64; 3]) -> Self {
        Self { tag_and_flags, type_id, count }
    }

    pub fn has(self, flag: u64) -> bool {
        self.tag_and_flags & flag != 0
    }

    pub fn tag(self) -> u64 {
        self.tag_and_flags >> Self::FLAG_BITS
    }

    pub fn count(self) -> usize {
        self.count as usize
    }

    pub fn with(self, flag: u64, is_set: bool) -> Self {
        Self { tag_and_flags: self.tag_and_flags & !flag | if is_set { flag } else { 0 }, ..self }
    }

    pub fn with_tag(self, tag: u64) -> Self {
        Self { tag_and_flags: tag << Self::FLAG_BITS | (self.tag_and_flags % (1 << Self::FLAG_BITS)), ..self }
    }

    #[inline]
    pub fn with_type(self, data_type: DataType, key: Option<&Key>) -> Self {
        Self { type_id: data_type.id ^ key.map_or(0, |key| key.digest), ..self.with(Self::HAS_KEY, key.is_some()) }
    }

    pub fn has_type(self, data_type: DataType, key: Option<&Key>) -> bool {
        self.type_id == self.with_type(data_type, key).type_id
    }

    /// Whether a send and the receive that it is paired with agree. Both ends get the same answer.
    #[inline]
    pub fn agrees_with(self, other: Self) -> bool {
        let takes_less = |receive: Self, send: Self| receive.has(Self::AT_MOST) && send.count < receive.count;
        (self.count == other.count || takes_less(self, other) || takes_less(other, self))
            && self.type_id == other.type_id
            && self.has(Self::ON_DEVICE) == other.has(Self::ON_DEVICE)
            && !(self.has(Self::INVALID) || other.has(Self::INVALID))
    }
}

/// The error for `message`, which does not agree with `theirs`, the envelope of `peer`.
#[cold]
pub(super) fn mismatch(group: &Group, call: Call, message: &Message<'_>, peer: usize, theirs: Envelope) -> Error {
    if theirs.has(Envelope::INVALID) {
        let detail = format!("{} has a bad peer or buffer in the same call", group.name(&[peer]));
        return Error::InvalidArgument { call, rank: peer, detail };
    }
    let own = message.envelope.get();
    let (sender, sent, receiver, expected) =
        if message.is_send() { (group.rank, own, peer, theirs) } else { (peer, theirs, group.rank, own) };
    let error = |what, sends: &str, expects: &str| {
        let detail = format!("{} sends {sends}, but rank {receiver} expects {expects}", group.name(&[sender]));
        Error::Mismatch { call, what, ranks: vec![sender], detail }
    };
    let [sent_from, expected_in] = [sent, expected].map(|end| memory_kind(end.has(Envelope::ON_DEVICE)));
    if sent_from != expected_in {
        return error(Disagreement::Memory, sent_from, &format!("{expected_in} from it"));
    }
    let type_name = |end: Envelope| match end.type_id == own.type_id {
        true => message.data_type.name(),
        false => DataType::from_id(end.type_id).map_or("another type", DataType::name),
    };
    let (what, expected_type) = match [sent, expected].map(|end| end.has(Envelope::HAS_KEY)) {
        _ if sent.type_id == expected.type_id => (Disagreement::Count, String::new()),
        [false, false] => (Disagreement::ElementType, format!(" × {}", type_name(expected))),
        [true, true] => return error(Disagreement::Key, "with one key", "another key or another element type"),
        [true, false] => return error(Disagreement::Key, "with a key", "none"),
        [false, true] => return error(Disagreement::Key, "with no key", "one"),
    };
    let at_most = if expected.has(Envelope::AT_MOST) { "at most " } else { "" };
    let sends = format!("{} × {}", sent.count, type_name(sent));
    error(what, &sends, &format!("{at_most}{}{expected_type} from it", expected.count))
}

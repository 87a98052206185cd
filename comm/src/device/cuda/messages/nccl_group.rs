//! Which messages of a call go through NCCL, and when.
//!
//! On the host a message ends once its two ends have been started. In NCCL it may also wait for the other messages
//! of both ends' groups, and through those for further ranks: a group connects as a whole, and its messages queue on
//! shared channels. So a group is started only if all that it can wait for are sure to be started too.
//!
//! 1. Each end of a message votes: for NCCL once all device messages of its call have been paired, and against if
//!    that takes too long, since the rest may be started only after this one has ended. Unless both are for it, the
//!    message goes through pinned memory at once.
//! 2. The calls that NCCL's messages link, however indirectly, wait until each of them has nothing else left to move.
//!    None of them then depends on what a program does next, and none has returned, so they are like one collective:
//!    each rank has one group in it, and all ranks start their groups in one order.
//! 3. Thread ranks then wait until all those groups have been launched. A program that went on to allocate or free could
//!    otherwise wait for its own kernel while it keeps a peer from launching.

use std::time::{Duration, Instant};

use allhands_transports::gpu::{Region, nccl};
use allhands_transports::{Fault, lock};

use super::{Exchange, FROM_RECEIVER, FROM_SENDER, GpuMessage};
use crate::base::{Input, Output};
use crate::device::cuda::Connection;
use crate::messages::Message;

/// The tag of the barriers of the second and third steps.
const BARRIER: u64 = 3 << 32;
/// A call waits this long for its other messages to be paired, plus the time its data would take through pinned memory.
const VOTE_DELAY: Duration = Duration::from_millis(5);
/// A guess at that path's speed, which is 10 GB/s.
const PINNED_BYTES_PER_NANOSECOND: usize = 10;

/// The bits of a vote: it is for NCCL, and its call has device messages with no third rank.
const FOR_NCCL: u8 = 1;
const ONE_PEER: u8 = 2;

/// The messages that go through NCCL.
#[derive(Default)]
pub(super) struct NcclGroup<'a> {
    /// Those of one lane are in the order in which they were started.
    messages: Vec<(GpuMessage<'a>, Region<'a>)>,
    /// The peers to enter the barrier of step 2 with. Two ranks that have messages only with each other need none.
    neighbours: Vec<usize>,
}

impl<'a> Exchange<'a> {
    /// Votes on `item`, which has been paired and moves `data`, and tells whether it was added to the group.
    pub(super) async fn joins_group(&self, item: &GpuMessage<'a>, data: Region<'a>) -> Result<bool, Fault> {
        let deadline = *self.vote_deadline.get_or_init(|| {
            let bytes: usize = self.items.iter().map(|item| item.buffer.len()).sum();
            Instant::now() + VOTE_DELAY + Duration::from_nanos((bytes / PINNED_BYTES_PER_NANOSECOND) as u64)
        });
        // The deadline counts only in a poll that achieved nothing, since the envelopes may have come and be unread.
        self.until(|| Ok(self.is_all_paired() || (!self.has_moved.get() && Instant::now() > deadline))).await?;
        let own = [if self.is_all_paired() { FOR_NCCL } else { 0 } | if self.has_one_peer() { ONE_PEER } else { 0 }];
        let (mut theirs, (to, from)) =
            ([0u8], if item.message.is_send() { (FROM_SENDER, FROM_RECEIVER) } else { (FROM_RECEIVER, FROM_SENDER) });
        self.deliver(&[
            Message::send_raw(Input::of(&own), item.peer, 0).with_tag(to + item.message.tag()),
            Message::recv_raw(Output::of(&mut theirs), item.peer, 0).with_tag(from + item.message.tag()),
        ])
        .await?;
        let (both, mut group) = (own[0] & theirs[0], self.for_nccl.borrow_mut());
        if both & FOR_NCCL != 0 {
            group.messages.push((*item, data));
            if both & ONE_PEER == 0 && item.peer != self.device.group.rank && !group.neighbours.contains(&item.peer) {
                group.neighbours.push(item.peer);
            }
        } else if own[0] & FOR_NCCL == 0 {
            let (call, peer) = (self.call, item.peer);
            tracing::debug!(target: "allhands", "{call}: a message with rank {peer} leaves NCCL, since another is late");
        }
        Ok(both & FOR_NCCL != 0)
    }

    fn is_all_paired(&self) -> bool {
        let engine = lock(&self.device.messenger.engine);
        let rest = self.items[self.paired.get()..].iter();
        self.paired.set(self.paired.get() + rest.take_while(|item| engine.agreed_len(item.message).is_some()).count());
        self.paired.get() == self.items.len()
    }

    /// The items are sorted by peer, so the first and the last tell.
    fn has_one_peer(&self) -> bool {
        self.items.first().map(|item| item.peer) == self.items.last().map(|item| item.peer)
    }

    /// Starts the group, once all lanes have ended.
    pub(super) fn start_group(&self, connection: &Connection) -> Result<(), Fault> {
        let NcclGroup { mut messages, neighbours } = self.for_nccl.take();
        if messages.is_empty() {
            return Ok(());
        }
        if !neighbours.is_empty() {
            self.drive([self.barrier(neighbours)])?;
        }
        // NCCL has no tags, and pairs the messages of two ranks in order.
        messages.sort_by_key(|(item, _)| item.lane());
        let calls = messages.iter().map(|&(item, data)| match item.message.is_send() {
            true => nccl::Call::Send { data, to: item.peer },
            false => nccl::Call::Receive { data, from: item.peer },
        });
        connection.with_arena(self.call, self.queue, |_| self.device.start_nccl(self.call, self.queue, calls))??;
        if self.device.group.links.ranks_are_threads() {
            let mut peers: Vec<_> =
                messages.iter().map(|(item, _)| item.peer).filter(|&peer| peer != self.device.group.rank).collect();
            peers.dedup();
            self.drive([self.barrier(peers)])?;
        }
        Ok(())
    }

    /// A barrier among all ranks that are linked to this one through `neighbours`, however indirectly.
    ///
    /// No rank knows who those are. In each round neighbours swap the sets of the ranks that they have heard of, which
    /// reach one link further each time. A set that does not grow holds all, and each of them has sent one. A last
    /// round says so, which ends the wait of those that hear it too.
    async fn barrier(&self, mut neighbours: Vec<usize>) -> Result<(), Fault> {
        // A bit for each rank, and then a word that marks the last round.
        let words = self.device.group.size().div_ceil(64);
        let mut known = vec![0u64; words + 1];
        neighbours.iter().chain([&self.device.group.rank]).for_each(|rank| known[rank / 64] |= 1 << (rank % 64));
        while !neighbours.is_empty() {
            let mut heard = vec![vec![0u64; words + 1]; neighbours.len()];
            let both = |(&peer, theirs)| {
                [Message::send_raw(Input::of(&known), peer, 0), Message::recv_raw(Output::of(theirs), peer, 0)]
            };
            let round = neighbours
                .iter()
                .zip(heard.iter_mut().map(Vec::as_mut_slice))
                .flat_map(both)
                .map(|message| message.with_tag(BARRIER));
            self.deliver(&round.collect::<Vec<_>>()).await?;
            if known[words] != 0 {
                break;
            }
            let before = known.clone();
            heard.iter().for_each(|theirs| known.iter_mut().zip(theirs).for_each(|(own, theirs)| *own |= theirs));
            known[words] |= u64::from(known == before);
            let mut go_on = heard.iter().map(|theirs| theirs[words] == 0);
            neighbours.retain(|_| go_on.next() == Some(true));
        }
        Ok(())
    }
}

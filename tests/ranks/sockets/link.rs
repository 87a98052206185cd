//! A group of ranks on the sockets: its rounds, its messages and its failures.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use allhands::raw::transports::{
    Departure, Envelope, EnvelopeCounts, Event, Fault, Header, Link, Mailbox, Progress, Round, Watch, lock,
    poll_until_done,
};

use super::node::Node;

/// The kinds of frame. Those of one kind from one rank arrive in order.
#[derive(Clone, Copy)]
enum Lane {
    Round,
    Envelope,
    /// How a rank has left. It comes after all that the rank has sent.
    Departure,
    /// The group's faults. All are filed under rank 0, so that the first to arrive stays the first.
    Failure,
    /// These are for the whole job, and so are filed under its first group.
    Announcement,
}

#[derive(Clone)]
struct Endpoint {
    node: Arc<Mutex<Node>>,
    rank: usize,
    job_size: usize,
    /// Each member's rank in the job, and its id for this group.
    members: Vec<(usize, u64)>,
}

impl Endpoint {
    /// The node, with all that has arrived by now.
    fn node(&self) -> MutexGuard<'_, Node> {
        let mut node = lock(&self.node);
        node.progress();
        node
    }

    fn send(&self, to: usize, lane: Lane, filed_under: usize, parts: &[&[u8]]) -> usize {
        let (process, group_id) = self.members[to];
        lock(&self.node).send(process, [group_id, lane as u64, filed_under as u64], parts)
    }

    fn frames<'a>(&self, node: &'a mut Node, lane: Lane, from: usize) -> &'a mut VecDeque<Vec<u8>> {
        node.queue([self.members[self.rank].1, lane as u64, from as u64])
    }

    fn fault(&self, node: &mut Node, lane: Lane, from: usize) -> Option<Fault> {
        self.frames(node, lane, from).front().map(|text| Fault::decode(&String::from_utf8_lossy(text)))
    }

    fn tell_all(&self, lane: Lane, filed_under: usize, fault: &Fault) {
        (0..self.members.len()).for_each(|to| _ = self.send(to, lane, filed_under, &[fault.encode().as_bytes()]));
    }

    fn departure(&self, node: &mut Node, rank: usize) -> Option<Fault> {
        let death = Fault::Gone { rank: self.members[rank].0, how: Departure::Died };
        self.fault(node, Lane::Departure, rank).or(node.is_closed(self.members[rank].0).then_some(death))
    }

    /// Fails if the group has failed, or if one of the `needed` ranks is gone.
    fn check(&self, node: &mut Node, needed: impl IntoIterator<Item = usize>) -> Result<(), Fault> {
        let failure = self.fault(node, Lane::Failure, 0);
        failure.or_else(|| needed.into_iter().find_map(|rank| self.departure(node, rank))).map_or(Ok(()), Err)
    }

    fn fail(&self, fault: Fault) -> Fault {
        let earlier = self.fault(&mut self.node(), Lane::Failure, 0);
        earlier.unwrap_or_else(|| {
            self.tell_all(Lane::Failure, 0, &fault);
            fault
        })
    }
}

pub struct SocketLink(Endpoint);

impl SocketLink {
    /// The link among all ranks of the job.
    pub fn new(node: Node, rank: usize, size: usize) -> Self {
        let members = (0..size).map(|process| (process, 0)).collect();
        Self(Endpoint { node: Arc::new(Mutex::new(node)), rank, job_size: size, members })
    }
}

impl Link for SocketLink {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn size(&self) -> usize {
        self.0.members.len()
    }

    /// Each rank sends every rank, itself included, one frame: its header, and then a copy of its data for that rank.
    unsafe fn round(&self, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        let (end, ranks, header) = (&self.0, 0..self.size(), round.header.unwrap_or_default());
        // An empty span may lie outside its buffer.
        let data = |to: usize| round.buffers.source().get(round.sends[to].clone()).unwrap_or_default();
        let send = |to| end.send(to, Lane::Round, end.rank, &[bytemuck::bytes_of(&header), data(to)]);
        let frame_ends: Vec<usize> = ranks.clone().map(send).collect();
        let awaited = |node: &mut Node| -> Vec<usize> {
            let is_awaited = |&rank: &usize| {
                end.frames(node, Lane::Round, rank).is_empty() || !node.has_sent(end.members[rank].0, frame_ends[rank])
            };
            ranks.clone().filter(is_awaited).collect()
        };
        let poll = || {
            let node = &mut *lock(&end.node);
            let unfinished = if node.progress() { Progress::Moved } else { Progress::Idle };
            Ok(if awaited(node).is_empty() { Progress::Done } else { unfinished })
        };
        let check = || {
            let node = &mut *lock(&end.node);
            let needed = awaited(node);
            end.check(node, needed)
        };
        poll_until_done(watch, poll, check)?;

        let take = |from| end.frames(&mut lock(&end.node), Lane::Round, from).pop_front().unwrap();
        let frames: Vec<Vec<u8>> = ranks.map(take).collect();
        let (headers, data): (Vec<_>, Vec<_>) = frames.iter().map(|frame| frame.split_at(size_of::<Header>())).unzip();
        let merged = headers.into_iter().map(bytemuck::pod_read_unaligned).reduce(Header::merge).unwrap();
        let received = round.receives.iter().zip(data).filter(|(span, _)| merged.agrees() && !span.is_empty());
        match (round.fold, received.clone().next()) {
            (Some(fold), Some((span, _))) => {
                let operands: Vec<*const u8> = received.map(|(_, data)| data[..span.len()].as_ptr()).collect();
                // SAFETY: there is an operand, and each is as long as the target and lies in a frame of its own.
                unsafe { fold.apply(round.buffers.target()[span.clone()].as_mut_ptr(), &operands, span.len()) };
            }
            _ => received.for_each(|(span, data)| round.buffers.target()[span.clone()].copy_from_slice(data)),
        }
        Ok(merged)
    }

    fn mailbox(&self) -> Box<dyn Mailbox> {
        let peers = vec![Default::default(); self.size()];
        Box::new(SocketMailbox { end: self.0.clone(), peers, last_frame: Vec::new() })
    }

    fn reserve_id(&self) -> u64 {
        let mut node = lock(&self.0.node);
        node.last_group_id += 1;
        node.last_group_id
    }

    fn subgroup(&self, members: &[(usize, u64)], _: &dyn Watch) -> Result<Box<dyn Link>, Fault> {
        let rank = members.iter().position(|member| member.0 == self.0.rank).unwrap();
        let members = members.iter().map(|&(rank, group_id)| (self.0.members[rank].0, group_id)).collect();
        Ok(Box::new(Self(Endpoint { rank, members, ..self.0.clone() })))
    }

    fn fail(&self, fault: Fault) -> Fault {
        self.0.fail(fault)
    }

    fn progress(&self) -> Result<(), Fault> {
        self.0.check(&mut self.0.node(), None)
    }

    fn leave(&self) {
        let gone = Fault::Gone {
            rank: self.0.members[self.0.rank].0,
            how: if std::thread::panicking() { Departure::Panicked } else { Departure::Left },
        };
        self.0.tell_all(Lane::Departure, self.0.rank, &gone);
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.0.departure(&mut self.0.node(), rank).is_some()
    }

    fn announce(&self, text: &str) {
        let queue = [0, Lane::Announcement as u64, self.0.members[self.0.rank].0 as u64];
        (0..self.0.job_size).for_each(|process| _ = lock(&self.0.node).send(process, queue, &[text.as_bytes()]));
    }

    fn last_announcement(&self, rank: usize) -> (u64, String) {
        let mut node = self.0.node();
        let texts = node.queue([0, Lane::Announcement as u64, self.0.members[rank].0 as u64]);
        (texts.len() as u64, texts.back().map(|text| String::from_utf8_lossy(text).into()).unwrap_or_default())
    }
}

impl Drop for SocketLink {
    fn drop(&mut self) {
        self.leave();
    }
}

/// It has no payload limit, so each message is one frame.
struct SocketMailbox {
    end: Endpoint,
    /// For each rank, the counts of envelopes, and the ends of the frames that may not have been sent yet.
    peers: Vec<(EnvelopeCounts, VecDeque<usize>)>,
    last_frame: Vec<u8>,
}

impl Mailbox for SocketMailbox {
    fn post(&mut self, to: usize, envelope: Envelope, payload: &[u8]) -> Result<(), Fault> {
        let (counts, unsent) = &mut self.peers[to];
        unsent.push_back(self.end.send(to, Lane::Envelope, self.end.rank, &[bytemuck::bytes_of(&envelope), payload]));
        counts.posted += 1;
        Ok(())
    }

    fn next(&mut self, peer: usize) -> Result<Option<Event<'_>>, Fault> {
        let node = &mut *lock(&self.end.node);
        let moved = node.progress().then_some(Event::Moved);
        let Some(frame) = self.end.frames(node, Lane::Envelope, peer).pop_front() else { return Ok(moved) };
        self.peers[peer].0.taken += 1;
        self.last_frame = frame;
        let (envelope, payload) = self.last_frame.split_at(size_of::<Envelope>());
        Ok(Some(Event::Envelope(bytemuck::pod_read_unaligned(envelope), payload)))
    }

    fn envelope_counts(&self, peer: usize) -> EnvelopeCounts {
        self.peers[peer].0
    }

    fn flush(&mut self, peer: usize) -> Result<u64, Fault> {
        let (node, (counts, unsent)) = (lock(&self.end.node), &mut self.peers[peer]);
        unsent.retain(|&frame_end| !node.has_sent(self.end.members[peer].0, frame_end));
        Ok(counts.posted - unsent.len() as u64)
    }

    fn check(&mut self, peer: usize) -> Result<(), Fault> {
        self.end.check(&mut self.end.node(), Some(peer))
    }

    fn abandon(&mut self, fault: &Fault) {
        self.end.fail(fault.clone());
    }
}

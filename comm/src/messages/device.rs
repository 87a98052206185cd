//! Messages whose buffers are on a GPU.
//!
//! Both ends first compare notices as for any message, with no data. Over NCCL, all messages of the call that fit then
//! go on the stream as one group. On the other paths the data follows at once, as host messages with the same tag:
//! pieces of it through pinned memory, or the places of pieces in the sender's arena.
//!
//! So the messages of one peer, direction and tag form a *lane* and go one after another. Lanes must not wait for each
//! other, since a peer may need one to end before it calls for the next: each is a future, and one loop polls them all.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};

use allhands_transports::gpu::{Pinned, Queue, Region, View, nccl, on_stream};
use allhands_transports::{Fault, Progress, lock};

use super::Message;
use super::batch::Label;
use super::engine::{CALL_NUMBERS, Notice};
use crate::buffer::OnDevice;
use crate::communicator::Core;
use crate::cudarc::driver::CudaEvent;
use crate::gpu::{Connection, Polling};
use crate::watch::Vigil;
use crate::{Call, Communicator, Error, Operation, Result, Transport};

/// The most bytes that pass through pinned memory at a time.
const PINNED_PIECE: usize = 2 << 20;

/// A message of the call, with a peer.
#[derive(Clone, Copy)]
struct Item<'a> {
    label: Label,
    peer: usize,
    host: *mut u8,
    /// For a device buffer, its memory and the size of its elements.
    device: Option<(Region<'a>, usize)>,
}

impl<'a> Item<'a> {
    fn lane(&self) -> (usize, bool, u32) {
        (self.peer, self.label.notice.is_send, self.label.notice.tag)
    }

    /// The device memory that the message fills or empties, given the peer's notice.
    fn data(&self, theirs: Notice) -> Option<Region<'a>> {
        self.device.map(|(region, unit)| region.slice(0..theirs.count.min(self.label.notice.count) * unit))
    }
}

/// One call.
struct Exchange<'a> {
    core: &'a Core,
    call: Call,
    queue: &'a Queue,
    transport: Transport,
    items: &'a [Item<'a>],
    /// For each item, the peer's notice or the reason why the two do not fit.
    answers: RefCell<Vec<Option<Result<Notice>>>>,
    has_moved: Cell<bool>,
}

impl Communicator {
    /// As `transfer`, for messages of which some are on a GPU.
    pub(super) fn deliver_with_devices(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        let core = &*self.core;
        // A started collective may be setting the connection up, and its kernels must come first on all ranks.
        core.background.finish(&self.core);
        let connection = core.gpus.get();
        let number = connection.map_or(0, |connection| connection.exchanges.fetch_add(1, Ordering::Relaxed));
        for Message { label, device, .. } in messages.iter_mut() {
            label.notice.invalid = device.0.view.as_ref().is_some_and(|view| !crate::gpu::is_own(self, view));
            label.notice.call = number % CALL_NUMBERS;
        }
        let is_used = |message: &Message<'_>| message.label.peer.is_some() && message.device.0.is_used();
        let is_valid = core.poison.get().is_none() && messages.iter().all(|m| core.validate(call, &m.label).is_ok());
        if !is_valid || !messages.iter().any(is_used) {
            return self.transfer(lock(&core.messages), call, messages);
        }
        let mut views: Vec<View<'_>> = Vec::new();
        let mut wanted = Vec::new();
        for Message { label, data, device: (device, unit), .. } in messages {
            let Some(peer) = label.peer else { continue };
            let view = device.view.as_mut().map(|view| {
                views.push(view.reborrow());
                (views.len() - 1, *unit)
            });
            wanted.push((Item { label: *label, peer, host: *data, device: None }, view));
        }
        let run = |queue: &Queue, regions: &[Region<'_>]| {
            let place = |&(item, view): &(Item<'_>, Option<(usize, usize)>)| Item {
                device: view.map(|(index, unit)| (regions[index], unit)),
                ..item
            };
            let items: Vec<Item<'_>> = wanted.iter().map(place).collect();
            let transport = connection.map_or(Transport::Pinned, |c| c.choose(Operation::SendRecv, 0).path.transport);
            let answers = RefCell::new(vec![None; items.len()]);
            let exchange =
                Exchange { core, call, queue, transport, items: &items, answers, has_moved: Cell::new(false) };
            exchange.run(connection).map_err(|fault| core.give_up(call, fault))?;
            let mut counts = exchange.answers.into_inner().into_iter().flatten().zip(&items);
            counts.try_fold(0, |_, (theirs, item)| Ok(theirs?.count.min(item.label.notice.count)))
        };
        on_stream(&mut views, run).map_err(|fault| core.give_up(call, fault))?
    }
}

impl Exchange<'_> {
    fn run(&self, connection: Option<&Connection>) -> Result<(), Fault> {
        let Some(connection) = connection.filter(|_| self.transport != Transport::Pinned) else {
            return self.drive(Region::default());
        };
        if self.transport == Transport::Ipc {
            return connection.with_arena(self.call, self.queue, |arena| self.drive(arena))?;
        }
        self.drive(Region::default())?;
        // NCCL has no tags, and pairs the messages of two ranks in order. Both ends take the order of the other's
        // calls first, since a call may wait for only some of the messages, and within a call that of the tags.
        let answers = self.answers.borrow();
        let mut fitting: Vec<(&Item<'_>, Notice)> = self
            .items
            .iter()
            .zip(answers.iter())
            .filter_map(|(item, answer)| Some((item, answer.clone()?.ok()?)))
            .collect();
        fitting.retain(|(item, _)| item.device.is_some());
        fitting.sort_by_key(|(item, _)| item.peer);
        for pair in fitting.chunk_by_mut(|a, b| a.0.peer == b.0.peer) {
            // Call numbers wrap, so they are counted from well before one of them.
            let origin = pair[0].1.call.wrapping_sub(CALL_NUMBERS / 2);
            pair.sort_by_key(|(_, theirs)| (theirs.call.wrapping_sub(origin) % CALL_NUMBERS, theirs.tag));
        }
        let calls =
            fitting.iter().filter_map(|(item, theirs)| match (item.data(*theirs)?, item.label.notice.is_send) {
                (data, true) => Some(nccl::Call::Send { data, to: item.peer }),
                (data, false) => Some(nccl::Call::Receive { data, from: item.peer }),
            });
        connection
            .with_arena(self.call, self.queue, |_| connection.start_nccl(self.core, self.call, self.queue, calls))?
    }

    /// Runs all lanes to their ends. Those that send through IPC share `arena`.
    fn drive(&self, arena: Region<'_>) -> Result<(), Fault> {
        let (core, items) = (self.core, self.items);
        let mut order: Vec<usize> = (0..items.len()).collect();
        order.sort_by_key(|&index| items[index].lane());
        let lanes = || order.chunk_by(|&a, &b| items[a].lane() == items[b].lane());
        let sends = |lane: &&[usize]| items[lane[0]].label.notice.is_send;
        let share = arena.len() / lanes().filter(sends).count().next_power_of_two();
        let sending =
            lanes().filter(sends).enumerate().map(|(number, lane)| (lane, number * share..(number + 1) * share));
        let mut futures: Vec<Pin<Box<_>>> = (sending
            .chain(lanes().filter(|lane| !sends(lane)).map(|lane| (lane, 0..0))))
        .map(|(lane, room)| Box::pin(self.lane(lane, room)))
        .collect();
        let first = lock(&core.messages).next_id;
        let poll = || {
            self.has_moved.set(lock(&core.messages).progress()?);
            for index in (0..futures.len()).rev() {
                if let Poll::Ready(outcome) = futures[index].as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    drop(futures.swap_remove(index));
                    outcome?;
                }
            }
            Ok(match (futures.is_empty(), self.has_moved.get()) {
                (true, _) => Progress::Done,
                (false, true) => Progress::Moved,
                (false, false) => Progress::Idle,
            })
        };
        let check = || lock(&core.messages).check_peers(first..u64::MAX, |_| true);
        let outcome = core.links.local.wait_for_mail(&Polling(Vigil { core, call: self.call }), poll, check);
        // The engine must let go of the lanes' buffers before the futures are dropped.
        outcome.inspect_err(|fault| lock(&core.messages).abandon(fault))
    }

    /// Sends or receives the items of `lane`. `room` is its span of this rank's arena.
    async fn lane(&self, lane: &[usize], room: std::ops::Range<usize>) -> Result<(), Fault> {
        for &index in lane {
            let item = &self.items[index];
            let (device, buffer) = ((OnDevice::default(), 0), std::marker::PhantomData);
            let answer = self.deliver(Message { label: item.label, data: item.host, device, buffer }).await?;
            let data = answer.as_ref().ok().and_then(|&theirs| item.data(theirs)).filter(|data| !data.is_empty());
            self.answers.borrow_mut()[index] = Some(answer);
            let Some(data) = data else { continue };
            match (self.transport, item.label.notice.is_send) {
                (Transport::Nccl, _) => {}
                (Transport::Ipc, true) => self.send_through_ipc(item, data, room.clone()).await?,
                (Transport::Ipc, false) => self.receive_through_ipc(item, data).await?,
                (_, true) => self.send_through_pinned(item, data).await?,
                (_, false) => self.receive_through_pinned(item, data).await?,
            }
        }
        Ok(())
    }

    /// Waits until `is_done`, which counts as progress.
    async fn until(&self, is_done: impl Fn() -> Result<bool, Fault>) -> Result<(), Fault> {
        poll_fn(|_| is_done().map(|done| done.then_some(())).transpose().map_or(Poll::Pending, Poll::Ready)).await?;
        self.has_moved.set(true);
        Ok(())
    }

    async fn after(&self, event: &CudaEvent) -> Result<(), Fault> {
        self.until(|| Ok(event.try_is_complete()?)).await
    }

    /// Runs one host message. Gives the peer's notice, or the error if the two do not fit.
    async fn deliver(&self, mut message: Message<'_>) -> Result<Result<Notice>, Fault> {
        let (core, messages) = (self.core, std::slice::from_mut(&mut message));
        // SAFETY: the message borrows its buffer until it is complete, or else `drive` abandons it first.
        let batch = unsafe { core.begin(&mut lock(&core.messages), self.call, messages) };
        self.has_moved.set(true);
        self.until(|| Ok(lock(&core.messages).unfinished(batch.ids.clone()).next().is_none())).await?;
        let engine = lock(&core.messages);
        let theirs = engine.answer(batch.ids.start);
        match core.complete(engine, &batch, messages) {
            Ok(_) => Ok(Ok(theirs.expect("a message that fits has been answered"))),
            Err(error) if error.is_recoverable() => Ok(Err(error)),
            Err(error) => Err(Fault::System(error.to_string())),
        }
    }

    /// Runs a host message that both ends have agreed on.
    async fn follow_with(&self, message: Message<'_>) -> Result<(), Fault> {
        self.deliver(message).await?.map(drop).map_err(|error: Error| Fault::System(error.to_string()))
    }

    /// Two blocks for the pieces of `data`, or one if that holds it, and the length of a piece.
    fn blocks(&self, data: Region<'_>) -> Result<(Vec<Pinned<'_>>, usize), Fault> {
        let step = PINNED_PIECE.min(self.core.job.settings.split).min(data.len());
        let blocks = (0..data.len().div_ceil(step).min(2)).map(|_| Pinned::new(self.queue, step));
        Ok((blocks.collect::<Result<_, _>>()?, step))
    }

    async fn send_through_pinned(&self, item: &Item<'_>, data: Region<'_>) -> Result<(), Fault> {
        let (mut blocks, step) = self.blocks(data)?;
        blocks[0].download(0, data.piece(0, step))?;
        for index in 0..data.len().div_ceil(step) {
            if let Some(next) = blocks.get_mut((index + 1) % 2) {
                next.download(0, data.piece(index + 1, step))?;
            }
            let block = &mut blocks[index % 2];
            self.after(block.copies()).await?;
            let piece = block.bytes(data.piece(index, step).len())?;
            self.follow_with(Message::send(piece, item.peer, item.label.notice.tag)).await?;
        }
        Ok(())
    }

    async fn receive_through_pinned(&self, item: &Item<'_>, data: Region<'_>) -> Result<(), Fault> {
        let (mut blocks, step) = self.blocks(data)?;
        for index in 0..data.len().div_ceil(step) {
            let (block, piece) = (&mut blocks[index % 2], data.piece(index, step));
            self.after(block.copies()).await?;
            self.follow_with(Message::recv(block.bytes(piece.len())?, item.peer, item.label.notice.tag)).await?;
            block.upload(0, piece)?;
        }
        self.after(&self.queue.mark()?).await
    }

    fn arena_of(&self, rank: usize) -> Region<'_> {
        self.core.gpus.get().expect("only a connection gives a path through IPC").arena_of(rank)
    }

    /// Pieces take turns in the two halves of `room`. The receiver calls for the place of a piece only once it has
    /// copied the one before, so the end of a send frees that one's half. An empty piece ends the message.
    async fn send_through_ipc(
        &self,
        item: &Item<'_>,
        data: Region<'_>,
        room: std::ops::Range<usize>,
    ) -> Result<(), Fault> {
        let step = (room.len() / 2).min(self.core.job.settings.split);
        for index in 0..=data.len().div_ceil(step) {
            let (piece, start) = (data.piece(index, step), room.start + index % 2 * step);
            if !piece.is_empty() {
                self.queue.copy(self.arena_of(self.core.rank).slice(start..start + piece.len()), piece)?;
                self.after(&self.queue.mark()?).await?;
            }
            self.follow_with(Message::send(&[start, piece.len()], item.peer, item.label.notice.tag)).await?;
        }
        Ok(())
    }

    async fn receive_through_ipc(&self, item: &Item<'_>, mut rest: Region<'_>) -> Result<(), Fault> {
        loop {
            let mut place = [0usize; 2];
            self.follow_with(Message::recv(&mut place, item.peer, item.label.notice.tag)).await?;
            let [start, len] = place;
            if len == 0 {
                return Ok(());
            }
            self.queue.copy(rest.slice(0..len), self.arena_of(item.peer).slice(start..start + len))?;
            self.after(&self.queue.mark()?).await?;
            rest = rest.slice(len..rest.len());
        }
    }
}

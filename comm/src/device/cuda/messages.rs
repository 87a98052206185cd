//! Messages whose buffers are on a GPU.
//!
//! Both ends first compare notices as for any message, with no data. The data then goes through [NCCL](nccl_group), or follows
//! as host messages under a tag of the library's: pieces of it through pinned memory, or the places of pieces in the
//! sender's arena.
//!
//! So the messages of one peer, direction and tag form a *lane* and go one after another. Lanes must not wait for each
//! other, since a peer may need one to end before it calls for the next: each is a future, and one loop polls them all.

mod nccl_group;

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::ops::Range;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use allhands_transports::gpu::{Pinned, Queue, Region, View, on_stream};
use allhands_transports::{Fault, Progress, lock};

use super::{Connection, Device};
use crate::base::{Input, Output};
use crate::group::Group;
use crate::messages::{Label, Message, Messenger};
use crate::{Call, Error, Operation, Result, Transport};
use allhands_transports::gpu::cudarc::driver::CudaEvent;

/// The most bytes that pass through pinned memory at a time.
const PINNED_PIECE: usize = 2 << 20;

/// Added to a message's tag, these give those of what follows it from its sender, and from its receiver.
const ONWARD: u64 = 1 << 32;
const BACK: u64 = 2 << 32;

/// A message of the call that has a peer and a device buffer.
#[derive(Clone, Copy)]
struct Item<'a> {
    /// The engine's id of its notice.
    id: u64,
    peer: usize,
    is_send: bool,
    tag: u64,
    buffer: Region<'a>,
    /// The size of its elements.
    unit: usize,
}

impl Item<'_> {
    fn lane(&self) -> (usize, bool, u64) {
        (self.peer, self.is_send, self.tag)
    }
}

/// One call.
struct Exchange<'a> {
    device: &'a Device,
    group: &'a Group,
    messenger: &'a Messenger,
    call: Call,
    queue: &'a Queue,
    transport: Transport,
    /// In the order of their lanes.
    items: &'a [Item<'a>],
    /// The id of the first message, whether or not it is among the items.
    first_id: u64,
    for_nccl: RefCell<nccl_group::NcclGroup<'a>>,
    /// Until when an item that has been answered waits for the others to be.
    patience: OnceCell<Instant>,
    /// How many items from the first on are known to have been answered.
    answered: Cell<usize>,
    has_moved: Cell<bool>,
}

impl Device {
    /// As [`Messenger::exchange`], for messages of which some are on a GPU.
    pub fn exchange(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        let (messenger, connection) = (&*self.messenger, self.connection.get());
        for Message { label, device, .. } in messages.iter_mut() {
            label.notice.invalid = device.0.as_ref().is_some_and(|view| !self.owns(view));
        }
        // SAFETY: the messages borrow their buffers until after `complete`, and no user code runs in between.
        let batch = unsafe { messenger.begin(&mut lock(&messenger.engine), call, messages) };
        let (mut views, mut wanted): (Vec<View<'_>>, Vec<(u64, Label, usize)>) = Default::default();
        let with_peers = messages.iter_mut().filter(|message| message.label.peer.is_some() && batch.refusal.is_none());
        for (id, Message { label, device: (device, unit), .. }) in batch.ids.clone().zip(with_peers) {
            if let Some(view) = device {
                views.push(view.reborrow());
                wanted.push((id, *label, *unit));
            }
        }
        let run = |queue: &Queue, regions: &[Region<'_>]| {
            let item = |(&(id, Label { peer, notice, .. }, unit), &buffer)| {
                Some(Item { id, peer: peer?, is_send: notice.is_send, tag: notice.tag, buffer, unit })
            };
            let mut items: Vec<Item<'_>> = wanted.iter().zip(regions).filter_map(item).collect();
            items.sort_by_key(Item::lane);
            let exchange = Exchange {
                device: self,
                group: &self.group,
                messenger,
                call,
                queue,
                transport: connection.map_or(Transport::Pinned, |c| c.choose(Operation::SendRecv, 0).path.transport),
                items: &items,
                first_id: batch.ids.start,
                for_nccl: RefCell::default(),
                patience: OnceCell::new(),
                answered: Cell::new(0),
                has_moved: Cell::new(false),
            };
            exchange.run(connection)
        };
        let moved = if views.is_empty() { Ok(()) } else { on_stream(&mut views, run).flatten() };
        drop(views);
        let moved = moved.map_err(|fault| {
            lock(&messenger.engine).abandon(&fault);
            self.give_up(call, fault)
        });
        moved.and(messenger.complete(lock(&messenger.engine), &batch, messages))
    }
}

/// Gives `message` a tag of the library's.
fn tagged(mut message: Message<'_>, tag: u64) -> Message<'_> {
    message.label.notice.tag = tag;
    message
}

impl<'a> Exchange<'a> {
    fn run(&self, connection: Option<&Connection>) -> Result<(), Fault> {
        match (connection, self.transport) {
            (Some(connection), Transport::Ipc) => {
                connection.with_arena(self.call, self.queue, |arena| self.run_lanes(arena.len()))?
            }
            (Some(connection), Transport::Nccl) => self.run_lanes(0).and_then(|()| self.start_group(connection)),
            _ => self.run_lanes(0),
        }
    }

    /// Runs all lanes to their ends. Those that send through IPC share the `arena_len` bytes of the arena.
    fn run_lanes(&self, arena_len: usize) -> Result<(), Fault> {
        let lanes = || self.items.chunk_by(|a, b| a.lane() == b.lane());
        let sends = |lane: &&[Item<'_>]| lane[0].is_send;
        let share = arena_len / lanes().filter(sends).count().next_power_of_two();
        let sending =
            lanes().filter(sends).enumerate().map(|(number, lane)| (lane, number * share..(number + 1) * share));
        let receiving = lanes().filter(|lane| !sends(lane)).map(|lane| (lane, 0..0));
        self.drive(sending.chain(receiving).map(|(lane, room)| self.lane(lane, room)))
    }

    /// Polls `futures` until all have ended.
    fn drive(&self, futures: impl IntoIterator<Item = impl Future<Output = Result<(), Fault>>>) -> Result<(), Fault> {
        let (messenger, mut futures) = (self.messenger, futures.into_iter().map(Box::pin).collect::<Vec<_>>());
        let poll = || {
            self.has_moved.set(lock(&messenger.engine).progress()?);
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
        let check = || lock(&messenger.engine).check_peers(self.first_id..u64::MAX, |_| true);
        let outcome =
            self.group.links.wait(&self.device.watchdog(self.call, super::monitor::Awaited::Work), poll, check);
        // The engine must let go of the futures' buffers before they are dropped.
        outcome.inspect_err(|fault| lock(&messenger.engine).abandon(fault))
    }

    /// Sends or receives the items of `lane`, or leaves them to the group. `room` is its span of this rank's arena.
    async fn lane(&self, lane: &[Item<'a>], room: Range<usize>) -> Result<(), Fault> {
        for item in lane {
            let agreed = || lock(&self.messenger.engine).agreed_count(item.id);
            self.until(|| Ok(agreed().is_some())).await?;
            let data = item.buffer.slice(0..agreed().unwrap_or(0) * item.unit);
            if data.is_empty() || (self.transport == Transport::Nccl && self.joins_group(item, data).await?) {
                continue;
            }
            match (self.transport, item.is_send) {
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

    /// Runs host messages that both ends have agreed on.
    async fn deliver(&self, messages: &mut [Message<'_>]) -> Result<(), Fault> {
        let messenger = self.messenger;
        // SAFETY: the messages borrow their buffers until they are complete, or else `drive` abandons them first.
        let batch = unsafe { messenger.begin(&mut lock(&messenger.engine), self.call, messages) };
        self.has_moved.set(true);
        self.until(|| Ok(lock(&messenger.engine).unfinished(batch.ids.clone()).next().is_none())).await?;
        let outcome = messenger.complete(lock(&messenger.engine), &batch, messages);
        outcome.map(drop).map_err(|error: Error| Fault::System(error.to_string()))
    }

    /// Runs a host message from the sender of `item` to its receiver.
    async fn follow(&self, item: &Item<'_>, message: Message<'_>) -> Result<(), Fault> {
        self.deliver(&mut [tagged(message, ONWARD + item.tag)]).await
    }

    /// Two blocks for the pieces of `data`, or one if that holds it, and the length of a piece.
    fn blocks(&self, data: Region<'_>) -> Result<(Vec<Pinned<'_>>, usize), Fault> {
        let step = PINNED_PIECE.min(self.group.job.settings.max_transfer).min(data.len());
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
            self.follow(item, Message::send_raw(Input::of(piece), item.peer, 0)).await?;
        }
        Ok(())
    }

    async fn receive_through_pinned(&self, item: &Item<'_>, data: Region<'_>) -> Result<(), Fault> {
        let (mut blocks, step) = self.blocks(data)?;
        for index in 0..data.len().div_ceil(step) {
            let (block, piece) = (&mut blocks[index % 2], data.piece(index, step));
            self.after(block.copies()).await?;
            self.follow(item, Message::recv_raw(Output::of(block.bytes(piece.len())?), item.peer, 0)).await?;
            block.upload(0, piece)?;
        }
        self.after(&self.queue.mark()?).await
    }

    fn arena_of(&self, rank: usize) -> Region<'_> {
        self.device.connection.get().expect("only a connection gives a path through IPC").arena_of(rank)
    }

    /// Pieces take turns in the two halves of `room`. The receiver calls for the place of a piece only once it has
    /// copied the one before, so the end of a send frees that one's half. An empty piece ends the message.
    async fn send_through_ipc(&self, item: &Item<'_>, data: Region<'_>, room: Range<usize>) -> Result<(), Fault> {
        let step = (room.len() / 2).min(self.group.job.settings.max_transfer);
        for index in 0..=data.len().div_ceil(step) {
            let (piece, start) = (data.piece(index, step), room.start + index % 2 * step);
            if !piece.is_empty() {
                self.queue.copy(self.arena_of(self.group.rank).slice(start..start + piece.len()), piece)?;
                self.after(&self.queue.mark()?).await?;
            }
            self.follow(item, Message::send_raw(Input::of(&[start, piece.len()]), item.peer, 0)).await?;
        }
        Ok(())
    }

    async fn receive_through_ipc(&self, item: &Item<'_>, mut rest: Region<'_>) -> Result<(), Fault> {
        loop {
            let mut place = [0usize; 2];
            self.follow(item, Message::recv_raw(Output::of(&mut place), item.peer, 0)).await?;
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

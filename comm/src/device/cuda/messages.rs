//! Messages whose buffers are on a GPU.
//!
//! The engine pairs the envelopes as for any message, but moves no data. That goes through [NCCL](nccl_group), or in
//! *follow-up* host messages under a tag of the library's. Those carry pieces of it that were staged in pinned memory, or
//! say where pieces lie in the sender's arena, which the receiver has mapped through CUDA IPC.
//!
//! Messages with the same peer, direction and tag form a *lane*. Their follow-ups share a tag, so they go one after
//! another. Lanes must not wait for each other, since a peer may need one to end before it starts its side of the next.
//! So each is a future, and all are polled while the engine makes progress.

mod nccl_group;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::ops::Range;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use allhands_transports::gpu::cudarc::driver::CudaEvent;
use allhands_transports::gpu::{Pinned, Queue, Region, View, on_stream};
use allhands_transports::{Fault, lock};

use super::monitor::Awaited;
use super::{Connection, Device};
use crate::base::{Input, Output};
use crate::messages::Message;
use crate::messages::engine::Engine;
use crate::{Call, Error, Operation, Result, Transport};

/// The most bytes that pass through pinned memory at a time.
const PINNED_PIECE: usize = 2 << 20;

/// Added to a message's tag, these give the tags of its follow-ups from the sender and from the receiver.
const FROM_SENDER: u64 = 1 << 32;
const FROM_RECEIVER: u64 = 2 << 32;

/// A message of the call that has a peer and a device buffer.
#[derive(Clone, Copy)]
struct GpuMessage<'a> {
    /// The part of it that the engine pairs with the peer's.
    message: &'a Message<'a>,
    peer: usize,
    buffer: Region<'a>,
}

impl GpuMessage<'_> {
    fn lane(&self) -> (usize, bool, u64) {
        (self.peer, self.message.is_send(), self.message.tag())
    }
}

/// One call that has device messages.
struct Exchange<'a> {
    device: &'a Device,
    call: Call,
    queue: &'a Queue,
    transport: Transport,
    /// The device messages, sorted by lane.
    items: &'a [GpuMessage<'a>],
    /// All messages of the call, as the engine has them.
    messages: &'a [Message<'a>],
    /// The peers of the follow-up messages that were unfinished in the last poll.
    awaited_peers: RefCell<BTreeSet<usize>>,
    for_nccl: RefCell<nccl_group::NcclGroup<'a>>,
    /// Until when an item that has been paired waits for the others to be, before it votes against NCCL.
    vote_deadline: OnceCell<Instant>,
    /// How many items from the first on are known to have been paired.
    paired: Cell<usize>,
    /// Whether the engine or a future has got further in the current poll.
    has_moved: Cell<bool>,
}

impl Device {
    /// As `Messenger::exchange`, for messages of which some are on a GPU.
    pub fn exchange(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        let (messenger, connection) = (&*self.messenger, self.connection.get());
        let (messages, buffers): (Vec<_>, Vec<_>) =
            messages.iter_mut().map(|message| message.split(|view| self.owns(view))).unzip();
        // SAFETY: the messages stay in place until after `complete`, and no user code runs in between.
        let is_started = unsafe { messenger.start(&mut lock(&messenger.engine), &messages, false) };
        let on_device = messages.iter().zip(buffers).filter_map(|(message, buffer)| Some((message, buffer?)));
        let (on_device, mut views): (Vec<_>, Vec<View<'_>>) =
            on_device.map(|(message, (peer, view))| ((message, peer), view.reborrow())).unzip();
        let run = |queue: &Queue, regions: &[Region<'_>]| {
            let item = |(&(message, peer), &buffer)| GpuMessage { message, peer, buffer };
            let mut items: Vec<_> = on_device.iter().zip(regions).map(item).collect();
            items.sort_by_key(GpuMessage::lane);
            let exchange = Exchange {
                device: self,
                call,
                queue,
                transport: connection.map_or(Transport::Pinned, |c| c.choose(Operation::SendRecv, 0).path.transport),
                items: &items,
                messages: &messages,
                awaited_peers: RefCell::default(),
                for_nccl: RefCell::default(),
                vote_deadline: OnceCell::new(),
                paired: Cell::new(0),
                has_moved: Cell::new(false),
            };
            exchange.run(connection)
        };
        let moved = if !is_started || views.is_empty() { Ok(()) } else { on_stream(&mut views, run).flatten() };
        drop(views);
        let moved = moved.map_err(|fault| {
            lock(&messenger.engine).abandon(&fault);
            self.give_up(call, fault)
        });
        moved.and(messenger.complete(lock(&messenger.engine), call, &messages))
    }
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
        let sends = |lane: &&[GpuMessage<'_>]| lane[0].message.is_send();
        let len = arena_len / lanes().filter(sends).count().next_power_of_two();
        let sending = lanes().filter(sends).enumerate().map(|(number, lane)| (lane, number * len..(number + 1) * len));
        let receiving = lanes().filter(|lane| !sends(lane)).map(|lane| (lane, 0..0));
        self.drive(sending.chain(receiving).map(|(lane, share)| self.lane(lane, share)))
    }

    /// Polls `futures` until all have ended.
    fn drive(&self, futures: impl IntoIterator<Item = impl Future<Output = Result<(), Fault>>>) -> Result<(), Fault> {
        let mut futures: Vec<_> = futures.into_iter().map(Box::pin).collect();
        let poll = |engine, has_moved: &mut bool| {
            // The futures lock the engine themselves.
            drop(engine);
            self.has_moved.set(*has_moved);
            self.awaited_peers.borrow_mut().clear();
            for index in (0..futures.len()).rev() {
                if let Poll::Ready(outcome) = futures[index].as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    drop(futures.swap_remove(index));
                    outcome?;
                }
            }
            *has_moved = self.has_moved.get();
            Ok(futures.is_empty())
        };
        let check = |engine: &mut Engine| {
            engine.check_messages(self.messages)?;
            self.awaited_peers.borrow().iter().try_for_each(|&peer| engine.check_peer(peer))
        };
        // After an error the engine has let go of the futures' messages, so they can be dropped.
        self.device.messenger.progress_until(&self.device.watchdog(self.call, Awaited::Work), poll, check)
    }

    /// Sends or receives the items of `lane`, or leaves them to NCCL. `share` is its part of this rank's arena.
    async fn lane(&self, lane: &[GpuMessage<'a>], share: Range<usize>) -> Result<(), Fault> {
        for item in lane {
            let agreed = || lock(&self.device.messenger.engine).agreed_len(item.message);
            self.until(|| Ok(agreed().is_some())).await?;
            let data = item.buffer.slice(0..agreed().unwrap_or(0));
            if data.is_empty() || (self.transport == Transport::Nccl && self.joins_group(item, data).await?) {
                continue;
            }
            match (self.transport, item.message.is_send()) {
                (Transport::Ipc, true) => self.send_through_ipc(item, data, share.clone()).await?,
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

    async fn until_complete(&self, event: &CudaEvent) -> Result<(), Fault> {
        self.until(|| Ok(event.try_is_complete()?)).await
    }

    /// Runs the library's own host messages. Both ends have planned them alike, so any error is a fault.
    async fn deliver(&self, messages: &[Message<'_>]) -> Result<(), Fault> {
        let messenger = &self.device.messenger;
        // SAFETY: this future borrows the messages until they have finished, or else `drive` abandons them first.
        unsafe { messenger.start(&mut lock(&messenger.engine), messages, false) };
        self.has_moved.set(true);
        let is_finished = || {
            let (engine, mut awaited) = (lock(&messenger.engine), self.awaited_peers.borrow_mut());
            Ok(engine.unfinished(messages).map(|(peer, _)| awaited.insert(peer)).count() == 0)
        };
        self.until(is_finished).await?;
        let outcome = messenger.complete(lock(&messenger.engine), self.call, messages);
        outcome.map(drop).map_err(|error: Error| Fault::System(error.to_string()))
    }

    /// Runs a follow-up from the sender of `item` to its receiver.
    async fn follow_up(&self, item: &GpuMessage<'_>, message: Message<'_>) -> Result<(), Fault> {
        self.deliver(&[message.with_tag(FROM_SENDER + item.message.tag())]).await
    }

    /// Pinned blocks to stage `data` in, and the length of a piece. With two, one is copied while the other is sent.
    fn blocks(&self, data: Region<'_>) -> Result<(Vec<Pinned<'_>>, usize), Fault> {
        let step = PINNED_PIECE.min(self.device.group.job.settings.max_transfer).min(data.len());
        let blocks = (0..data.len().div_ceil(step).min(2)).map(|_| Pinned::new(self.queue, step));
        Ok((blocks.collect::<Result<_, _>>()?, step))
    }

    async fn send_through_pinned(&self, item: &GpuMessage<'_>, data: Region<'_>) -> Result<(), Fault> {
        let (mut blocks, step) = self.blocks(data)?;
        blocks[0].download(0, data.piece(0, step))?;
        for index in 0..data.len().div_ceil(step) {
            if let Some(next) = blocks.get_mut((index + 1) % 2) {
                next.download(0, data.piece(index + 1, step))?;
            }
            let block = &mut blocks[index % 2];
            self.until_complete(block.copies()).await?;
            let piece = block.bytes(data.piece(index, step).len())?;
            self.follow_up(item, Message::send_raw(Input::of(piece), item.peer, 0)).await?;
        }
        Ok(())
    }

    async fn receive_through_pinned(&self, item: &GpuMessage<'_>, data: Region<'_>) -> Result<(), Fault> {
        let (mut blocks, step) = self.blocks(data)?;
        for index in 0..data.len().div_ceil(step) {
            let (block, piece) = (&mut blocks[index % 2], data.piece(index, step));
            self.until_complete(block.copies()).await?;
            self.follow_up(item, Message::recv_raw(Output::of(block.bytes(piece.len())?), item.peer, 0)).await?;
            block.upload(0, piece)?;
        }
        self.until_complete(&self.queue.mark()?).await
    }

    fn arena_of(&self, rank: usize) -> Region<'_> {
        self.device.connection.get().expect("only a connection gives a path through IPC").arena_of(rank)
    }

    /// Pieces take turns in the two halves of `share`. The receiver asks where a piece lies only once it has copied the
    /// one before, so the end of a follow-up frees that one's half. An empty piece ends the message.
    async fn send_through_ipc(
        &self,
        item: &GpuMessage<'_>,
        data: Region<'_>,
        share: Range<usize>,
    ) -> Result<(), Fault> {
        let step = (share.len() / 2).min(self.device.group.job.settings.max_transfer);
        for index in 0..=data.len().div_ceil(step) {
            let (piece, start) = (data.piece(index, step), share.start + index % 2 * step);
            if !piece.is_empty() {
                self.queue.copy(self.arena_of(self.device.group.rank).slice(start..start + piece.len()), piece)?;
                self.until_complete(&self.queue.mark()?).await?;
            }
            self.follow_up(item, Message::send_raw(Input::of(&[start, piece.len()]), item.peer, 0)).await?;
        }
        Ok(())
    }

    async fn receive_through_ipc(&self, item: &GpuMessage<'_>, mut rest: Region<'_>) -> Result<(), Fault> {
        loop {
            let mut span = [0usize; 2];
            self.follow_up(item, Message::recv_raw(Output::of(&mut span), item.peer, 0)).await?;
            let [start, len] = span;
            if len == 0 {
                return Ok(());
            }
            self.queue.copy(rest.slice(0..len), self.arena_of(item.peer).slice(start..start + len))?;
            self.until_complete(&self.queue.mark()?).await?;
            rest = rest.slice(len..rest.len());
        }
    }
}

//! Point-to-point messages: matching sends with receives, checking that they fit, and moving their data.

mod batch;
mod engine;
mod in_flight;
mod observed;
mod waits;

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard};

use allhands_transports::{DeviceView, lock};

pub(crate) use batch::Label;
use batch::Stage;
pub(crate) use engine::Engine;
use engine::Notice;
pub(crate) use in_flight::InFlight;

use crate::base::{DataType, Input, Output, RawBuffer};
use crate::group::{Group, HelperThread};
use crate::{Call, Result};

/// One send or receive of an [`exchange`](crate::Communicator::exchange). One with no peer does nothing.
pub struct Message<'a> {
    pub(crate) label: Label,
    data: *mut u8,
    /// A device buffer, and the size of its elements. The label then describes a message of elements with no size.
    pub(crate) device: (Option<DeviceView<'a>>, usize),
    buffer: PhantomData<&'a mut [u8]>,
}

impl<'a> Message<'a> {
    #[inline]
    fn new<B>(is_send: bool, data: *mut u8, buffer: RawBuffer<'a, B>, peer: Option<usize>, tag: u32) -> Self {
        let RawBuffer { data_type, count, device, .. } = buffer;
        let on_device = device.is_some();
        let element = DataType { size: if on_device { 0 } else { data_type.size }, ..data_type };
        let notice = Notice {
            is_send,
            at_most: false,
            invalid: false,
            on_device,
            has_key: false,
            tag: tag.into(),
            element: element.id,
            count,
        };
        let label = Label { peer, notice, element, sequence: 0, stage: Stage::Fresh };
        Self { label, data, device: (device, data_type.size), buffer: PhantomData }
    }

    /// As [`send`](Self::send), for the [raw API](crate::raw).
    #[inline]
    pub fn send_raw(data: Input<'a>, to: impl Into<Option<usize>>, tag: u32) -> Self {
        Self::new(true, data.host.as_ptr().cast_mut(), data, to.into(), tag)
    }

    /// As [`recv`](Self::recv), for the [raw API](crate::raw).
    #[inline]
    pub fn recv_raw(data: Output<'a>, from: impl Into<Option<usize>>, tag: u32) -> Self {
        Self::new(false, data.host.as_mut_ptr(), data, from.into(), tag)
    }
}

impl batch::Labelled for Message<'_> {
    fn label(&self) -> &Label {
        &self.label
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Message").field("peer", &self.label.peer).field("notice", &self.label.notice).finish()
    }
}

/// The messages of one communicator on this rank.
pub(crate) struct Messenger {
    pub group: Arc<Group>,
    pub engine: Mutex<Engine>,
    /// Moves non-blocking messages on while the program computes.
    progress_thread: HelperThread,
}

impl Messenger {
    pub fn new(group: Arc<Group>) -> Self {
        Self { engine: Mutex::new(Engine::new(&group)), group, progress_thread: HelperThread::default() }
    }

    /// Runs `messages` in host memory to their end. It gives the first error, or else the count of the last message if
    /// that is a receive which may be shorter.
    #[inline(always)]
    pub fn exchange(&self, call: Call, messages: &mut [Message<'_>]) -> Result<usize> {
        let (mut engine, polls) = (lock(&self.engine), self.group.backoff().spins);
        match polls > 0 && self.group.poison().is_none() && engine.shortcut(messages, polls) {
            true => Ok(0),
            false => self.transfer(engine, call, messages),
        }
    }

    /// As [`Self::exchange`], for a caller that has locked the engine.
    pub fn transfer<'a>(
        &'a self,
        mut engine: MutexGuard<'a, Engine>,
        call: Call,
        messages: &mut [Message<'_>],
    ) -> Result<usize> {
        // SAFETY: the messages borrow their buffers until after `complete`, which does not unwind.
        let batch = unsafe { self.begin(&mut engine, call, messages) };
        self.complete(engine, &batch, messages)
    }

    /// Has the progress thread move the messages. If there is none, they move only during waits.
    fn wake_progress_thread(self: &Arc<Self>) {
        self.progress_thread
            .wake(&self.group, "allhands/progress", self, |messenger| messenger.deliver_in_background());
    }
}

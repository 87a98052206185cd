//! The device layer of a build in which no buffer can be on a GPU, since `DeviceView` has no values.

use std::sync::Arc;

use allhands_transports::DeviceView;

use super::Views;
use crate::algorithms::{Executor, Work};
use crate::messages::{Message, Messenger};
use crate::reduction::Reducer;
use crate::{Call, Operation, Path, Result};

pub(crate) struct Device;

impl Device {
    pub fn new(_: &Arc<Messenger>, _parent: Option<&Self>) -> Self {
        Self
    }

    pub fn is_asked_for(&self) -> bool {
        false
    }

    pub fn connect(&self, _: &mut Executor<'_>) -> Result<()> {
        Ok(())
    }

    pub fn owns(&self, _: &DeviceView<'_>) -> bool {
        unreachable!()
    }

    pub fn collective(&self, _: &mut Executor<'_>, _: Views<'_>, _: Work<'_>) -> Result<()> {
        unreachable!()
    }

    pub fn exchange(&self, _: Call, _: &mut [Message<'_>]) -> Result<usize> {
        unreachable!()
    }

    pub fn path(&self, _: Operation, _bytes: usize) -> Option<Path> {
        None
    }

    pub fn abort(&self) {}

    pub fn finish(&self) {}

    pub fn close(&self) {}
}

pub(crate) fn reduce_local(_: Call, _: Views<'_>, _: Reducer<'_>, _: impl Fn(&[u8], &mut [u8])) -> Result<()> {
    unreachable!()
}

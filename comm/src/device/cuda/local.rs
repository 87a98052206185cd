//! The reduction of two device buffers on one rank.

use allhands_transports::gpu::{Kernel, Pinned, Queue, Region, on_stream};
use allhands_transports::{Fault, Fold};

use super::collective::arithmetic;
use crate::device::Views;
use crate::reduction::Reducer;
use crate::{Call, Error, Result};

/// The bytes that go through the host at a time.
const PIECE: usize = 4 << 20;

/// Enqueues a kernel or, for a reduction that no kernel has, takes the data through `on_host`.
pub(crate) fn reduce_local(
    call: Call,
    views: Views<'_>,
    reducer: Reducer<'_>,
    on_host: impl Fn(&[u8], &mut [u8]),
) -> Result<()> {
    let mut views = match views {
        [Some(operand), Some(accumulator)] if operand.stream().context() == accumulator.stream().context() => {
            [operand, accumulator]
        }
        _ => {
            let detail = "the buffers are neither both in host memory nor both on one GPU".into();
            return Err(Error::InvalidArgument { call, rank: 0, detail });
        }
    };
    let reduce = |queue: &Queue, regions: &[Region<'_>]| -> Result<(), Fault> {
        let (operand, accumulator) = (regions[0], regions[1]);
        if let Some(arithmetic) = arithmetic(&reducer) {
            return Kernel::new(queue.context(), arithmetic)?.launch(queue, accumulator, &[accumulator, operand]);
        }
        let step = PIECE / reducer.unit() * reducer.unit();
        let block = || Pinned::new(queue, step.min(operand.len()));
        let (mut left, mut right) = (block()?, block()?);
        (0..operand.len().div_ceil(step)).try_for_each(|index| {
            let target = accumulator.piece(index, step);
            left.download(0, target)?;
            right.download(0, operand.piece(index, step))?;
            on_host(right.bytes(target.len())?, left.bytes(target.len())?);
            left.upload(0, target)
        })?;
        Ok(left.copies().synchronize()?)
    };
    on_stream(&mut views, reduce).flatten().map_err(|fault| Error::Gpu(format!("{call}: {fault}")))
}

//! Copies amplitudes within the GPU in any order of positions, and to and from files, a span at a time.

use std::io;

use num_complex::Complex64;

use super::Gpu;
use super::abi::{BLOCK_DIGITS, BLOCK_THREADS, Copying, TileMasks};
use super::queue::{Buffer, Grid, Queue};
use crate::Error;
use crate::bits::{bit, ones};
use crate::precision::Line;
use crate::state::{FileOrder, Read, SPAN_BITS, Write};

/// Spans of up to 2^this amplitudes make the wait for each copy negligible.
const LONG_SPAN_BITS: u32 = 20;

/// What each digit of an amplitude's number adds to its index in the source, and in the target.
pub(super) type Digits = [Vec<u64>; 2];

impl Gpu<'_> {
    /// Copies from the first of the addresses `ends` to the second, and multiplies by `factor`.
    ///
    /// # Safety
    /// As for [`Queue::launch`], with all combinations of the digits at both ends, which must not overlap.
    pub(super) unsafe fn copy_permuted(
        &self,
        queue: &Queue,
        digits: &Digits,
        ends: [u64; 2],
        factor: Complex64,
    ) -> Result<(), Error> {
        let [from, to] = digits.each_ref().map(|masks| TileMasks::of_block(masks));
        let [from_blocks, to_blocks] =
            digits.each_ref().map(|masks| std::array::from_fn(|digit| *masks.get(BLOCK_DIGITS + digit).unwrap_or(&0)));
        let copying = Copying { from, to, from_blocks, to_blocks, factor: [factor.re, factor.im] };
        let grid =
            Grid { blocks: 1 << digits[0].len().saturating_sub(BLOCK_DIGITS), threads: BLOCK_THREADS, shared_bytes: 0 };
        // SAFETY: the caller's promise is passed on.
        unsafe { queue.launch(&self.card.copy, grid, &copying, &ends) }
    }

    pub(super) fn read_spans(
        &self,
        memory: &mut Buffer,
        stored: u64,
        qubits: u32,
        read: Read,
    ) -> Result<io::Result<()>, Error> {
        let (span, precision) = (self.env.contiguous(stored, LONG_SPAN_BITS), self.env.precision);
        let (mut amplitudes, mut bytes) = (vec![Complex64::ZERO; span as usize + 1], Vec::new());
        let mut lines = vec![Line::ZERO; precision.lines(span + 1)];
        let (count, nth) = self.region.indices(stored & !span);
        for first in (0..count).map(nth) {
            if let Err(error) = read(first, &mut amplitudes[..1 << span.count_ones().min(qubits)], &mut bytes) {
                return Ok(Err(error));
            }
            precision.write(&amplitudes, 0, &mut lines);
            self.queue.write(&lines, memory, self.offset(first))?;
        }
        Ok(Ok(()))
    }

    pub(super) fn write_spans(
        &self,
        memory: &Buffer,
        order: &FileOrder,
        write: Write,
    ) -> Result<io::Result<()>, Error> {
        // A longer span over a qubit in a basis state would fill holes in the file with zeros.
        let unbroken = (order.qubits(order.quantum) >> SPAN_BITS).trailing_ones();
        let span = order.span(LONG_SPAN_BITS.min(SPAN_BITS + unbroken));
        let inner = order.positions(span);
        let mut sources: Vec<_> = ones(inner).map(bit).collect();
        sources.sort_by_key(|&position| order.qubits(position));
        let targets = sources.iter().map(|&position| order.qubits(position)).collect();
        let (digits, buffer) = ([sources, targets], self.queue.zeros(self.bytes(span + 1))?);
        let (target, mut bytes) =
            (buffer.address + self.bytes(order.classical & span) as u64, vec![0; buffer.bytes.len()]);
        let (count, nth) = self.region.indices(order.quantum & !inner);
        for first in (0..count).map(nth) {
            // SAFETY: the sources are within a slab, and the targets within the span.
            unsafe { self.copy_permuted(&self.queue, &digits, [self.address(memory, first), target], order.factor) }?;
            self.queue.read::<u8>(&buffer, &mut bytes)?;
            if let Err(error) = write(order.qubits(first) | order.classical & !span, &bytes) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }
}

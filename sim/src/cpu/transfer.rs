//! Converts between SIMD vectors in memory and the spans of a file.

use std::io;

use num_complex::Complex64;

use super::view::View;
use super::{Cpu, Kernels, THREADED_BITS};
use crate::bits::{deposit, extract, low, subsets};
use crate::precision::Line;
use crate::state::{FileOrder, Read, SPAN_BITS, Write};

impl Cpu<'_> {
    pub(super) fn read_spans(&self, view: &View, stored: u64, qubits: u32, read: Read) -> io::Result<()> {
        let Kernels { precision, lane_bits, .. } = self.kernels;
        let span_bits = self.env.contiguous(stored, SPAN_BITS).count_ones();
        let lines = self.lines(1 << span_bits);
        let (count, nth) = view.region.indices(stored & !low(span_bits));
        let results = self.thread_pool.run(qubits >= THREADED_BITS, |worker| {
            let (mut amplitudes, mut bytes) = (vec![Complex64::ZERO; 1 << span_bits], Vec::new());
            view.share(count, &worker).map(&nth).try_for_each(|first| {
                read(first, &mut amplitudes[..1 << span_bits.min(qubits)], &mut bytes)?;
                // SAFETY: a span is within one block of the group, and is in no other thread's share.
                let span = unsafe { std::slice::from_raw_parts_mut(view.blocks.address(first).cast(), lines) };
                precision.write(&amplitudes, lane_bits, span);
                Ok(())
            })
        });
        results.into_iter().collect()
    }

    pub(super) fn write_spans(&self, view: &View, order: &FileOrder, write: Write) -> io::Result<()> {
        let (Kernels { precision, lane_bits, .. }, FileOrder { quantum, classical, factor, .. }) =
            (self.kernels, *order);
        let (span, qubits) = (order.span(SPAN_BITS), |index| order.qubits(index));

        // A job reads whole vectors, so it fills one span for each value of the other qubits in the lanes.
        let lanes = low(lane_bits);
        let inner = order.positions(span) | quantum & lanes;
        let buffered = span | qubits(inner);
        // Each index within `mask`, with its place in the buffer of the job's spans.
        let places =
            |mask| subsets(mask).map(|index| (index, extract(qubits(index), buffered) as usize)).collect::<Vec<_>>();
        let (vectors, lane_places, offset) =
            (places(inner & !lanes), places(inner & lanes), (classical & span) as usize);
        let vector_lines = self.kernels.vector_bytes().div_ceil(Line::BYTES);
        let line_bits = precision.bits_within(Line::BYTES);
        let (count, nth) = view.region.indices(quantum & !inner);
        let results = self.thread_pool.run(quantum.count_ones() >= THREADED_BITS, |worker| {
            let mut amplitudes = vec![Complex64::ZERO; 1 << buffered.count_ones()];
            let span_bytes = (span as usize + 1) * precision.amplitude_bytes();
            let mut lines = vec![Line::ZERO; span_bytes.div_ceil(Line::BYTES)];
            for job in view.share(count, &worker).map(&nth) {
                for &(index, place) in &vectors {
                    // A vector can be half of a cache line.
                    let (line, within) = ((job | index) & !low(line_bits), (job | index) & low(line_bits));
                    // SAFETY: the lines are stored and in this group, and nobody writes while the group reads.
                    let vector = unsafe { std::slice::from_raw_parts(view.blocks.address(line).cast(), vector_lines) };
                    for &(lane, lane_place) in &lane_places {
                        amplitudes[offset | place | lane_place] =
                            precision.read(vector, lane_bits, (within | lane) as usize) * factor;
                    }
                }
                for (number, amplitudes) in (0..).zip(amplitudes.chunks(span as usize + 1)) {
                    precision.write(amplitudes, 0, &mut lines);
                    let first = qubits(job) | deposit(number, buffered & !span) | classical & !span;
                    write(first, &bytemuck::cast_slice(&lines)[..span_bytes])?;
                }
            }
            Ok(())
        });
        results.into_iter().collect()
    }
}

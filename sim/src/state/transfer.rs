//! Moves a state to and from storage in which amplitudes are in the order of the circuit's qubits.

use std::io;

use num_complex::Complex64;

use super::{Machine, State, THREADED_BITS};
use crate::Error;
use crate::bits::{bit, deposit, extract, low, mask_of, ones, subsets};
use crate::kernels::{Kernels, Line};
use crate::lower::{Place, Wires};
use crate::plan::{Exchange, Layout, Stage};

/// Reads and writes have up to 2^this amplitudes: large enough for a file system, and small enough for the cache.
const SPAN_BITS: u32 = 13;

/// Fills amplitudes from the given index on. The bytes are its own to use.
type Read<'a> = &'a (dyn Fn(u64, &mut [Complex64], &mut Vec<u8>) -> io::Result<()> + Sync);
/// Takes amplitudes from the given index on, as pairs of numbers in the state's precision.
type Write<'a> = &'a (dyn Fn(u64, &[u8]) -> io::Result<()> + Sync);

impl Machine<'_> {
    /// Fills a fresh state, in which qubit `q` then has slot `q`. The inner result is this rank's alone.
    pub fn load(&self, state: &mut State, qubits: u32, read: Read) -> Result<io::Result<()>, Error> {
        self.widen(state, qubits);
        state.layout.fill(qubits);
        let (Kernels { precision, lane_bits, .. }, stored) = (self.kernels, state.layout.stored);
        let span_bits = stored.count_ones().min(self.block_bits()).min(SPAN_BITS);
        let lines = self.lines(1 << span_bits);
        self.visit(&mut state.memory, 0, |view| {
            let spans = view.indices(stored & !low(span_bits));
            let results = self.crew.run(qubits >= THREADED_BITS, |hand| {
                let (mut amplitudes, mut bytes) = (vec![Complex64::ZERO; 1 << span_bits], Vec::new());
                view.share(spans.count(), &hand).map(|number| spans.get(number)).try_for_each(|first| {
                    read(first, &mut amplitudes[..1 << span_bits.min(qubits)], &mut bytes)?;
                    // SAFETY: a span is within one block of the group, and is in no other thread's share.
                    let span = unsafe { std::slice::from_raw_parts_mut(view.blocks.address(first).cast(), lines) };
                    precision.write(&amplitudes, lane_bits, span);
                    Ok(())
                })
            });
            results.into_iter().collect()
        })
    }

    /// The exchange that brings near as many as possible of the qubits that a span runs over.
    pub fn exchange_for_storing(&self, layout: &mut Layout, wires: &Wires) -> Option<Exchange> {
        let lowest = (0..SPAN_BITS.min(wires.qubits() as u32)).map(|qubit| wires.place(qubit));
        let wanted: Vec<_> = lowest
            .filter_map(|place| if let Place::Slot(slot) = place { Some(layout.position(slot)) } else { None })
            .collect();
        let near = low(layout.width - self.geometry.far_bits);
        let spare = near & !self.geometry.run() & !mask_of(wanted.iter().copied());
        let pairs: Vec<_> = ones(spare).zip(wanted.into_iter().filter(|&position| bit(position) & near == 0)).collect();
        let stored = layout.stored;
        pairs.iter().for_each(|&(near, far)| layout.swap(near, far));
        (!pairs.is_empty()).then_some(Exchange { pairs, stored })
    }

    /// Writes the amplitudes that can differ from zero. Returns the stage that it took to get at them, and this rank's
    /// result.
    pub fn store(
        &self,
        state: &mut State,
        wires: &Wires,
        write: Write,
    ) -> Result<(Option<Stage>, io::Result<()>), Error> {
        let exchange = self.exchange_for_storing(&mut state.layout, wires);
        exchange.iter().try_for_each(|exchange| self.exchange(state, exchange))?;
        let State { layout, gain, memory, .. } = state;
        let (Kernels { precision, lane_bits, .. }, qubits) = (self.kernels, wires.qubits() as u32);
        let (mut qubit_at, mut quantum, mut classical) = ([0; 64], 0, 0);
        for qubit in 0..qubits {
            match wires.place(qubit) {
                Place::Slot(slot) => {
                    (qubit_at[layout.position(slot) as usize], quantum) = (qubit, quantum | bit(layout.position(slot)))
                }
                Place::Classical(value) => classical |= u64::from(value) << qubit,
            }
        }
        let logical = |index: u64| mask_of(ones(index).map(|position| qubit_at[position as usize]));
        let far = quantum & !low(layout.width - self.geometry.far_bits);
        let span = low(logical(far).trailing_zeros().min(qubits).min(SPAN_BITS));

        // A job reads whole vectors, so it fills one span for each value of the other qubits in the lanes.
        let lanes = low(lane_bits);
        let inner = mask_of(ones(quantum).filter(|&position| logical(bit(position)) & span != 0)) | quantum & lanes;
        let buffered = span | logical(inner);
        let places =
            |mask| subsets(mask).map(|index| (index, extract(logical(index), buffered) as usize)).collect::<Vec<_>>();
        let (vectors, lane_places, offset) =
            (places(inner & !lanes), places(inner & lanes), (classical & span) as usize);
        let (factor, vector_lines) = (wires.global() / *gain, self.kernels.vector_bytes().div_ceil(Line::BYTES));
        let line_bits = (Line::BYTES / precision.amplitude_bytes()).ilog2();
        let result = self.visit(memory, 0, |view| {
            let jobs = view.indices(quantum & !inner);
            let results = self.crew.run(quantum.count_ones() >= THREADED_BITS, |hand| {
                let mut amplitudes = vec![Complex64::ZERO; 1 << buffered.count_ones()];
                let span_bytes = (span as usize + 1) * precision.amplitude_bytes();
                let mut lines = vec![Line::ZERO; span_bytes.div_ceil(Line::BYTES)];
                for job in view.share(jobs.count(), &hand).map(|number| jobs.get(number)) {
                    for &(index, place) in &vectors {
                        // A vector can be half of a cache line.
                        let (line, within) = ((job | index) & !low(line_bits), (job | index) & low(line_bits));
                        // SAFETY: the lines are stored and in this group, and nobody writes during a reading visit.
                        let vector =
                            unsafe { std::slice::from_raw_parts(view.blocks.address(line).cast(), vector_lines) };
                        for &(lane, lane_place) in &lane_places {
                            amplitudes[offset | place | lane_place] =
                                precision.read(vector, lane_bits, (within | lane) as usize) * factor;
                        }
                    }
                    for (number, amplitudes) in (0..).zip(amplitudes.chunks(span as usize + 1)) {
                        precision.write(amplitudes, 0, &mut lines);
                        write(
                            logical(job) | deposit(number, buffered & !span) | classical & !span,
                            &bytemuck::cast_slice(&lines)[..span_bytes],
                        )?;
                    }
                }
                Ok(())
            });
            results.into_iter().collect()
        })?;
        Ok((exchange.map(Stage::Exchange), result))
    }
}

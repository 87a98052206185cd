//! Moves a state to and from storage in which amplitudes are in the order of the circuit's qubits.

use std::io;

use num_complex::Complex64;

use super::{Engine, Environment, Executor, State};
use crate::Error;
use crate::bits::{bit, low, mask_of, ones};
use crate::lower::{Place, Wires};
use crate::plan::{Exchange, Layout, Stage};

/// A *span*, what is read or written at once, has 2^this amplitudes if it can: large enough for a file system, and
/// small enough for the cache.
pub(crate) const SPAN_BITS: u32 = 13;

/// Fills amplitudes from the given index on. The bytes are its own to use.
pub(crate) type Read<'a> = &'a (dyn Fn(u64, &mut [Complex64], &mut Vec<u8>) -> io::Result<()> + Sync);
/// Takes amplitudes from the given index on, as pairs of numbers in the state's precision.
pub(crate) type Write<'a> = &'a (dyn Fn(u64, &[u8]) -> io::Result<()> + Sync);

/// How the stored amplitudes become those of the circuit's qubits.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    qubit_at: [u32; 64],
    qubits: u32,
    /// The positions that hold qubits, and the far ones among them.
    pub quantum: u64,
    far: u64,
    /// The qubits that are in the basis state 1.
    pub classical: u64,
    pub factor: Complex64,
}

impl Order {
    /// The qubits at the positions `index`.
    pub fn logical(&self, index: u64) -> u64 {
        mask_of(ones(index).map(|position| self.qubit_at[position as usize]))
    }

    /// The lowest qubits, at most `most`, of which none is far.
    pub fn span(&self, most: u32) -> u64 {
        low(self.logical(self.far).trailing_zeros().min(self.qubits).min(most))
    }

    /// The positions that hold `qubits`.
    pub fn positions(&self, qubits: u64) -> u64 {
        mask_of(ones(self.quantum).filter(|&position| self.logical(bit(position)) & qubits != 0))
    }
}

impl Environment<'_> {
    /// The exchange that brings near as many as possible of the qubits that a span runs over.
    pub fn exchange_for_storing(&self, layout: &mut Layout, wires: &Wires) -> Option<Exchange> {
        let lowest = (0..SPAN_BITS.min(wires.qubits() as u32)).map(|qubit| wires.place(qubit));
        let wanted: Vec<_> = lowest
            .filter_map(|place| if let Place::Slot(slot) = place { Some(layout.position(slot)) } else { None })
            .collect();
        let near = low(layout.width - self.geometry.global_bits);
        let spare = near & !self.geometry.run() & !mask_of(wanted.iter().copied());
        let pairs: Vec<_> = ones(spare).zip(wanted.into_iter().filter(|&position| bit(position) & near == 0)).collect();
        let stored = layout.stored;
        pairs.iter().for_each(|&(near, far)| layout.swap(near, far));
        (!pairs.is_empty()).then_some(Exchange { pairs, stored })
    }
}

impl<E: Engine> Executor<E> {
    /// Fills a fresh state, in which qubit `q` then has slot `q`, with amplitudes whose squared norm should be within
    /// `tolerance` of 1. The inner result is this rank's alone.
    pub fn load(&self, state: &mut State<E>, qubits: u32, tolerance: f64, read: Read) -> Result<io::Result<()>, Error> {
        self.widen(state, qubits)?;
        state.layout.fill(qubits);
        state.norm.bounds = [1.0 - tolerance, 1.0 + tolerance];
        self.engine.load(&mut state.memory, state.layout.stored, qubits, read)
    }

    /// Writes the amplitudes that can differ from zero. Returns the stage that it took to get at them, and this rank's
    /// result.
    pub fn store(
        &self,
        state: &mut State<E>,
        wires: &Wires,
        write: Write,
    ) -> Result<(Option<Stage>, io::Result<()>), Error> {
        self.normalise(state)?;
        let State { layout, gain, memory, .. } = state;
        let exchange = self.env().exchange_for_storing(layout, wires);
        exchange.iter().try_for_each(|exchange| self.engine.exchange(memory, exchange))?;
        let qubits = wires.qubits() as u32;
        let (mut qubit_at, mut quantum, mut classical) = ([0; 64], 0, 0);
        for qubit in 0..qubits {
            match wires.place(qubit) {
                Place::Slot(slot) => {
                    (qubit_at[layout.position(slot) as usize], quantum) = (qubit, quantum | bit(layout.position(slot)))
                }
                Place::Classical(value) => classical |= u64::from(value) << qubit,
            }
        }
        let far = quantum & !low(layout.width - self.env().geometry.global_bits);
        let order = Order { qubit_at, qubits, quantum, far, classical, factor: wires.global() / *gain };
        Ok((exchange.map(Stage::Exchange), self.engine.store(memory, &order, write)?))
    }
}

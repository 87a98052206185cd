//! Moves a state to and from a file, in which amplitudes are in the order of the circuit's qubits.

use std::io;

use super::engine::{Engine, FileOrder, Read, SPAN_BITS, Write};
use super::environment::Environment;
use super::executor::{Executor, State};
use crate::Error;
use crate::bits::{bit, low, mask_of, ones};
use crate::lower::{Place, Wires};
use crate::plan::{Exchange, Layout, Stage};

impl Environment<'_> {
    /// The exchange that makes local as many as possible of the qubits that vary within a span.
    pub fn exchange_for_storing(&self, layout: &mut Layout, wires: &Wires) -> Option<Exchange> {
        let lowest = (0..SPAN_BITS.min(wires.qubits() as u32)).map(|qubit| wires.place(qubit));
        let wanted: Vec<_> = lowest
            .filter_map(|place| if let Place::Slot(slot) = place { Some(layout.position(slot)) } else { None })
            .collect();
        let local = low(layout.width - self.geometry.global_bits);
        let spare = local & !self.geometry.run() & !mask_of(wanted.iter().copied());
        let pairs: Vec<_> = ones(spare).zip(wanted.into_iter().filter(|&at| bit(at) & local == 0)).collect();
        (!pairs.is_empty()).then(|| layout.exchange(pairs))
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

    /// Writes the amplitudes that can differ from zero. Returns the exchange that this took, and this rank's result.
    pub fn store(
        &self,
        state: &mut State<E>,
        wires: &Wires,
        write: Write,
    ) -> Result<(Option<Stage>, io::Result<()>), Error> {
        self.normalise(state)?;
        let State { layout, gain, memory, .. } = state;
        let exchange = self.env().exchange_for_storing(layout, wires);
        exchange.iter().try_for_each(|exchange| self.engine.exchange(memory, exchange, None))?;
        let (local_qubits, factor) = (wires.qubits() as u32, wires.global_phase() / *gain);
        let mut order = FileOrder { qubit_at: [0; 64], local_qubits, quantum: 0, classical: 0, factor };
        for qubit in 0..local_qubits {
            match wires.place(qubit) {
                Place::Slot(slot) => {
                    order.qubit_at[layout.position(slot) as usize] = qubit;
                    order.quantum |= bit(layout.position(slot));
                }
                Place::Classical(value) => order.classical |= u64::from(value) << qubit,
            }
        }
        let global_qubits = order.qubits(order.quantum & !self.env().region().local());
        order.local_qubits = local_qubits.min(global_qubits.trailing_zeros());
        Ok((exchange.map(Stage::Exchange), self.engine.store(memory, &order, write)?))
    }
}

//! Which slot is at which position.

use std::array::from_fn;

use super::geometry::Geometry;
use super::stage::Exchange;
use crate::bits::{bit, low, mask_of, ones};

/// The position of each slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Positions([u8; 64]);

impl Positions {
    pub fn of(&self, slots: u64) -> u64 {
        mask_of(ones(slots).map(|slot| self.0[slot as usize].into()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub(super) position_of: Positions,
    slot_at: [u8; 64],
    /// The number of positions.
    pub width: u32,
    /// The *stored* positions. An amplitude whose index has a 1 at any other is zero, and its memory is not kept valid.
    /// So a qubit costs no time until its first gate.
    pub stored: u64,
    /// The slots that have been given a position for good. The others are all |0> and can trade places freely.
    pub placed: u64,
}

impl Layout {
    /// The layout of |0…0>, of which only the first run is stored.
    pub fn new(width: u32, geometry: &Geometry) -> Self {
        let identity = from_fn(|index| index as u8);
        Self { position_of: Positions(identity), slot_at: identity, width, stored: geometry.run(), placed: 0 }
    }

    /// Notes that a fresh state has been filled with one of `qubits` qubits, each at the position of its number.
    pub fn fill(&mut self, qubits: u32) {
        self.placed = low(qubits);
        self.stored |= low(qubits);
    }

    /// Notes that `slots` hold |0> again. Outside the runs, they then take no time.
    pub fn release(&mut self, slots: u64, geometry: &Geometry) {
        self.placed &= !slots;
        self.stored &= !self.positions(slots) | geometry.run();
    }

    pub fn position(&self, slot: u32) -> u32 {
        self.position_of.0[slot as usize].into()
    }

    pub fn slot(&self, position: u32) -> u32 {
        self.slot_at[position as usize].into()
    }

    pub fn positions(&self, slots: u64) -> u64 {
        self.position_of.of(slots)
    }

    pub fn positions_in_order(&self, slots: &[u32]) -> Vec<u32> {
        slots.iter().map(|&slot| self.position(slot)).collect()
    }

    pub fn slots(&self, positions: u64) -> u64 {
        mask_of(ones(positions).map(|position| self.slot(position)))
    }

    /// Swaps the slots at two positions, and leaves `stored` as it is.
    pub(super) fn swap_slots(&mut self, first: u32, second: u32) {
        self.slot_at.swap(first as usize, second as usize);
        for position in [first, second] {
            self.position_of.0[self.slot(position) as usize] = position as u8;
        }
    }

    /// The exchange of these local and global positions. The layout becomes the one after it.
    pub fn exchange(&mut self, pairs: Vec<(u32, u32)>) -> Exchange {
        pairs.iter().for_each(|&(local, global)| self.swap_slots(local, global));
        let exchange = Exchange { pairs, stored: self.stored };
        self.stored = exchange.swapped(self.stored);
        exchange
    }

    /// Gives the slots in `order` the vacant positions in turn, stored ones first and then the lowest.
    pub fn place(&mut self, order: &[u32]) {
        let stored = self.stored;
        let vacant = low(self.width) & !self.positions(self.placed);
        for (&slot, position) in order.iter().zip(ones(vacant & stored).chain(ones(vacant & !stored))) {
            self.swap_slots(self.position(slot), position);
            self.placed |= bit(slot);
        }
    }
}

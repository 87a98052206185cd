//! Packs phases into the lookup tables of a sweep.
//!
//! A table costs one complex product per amplitude however many phases it holds, but its size doubles with each *key*,
//! a position that it depends on. One that depends on any lane position holds whole vectors, and so counts them all.

use smallvec::SmallVec;

use super::geometry::MAX_TABLES;
use super::schedule::OpList;

/// How many keys a table may have.
#[derive(Clone, Copy, Debug)]
pub(super) struct TableLimits {
    pub lanes: u64,
    pub tile: u64,
    /// log2 of the entries that one tile may look at, which compete with it for the cache.
    pub per_tile: u32,
    /// log2 of all entries, which are computed once per pass.
    pub total: u32,
}

impl TableLimits {
    pub fn holds(&self, keys: u64) -> bool {
        let keys = if keys & self.lanes == 0 { keys } else { keys | self.lanes };
        (keys & self.tile).count_ones() <= self.per_tile && keys.count_ones() <= self.total
    }
}

/// The tables of one sweep.
pub(super) struct Packing {
    limits: TableLimits,
    /// The positions held in registers, on which every table depends.
    registers: u64,
    /// The keys and the phases of each.
    pub tables: Vec<(u64, OpList)>,
}

impl Packing {
    pub fn new(limits: TableLimits, registers: u64) -> Self {
        Self { limits, registers, tables: Vec::new() }
    }

    /// Adds the phase `op`, which reads the positions `keys`, to the table that it enlarges least, or to a new one if
    /// `may_open`. Says whether it found room.
    pub fn add(&mut self, op: u32, keys: u64, may_open: bool) -> bool {
        let lanes = self.limits.lanes;
        let size = |keys: u64| if keys & lanes == 0 { keys } else { keys | lanes }.count_ones();
        let roomy = self.tables.iter_mut().filter(|table| self.limits.holds(table.0 | keys));
        if let Some(table) = roomy.min_by_key(|table| size(table.0 | keys) - size(table.0)) {
            table.0 |= keys;
            table.1.push(op);
            return true;
        }
        let opens = may_open && self.tables.len() < MAX_TABLES && self.limits.holds(self.registers | keys);
        if opens {
            self.tables.push((self.registers | keys, SmallVec::from([op])));
        }
        opens
    }
}

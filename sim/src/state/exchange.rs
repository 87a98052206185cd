//! The schedule by which amplitudes move between groups of ranks.
//!
//! They move in place, a *chunk* at a time, through two buffers. Each chunk has a *partner*, whose contents it gets
//! and which gets its contents. A chunk is named by the index of its first amplitude.

use super::environment::{Environment, Team};
use crate::bits::{Condition, low, lowest, subsets};
use crate::plan::Exchange;

/// A pairing of chunks. The partner's index has the pairs of `exchange` swapped, and then the bits `flips` flipped.
#[derive(Clone)]
pub(crate) struct ExchangeSchedule {
    /// The positions that vary within a chunk: all the lanes, and none that selects a block.
    pub inside: u64,
    /// The positions that select a chunk.
    pub(super) outside: u64,
    /// The values that all the chunks have at the positions that select a slice.
    pub(super) slice: u64,
    pub(super) exchange: Exchange,
    pub(super) flips: u64,
}

impl ExchangeSchedule {
    fn partner(&self, index: u64) -> u64 {
        self.exchange.swapped(index) ^ self.flips
    }

    /// A chunk that is not stored is zero, and is not sent.
    fn is_stored(&self, index: u64) -> bool {
        index & !self.exchange.stored == 0
    }
}

/// One step of a rank's part in a schedule.
pub(crate) enum Step {
    /// Copy the chunk at `index` into a buffer.
    Pack { index: u64, buffer: usize },
    /// Send `peer` the start of buffer 0 and receive into buffer 1, so many amplitudes each.
    SendRecv { peer: usize, sent: u64, received: u64 },
    /// Use the buffer, which holds the partner of the chunk at `index` as it was before the first step.
    Deliver { index: u64, buffer: usize },
}

impl Environment<'_> {
    /// The schedule that carries out `exchange` on the amplitudes that meet `slice`.
    pub fn exchange_schedule(&self, exchange: &Exchange, slice: Condition) -> ExchangeSchedule {
        let varying = (exchange.stored | exchange.moved()) & !slice.mask;
        let inside = lowest(varying & !exchange.moved() & low(self.block_bits()), self.geometry.chunk_bits);
        ExchangeSchedule {
            inside,
            outside: varying & !inside,
            slice: slice.value,
            exchange: exchange.clone(),
            flips: 0,
        }
    }

    /// What all ranks together would send in `schedule`.
    pub(super) fn bytes_to_send(&self, schedule: &ExchangeSchedule) -> u64 {
        let Some(Team { partition, .. }) = self.team else { return 0 };
        let (stored, owner) = (schedule.exchange.stored, |index| partition.locate(index).0);
        // Only these positions can affect the owner of a chunk or of its partner.
        let deciding = stored & schedule.outside & (schedule.exchange.moved() | !low(partition.block_bits));
        let leaving = subsets(deciding).filter(|&index| owner(index) != owner(schedule.partner(index)));
        (leaving.count() as u64 * self.precision.amplitude_bytes() as u64) << (stored & !deciding).count_ones()
    }

    pub fn bytes_to_exchange(&self, exchange: &Exchange) -> u64 {
        self.bytes_to_send(&self.exchange_schedule(exchange, Condition::default()))
    }

    /// This rank's steps. What they send is added to `bytes_sent` as the iterator advances.
    pub fn steps(&self, schedule: &ExchangeSchedule) -> impl Iterator<Item = Step> {
        let rank = self.team.map_or(0, |team| team.comm.rank());
        self.chunk_pairs(schedule).into_iter().flat_map(move |(peer, own, other)| {
            let (has_own, has_other, has_peer) = (schedule.is_stored(own), schedule.is_stored(other), peer != rank);
            let [sent, received] =
                [has_own, has_other].map(|has| u64::from(has && has_peer) << schedule.inside.count_ones());
            self.bytes_sent.update(|bytes| bytes + sent * self.precision.amplitude_bytes() as u64);
            let steps = [
                has_own.then_some(Step::Pack { index: own, buffer: 0 }),
                (!has_peer && has_other).then_some(Step::Pack { index: other, buffer: 1 }),
                (!has_peer && has_own).then_some(Step::Deliver { index: other, buffer: 0 }),
                has_peer.then_some(Step::SendRecv { peer, sent, received }),
                has_other.then_some(Step::Deliver { index: own, buffer: 1 }),
            ];
            steps.into_iter().flatten()
        })
    }

    /// For each of this rank's chunks that takes part: the rank that holds its partner, its index, and the partner's.
    fn chunk_pairs(&self, schedule: &ExchangeSchedule) -> Vec<(usize, u64, u64)> {
        let Some(Team { comm, partition }) = self.team else { return Vec::new() };
        let (rank, in_block) = (comm.rank(), schedule.outside & low(partition.block_bits));
        let blocks = partition.blocks[rank].clone().map(|block| block << partition.block_bits);
        let mut pairs: Vec<_> = blocks
            .filter(|block| block & !schedule.outside == 0)
            .flat_map(|block| subsets(in_block).map(move |index| block | index | schedule.slice))
            .map(|own| (own, schedule.partner(own)))
            .filter(|&(own, other)| own != other && (schedule.is_stored(own) || schedule.is_stored(other)))
            .map(|(own, other)| (partition.locate(other).0, own, other))
            .filter(|&(peer, own, other)| peer != rank || own < other)
            .collect();
        // In round r, the ranks that add up to r exchange. Both then go through their pairs in the same order.
        pairs.sort_unstable_by_key(|&(peer, own, other)| ((rank + peer) % comm.size(), own.min(other)));
        pairs
    }
}

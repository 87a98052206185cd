//! Which amplitudes move between groups, and in what order. They go in place, a *chunk* at a time, through two buffers.

use super::{Environment, Team};
use crate::bits::{Condition, low, lowest, subsets};
use crate::plan::Exchange;

/// A pairing of chunks, each of which is sent to the rank that holds its partner.
pub(crate) struct ExchangeSchedule<F> {
    /// The positions that vary within a chunk: all the lanes, and none that selects a block.
    pub inside: u64,
    /// The positions that tell chunks apart.
    pub outside: u64,
    /// What all their indices have at the remaining positions.
    pub common: u64,
    /// Chunks with an index outside this mask hold nothing and are not sent.
    pub stored: u64,
    /// The index of a chunk's partner, whose partner is the chunk.
    pub partner: F,
    /// The positions that a chunk and its partner can differ in.
    pub moved: u64,
}

/// One step of a rank's part in a trade.
pub(crate) enum Step {
    /// Copy the chunk at `index` into a buffer.
    Pack { index: u64, buffer: usize },
    /// Send `peer` the start of buffer 0 and receive into buffer 1, so many amplitudes each.
    Swap { peer: usize, sent: u64, received: u64 },
    /// The buffer holds the partner of the chunk at `index`, as it was before the trade.
    Deliver { index: u64, buffer: usize },
}

impl Environment<'_> {
    /// The trade that exchanges the amplitudes that meet `slice`.
    pub fn swapping(&self, exchange: &Exchange, slice: Condition) -> ExchangeSchedule<impl Fn(u64) -> u64> {
        let (stored, moved) = (exchange.stored, exchange.moved());
        let varying = (stored | moved) & !slice.mask;
        let inside = lowest(varying & !moved & low(self.block_bits()), self.geometry.chunk_bits);
        ExchangeSchedule {
            inside,
            outside: varying & !inside,
            common: slice.value,
            stored,
            partner: |index| exchange.swapped(index),
            moved,
        }
    }

    /// What all ranks together would send in a trade.
    pub(super) fn bytes_to_trade(&self, trade: &ExchangeSchedule<impl Fn(u64) -> u64>) -> u64 {
        let Some(Team { partition, .. }) = self.team else { return 0 };
        let deciding = trade.stored & trade.outside & (trade.moved | !low(partition.block_bits));
        let leaving =
            subsets(deciding).filter(|&index| partition.locate(index).0 != partition.locate((trade.partner)(index)).0);
        (leaving.count() as u64 * self.precision.amplitude_bytes() as u64) << (trade.stored & !deciding).count_ones()
    }

    pub fn bytes_to_exchange(&self, exchange: &Exchange) -> u64 {
        self.bytes_to_trade(&self.swapping(exchange, Condition::default()))
    }

    /// This rank's part in a trade. What it sends is counted as the steps are taken.
    pub fn steps(&self, trade: &ExchangeSchedule<impl Fn(u64) -> u64>) -> impl Iterator<Item = Step> {
        let (rank, held) = (self.team.map_or(0, |team| team.comm.rank()), |index: u64| index & !trade.stored == 0);
        let size = move |index| u64::from(held(index)) << trade.inside.count_ones();
        self.pairs(trade).into_iter().flat_map(move |(peer, own, other)| {
            let (local, sent) = (peer == rank, size(own));
            self.bytes_sent
                .update(|bytes| bytes + if local { 0 } else { sent * self.precision.amplitude_bytes() as u64 });
            let steps = [
                held(own).then_some(Step::Pack { index: own, buffer: 0 }),
                (local && held(other)).then_some(Step::Pack { index: other, buffer: 1 }),
                (local && held(own)).then_some(Step::Deliver { index: other, buffer: 0 }),
                (!local).then_some(Step::Swap { peer, sent, received: size(other) }),
                held(other).then_some(Step::Deliver { index: own, buffer: 1 }),
            ];
            steps.into_iter().flatten()
        })
    }

    /// For each of this rank's chunks that takes part: the rank that holds its partner, its index, and the partner's.
    fn pairs(&self, trade: &ExchangeSchedule<impl Fn(u64) -> u64>) -> Vec<(usize, u64, u64)> {
        let Some(Team { comm, partition }) = self.team else { return Vec::new() };
        let (rank, held) = (comm.rank(), |index: u64| index & !trade.stored == 0);
        let blocks = partition.blocks[rank]
            .clone()
            .map(|block| block << partition.block_bits)
            .filter(|block| block & !trade.outside == 0);
        let own = blocks.flat_map(|block| {
            subsets(trade.outside & low(partition.block_bits)).map(move |index| block | index | trade.common)
        });
        let mut pairs: Vec<_> = own
            .map(|own| (own, (trade.partner)(own)))
            .filter(|&(own, other)| own != other && (held(own) || held(other)))
            .map(|(own, other)| (partition.locate(other).0, own, other))
            .filter(|&(peer, own, other)| peer != rank || own < other)
            .collect();
        // In round r, the ranks that add up to r meet. Both then go through their pairs in the same order.
        pairs.sort_unstable_by_key(|&(peer, own, other)| ((rank + peer) % comm.size(), own.min(other)));
        pairs
    }
}

//! Moves amplitudes between groups, in place, a *parcel* at a time through two small buffers.

use super::view::View;
use super::{Machine, State, Team};
use crate::Error;
use crate::bits::{Condition, low, lowest, subsets};
use crate::kernels::Line;
use crate::plan::Exchange;

/// Large enough that a message runs at full bandwidth, and small enough that both buffers stay in cache.
const PARCEL_BYTES: usize = 256 << 10;

/// A pairing of parcels, each of which is sent to the rank that holds its partner.
pub(super) struct Trade<F> {
    /// The positions that vary within a parcel: all the lanes, and none that selects a block.
    pub inside: u64,
    /// The positions that tell parcels apart.
    pub outside: u64,
    /// What all their indices have at the remaining positions.
    pub common: u64,
    /// Parcels with an index outside this mask hold nothing and are not sent.
    pub stored: u64,
    /// The index of a parcel's partner, whose partner is the parcel.
    pub partner: F,
    /// The positions that a parcel and its partner can differ in.
    pub moved: u64,
}

impl Machine<'_> {
    /// The most positions that a parcel can have.
    pub(super) fn parcel_bits(&self) -> u32 {
        (PARCEL_BYTES / self.kernels.precision.amplitude_bytes()).ilog2()
    }

    fn swapping(&self, exchange: &Exchange, slice: Condition) -> Trade<impl Fn(u64) -> u64> {
        let (stored, moved) = (exchange.stored, exchange.moved());
        let varying = (stored | moved) & !slice.mask;
        let inside = lowest(varying & !moved & low(self.block_bits()), self.parcel_bits());
        Trade {
            inside,
            outside: varying & !inside,
            common: slice.value,
            stored,
            partner: |index| exchange.swapped(index),
            moved,
        }
    }

    /// What all ranks together would send in a trade.
    pub(super) fn bytes_to_trade(&self, trade: &Trade<impl Fn(u64) -> u64>) -> u64 {
        let Some(Team { deal, .. }) = self.team else { return 0 };
        let deciding = trade.stored & trade.outside & (trade.moved | !low(deal.block_bits));
        let leaving = subsets(deciding).filter(|&index| deal.locate(index).0 != deal.locate((trade.partner)(index)).0);
        (leaving.count() as u64 * self.kernels.precision.amplitude_bytes() as u64)
            << (trade.stored & !deciding).count_ones()
    }

    pub fn bytes_to_exchange(&self, exchange: &Exchange) -> u64 {
        self.bytes_to_trade(&self.swapping(exchange, Condition::default()))
    }

    pub(super) fn exchange(&self, state: &mut State, exchange: &Exchange) -> Result<(), Error> {
        let Some(team) = self.team else { return Ok(()) };
        self.visit(&mut state.memory, 0, |view| self.swap(team, view, exchange, Condition::default()))?
    }

    /// Exchanges the amplitudes that meet `slice`, which nothing else may use meanwhile.
    pub(super) fn swap(&self, team: Team, view: &View, exchange: &Exchange, slice: Condition) -> Result<(), Error> {
        let trade = self.swapping(exchange, slice);
        self.trade(team, view, &trade, |index, parcel| {
            let (starts, length) = self.stretches(view, trade.inside, index);
            for (start, stretch) in starts.zip(parcel.chunks(length)) {
                // SAFETY: the stretch is in one of this rank's blocks, and in the slice.
                unsafe { start.copy_from_nonoverlapping(stretch.as_ptr(), length) };
            }
        })
    }

    /// The starts of the contiguous parts of a parcel, and their length.
    fn stretches(&self, view: &View, inside: u64, index: u64) -> (impl Iterator<Item = *mut Line>, usize) {
        let contiguous = inside.trailing_ones();
        (
            subsets(inside & !low(contiguous)).map(move |part| view.blocks.address(index | part).cast()),
            self.lines(1 << contiguous),
        )
    }

    /// Calls `receive` with the index of each of this rank's parcels, and the contents of its partner as they were
    /// before any call. Nothing else may write the parcels meanwhile.
    pub(super) fn trade(
        &self,
        Team { comm, deal }: Team,
        view: &View,
        trade: &Trade<impl Fn(u64) -> u64>,
        mut receive: impl FnMut(u64, &[Line]),
    ) -> Result<(), Error> {
        let (rank, held) = (comm.rank(), |index: u64| index & !trade.stored == 0);
        let blocks =
            deal.blocks[rank].clone().map(|block| block << deal.block_bits).filter(|block| block & !trade.outside == 0);
        let own = blocks.flat_map(|block| {
            subsets(trade.outside & low(deal.block_bits)).map(move |index| block | index | trade.common)
        });
        let mut pairs: Vec<_> = own
            .map(|own| (own, (trade.partner)(own)))
            .filter(|&(own, other)| own != other && (held(own) || held(other)))
            .map(|(own, other)| (deal.locate(other).0, own, other))
            .filter(|&(peer, own, other)| peer != rank || own < other)
            .collect();
        // In round r, the ranks that add up to r meet. Both then go through their pairs in the same order.
        pairs.sort_unstable_by_key(|&(peer, own, other)| ((rank + peer) % comm.size(), own.min(other)));

        let pack = |index, buffer: &mut Vec<Line>| {
            buffer.clear();
            let (starts, length) = self.stretches(view, trade.inside, index);
            // SAFETY: the stretch is in one of this rank's blocks, and nothing writes it while it is copied.
            starts
                .filter(|_| held(index))
                .for_each(|start| buffer.extend_from_slice(unsafe { std::slice::from_raw_parts(start, length) }));
        };
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        for (peer, own, other) in pairs {
            pack(own, &mut outgoing);
            if peer == rank {
                pack(other, &mut incoming);
                if held(own) {
                    receive(other, &outgoing);
                }
            } else {
                incoming.resize(if held(other) { self.lines(1 << trade.inside.count_ones()) } else { 0 }, Line::ZERO);
                comm.send_recv(&outgoing, peer, &mut incoming, peer)?;
                self.bytes_sent.set(self.bytes_sent.get() + size_of_val(&outgoing[..]) as u64);
            }
            if held(other) {
                receive(own, &incoming);
            }
        }
        Ok(())
    }
}

//! Moves amplitudes between groups, in place, a *parcel* at a time through two small buffers.

use super::{Machine, State, Team};
use crate::Error;
use crate::bits::{bit, low, lowest, mask_of, subsets};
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

    fn swapping(&self, Exchange { pairs, stored }: &Exchange) -> Trade<impl Fn(u64) -> u64> {
        let moved = mask_of(pairs.iter().flat_map(|&(near, far)| [near, far]));
        let inside = lowest(stored & !moved & low(self.block_bits()), self.parcel_bits());
        let partner = |index: u64| {
            let differing = pairs.iter().filter(|&&(near, far)| (index >> near ^ index >> far) & 1 != 0);
            differing.fold(index, |index, &(near, far)| index ^ bit(near) ^ bit(far))
        };
        Trade { inside, outside: (stored | moved) & !inside, stored: *stored, partner, moved }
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
        self.bytes_to_trade(&self.swapping(exchange))
    }

    pub(super) fn exchange(&self, state: &mut State, exchange: &Exchange) -> Result<(), Error> {
        let Some(team) = self.team else { return Ok(()) };
        let trade = self.swapping(exchange);
        self.trade(team, state.memory.lines(), &trade, |memory, _, start, mut parcel| {
            for stretch in self.stretches(trade.inside, start) {
                let head;
                (head, parcel) = parcel.split_at(stretch.len());
                memory[stretch].copy_from_slice(head);
            }
        })
    }

    /// The contiguous parts of the parcel that starts at line `start`.
    fn stretches(&self, inside: u64, start: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        let contiguous = inside.trailing_ones();
        let length = self.lines(1 << contiguous);
        subsets(inside & !low(contiguous)).map(move |index| start + self.lines(index)).map(move |at| at..at + length)
    }

    /// Calls `receive` with this rank's memory, the index and first line of one of its parcels, and the contents of
    /// that parcel's partner as they were before any call.
    pub(super) fn trade(
        &self,
        Team { comm, deal }: Team,
        memory: &mut [Line],
        trade: &Trade<impl Fn(u64) -> u64>,
        mut receive: impl FnMut(&mut [Line], u64, usize, &[Line]),
    ) -> Result<(), Error> {
        let (rank, held) = (comm.rank(), |index: u64| index & !trade.stored == 0);
        let blocks =
            deal.blocks[rank].clone().map(|block| block << deal.block_bits).filter(|block| block & !trade.outside == 0);
        let own =
            blocks.flat_map(|block| subsets(trade.outside & low(deal.block_bits)).map(move |index| block | index));
        let mut pairs: Vec<_> = own
            .map(|own| (own, (trade.partner)(own)))
            .filter(|&(own, other)| own != other && (held(own) || held(other)))
            .map(|(own, other)| (deal.locate(other).0, own, other))
            .filter(|&(peer, own, other)| peer != rank || own < other)
            .collect();
        // In round r, the ranks that add up to r meet. Both then go through their pairs in the same order.
        pairs.sort_unstable_by_key(|&(peer, own, other)| ((rank + peer) % comm.size(), own.min(other)));

        let start = |index| self.lines(deal.locate(index).1);
        let pack = |memory: &[Line], index, buffer: &mut Vec<Line>| {
            buffer.clear();
            if held(index) {
                self.stretches(trade.inside, start(index))
                    .for_each(|stretch| buffer.extend_from_slice(&memory[stretch]));
            }
        };
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        for (peer, own, other) in pairs {
            pack(memory, own, &mut outgoing);
            if peer == rank {
                pack(memory, other, &mut incoming);
                if held(own) {
                    receive(memory, other, start(other), &outgoing);
                }
            } else {
                incoming.resize(if held(other) { self.lines(1 << trade.inside.count_ones()) } else { 0 }, Line::ZERO);
                comm.send_recv::<u8>(
                    bytemuck::cast_slice(&outgoing),
                    peer,
                    bytemuck::cast_slice_mut(&mut incoming),
                    peer,
                )?;
                self.bytes_sent.set(self.bytes_sent.get() + size_of_val(&outgoing[..]) as u64);
            }
            if held(other) {
                receive(memory, own, start(own), &incoming);
            }
        }
        Ok(())
    }
}

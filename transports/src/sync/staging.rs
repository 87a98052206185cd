//! How a group of exactly two ranks passes its staging buffers back and forth.
//!
//! Reading a buffer moves it into the reader's cache, where it is cheap to write next. So in each phase a rank gives
//! one buffer to its peer: the one that it read last if it has data to stage, and else the one that it read longest
//! ago.

use crate::sync::protocol::SLOTS;

/// The index of one of the `2 * SLOTS` buffers, and whether it holds data. It is the second byte of a cell's `kind`.
#[derive(Clone, Copy)]
pub(crate) struct StagingBuffer(u8);

const FILLED: u8 = 0x80;

impl StagingBuffer {
    #[inline]
    pub fn of(kind: u32) -> Self {
        Self((kind >> 8) as u8)
    }

    #[inline]
    pub fn bits(self) -> u32 {
        u32::from(self.0) << 8
    }

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0) % (2 * SLOTS)
    }
}

/// The buffers that a rank owns. It gives at most three more than it has taken back, so one is always left.
pub(crate) struct StagingPool {
    /// One index per byte, with the most recently read in the lowest.
    stack: u64,
    len: u32,
    /// The last phase of the peer whose buffer has been taken into the pool.
    taken_up_to: u32,
}

impl StagingPool {
    pub fn new(rank: usize) -> Self {
        let stack = (0..SLOTS).fold(0, |stack, index| stack << 8 | (rank % 2 * SLOTS + index) as u64);
        Self { stack, len: SLOTS as u32, taken_up_to: 0 }
    }

    /// Takes the peer's buffers that this rank has finished with, and gives one for the phase after `phase`. This rank
    /// has yet to read the last `unread` phases, and `kind_of` gives the `kind` of the peer's cell in a phase. Both
    /// ranks have published the phases up to `published_by_all`.
    #[inline(always)]
    pub fn pass(
        &mut self,
        [phase, published_by_all, unread]: [u32; 3],
        filled: bool,
        kind_of: impl Fn(u32) -> u32,
    ) -> StagingBuffer {
        let finished = phase.wrapping_sub(unread.max(phase.wrapping_sub(published_by_all)));
        while self.taken_up_to != finished {
            self.taken_up_to = self.taken_up_to.wrapping_add(1);
            self.take(StagingBuffer::of(kind_of(self.taken_up_to)));
        }
        self.give(filled)
    }

    #[inline]
    fn give(&mut self, filled: bool) -> StagingBuffer {
        self.len = self.len.checked_sub(1).expect("a rank has a buffer for each phase that it may be ahead");
        let buffer = if filled { self.stack as u8 | FILLED } else { (self.stack >> (8 * self.len)) as u8 };
        self.stack = if filled { self.stack >> 8 } else { self.stack & !(0xff << (8 * self.len)) };
        StagingBuffer(buffer)
    }

    /// Takes the buffer of a peer's phase that this rank has finished with.
    #[inline]
    fn take(&mut self, buffer: StagingBuffer) {
        let index = buffer.index() as u64;
        self.stack =
            if buffer.0 & FILLED != 0 { self.stack << 8 | index } else { self.stack | index << (8 * self.len) };
        self.len += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_stages_where_it_has_just_read_and_no_buffer_has_two_owners() {
        let mut ranks = [0, 1].map(StagingPool::new);
        let mut last_read = [None; 2];
        for pattern in 0..1000 {
            let filled = [0, 1].map(|rank| crate::mix(pattern) >> rank & 1 == 1);
            let given = [0, 1].map(|rank| ranks[rank].give(filled[rank]));
            for rank in 0..2 {
                let wanted = last_read[rank].take_if(|_| filled[rank]);
                assert!(wanted.is_none_or(|buffer| buffer == given[rank].index()));
                ranks[rank].take(StagingBuffer::of(given[1 - rank].bits()));
                last_read[rank] = if filled[1 - rank] { Some(given[1 - rank].index()) } else { last_read[rank] };
            }
            let mut owned: Vec<u8> =
                ranks.iter().flat_map(|rank| rank.stack.to_le_bytes().into_iter().take(SLOTS)).collect();
            owned.sort_unstable();
            assert!(owned.into_iter().eq(0..2 * SLOTS as u8));
        }
    }
}

//! Statuses in the segment of the host's first group. They serve a job of one host, whose ranks are its members.

use std::sync::{Arc, Mutex};

use super::segment::Segment;
use crate::{StatusBoard, lock};

pub(super) struct Statuses {
    first: Arc<Segment>,
    rank: usize,
    /// By rank, how many statuses it had set when this one last looked.
    taken: Mutex<Vec<u32>>,
}

impl Statuses {
    pub fn new(first: Arc<Segment>, rank: usize, size: usize) -> Self {
        Self { first, rank, taken: Mutex::new(vec![0; size]) }
    }
}

impl StatusBoard for Statuses {
    fn set(&self, status: &str) {
        let seat = self.first.seat(self.rank);
        seat.status.write(status);
        seat.statuses.set(seat.statuses.get().wrapping_add(1));
    }

    fn take(&self) -> Vec<(usize, String)> {
        let news = |(rank, taken): (usize, &mut u32)| {
            let seat = self.first.seat(rank);
            let count = seat.statuses.get();
            (std::mem::replace(taken, count) != count && rank != self.rank).then(|| (rank, seat.status.read()))
        };
        lock(&self.taken).iter_mut().enumerate().filter_map(news).collect()
    }
}

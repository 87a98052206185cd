//! Rounds that the algorithms never ask for.

use super::*;
use crate::link::Deadline;
use crate::{Backoff, Buffers, Fold, Header, Link, Round, Route, Shape, all_gather};

const WATCH: &Deadline = &Deadline(Backoff::OVERSUBSCRIBED);

/// Keeps the first operand.
struct First;

impl Fold for First {
    fn unit(&self) -> usize {
        1
    }

    unsafe fn apply(&self, target: *mut u8, sources: &[*const u8], bytes: usize) {
        // SAFETY: the caller vouches for both.
        unsafe { target.copy_from(sources[0], bytes) }
    }
}

/// Rank 0 alone pushes its result, after rounds that have filled the slots with what reads as a descriptor of `victim`.
fn push_on_one_rank(group: &Group, victim: usize) -> Result<Header, Fault> {
    const SHARE: usize = 64;
    let (rank, size) = (group.rank(), group.size());
    let shares: Vec<_> = (0..size).map(|rank| rank * SHARE..(rank + 1) * SHARE).collect();
    let mut buffer = group.allocate(1, 100, &vec![size * SHARE; size], 1, WATCH)?;
    let mut stale = [[0u64; 32]; 1024];
    stale[512][..5].copy_from_slice(&[1, 0, victim as u64, 0, SHARE as u64]);
    for _ in 0..8 {
        all_gather(group, stale, WATCH)?;
    }
    let round = &mut Round {
        header: None,
        // SAFETY: the buffer is this rank's, and lives to the end.
        buffers: Buffers::InPlace(unsafe { buffer.bytes().as_mut() }),
        shape: Shape::Scatter,
        sends: &shares,
        receives: &vec![shares[rank].clone(); size],
        fold: Some(&First),
        route: Route { push_result: rank == 0, pull_shared_from: 0, ..Route::STAGED },
    };
    // SAFETY: the ranks agree on all but `push_result`, and their shares are disjoint.
    let outcome = unsafe { group.round(round, WATCH) };
    buffer.detach();
    outcome
}

#[test]
fn a_result_that_only_one_rank_pushes_is_a_fault() {
    for size in [2, 3] {
        let mut victim = [7u8; 64];
        let address = victim.as_mut_ptr().expose_provenance();
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |handle: RankHandle| {
                let thread = std::thread::Builder::new().stack_size(16 << 20);
                thread.spawn_scoped(scope, move || push_on_one_rank(&handle.join(WATCH)?, address)).unwrap()
            };
            let ranks: Vec<_> = rank_handles(size).into_iter().map(start).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        });
        assert_eq!(std::hint::black_box(victim), [7; 64]);
        assert_eq!(outcomes, vec![Err(Fault::System("only some ranks push their results".into())); size]);
    }
}

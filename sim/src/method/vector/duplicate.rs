//! A communicator of the simulator's own, so that its messages cannot meet the caller's.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use allhands::Communicator;
use allhands::raw::transports::lock;

use crate::method::Halt;

/// A duplicate of the caller's communicator, with a random number that tells it from other simulators'. It lasts from
/// one run to the next, since connecting GPUs anew takes far longer than a small run.
#[derive(Default)]
pub(super) struct Duplicate(Mutex<Option<(u64, Communicator)>>);

impl Duplicate {
    /// Runs `work` on a duplicate of `comm`. It is collective.
    pub fn with<T>(&self, comm: &Communicator, work: impl FnOnce(&Communicator) -> Result<T, Halt>) -> Result<T, Halt> {
        let kept = lock(&self.0).take();
        let fresh = || RandomState::new().hash_one(()) | 1;
        let numbers = comm.all_gather_one([kept.as_ref().map_or(0, |(number, _)| *number), fresh()])?;
        // A program may keep its simulator on some ranks, and make a new one on others.
        let (number, own) = match kept.filter(|(number, _)| numbers.iter().all(|[theirs, _]| theirs == number)) {
            Some(kept) => kept,
            None => (numbers[0][1], comm.duplicate()?),
        };
        let outcome = work(&own);
        // After a failure the duplicate is dropped, which gives an error to the ranks that still wait in it.
        if !matches!(outcome, Err(Halt::Failed(_))) {
            *lock(&self.0) = Some((number, own));
        }
        outcome
    }
}

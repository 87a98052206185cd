//! A communicator of the simulator's own, so that its messages cannot meet the caller's.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use allhands::Communicator;

use super::explore::Halt;

/// A duplicate of the caller's communicator, with a random number that tells it from other simulators'. It lasts from
/// one run to the next, since connecting GPUs anew takes far longer than a small run.
#[derive(Default)]
pub(super) struct Duplicate(Mutex<Option<(u64, Communicator)>>);

impl Duplicate {
    /// Runs `work` on a duplicate of `comm`. It is collective.
    pub fn with<T>(&self, comm: &Communicator, work: impl FnOnce(&Communicator) -> Result<T, Halt>) -> Result<T, Halt> {
        let kept = self.lock().take();
        let fresh = || RandomState::new().hash_one(()) | 1;
        let numbers = comm.all_gather_one([kept.as_ref().map_or(0, |(number, _)| *number), fresh()])?;
        // A program may keep its simulator on some ranks, and make a new one on others.
        let (number, own) = match kept.filter(|(number, _)| numbers.iter().all(|[theirs, _]| theirs == number)) {
            Some(kept) => kept,
            None => (numbers[0][1], comm.duplicate()?),
        };
        let outcome = work(&own);
        // Leaving it after a failure tells the ranks that still wait in it.
        if !matches!(outcome, Err(Halt::Failed(_))) {
            *self.lock() = Some((number, own));
        }
        outcome
    }

    fn lock(&self) -> MutexGuard<'_, Option<(u64, Communicator)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

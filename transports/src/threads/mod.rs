//! Ranks as threads of one process.

#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::local::{Group, Host, Parcel};
use crate::os::Mapping;
use crate::{Fault, Watch, lock};

struct Team {
    /// By receiver, sender and key.
    parcels: Mutex<HashMap<(usize, usize, u64), Parcel>>,
    delivered: Condvar,
    ended: Vec<AtomicBool>,
}

/// The right to be one rank of a job of threads. Dropping it tells the others that the rank has ended.
pub struct Seat(Arc<Member>);

struct Member {
    team: Arc<Team>,
    rank: usize,
}

/// The seats of a new job, in rank order.
pub fn seats(ranks: usize) -> Vec<Seat> {
    let ended = (0..ranks).map(|_| AtomicBool::new(false)).collect();
    let team = Arc::new(Team { parcels: Mutex::default(), delivered: Condvar::new(), ended });
    (0..ranks).map(|rank| Seat(Arc::new(Member { team: team.clone(), rank }))).collect()
}

impl Seat {
    /// Joins the other seats' threads in a group. Call this once.
    pub fn join(&self, watch: &dyn Watch) -> Result<Group, Fault> {
        Group::first(self.0.clone(), self.0.rank, self.0.team.ended.len(), watch)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.team.ended[self.0.rank].store(true, Ordering::Release);
    }
}

impl Member {
    fn deliver(&self, to: usize, key: u64, parcel: Parcel) {
        lock(&self.team.parcels).insert((to, self.rank, key), parcel);
        self.team.delivered.notify_all();
    }
}

impl Host for Member {
    fn share(&self, len: usize, to: &[usize], key: u64) -> io::Result<Arc<Mapping>> {
        let mapping = Arc::new(Mapping::private(len)?);
        to.iter().for_each(|&to| self.deliver(to, key, Parcel::Memory(mapping.clone())));
        Ok(mapping)
    }

    fn tell(&self, to: usize, key: u64, text: &str) {
        self.deliver(to, key, Parcel::Text(text.into()));
    }

    fn receive(&self, from: usize, key: u64, nap: Duration) -> io::Result<Option<Parcel>> {
        let key = (self.rank, from, key);
        let parcels = lock(&self.team.parcels);
        let waited = self.team.delivered.wait_timeout_while(parcels, nap, |parcels| !parcels.contains_key(&key));
        Ok(waited.unwrap_or_else(PoisonError::into_inner).0.remove(&key))
    }

    fn has_ended(&self, member: usize) -> bool {
        self.team.ended[member].load(Ordering::Acquire)
    }

    fn is_threads(&self) -> bool {
        true
    }
}

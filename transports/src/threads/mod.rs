//! Ranks as threads of one process.

#[cfg(all(test, not(loom)))]
mod tests;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::local::{Backend, Group, SetupMessage};
use crate::os::Mapping;
use crate::{Fault, Watch, lock};

struct Job {
    /// By receiver, sender and key.
    messages: Mutex<HashMap<(usize, usize, u64), SetupMessage>>,
    delivered: Condvar,
    ended: Vec<AtomicBool>,
}

/// The right to be one rank of a job of threads. Dropping it tells the others that the rank has ended.
pub struct RankHandle(Arc<ThreadBackend>);

struct ThreadBackend {
    job: Arc<Job>,
    rank: usize,
}

/// The handles of a new job, in rank order.
pub fn rank_handles(ranks: usize) -> Vec<RankHandle> {
    let ended = (0..ranks).map(|_| AtomicBool::new(false)).collect();
    let job = Arc::new(Job { messages: Mutex::default(), delivered: Condvar::new(), ended });
    (0..ranks).map(|rank| RankHandle(Arc::new(ThreadBackend { job: job.clone(), rank }))).collect()
}

impl RankHandle {
    /// Joins the other handles' threads in a group. Call this once.
    pub fn join(&self, watch: &dyn Watch) -> Result<Group, Fault> {
        Group::first(self.0.clone(), self.0.rank, self.0.job.ended.len(), watch)
    }
}

impl Drop for RankHandle {
    fn drop(&mut self) {
        self.0.job.ended[self.0.rank].store(true, Ordering::Release);
    }
}

impl ThreadBackend {
    fn deliver(&self, to: usize, key: u64, message: SetupMessage) {
        lock(&self.job.messages).insert((to, self.rank, key), message);
        self.job.delivered.notify_all();
    }
}

impl Backend for ThreadBackend {
    fn share(&self, len: usize, to: &[usize], key: u64) -> io::Result<Arc<Mapping>> {
        let mapping = Arc::new(Mapping::private(len)?);
        to.iter().for_each(|&to| self.deliver(to, key, SetupMessage::Memory(mapping.clone())));
        Ok(mapping)
    }

    fn tell(&self, to: usize, key: u64, text: &str) {
        self.deliver(to, key, SetupMessage::Text(text.into()));
    }

    fn receive(&self, from: usize, key: u64, timeout: Duration) -> io::Result<Option<SetupMessage>> {
        let key = (self.rank, from, key);
        let messages = lock(&self.job.messages);
        let waited = self.job.delivered.wait_timeout_while(messages, timeout, |messages| !messages.contains_key(&key));
        Ok(waited.unwrap_or_else(PoisonError::into_inner).0.remove(&key))
    }

    fn has_ended(&self, local_rank: usize) -> bool {
        self.job.ended[local_rank].load(Ordering::Acquire)
    }

    fn is_threads(&self) -> bool {
        true
    }
}

//! What all communicators of one rank have in common.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::deadlock::Detector;
use super::watchdog::Heartbeats;
use crate::config::{Rule, Settings};
use crate::links::Placement;
use crate::observe::Observer;
use crate::{Error, Result, Transport};

/// One rank's knowledge of its job, and its state that belongs to no single communicator.
#[derive(Default)]
pub(crate) struct Job {
    pub settings: Settings,
    /// By world rank.
    pub placements: Vec<Placement>,
    /// The transport that reaches all ranks, if there is more to the job than shared memory.
    pub network: Option<Transport>,
    /// The transport by which this host's ranks read each other's private memory, if there is one.
    pub pull: Option<Transport>,
    /// For each transport, why it cannot be had.
    pub obstacles: Vec<Option<String>>,
    /// This rank's share of the cores. A job of one rank finds it only when asked, which makes its start quicker.
    pub cores: OnceLock<usize>,
    /// Some ranks of the job have less than a core each. It is the same on all ranks.
    pub is_oversubscribed: bool,
    pub heartbeats: Mutex<Heartbeats>,
    pub detector: Detector,
    pub observer: Option<Arc<Observer>>,
    /// Set once one of this rank's calls has failed because another rank was gone.
    pub has_lost_a_peer: AtomicBool,
    /// When this rank will have earned the pauses that it has taken to look for concurrent callers.
    pub pauses_earned_at: Mutex<Option<Instant>>,
}

impl Job {
    /// The cores that this process may use, with its affinity and its cgroup's quota taken into account.
    pub fn usable_cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    /// Fails if `rules`, which come from `source`, ask for a transport that cannot be had.
    pub fn check_rules(&self, source: &str, rules: &[Rule]) -> Result<()> {
        rules.iter().filter_map(|rule| rule.transport).try_for_each(|transport| {
            match &self.obstacles[transport as usize] {
                Some(reason) => Err(Error::Config(format!("{source} asks for {transport}, but {reason}"))),
                None => Ok(()),
            }
        })
    }

    /// In words, a rank that has crashed out of one of this rank's communicators on its host.
    pub(super) fn first_crash(&self) -> Option<String> {
        let crash = self.detector.communicators().iter().find_map(|comm| comm.group().links.first_crash())?;
        Some(format!("before that, world {crash}"))
    }
}

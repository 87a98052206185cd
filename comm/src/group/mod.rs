//! The ranks of one communicator as the layers above see them: where they are, what links them, and whether they have
//! failed. Every wait on them is under a [`Watchdog`], which ends it on a timeout or a [`deadlock`].

pub(crate) mod deadlock;
mod helper;
mod job;
mod leaving;
mod watchdog;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allhands_transports::{Backoff, Departure, Fault, Link, Route};

pub(crate) use helper::HelperThread;
pub(crate) use job::Job;
pub(crate) use leaving::{GRACE, Leaving};
pub(crate) use watchdog::{Deadline, WaitIn, Waiting, Watchdog};

use crate::base::IS_HELPER_THREAD;
use crate::config::{self, Rule, Situation, Tables};
use crate::links::{Links, Placement, Topology, list_ranks};
use crate::observe::{Tracer, Traffic};
use crate::{Call, Error, Operation, Path, Result};
use deadlock::{Counts, Kind, Need};

/// What a group's waits and failures need from the communicator that owns it, which is in a higher layer.
pub(crate) trait Owner: Send + Sync {
    fn group(&self) -> &Group;

    /// How far this rank's calls have come, unless that is about to change or another thread is changing it.
    fn counts(&self) -> Option<Counts>;

    /// Moves non-blocking messages on if no thread of their own does. It is called during every wait on a network.
    fn progress(&self);

    /// Ends work that would otherwise wait for ever, after the group has failed.
    fn abort(&self);
}

/// Who is in a communicator, and how they are linked.
pub(crate) struct Members {
    /// The same on all ranks, and different for each communicator of the job.
    pub id: u64,
    /// The call that made the communicator, unless it is the world.
    pub origin: Option<Call>,
    pub rank: usize,
    pub topology: Topology,
    pub links: Links,
    /// The path rules that were given for it, which its children inherit.
    pub rules: Vec<Rule>,
}

/// One rank's view of the ranks of a communicator. It derefs to its [`Members`].
#[derive(derive_more::Deref)]
pub(crate) struct Group {
    #[deref]
    members: Members,
    pub job: Arc<Job>,
    pub tables: Tables,
    pub tracer: Tracer,
    pub leaving: Mutex<Leaving>,
    /// Present once the program has asked for it, since it is not worth counting otherwise.
    pub traffic: OnceLock<Mutex<Traffic>>,
    /// How the program's threads wait, and how helper threads do.
    backoffs: [Backoff; 2],
    /// The first failure, after which every call fails.
    poison: OnceLock<Error>,
    owner: Weak<dyn Owner>,
}

impl Group {
    pub fn new(job: Arc<Job>, members: Members, owner: Weak<dyn Owner>) -> Self {
        let Members { id, topology, links, rules, .. } = &members;
        let situation = Situation {
            ranks: topology.job_ranks.len(),
            hosts: topology.hosts.len(),
            pull: job.pull,
            is_oversubscribed: job.is_oversubscribed,
            network: job.network,
            has_domains: links.domains().is_some(),
        };
        let backoffs =
            [if job.is_oversubscribed { Backoff::OVERSUBSCRIBED } else { Backoff::DEDICATED }, Backoff::BACKGROUND];
        let [program, helper] =
            backoffs.map(|backoff| if links.network.is_some() { backoff.polling() } else { backoff });
        Self {
            tables: Tables::new(&job.settings, rules, situation, links.host().size()),
            tracer: Tracer::new(job.observer.clone(), *id, &topology.job_ranks),
            backoffs: [job.settings.wait_hook.as_ref().map_or(program, |hook| hook.limit(program)), helper],
            leaving: Mutex::default(),
            traffic: OnceLock::new(),
            poison: OnceLock::new(),
            members,
            job,
            owner,
        }
    }

    pub fn size(&self) -> usize {
        self.topology.job_ranks.len()
    }

    pub fn placement(&self, rank: usize) -> &Placement {
        &self.job.placements[self.topology.job_ranks[rank]]
    }

    /// This rank's number in the whole job, its *world rank*.
    pub fn job_rank(&self) -> usize {
        self.topology.job_ranks[self.rank]
    }

    /// Ranks for a message that ranks of other communicators may read, by their numbers in the job.
    pub fn world_ranks(&self, ranks: &[usize]) -> String {
        let mut ranks: Vec<usize> = ranks.iter().map(|&rank| self.topology.job_ranks[rank]).collect();
        ranks.sort_unstable();
        format!("{}{}", if self.origin.is_some() { "world " } else { "" }, list_ranks(&ranks))
    }

    /// The communicator, for a message.
    pub fn title(&self) -> String {
        let made = |call: Call| format!("the communicator made at {}", call.place());
        self.origin.map_or("the world communicator".into(), made)
    }

    /// Rising ranks that a message is about, with their host if they have only one. Outside the world, it also gives
    /// the communicator and their world ranks.
    pub fn name(&self, ranks: &[usize]) -> String {
        let host = &self.placement(ranks[0]).hostname;
        let one_host = ranks.iter().all(|&rank| self.placement(rank).hostname == *host);
        match (self.origin, one_host) {
            (None, false) => list_ranks(ranks),
            (None, true) => format!("{} (host {host})", list_ranks(ranks)),
            (Some(_), _) => {
                let host = if one_host { format!(", host {host}") } else { String::new() };
                format!("{} ({}{host}) of {}", list_ranks(ranks), self.world_ranks(ranks), self.title())
            }
        }
    }

    /// How the calling thread is to wait.
    #[inline]
    pub fn backoff(&self) -> Backoff {
        self.backoffs[usize::from(IS_HELPER_THREAD.get())]
    }

    /// How the rounds of a call of `bytes` move their data on `path`.
    #[inline]
    pub fn route(&self, operation: Operation, path: Path, bytes: usize) -> Route {
        let route = config::route(self.job.is_oversubscribed, self.links.host().size(), operation, path, bytes);
        Route { max_transfer: self.job.settings.max_transfer, ..route }
    }

    /// What a wait of this `kind` needs: that the count of each of `peers` rises above the number given with it.
    pub fn need(&self, kind: Kind, peers: impl IntoIterator<Item = (usize, u64)>) -> Need {
        Need::new(self.id, kind, peers.into_iter().map(|(peer, seen)| (self.topology.job_ranks[peer], seen)))
    }

    /// The error for a mistake in this rank's own call.
    #[cold]
    pub fn invalid(&self, call: Call, detail: impl Into<String>) -> Error {
        Error::InvalidArgument { call, rank: self.rank, detail: detail.into() }
    }

    #[inline]
    pub fn ensure_not_forked(&self, call: Call) -> Result<()> {
        match self.links.is_forked_child() {
            true => Err(self.invalid(call, "the child of a fork cannot use its parent's communicator")),
            false => Ok(()),
        }
    }

    #[inline(always)]
    pub fn ensure_healthy(&self, call: Call) -> Result<()> {
        self.ensure_not_forked(call)?;
        let Some(cause) = self.poison() else { return Ok(()) };
        std::hint::cold_path();
        Err(self.tracer.note_error(Error::Poisoned { call, cause: Box::new(cause.clone()) }))
    }

    /// The error with which the group has failed, if it has.
    #[inline]
    pub fn poison(&self) -> Option<&Error> {
        self.poison.get()
    }

    /// The fault which says that this rank has gone.
    pub fn departure(&self, how: Departure) -> Fault {
        Fault::Gone { rank: self.job_rank(), how }
    }

    /// Fails the group on all its links, so that no peer goes on waiting, and gives the error for `call`.
    #[cold]
    pub fn fail(&self, call: Call, fault: Fault) -> Error {
        let error = self.error(call, self.links.all().fold(fault, |fault, link| link.fail(fault)));
        self.poison.get_or_init(|| error.clone());
        self.owner.upgrade().inspect(|owner| owner.abort());
        if matches!(error, Error::RankLost { rank, .. } if rank != self.rank) {
            self.job.has_lost_a_peer.store(true, Ordering::Relaxed);
        }
        self.tracer.note_error(error)
    }

    /// Puts a link's `fault`, which numbers ranks as the job does, in the terms of this communicator.
    pub fn error(&self, call: Call, fault: Fault) -> Error {
        match fault {
            Fault::Gone { rank: job_rank, how } => match self.topology.job_ranks.iter().position(|&r| r == job_rank) {
                Some(rank) => {
                    let (host, detail) =
                        (self.placement(rank).hostname.clone(), format!("{} {how}", self.name(&[rank])));
                    let error = Error::RankLost { call, rank, host, how, detail };
                    if how == Departure::Shrinking { error.noting(self.job.first_crash()) } else { error }
                }
                None => Error::System { call, detail: format!("world rank {job_rank} {how}") },
            },
            Fault::TimedOut { missing, report } => Error::Timeout { call, missing, report },
            Fault::System(detail) => Error::System { call, detail },
        }
    }
}

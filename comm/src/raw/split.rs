//! New communicators from old.

use allhands_transports::{Fault, Link, mix};
use bytemuck::{Pod, Zeroable};

use crate::call::Signature;
use crate::config::{Rule, parse_rules};
use crate::group::deadlock::Kind;
use crate::group::{Group, Members, WaitIn, Watchdog};
use crate::links::{Reservation, Topology};
use crate::{Call, Communicator, Error, Operation, Result};

/// One rank's arguments to a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    colour: usize,
    key: usize,
    reserved: Reservation,
}

/// The topology of a communicator of some `ranks` of `group`.
fn topology_of(group: &Group, ranks: &[usize]) -> Topology {
    Topology::new(ranks.iter().map(|&rank| group.topology.job_ranks[rank]).collect(), &group.job.placements)
}

impl Communicator {
    /// Makes one communicator for each `colour`, with its ranks ordered by `key` and then by their rank here.
    ///
    /// ```
    /// allhands::spawn(6, |comm| {
    ///     let row = comm.split(comm.rank() / 3, comm.rank()).unwrap();
    ///     assert_eq!((row.rank(), row.size()), (comm.rank() % 3, 3));
    /// })?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    #[track_caller]
    pub fn split(&self, colour: usize, key: usize) -> Result<Self> {
        self.split_with(colour, key, Signature::NONE, Ok(Vec::new()))
    }

    /// As [`Self::split`], with `rules` going before this communicator's.
    #[track_caller]
    fn split_with(
        &self,
        colour: usize,
        key: usize,
        signature: Signature<'_>,
        rules: Result<Vec<Rule>, String>,
    ) -> Result<Self> {
        let mut guard = self.begin_call(Operation::Split)?;
        let (group, call) = (guard.group, guard.call);
        let own = Choice { colour, key, reserved: group.links.reserve_id() };
        let choices = guard.gather(signature, rules.as_ref().map(|_| own).map_err(String::clone))?;
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| choices[rank].colour == colour).collect();
        ranks.sort_by_key(|&rank| choices[rank].key);
        let (rank, topology) =
            (ranks.iter().take_while(|&&rank| rank != self.rank()).count(), topology_of(group, &ranks));
        let members: Vec<_> =
            ranks.iter().map(|&old| (old, group.topology.position[old], choices[old].reserved)).collect();
        let links =
            group.links.subset(&topology, rank, &members, &guard.watchdog()).map_err(|fault| guard.fail(fault))?;
        let (id, rules) = (
            mix(mix(group.id ^ call.sequence) ^ ranks[0] as u64),
            [&rules.unwrap_or_default()[..], &group.rules].concat(),
        );
        let child =
            Self::new(group.job.clone(), Members { id, origin: Some(call), rank, topology, links, rules }, Some(self));
        // No rank may go on to wait for one that failed to join.
        guard.barrier()?;
        // A fault that ends the new communicator before it has been returned ends this one too.
        child.connect_devices().map_err(|error| match child.group().links.progress() {
            Ok(()) => Error::InvalidArgument { call, rank: 0, detail: error.to_string() },
            Err(fault) => guard.fail(fault),
        })?;
        Ok(child)
    }

    /// Makes one communicator for each host.
    #[track_caller]
    pub fn split_by_host(&self) -> Result<Self> {
        self.split(self.host_of(self.rank()), 0)
    }

    /// Makes a communicator of the same ranks whose calls never meet this one's.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Self> {
        self.split(0, 0)
    }

    /// A [`duplicate`](Self::duplicate) with more path rules, written as for `ALLHANDS_PATHS`, which go before this
    /// communicator's.
    #[track_caller]
    pub fn with_paths(&self, rules: &str) -> Result<Self> {
        let available = |rules: Vec<Rule>| self.group().job.check_rules("a rule", &rules).map(|()| rules);
        let parsed = parse_rules(rules).and_then(|rules| available(rules).map_err(|error| error.to_string()));
        self.split_with(0, 0, Signature::NONE.with_value("the rules", rules), parsed)
    }

    /// Makes a working communicator of the ranks that are not gone, in their old order. All of them must call.
    ///
    /// It is the way on after [`Error::RankLost`], for threads and under `allhands run --keep-going`. The survivors
    /// may have completed different numbers of calls. This communicator is poisoned afterwards. A job that uses MPI
    /// cannot shrink.
    ///
    /// A rank that waits on another communicator for one that has called this gets [`Error::RankLost`] there, with
    /// [`Departure::Shrinking`](crate::Departure::Shrinking), so that it can call this too.
    #[track_caller]
    pub fn shrink(&self) -> Result<Self> {
        let (group, call) = (self.group(), Call::new(Operation::Shrink));
        group.ensure_not_forked(call)?;
        if group.links.network.is_some() {
            return Err(group.invalid(call, "a job that uses MPI cannot shrink"));
        }
        group.fail(call, Fault::System("a rank has shrunk the communicator".into()));
        let _probe = group.tracer.probe(call);
        let shrunk = self.shrinking(|earlier| {
            let all_survivors = |group: &Group| {
                let survivors = (0..group.size()).filter(|&rank| !group.links.host().is_gone(rank));
                Some(group.need(Kind::Shrink, survivors.map(|rank| (rank, earlier))))
            };
            group.links.shrink(&Watchdog { group, call: WaitIn(&call, all_survivors) })
        });
        let (links, ranks, id) = shrunk.map_err(|fault| group.tracer.note_error(group.error(call, fault)))?;
        let (id, rank, topology, rules) =
            (mix(group.id) ^ id, links.host().rank(), topology_of(group, &ranks), group.rules.clone());
        let child =
            Self::new(group.job.clone(), Members { id, origin: Some(call), rank, topology, links, rules }, Some(self));
        child.connect_devices().map(|()| child)
    }
}

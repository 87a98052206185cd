//! New communicators from old.

use std::sync::atomic::Ordering;

use allhands_transports::{Fault, Transport, lock, mix};
use bytemuck::{Pod, Zeroable};

use crate::agreement::Terms;
use crate::algorithms::Work;
use crate::communicator::{Core, Links};
use crate::path::{Rule, parse_rules};
use crate::topology::Topology;
use crate::turn::Turn;
use crate::watch::{Shrinking, Vigil};
use crate::{Call, Communicator, Error, Operation, Result};

/// What a rank brings to a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Wish {
    colour: usize,
    key: usize,
    /// What it reserved for the new local, network and leaders' groups.
    reserved: [u64; 3],
}

impl Core {
    /// The topology of a communicator of some of this one's ranks.
    fn topology_of(&self, ranks: &[usize]) -> Topology {
        Topology::new(ranks.iter().map(|&rank| self.topology.job_ranks[rank]).collect(), &self.job.placements)
    }
}

impl Turn<'_> {
    /// Makes the communicator of `ranks`, in which this rank is number `rank`.
    fn join(&self, ranks: &[usize], rank: usize, wishes: &[Wish], rules: Vec<Rule>) -> Result<Communicator, Fault> {
        let (core, watch) = (self.core, &self.watch());
        let topology = core.topology_of(ranks);
        let member = |new: usize, group: usize| (ranks[new], wishes[ranks[new]].reserved[group]);
        let neighbours = topology.neighbours(rank).iter().map(|&new| member(new, 0));
        let neighbours: Vec<_> = neighbours.map(|(old, reserved)| (core.topology.position[old], reserved)).collect();
        let mut links =
            Links { local: core.links.local.local_subgroup(&neighbours, watch)?, network: None, leaders: None };
        if let Some(network) = &core.links.network {
            links.network =
                Some(network.subgroup(&(0..ranks.len()).map(|new| member(new, 1)).collect::<Vec<_>>(), watch)?);
            if topology.has_two_levels() && topology.position[rank] == 0 {
                links.leaders =
                    Some(network.subgroup(&topology.leaders().map(|new| member(new, 2)).collect::<Vec<_>>(), watch)?);
            }
        }
        let id = mix(mix(core.id ^ self.call.sequence) ^ ranks[0] as u64);
        Ok(Communicator::new(core.job.clone(), id, Some(self.call), rank, topology, links, rules))
    }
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
        self.split_with(colour, key, Terms::NONE, Ok(Vec::new()))
    }

    /// As [`Self::split`], with `rules` going before this communicator's.
    #[track_caller]
    fn split_with(
        &self,
        colour: usize,
        key: usize,
        terms: Terms<'_>,
        rules: Result<Vec<Rule>, String>,
    ) -> Result<Self> {
        let mut turn = self.turn(Operation::Split)?;
        let links = &self.core.links;
        let on_network = || links.network.as_ref().map_or(0, |network| network.reserve());
        let wish = Wish { colour, key, reserved: [links.local.reserve(), on_network(), on_network()] };
        let wishes = turn.gather(terms, rules.as_ref().map(|_| wish).map_err(String::clone))?;
        let rules = [&rules.unwrap_or_default()[..], &self.core.rules].concat();
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| wishes[rank].colour == colour).collect();
        ranks.sort_by_key(|&rank| wishes[rank].key);
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
        let child = turn.join(&ranks, rank, &wishes, rules).map_err(|fault| turn.fail(fault))?;
        // No rank may go on to wait for one that failed to join.
        turn.then(Operation::Barrier, Work::Nothing)?;
        let core = child.core.clone();
        // What ends the new communicator before it has been returned ends this one.
        child.ready().map_err(|error| match core.links.all().try_for_each(|link| link.tend()) {
            Ok(()) => Error::InvalidArgument { call: turn.call, rank: 0, detail: error.to_string() },
            Err(fault) => turn.fail(fault),
        })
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
        let available = |rules: Vec<Rule>| self.core.job.check_rules("a rule", &rules).map(|()| rules);
        let parsed = parse_rules(rules).and_then(|rules| available(rules).map_err(|error| error.to_string()));
        self.split_with(0, 0, Terms::NONE.with_value("the rules", rules), parsed)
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
        let core = &*self.core;
        let call = Call { operation: Operation::Shrink, sequence: 0, site: std::panic::Location::caller() };
        core.ensure_not_inherited(call)?;
        if core.links.network.is_some() {
            return Err(Error::InvalidArgument {
                call,
                rank: core.rank,
                detail: "a job that uses MPI cannot shrink".into(),
            });
        }
        core.fail(call, Fault::System("a rank has shrunk the communicator".into()));
        let _probe = core.probe(|| call);
        let _one_at_a_time = lock(&core.collectives);
        let earlier = core.shrinks_begun.fetch_add(1, Ordering::Relaxed);
        let shrunk = core.links.local.shrink(&Vigil { core, call: Shrinking { call, earlier } });
        let (local, ranks) = shrunk.map_err(|fault| core.note_error(core.error(call, fault)))?;
        let (id, rank) = (mix(core.id) ^ local.id(), local.rank());
        Self::new(
            core.job.clone(),
            id,
            Some(call),
            rank,
            core.topology_of(&ranks),
            Links { local, network: None, leaders: None },
            core.rules.clone(),
        )
        .ready()
    }
}

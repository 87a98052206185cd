//! What `allhands doctor` needs to see of the library. It is no part of the API.

pub use super::launchers::Foreign;
pub use crate::links::{group_ranks, list_ranks};
use crate::{Builder, Communicator, Operation, Path, Transport};

/// The environment's settings, all checked as a program's would be, but with waits that end after `timeout`.
pub fn trial_settings(timeout: std::time::Duration) -> Builder {
    let mut builder = Builder::new();
    builder.trial_timeout = Some(timeout);
    builder
}

/// A size, the path that is taken from there on, and who chose it.
pub type PathRange = (usize, String, String);

/// What a communicator's ranks have found out at start-up.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The name and the ranks of each host.
    pub hosts: Vec<(String, Vec<usize>)>,
    /// The transports that can be had.
    pub available: Vec<Transport>,
    /// The transport that is forced for host memory.
    pub forced: Option<Transport>,
    /// Why the tuned table does not apply to this communicator, if there is one and it does not.
    pub tuning_gap: Option<String>,
    /// Why this rank's host does without CMA.
    pub cma_obstacle: Option<String>,
    /// Whether some ranks have less than a core each.
    pub is_oversubscribed: bool,
    /// By operation.
    pub paths: Vec<(String, Vec<PathRange>)>,
}

impl Setup {
    /// That of `comm`.
    pub fn of(comm: &Communicator) -> Self {
        let (group, job) = (comm.group(), &comm.group().job);
        let host = |ranks: &[usize]| (group.placement(ranks[0]).hostname.clone(), ranks.to_vec());
        let as_text = |&(from, path): &(usize, Path)| {
            (from, format!("{}/{}", path.transport, path.algorithm), path.reason.words().into())
        };
        let paths = |&operation: &Operation| {
            (operation.to_string(), group.tables.all.ranges(operation).iter().map(as_text).collect())
        };
        Self {
            hosts: (0..comm.hosts()).map(|number| host(group.topology.ranks_on(number))).collect(),
            available: Transport::ALL.iter().copied().filter(|&one| job.obstacles[one as usize].is_none()).collect(),
            forced: job.settings.transport,
            tuning_gap: job.settings.tuning.gap(comm.size(), comm.hosts()),
            cma_obstacle: group.links.pull_obstacle().map(String::from),
            is_oversubscribed: job.is_oversubscribed,
            paths: Operation::WITH_PATHS.iter().map(paths).collect(),
        }
    }
}

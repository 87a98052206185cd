//! What `allhands doctor` needs to see of the library. It is no part of the API.

pub use super::launchers::Foreign;
pub use crate::links::{group_ranks, list_ranks};
use crate::{Builder, Communicator, Operation, Transport};

/// The environment's settings, all checked as a program's would be, but with waits that end after `timeout`.
pub fn trial_settings(timeout: std::time::Duration) -> Builder {
    let mut builder = Builder::new();
    builder.trial_timeout = Some(timeout);
    builder
}

/// A view of a communicator's state.
#[derive(Clone, Copy, Debug)]
pub struct Inspector<'a>(pub &'a Communicator);

impl<'a> Inspector<'a> {
    /// The name of the host of `rank`.
    pub fn hostname(self, rank: usize) -> &'a str {
        &self.0.group().placement(rank).hostname
    }

    /// The ranks on `host`.
    pub fn ranks_on(self, host: usize) -> &'a [usize] {
        self.0.group().topology.ranks_on(host)
    }

    /// Whether `transport` can be had for host memory.
    pub fn has(self, transport: Transport) -> bool {
        self.0.group().job.obstacles[transport as usize].is_none()
    }

    /// The transport that is forced for host memory.
    pub fn forced(self) -> Option<Transport> {
        self.0.group().job.settings.transport
    }

    /// Why the tuned table does not apply to this communicator, if there is one and it does not.
    pub fn tuning_gap(self) -> Option<String> {
        self.0.group().job.settings.tuning.gap(self.0.size(), self.0.hosts())
    }

    /// Why this rank's host does without CMA.
    pub fn cma_obstacle(self) -> Option<&'a str> {
        self.0.group().links.pull_obstacle()
    }

    /// Whether some ranks have less than a core each.
    pub fn is_oversubscribed(self) -> bool {
        self.0.group().job.is_oversubscribed
    }

    /// The sizes from which `operation` takes each path, with who chose it.
    pub fn paths(self, operation: Operation) -> Vec<(usize, String, String)> {
        let ranges = self.0.group().tables.all.ranges(operation).iter();
        ranges
            .map(|(from, path)| (*from, format!("{}/{}", path.transport, path.algorithm), path.reason.words().into()))
            .collect()
    }
}

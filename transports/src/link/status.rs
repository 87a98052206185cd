//! How ranks that have waited for a while tell each other what they wait for, which lets them detect a deadlock.

/// Holds one line of text for each rank of a job, its *status*. Ranks are numbered as in the job, and no method waits.
///
/// On one host all statuses can be read at no cost to their owners. A network carries only those that are asked for.
pub trait StatusBoard {
    /// Replaces this rank's status.
    fn set(&self, status: &str);

    /// Asks `rank` for its status, unless it has yet to answer. It answers only while it waits in some call.
    fn ask(&self, _rank: usize) {}

    /// Sends this rank's status to `rank` unasked.
    fn show(&self, _rank: usize) {}

    /// The statuses that have come since the last call. One that was very long, or was being replaced, may be garbled.
    fn take(&self) -> Vec<(usize, String)>;
}

/// The board of a transport that carries no statuses.
impl StatusBoard for () {
    fn set(&self, _status: &str) {}

    fn take(&self) -> Vec<(usize, String)> {
        Vec::new()
    }
}

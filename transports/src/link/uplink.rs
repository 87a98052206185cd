//! A side channel that carries trace output to a job's first rank.

/// The function to which rank 0 passes the lines that arrive, several at a time.
pub type Sink = Box<dyn Fn(&str) + Send + Sync>;

/// Carries lines of text to rank 0. It belongs to no group, so it works on after they have all failed or been left.
pub trait Uplink: Send + Sync {
    /// Queues whole lines, unless too many are still on their way, and tells whether it did. It does not wait.
    fn send(&self, lines: &str) -> bool;

    /// Has rank 0 pass all that arrives from now on to `sink`, until the process ends.
    fn receive(&self, sink: Sink);

    /// Makes progress, and tells whether some of this rank's lines have yet to leave.
    fn progress(&self) -> bool;

    /// Whether the network library is the program's. It may then be shut down at any time, so only the program's own
    /// threads may use the uplink. Otherwise, any thread may, and all lines arrive before the job ends.
    fn is_borrowed(&self) -> bool;
}

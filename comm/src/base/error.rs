//! What can go wrong.

use std::fmt;

use allhands_transports::Departure;

use super::Call;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What ranks disagreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Disagreement {
    /// Which collective comes next, or which form of it.
    Operation,
    /// The type of the elements.
    ElementType,
    /// Whether the buffers are in host memory or on a GPU.
    Memory,
    /// The reduction.
    Reduction,
    /// The root.
    Root,
    /// A number of elements.
    Count,
    /// Another value that must be equal, such as the allocation of a window.
    Value,
    /// The [key](crate::Communicator::keyed) that the program gave the call.
    Key,
}

/// Why a call failed. Ranks are numbered as in the communicator that was called. A *world rank* in a message is a
/// number in the job's first communicator.
// Each message is written in one piece, since all ranks print it to one unbuffered stream at the same moment.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Ranks made calls that do not fit together. No output was written, and the communicator works on.
    #[error("{}", format!("{call}: {detail}"))]
    #[non_exhaustive]
    Mismatch {
        /// This rank's call.
        call: Call,
        /// What differs.
        what: Disagreement,
        /// The ranks that differ from the majority, or the senders of what others did not expect.
        ranks: Vec<usize>,
        /// Who passed what.
        detail: String,
    },
    /// One rank's own arguments make no sense. No output was written, and the communicator works on.
    #[error("{}", format!("{call}: {detail}"))]
    #[non_exhaustive]
    InvalidArgument {
        /// This rank's call.
        call: Call,
        /// The first rank at fault.
        rank: usize,
        /// What is wrong.
        detail: String,
    },
    /// A host lacks the memory for an allocation. The communicator works on.
    #[error("{}", format!("{call}: the ranks on host {host} ask for {requested} bytes together, but only {available} are available"))]
    #[non_exhaustive]
    OutOfMemory {
        /// This rank's call.
        call: Call,
        /// The host's name.
        host: String,
        /// What its ranks asked for together, in bytes.
        requested: u64,
        /// What it has, in bytes.
        available: u64,
    },
    /// A rank that the call needs is gone. Outputs are unspecified, and the communicator is poisoned.
    #[error("{}", format!("{call}: {detail}"))]
    #[non_exhaustive]
    RankLost {
        /// This rank's call.
        call: Call,
        /// The rank that is gone.
        rank: usize,
        /// The name of its host.
        host: String,
        /// How it went.
        how: Departure,
        /// All this in words, with the communicator and the rank's number in the whole job.
        detail: String,
    },
    /// A wait outlasted the timeout, or is part of a deadlock and so would have. Outputs are unspecified, and the
    /// communicator is poisoned.
    #[error("{}", format!("{call}: {report}"))]
    #[non_exhaustive]
    Timeout {
        /// This rank's call.
        call: Call,
        /// The ranks that were in no call of this library. If there is none, the ranks are deadlocked.
        missing: Vec<usize>,
        /// Who was where.
        report: String,
    },
    /// The system or a library refused something. Outputs are unspecified, and the communicator is poisoned.
    #[error("{}", format!("{call}: {detail}"))]
    #[non_exhaustive]
    System {
        /// This rank's call.
        call: Call,
        /// What was refused.
        detail: String,
    },
    /// Two threads of one rank were in collectives of the communicator at once, or in an order that the ranks could not
    /// confirm. No output was written. All its further collectives fail likewise, on all ranks, but its messages work on.
    #[error("{}", format!("{call}: two threads of rank {rank} (host {host}) were in collectives on this communicator at once, so their calls could meet the wrong ones; give each thread a `duplicate`"))]
    #[non_exhaustive]
    ConcurrentCalls {
        /// This rank's call.
        call: Call,
        /// The first rank at fault.
        rank: usize,
        /// The name of its host.
        host: String,
    },
    /// An earlier failure has ended this communicator. See [`shrink`](crate::Communicator::shrink).
    #[error("{}", format!("{call}: the communicator failed earlier, in {cause}"))]
    #[non_exhaustive]
    Poisoned {
        /// This rank's call.
        call: Call,
        /// That failure.
        cause: Box<Error>,
    },
    /// A setting is malformed, cannot be had, or differs between ranks.
    #[error("{0}")]
    Config(String),
    /// The ranks could not be started or could not find each other.
    #[error("{0}")]
    Startup(String),
    /// There is no GPU, or its driver or compiler refused something outside a collective.
    #[error("{0}")]
    Gpu(String),
    /// A rank of [`spawn`](crate::spawn) panicked.
    #[error("rank {rank} panicked: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The first rank to panic.
        rank: usize,
        /// Its panic message.
        message: String,
    },
}

/// The message itself, since that is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Whether the call changed nothing and the communicator can still be used.
    pub fn is_recoverable(&self) -> bool {
        matches!(self, Self::Mismatch { .. } | Self::InvalidArgument { .. } | Self::OutOfMemory { .. })
    }

    /// Adds `note` to the message of a lost rank.
    pub(crate) fn noting(mut self, note: Option<String>) -> Self {
        if let (Self::RankLost { detail, .. }, Some(note)) = (&mut self, note) {
            *detail += &format!("; {note}");
        }
        self
    }
}

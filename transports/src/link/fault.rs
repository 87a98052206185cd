//! Why a group of ranks can no longer work.

/// How a rank left its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Departure {
    /// It dropped its communicator.
    #[display("left without making this call")]
    Left,
    /// It panicked.
    #[display("panicked")]
    Panicked,
    /// Its process or thread ended without telling the group, as when it is killed.
    #[display("was killed or exited")]
    Died,
    /// It waits in `shrink`, on another communicator, for a rank that waits for it here.
    #[display("waits in `shrink` for the other ranks to call it")]
    Shrinking,
}

impl Departure {
    pub(crate) const ALL: [Self; 4] = [Self::Left, Self::Panicked, Self::Died, Self::Shrinking];
}

/// A failure that ends a group.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Fault {
    /// A rank that was needed is gone.
    #[display("rank {rank} {how}")]
    Gone {
        /// Its number in the whole job.
        rank: usize,
        /// How it went.
        how: Departure,
    },
    /// A wait outlasted its deadline, or could never end.
    #[display("{report}")]
    TimedOut {
        /// The ranks that were not waiting, as the [`Watch`](crate::Watch) numbers them.
        missing: Vec<usize>,
        /// Who was where.
        report: String,
    },
    /// The operating system or a library refused something.
    System(String),
}

impl Fault {
    pub(crate) fn system(doing: &str, error: impl std::fmt::Display) -> Self {
        Self::System(format!("{doing}: {error}"))
    }

    /// As [`Self::system`], naming the limit that the operating system's `error` comes from.
    pub(crate) fn refused(doing: &str, error: std::io::Error) -> Self {
        Self::system(doing, crate::explain(&error))
    }

    #[cfg(any(feature = "mpi", feature = "nccl"))]
    pub(crate) fn no_thread(error: std::io::Error) -> Self {
        Self::refused("starting a thread", error)
    }

    /// Adds what the waiter knows to the report of a timeout.
    pub(crate) fn with_note(self, note: &str) -> Self {
        match self {
            Self::TimedOut { missing, report } => Self::TimedOut { missing, report: format!("{report}; {note}") },
            other => other,
        }
    }

    /// One line that [`Self::decode`] turns back into this fault, and that survives being cut short.
    pub fn encode(&self) -> String {
        match self {
            Self::Gone { rank, how } => format!("gone|{rank} {}|", *how as usize),
            Self::TimedOut { missing, report } => {
                format!("late|{}|{report}", missing.iter().map(|rank| format!("{rank} ")).collect::<String>())
            }
            Self::System(message) => format!("system||{message}"),
        }
    }

    /// The fault that [`Self::encode`] made `line` from.
    pub fn decode(line: &str) -> Self {
        let mut fields = line.splitn(3, '|');
        let mut field = || fields.next().unwrap_or_default();
        let (kind, numbers, text) = (field(), field(), field().to_owned());
        let numbers: Vec<usize> = numbers.split(' ').filter_map(|number| number.parse().ok()).collect();
        match (kind, &numbers[..]) {
            ("gone", &[rank, how]) => Self::Gone { rank, how: Departure::ALL[how] },
            ("late", _) => Self::TimedOut { missing: numbers, report: text },
            _ => Self::System(text),
        }
    }
}

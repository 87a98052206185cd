//! What identifies a call in errors, reports and timelines.

use std::cell::Cell;
use std::fmt;
use std::mem::DropGuard;
use std::panic::{Location, catch_unwind};

use super::Operation;

thread_local! {
    /// The call whose site this thread's calls take, if they are not to take their own.
    static REPORTED_AS: Cell<Option<Call>> = const { Cell::new(None) };
}

/// One call, as this rank made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What was called.
    pub operation: Operation,
    /// Its number, from 1, among the communicator's collectives, or among the messages of its directed pair.
    /// It is 0 for a call that is neither.
    pub sequence: u64,
    /// Where it was called in Rust.
    pub site: &'static Location<'static>,
    /// Where it was called in another language, if a front for that language has said so.
    pub foreign_site: Option<ForeignSite>,
}

impl Call {
    /// The call that the program is making on this thread. It has no sequence number yet.
    #[inline]
    #[track_caller]
    pub(crate) fn new(operation: Operation) -> Self {
        match REPORTED_AS.get() {
            None => Self { operation, sequence: 0, site: Location::caller(), foreign_site: None },
            Some(outer) => Self { operation, sequence: 0, ..outer },
        }
    }

    /// Its place in the program, as `file:line`.
    pub(crate) fn place(self) -> impl fmt::Display {
        fmt::from_fn(move |f| match self.foreign_site {
            Some(site) => write!(f, "{site}"),
            None => write!(f, "{}:{}", self.site.file(), self.site.line()),
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.operation)?;
        if self.sequence > 0 {
            write!(f, " #{}", self.sequence)?;
        }
        write!(f, " at {}", self.place())
    }
}

/// A place in a program that is not written in Rust.
#[derive(Clone, Copy, Debug, Eq)]
pub struct ForeignSite {
    /// Any number that stands for the place, such as a return address.
    pub token: usize,
    /// Turns the token into text such as `solver.c:40`. It may be slow, since only errors, reports and timelines need
    /// it. It may be called on any thread and long after the call, and must not call this library.
    pub describe: fn(usize) -> String,
}

impl fmt::Display for ForeignSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A wait describes its call, and must not unwind while peers use its buffers.
        f.write_str(catch_unwind(|| (self.describe)(self.token)).as_deref().unwrap_or("an unknown site"))
    }
}

impl PartialEq for ForeignSite {
    fn eq(&self, other: &Self) -> bool {
        self.token == other.token
    }
}

/// Runs `calls`, and reports every call of this library that it makes or starts as made at `site`.
#[inline]
#[track_caller]
pub fn with_call_site<R>(site: ForeignSite, calls: impl FnOnce() -> R) -> R {
    reporting_as(Some(Call { foreign_site: Some(site), ..Call::new(Operation::Start) }), calls)
}

/// Runs `calls`, which take the site of `outer` or, if there is none, their own.
#[inline]
pub(crate) fn reporting_as<R>(outer: Option<Call>, calls: impl FnOnce() -> R) -> R {
    let _restore = DropGuard::new(REPORTED_AS.replace(outer), |earlier| REPORTED_AS.set(earlier));
    calls()
}

/// A label that the program gives to calls, and that ranks compare. See [`crate::Communicator::keyed`].
pub(crate) struct Key {
    pub text: String,
    pub digest: u64,
}

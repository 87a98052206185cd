//! The transport over MPI.
//!
//! MPI only moves bytes here, with non-blocking sends and receives, so that every wait has a deadline and our own
//! kernels do the reducing. Until ranks are known to agree, it is given none but our own buffers. If a group fails
//! while MPI holds a caller's buffer, the job is aborted, because MPI cannot be made to give that buffer back.
//!
//! All groups of one `session` share its MPI communicators, and are told apart by tags. Collectives are in `rounds`.

mod closing;
mod library;
mod mailbox;
mod main_thread;
mod rounds;
mod session;
mod tags;
mod text;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mpi::ffi::MPI_Comm;
use mpi::raw::AsRaw;

pub use ::mpi as rsmpi;
pub use library::library_version;
use library::{Address, Ownership};
use session::{Control, Session};

use crate::{Fault, Header, Link, Mailbox, Round, StatusBoard, Watch, lock};

/// What a message of a group is for. Each has its own tag: two serve rounds, and one the mailbox.
#[derive(Clone, Copy)]
enum Purpose {
    Headers,
    Data,
    Envelopes,
}

const TAGS_PER_GROUP: u64 = 3;

/// One rank's view of a group, shared with its mailbox.
struct Endpoint {
    session: Arc<Session>,
    rank: usize,
    /// Each member's rank in the session, and its *context id*: the number that it reserved for the group, from which
    /// the tags of the messages to it follow.
    members: Vec<(usize, u64)>,
    /// The first of each member's tags.
    tags: Vec<c_int>,
}

impl Endpoint {
    fn context(&self) -> u64 {
        self.members[self.rank].1
    }

    #[inline]
    fn to(&self, peer: usize, purpose: Purpose) -> Address {
        Address { comm: self.session.comm, rank: self.members[peer].0, tag: self.tags[peer] + purpose as c_int }
    }

    #[inline]
    fn from(&self, peer: usize, purpose: Purpose) -> Address {
        Address { rank: self.members[peer].0, ..self.to(self.rank, purpose) }
    }

    /// Fails if the group has failed or one of `needed` is gone.
    fn check(&self, needed: impl Iterator<Item = usize>) -> Result<(), Fault> {
        self.session.check(self.context(), needed.map(|peer| self.members[peer].0))
    }

    fn send_control(&self, control: Control, text: &str) {
        // If MPI refuses, the others learn of it when the job is aborted.
        let _best_effort =
            self.session.send_control(self.members.iter().copied(), control, text).and_then(|()| self.session.flush());
    }

    fn fail(&self, fault: Fault) -> Fault {
        self.session.record(self.context(), &fault).unwrap_or_else(|| {
            self.send_control(Control::Failed, &fault.encode());
            fault
        })
    }

    fn abort(&self, fault: &Fault) -> ! {
        let rank = self.session.rank;
        crate::report(format_args!(
            "rank {rank}: {fault}; MPI still holds a buffer of this call, so the job is aborted"
        ));
        library::abort(1)
    }
}

/// One rank's end of a group of MPI processes.
pub struct Group {
    end: Arc<Endpoint>,
    rounds: Mutex<rounds::State>,
    has_left: AtomicBool,
}

impl Group {
    /// Joins the processes of `parent`, or all processes. It is collective.
    ///
    /// If the program has not initialised MPI, this does, and MPI is finalised when the process exits. If the other
    /// processes do not come within `timeout`, this one ends, since MPI cannot be made to return.
    pub fn join(parent: Option<&dyn AsRaw<Raw = MPI_Comm>>, timeout: Duration) -> Result<Self, Fault> {
        let session = session::with_startup_timeout(timeout, || Session::open(parent))?;
        Self::new(session.clone(), session.rank, session.everyone().collect())
    }

    fn new(session: Arc<Session>, rank: usize, members: Vec<(usize, u64)>) -> Result<Self, Fault> {
        session.register_group(members[rank].1)?;
        let tags = members.iter().map(|member| session.tags.first_of_group(member.1)).collect();
        let end = Arc::new(Endpoint { session, rank, members, tags });
        Ok(Self { end, rounds: Mutex::default(), has_left: false.into() })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.leave();
        lock(&self.rounds).release(&self.end);
        self.end.session.unregister_group(self.end.context(), self.end.members.len() - 1);
    }
}

impl Link for Group {
    fn rank(&self) -> usize {
        self.end.rank
    }

    fn size(&self) -> usize {
        self.end.members.len()
    }

    unsafe fn round(&self, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        lock(&self.rounds).run(&self.end, round, watch)
    }

    fn mailbox(&self) -> Box<dyn Mailbox> {
        Box::new(mailbox::MpiMailbox::new(self.end.clone()))
    }

    fn reserve_id(&self) -> u64 {
        let session = &self.end.session;
        let context = session.tags.contexts.fresh();
        if session.tags.contexts.is_recycled(context) {
            // An earlier group with these tags may have been sent envelopes that it never read.
            let tag = session.tags.first_of_group(context) + Purpose::Envelopes as c_int;
            let _the_next_call_fails_too = session.library().and_then(|mpi| mpi.discard(session.comm, Some(tag)));
        }
        context
    }

    fn subgroup(&self, members: &[(usize, u64)], _watch: &dyn Watch) -> Result<Box<dyn Link>, Fault> {
        let rank = members.iter().position(|member| member.0 == self.end.rank).expect("only members make a group");
        let members = members.iter().map(|&(rank, context)| (self.end.members[rank].0, context)).collect();
        Ok(Box::new(Self::new(self.end.session.clone(), rank, members)?))
    }

    fn fail(&self, fault: Fault) -> Fault {
        self.end.fail(fault)
    }

    fn progress(&self) -> Result<(), Fault> {
        self.end.check(std::iter::empty())
    }

    fn leave(&self) {
        if !self.has_left.swap(true, Ordering::Relaxed) {
            let how = if std::thread::panicking() { Control::Panicked } else { Control::Left };
            self.end.send_control(how, "");
        }
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.end.session.is_gone(self.end.context(), self.end.members[rank].0)
    }

    fn status_board(&self) -> &dyn StatusBoard {
        &*self.end.session
    }

    fn announce(&self, text: &str) {
        let _best_effort = self.end.session.send_control(self.end.session.everyone(), Control::Waiting, text);
    }

    fn last_announcement(&self, rank: usize) -> (u64, String) {
        self.end.session.last_announcement(self.end.members[rank].0)
    }

    fn allows_helper_threads(&self) -> bool {
        !matches!(self.end.session.ownership, Ownership::Borrowed(Some(_)))
    }

    fn uplink(&self) -> Option<Arc<dyn crate::Uplink>> {
        Some(self.end.session.clone())
    }
}

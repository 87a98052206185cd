//! The transport between the ranks of one host.
//!
//! Each group maps a *segment* of shared memory of its own, so groups never see each other's messages. A rank's *local
//! rank* is its number in the *first group*, that of all the host's ranks. A *key* is a number that tells one piece of
//! shared memory from the others while it is being handed out. Collectives are in `rounds`.

mod allocation;
mod backend;
mod domains;
mod failure;
mod heap;
mod mailbox;
mod pull;
mod rounds;
mod segment;
pub mod slots;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub(crate) use backend::{Backend, SetupMessage};
use backend::{receive_setup, send_fault, share_memory};
use domains::Affinity;
pub use domains::Domains;
pub use heap::{Buffer, Window};
use segment::{Layout, Segment};
use spin::mutex::SpinMutex;

use crate::os::process::fork_depth;
use crate::sync::wait::wait;
use crate::{Departure, Fault, Header, Link, Mailbox, Progress, Round, StatusBoard, Watch, all_gather, lock, mix};

/// The state that all of one rank's groups share.
struct Session {
    backend: Arc<dyn Backend>,
    /// The allocations of shared buffers that the rank maps.
    heap: Mutex<Vec<Arc<allocation::Allocation>>>,
    /// The segment of the first group, which carries announcements and statuses.
    first: Arc<Segment>,
    local_rank: usize,
    /// By local rank, the version of its status that this rank last took.
    taken_statuses: Mutex<Vec<u32>>,
    next_key: AtomicU64,
    /// By local rank, once the first group has gathered them.
    affinities: OnceLock<Vec<Affinity>>,
}

impl Session {
    #[inline]
    fn is_inherited(&self) -> bool {
        fork_depth() != 0 && self.backend.is_inherited()
    }
}

/// This serves a job of one host, where a rank's number in the job is its local rank.
impl StatusBoard for Session {
    fn set(&self, status: &str) {
        self.first.rank_state(self.local_rank).status.write(status);
    }

    fn take(&self) -> Vec<(usize, String)> {
        let if_new = |(rank, taken): (usize, &mut u32)| {
            let status = &self.first.rank_state(rank).status;
            let is_new = std::mem::replace(taken, status.version.get()) != *taken;
            (is_new && rank != self.local_rank).then(|| (rank, status.read()))
        };
        lock(&self.taken_statuses).iter_mut().enumerate().filter_map(if_new).collect()
    }
}

/// One rank's view of a group, shared with its mailbox.
struct Endpoint {
    session: Arc<Session>,
    segment: Arc<Segment>,
    rank: usize,
    local_ranks: Vec<usize>,
    /// Tells this group from the host's others.
    key: u64,
    domains: OnceLock<Option<Domains>>,
}

impl Endpoint {
    #[inline]
    fn domains(&self) -> Option<&Domains> {
        self.domains.get()?.as_ref()
    }
}

/// One rank's end of a group of ranks that share memory.
pub struct Group {
    end: Arc<Endpoint>,
    /// Callers never contend for it, and a spin lock is released with a plain store.
    rounds: SpinMutex<rounds::State>,
}

/// The keys under which the first group is made.
const VERSION_KEY: u64 = 0;
const FIRST_KEY: u64 = 1;

impl Group {
    /// Makes the group of all the host's ranks. Versions are compared first, since the layout depends on them.
    pub(crate) fn first(backend: Arc<dyn Backend>, rank: usize, size: usize, watch: &dyn Watch) -> Result<Self, Fault> {
        const VERSION: &str = env!("CARGO_PKG_VERSION");
        let local_ranks: Vec<usize> = (0..size).collect();
        let check = |waited| {
            let ended = (0..size).find(|&local_rank| rank == 0 && backend.has_ended(local_rank));
            ended.map_or(watch.check(waited), |local_rank| Err(backend.gone(local_rank, Departure::Died)))
        };
        if rank == 0 {
            let compare = |peer| match receive_setup(&*backend, &local_ranks, peer, VERSION_KEY, check)? {
                SetupMessage::Text(theirs) if theirs != VERSION => Err(Fault::System(format!(
                    "local rank {peer} runs allhands {theirs}, but local rank 0 runs {VERSION}"
                ))),
                _ => Ok(()),
            };
            (1..size).try_for_each(compare).map_err(|fault| send_fault(&*backend, &local_ranks, FIRST_KEY, fault))?;
        } else {
            backend.tell(0, VERSION_KEY, VERSION);
        }
        let layout = Layout::new(size);
        let mapping = share_memory(&*backend, (rank, &local_ranks), FIRST_KEY, layout.len, check)?;
        let segment = Arc::new(Segment::new(mapping, layout));
        let (first, next_key, heap) = (segment.clone(), (FIRST_KEY + 1).into(), Mutex::default());
        let (taken_statuses, affinities) = (vec![0; size].into(), OnceLock::new());
        let session = Session { backend, heap, first, local_rank: rank, taken_statuses, next_key, affinities };
        let group = Self::new(Arc::new(session), segment, rank, local_ranks, FIRST_KEY);
        let affinity = Affinity::find(rank, size).map_err(|fault| group.fail(fault))?;
        let affinities = all_gather(&group, affinity, watch)?;
        group.end.domains.get_or_init(|| Domains::of(group.end.session.affinities.get_or_init(|| affinities)));
        Ok(group)
    }

    fn new(session: Arc<Session>, segment: Arc<Segment>, rank: usize, local_ranks: Vec<usize>, key: u64) -> Self {
        let domains = session.affinities.get().map_or_else(OnceLock::new, |all| {
            Domains::of(&local_ranks.iter().map(|&local_rank| all[local_rank]).collect::<Vec<_>>()).into()
        });
        let rounds = SpinMutex::new(rounds::State::new(rank, local_ranks.len()));
        Self { end: Arc::new(Endpoint { session, segment, rank, local_ranks, key, domains }), rounds }
    }

    /// Makes a group of `ranks`, of which this rank is one.
    fn of(&self, ranks: &[usize], key: u64, check: impl Fn(Duration) -> Result<(), Fault>) -> Result<Self, Fault> {
        let session = self.end.session.clone();
        let local_ranks: Vec<usize> = ranks.iter().map(|&rank| self.end.local_ranks[rank]).collect();
        let rank = ranks.iter().position(|&rank| rank == self.end.rank).expect("only members make a group");
        let layout = Layout::new(ranks.len());
        let mapping = share_memory(&*session.backend, (rank, &local_ranks), key, layout.len, check)?;
        let key = mix(key) ^ local_ranks[0] as u64;
        Ok(Self::new(session, Arc::new(Segment::new(mapping, layout)), rank, local_ranks, key))
    }

    /// [`Link::subgroup`], keeping the type.
    pub fn local_subgroup(&self, reserved: &[(usize, u64)], watch: &dyn Watch) -> Result<Self, Fault> {
        let ranks: Vec<usize> = reserved.iter().map(|&(rank, _)| rank).collect();
        let check = |waited| self.end.check([ranks[0]], true).and_then(|()| watch.check(waited));
        self.of(&ranks, reserved[0].1, check).map_err(|fault| self.fail(fault))
    }

    /// The same on all ranks, and different for each group of the host.
    pub fn id(&self) -> u64 {
        self.end.key
    }

    /// How the ranks share caches or NUMA nodes, if there are enough of both for that to matter.
    #[inline]
    pub fn domains(&self) -> Option<&Domains> {
        self.end.domains()
    }

    /// Whether the ranks are threads of one process.
    pub fn is_threads(&self) -> bool {
        self.end.session.backend.is_threads()
    }

    /// Whether this process is a forked child of the rank. What it did in the group would count as the rank's doing,
    /// so it must not use it. It may drop the group and its buffers.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.end.session.is_inherited()
    }

    /// Why ranks cannot read each other's private memory, if they cannot.
    pub fn pull_obstacle(&self) -> Option<&str> {
        self.end.session.backend.pull_obstacle()
    }

    /// Wakes `rank` if it sleeps in [`Self::wait_for_mail`].
    #[inline]
    pub fn wake(&self, rank: usize) {
        self.end.segment.rank_state(rank).wakeup.notify();
    }

    /// Fails if `rank` is gone or the group has failed. It may cost a system call.
    pub fn check(&self, rank: usize) -> Result<(), Fault> {
        self.end.check([rank], true)
    }

    /// The fault for the first rank that has panicked or died.
    pub fn crash(&self) -> Option<Fault> {
        (0..self.size()).find_map(|rank| self.end.crash(rank))
    }

    /// Polls until done, and sleeps until this rank's mailbox changes. `check` looks for a reason to stop.
    #[inline]
    pub fn wait_for_mail(
        &self,
        watch: &dyn Watch,
        poll: impl FnMut() -> Result<Progress, Fault>,
        mut check: impl FnMut() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        wait(&self.end.segment.rank_state(self.end.rank).wakeup, watch, poll, |_| check())
    }

    /// Makes a group of the ranks that are not gone, all of which must call once they have failed this group. Also
    /// returns their ranks in this group.
    ///
    /// An attempt includes exactly the ranks that joined it before they went, so all make the same list. If one of them
    /// goes before the new group has completed a round, all try again.
    pub fn shrink(&self, watch: &dyn Watch) -> Result<(Self, Vec<usize>), Fault> {
        let (end, segment) = (&self.end, &self.end.segment);
        loop {
            let attempt = segment.rank_state(end.rank).shrinks.get() + 1;
            segment.rank_state(end.rank).shrinks.set(attempt);
            let joined = |rank: &usize| segment.rank_state(*rank).shrinks.get() >= attempt;
            let settled = || (0..self.size()).all(|rank| end.departure(rank, true).is_some() || joined(&rank));
            segment.group_state().wakeup.notify();
            let poll = || Ok(if settled() { Progress::Done } else { Progress::Idle });
            wait(&segment.group_state().wakeup, watch, poll, |_| Ok(()))?;
            let ranks: Vec<usize> = (0..self.size()).filter(joined).collect();
            // Reserved keys count up from zero and never reach the top bit.
            let key = mix(mix(end.key) ^ u64::from(attempt)) | 1 << 63;
            let group = self.of(&ranks, key, |waited| watch.check(waited));
            match group.and_then(|group| all_gather(&group, 0u8, watch).map(|_| group)) {
                Err(Fault::Gone { .. }) => {}
                outcome => return outcome.map(|group| (group, ranks)),
            }
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Link for Group {
    fn rank(&self) -> usize {
        self.end.rank
    }

    fn size(&self) -> usize {
        self.end.local_ranks.len()
    }

    unsafe fn round(&self, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        self.rounds.lock().run(&self.end, round, watch)
    }

    fn mailbox(&self) -> Box<dyn Mailbox> {
        Box::new(mailbox::LocalMailbox::new(self.end.clone()))
    }

    fn reserve_id(&self) -> u64 {
        self.end.session.next_key.fetch_add(1, Ordering::Relaxed)
    }

    fn subgroup(&self, reserved: &[(usize, u64)], watch: &dyn Watch) -> Result<Box<dyn Link>, Fault> {
        Ok(Box::new(self.local_subgroup(reserved, watch)?))
    }

    fn fail(&self, fault: Fault) -> Fault {
        self.end.fail(fault)
    }

    fn progress(&self) -> Result<(), Fault> {
        self.end.check_failure()
    }

    fn leave(&self) {
        let departure = &self.end.segment.rank_state(self.end.rank).departure;
        if departure.get() == 0 && !self.is_inherited() {
            let how = if std::thread::panicking() { Departure::Panicked } else { Departure::Left };
            departure.set(how as u32 + 1);
            self.end.notify_all();
        }
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.end.departure(rank, true).is_some()
    }

    fn status_board(&self) -> &dyn StatusBoard {
        &*self.end.session
    }

    fn announce(&self, text: &str) {
        self.end.session.first.rank_state(self.end.session.local_rank).announcement.write(text);
    }

    fn last_announcement(&self, rank: usize) -> (u64, String) {
        let announcement = &self.end.session.first.rank_state(self.end.local_ranks[rank]).announcement;
        (announcement.version.get().into(), announcement.read())
    }
}

//! The transport between the ranks of one host.
//!
//! Each group has a segment of its own, so groups never see each other's messages. A *member* is a rank's number in
//! the host's first group, which stays the same in all subgroups.

mod allocation;
mod domains;
mod failure;
mod heap;
mod mailbox;
mod place;
mod rounds;
mod segment;
pub mod slots;
pub(crate) mod spaces;
mod status;
#[cfg(all(test, not(loom)))]
mod tests;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, RwLockReadGuard};
use std::time::{Duration, Instant};

pub use domains::Domains;
use domains::Home;
use heap::Heap;
pub use heap::{Buffer, Window};
use segment::{Layout, Segment};
use spin::mutex::SpinMutex;
use status::Statuses;

use crate::os::{Mapping, fork};
use crate::wait::wait;
use crate::{Departure, Fault, Header, Link, Mailbox, Progress, Round, StatusBoard, Watch, all_gather, mix};

/// What one member hands to another outside any segment.
pub(crate) enum Parcel {
    Memory(Arc<Mapping>),
    Text(String),
}

/// How a member's private memory can be read.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) enum Reach<'a> {
    SameProcess,
    Kernel(&'a dyn Puller),
    /// It cannot, for this reason.
    None(&'a str),
}

/// Copies from another process.
pub(crate) trait Puller {
    /// Fills `target` from `address` in `member`, at most `split` bytes at a time.
    ///
    /// # Safety
    /// `target` is valid for writes.
    unsafe fn pull(&self, member: usize, address: usize, target: *mut [u8], split: usize) -> io::Result<()>;
}

/// What differs between ranks that are threads and ranks that are processes.
pub(crate) trait Host: Send + Sync {
    /// Makes zeroed memory and sends it to the members `to` under `key`.
    fn share(&self, len: usize, to: &[usize], key: u64) -> io::Result<Arc<Mapping>>;
    /// Sends a short text, unless the member has ended.
    fn tell(&self, to: usize, key: u64, text: &str);
    /// Takes what `from` sent under `key`, waiting at most `nap`.
    fn receive(&self, from: usize, key: u64, nap: Duration) -> io::Result<Option<Parcel>>;
    fn has_ended(&self, member: usize) -> bool;
    /// Whether nothing of `member` is left that could use its buffers. Those of a thread can outlive it.
    fn has_died(&self, _member: usize) -> bool {
        false
    }
    /// Whether this process is a forked child of the member, and shares memory with it.
    fn is_inherited(&self) -> bool {
        false
    }
    /// Keeps this member from being seen as ended while one of its threads can still write peers' memory.
    fn stay(&self) -> Option<RwLockReadGuard<'_, ()>> {
        None
    }
    fn reach(&self) -> Reach<'_>;
    /// The fault that names `member` by its rank in the job.
    fn gone(&self, member: usize, how: Departure) -> Fault;
}

/// What all of a rank's groups have in common.
struct Site {
    host: Arc<dyn Host>,
    heap: Heap,
    /// The segment of the first group, which carries announcements.
    first: Arc<Segment>,
    statuses: Statuses,
    next_key: AtomicU64,
    /// By member, once the first group has met.
    homes: OnceLock<Vec<Home>>,
}

impl Site {
    #[inline]
    fn is_inherited(&self) -> bool {
        fork::depth() != 0 && self.host.is_inherited()
    }
}

/// One rank's view of a group, shared with its mailbox.
struct Endpoint {
    site: Arc<Site>,
    segment: Arc<Segment>,
    rank: usize,
    members: Vec<usize>,
    /// Tells this group from the host's others.
    key: u64,
    domains: OnceLock<Option<Domains>>,
}

/// One rank's end of a group of ranks that share memory.
pub struct Group {
    end: Arc<Endpoint>,
    /// Callers take turns anyway, and this lock opens without an atomic operation.
    rounds: SpinMutex<rounds::State>,
}

/// The keys under which the first group is made.
const VERSION_KEY: u64 = 0;
const FIRST_KEY: u64 = 1;

/// Waits for the parcel that rank `from` of `members` sends under `key`.
fn collect(
    host: &dyn Host,
    members: &[usize],
    from: usize,
    key: u64,
    check: impl Fn(Duration) -> Result<(), Fault>,
) -> Result<Parcel, Fault> {
    let start = Instant::now();
    let mut verdict = Ok(());
    loop {
        let nap = Duration::from_millis(if verdict.is_ok() { 20 } else { 0 });
        match host.receive(members[from], key, nap).map_err(|error| Fault::refused("mapping shared memory", error))? {
            Some(parcel) => return Ok(parcel),
            None => verdict?,
        }
        // The first rank knows who is missing, so the others give it time to say so.
        verdict = check(start.elapsed().mul_f32(if from == 0 { 0.8 } else { 1.0 }))
            .map_err(|fault| fault.noting(&format!("local rank {} did not arrive", members[from])));
        if host.has_ended(members[from]) {
            verdict = verdict.and(Err(host.gone(members[from], Departure::Died)));
        }
    }
}

/// Gives all `members` the same fresh memory, which the first of them makes.
fn hand_round(
    host: &dyn Host,
    (rank, members): (usize, &[usize]),
    key: u64,
    len: usize,
    check: impl Fn(Duration) -> Result<(), Fault>,
) -> Result<Arc<Mapping>, Fault> {
    if rank == 0 {
        let shared = host.share(len, &members[1..], key);
        return shared.map_err(|error| refuse(host, members, key, Fault::refused("making shared memory", error)));
    }
    match collect(host, members, 0, key, check)? {
        Parcel::Memory(mapping) => Ok(mapping),
        Parcel::Text(fault) => Err(Fault::decode(&fault)),
    }
}

/// Sends the other members `fault` in place of the memory that they wait for.
fn refuse(host: &dyn Host, members: &[usize], key: u64, fault: Fault) -> Fault {
    members[1..].iter().for_each(|&member| host.tell(member, key, &fault.encode()));
    fault
}

impl Group {
    /// Makes the group of all the host's members. Versions are compared first, since the layout depends on them.
    pub(crate) fn first(host: Arc<dyn Host>, rank: usize, size: usize, watch: &dyn Watch) -> Result<Self, Fault> {
        const VERSION: &str = env!("CARGO_PKG_VERSION");
        let members: Vec<usize> = (0..size).collect();
        let check = |waited| {
            let ended = (0..size).find(|&member| rank == 0 && host.has_ended(member));
            ended.map_or(watch.check(waited), |member| Err(host.gone(member, Departure::Died)))
        };
        if rank == 0 {
            let compare = |peer| match collect(&*host, &members, peer, VERSION_KEY, check)? {
                Parcel::Text(theirs) if theirs != VERSION => Err(Fault::System(format!(
                    "local rank {peer} runs allhands {theirs}, but local rank 0 runs {VERSION}"
                ))),
                _ => Ok(()),
            };
            (1..size).try_for_each(compare).map_err(|fault| refuse(&*host, &members, FIRST_KEY, fault))?;
        } else {
            host.tell(0, VERSION_KEY, VERSION);
        }
        let layout = Layout::new(size);
        let mapping = hand_round(&*host, (rank, &members), FIRST_KEY, layout.len, check)?;
        let segment = Arc::new(Segment::new(mapping, layout));
        let (first, next_key) = (segment.clone(), (FIRST_KEY + 1).into());
        let statuses = Statuses::new(segment.clone(), rank, size);
        let site = Arc::new(Site { host, heap: Heap::default(), first, statuses, next_key, homes: OnceLock::new() });
        let group = Self::new(Endpoint { site, segment, rank, members, key: FIRST_KEY, domains: OnceLock::new() });
        let home = Home::find(rank, size).map_err(|fault| group.fail(fault))?;
        let homes = all_gather(&group, home, watch)?;
        group.end.domains.get_or_init(|| Domains::of(group.end.site.homes.get_or_init(|| homes)));
        Ok(group)
    }

    fn new(end: Endpoint) -> Self {
        Self { rounds: SpinMutex::new(rounds::State::new(end.rank, end.members.len())), end: Arc::new(end) }
    }

    /// Makes a group of `ranks`, of which this rank is one.
    fn of(&self, ranks: &[usize], key: u64, check: impl Fn(Duration) -> Result<(), Fault>) -> Result<Self, Fault> {
        let site = self.end.site.clone();
        let members: Vec<usize> = ranks.iter().map(|&rank| self.end.members[rank]).collect();
        let rank = ranks.iter().position(|&rank| rank == self.end.rank).expect("only members make a group");
        let layout = Layout::new(ranks.len());
        let mapping = hand_round(&*site.host, (rank, &members), key, layout.len, check)?;
        let key = mix(key) ^ members[0] as u64;
        let homes = site.homes.get().expect("the first group has met");
        let domains = Domains::of(&members.iter().map(|&member| homes[member]).collect::<Vec<_>>()).into();
        Ok(Self::new(Endpoint { site, segment: Arc::new(Segment::new(mapping, layout)), rank, members, key, domains }))
    }

    /// [`Link::subgroup`], keeping the type.
    pub fn local_subgroup(&self, members: &[(usize, u64)], watch: &dyn Watch) -> Result<Self, Fault> {
        let ranks: Vec<usize> = members.iter().map(|member| member.0).collect();
        let check = |waited| self.end.check(ranks[..1].iter().copied(), true).and_then(|()| watch.check(waited));
        self.of(&ranks, members[0].1, check).map_err(|fault| self.fail(fault))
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
        self.end.is_threads()
    }

    /// Whether this process is a forked child of the rank. What it did in the group would count as the rank's doing,
    /// so it must not use it. It may drop the group and its buffers.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.end.site.is_inherited()
    }

    /// Why ranks cannot read each other's private memory, if they cannot.
    pub fn pull_obstacle(&self) -> Option<&str> {
        match self.end.site.host.reach() {
            Reach::None(reason) => Some(reason),
            _ => None,
        }
    }

    /// Wakes `rank` if it sleeps in [`Self::wait_for_mail`].
    #[inline]
    pub fn wake(&self, rank: usize) {
        self.end.segment.seat(rank).bell.ring();
    }

    /// Fails if `rank` is gone or the group has failed. It may cost a system call.
    pub fn check(&self, rank: usize) -> Result<(), Fault> {
        self.end.check([rank].into_iter(), true)
    }

    /// Fails if the group has failed, or if a rank has gone otherwise than by leaving.
    pub fn check_crashes(&self) -> Result<(), Fault> {
        self.end.alarm()?;
        self.crash().map_or(Ok(()), Err)
    }

    /// The first rank that has gone otherwise than by leaving.
    pub fn crash(&self) -> Option<Fault> {
        (0..self.size()).find_map(|rank| {
            let how = self.end.departure(rank, true).filter(|&how| how != Departure::Left)?;
            Some(self.end.site.host.gone(self.end.members[rank], how))
        })
    }

    /// Polls until done, sleeping until there is news in this rank's mailbox. `check` looks for a reason to stop.
    #[inline]
    pub fn wait_for_mail(
        &self,
        watch: &dyn Watch,
        poll: impl FnMut() -> Result<Progress, Fault>,
        mut check: impl FnMut() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        wait(&self.end.segment.seat(self.end.rank).bell, watch, poll, |_| check())
    }

    /// Makes a group of the ranks that are not gone, all of which must call once they have failed this group. Also
    /// returns their ranks in this group.
    ///
    /// An attempt takes in exactly those that joined it before they went, so all make the same list. If one of them
    /// goes before the new group has met, all try again.
    pub fn shrink(&self, watch: &dyn Watch) -> Result<(Self, Vec<usize>), Fault> {
        let (end, segment) = (&self.end, &self.end.segment);
        loop {
            let attempt = segment.seat(end.rank).shrinks.get() + 1;
            segment.seat(end.rank).shrinks.set(attempt);
            let joined = |rank: &usize| segment.seat(*rank).shrinks.get() >= attempt;
            let settled = || (0..self.size()).all(|rank| end.departure(rank, true).is_some() || joined(&rank));
            segment.commons().bell.ring();
            let poll = || Ok(if settled() { Progress::Done } else { Progress::Idle });
            wait(&segment.commons().bell, watch, poll, |_| Ok(()))?;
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
        self.end.members.len()
    }

    unsafe fn round(&self, round: &mut Round<'_>, watch: &dyn Watch) -> Result<Header, Fault> {
        self.rounds.lock().run(&self.end, round, watch)
    }

    fn mailbox(&self) -> Box<dyn Mailbox> {
        Box::new(mailbox::Channels::new(self.end.clone()))
    }

    fn reserve(&self) -> u64 {
        self.end.site.next_key.fetch_add(1, Ordering::Relaxed)
    }

    fn subgroup(&self, members: &[(usize, u64)], watch: &dyn Watch) -> Result<Box<dyn Link>, Fault> {
        Ok(Box::new(self.local_subgroup(members, watch)?))
    }

    fn fail(&self, fault: Fault) -> Fault {
        self.end.fail(fault)
    }

    fn tend(&self) -> Result<(), Fault> {
        self.end.alarm()
    }

    fn leave(&self) {
        let departure = &self.end.segment.seat(self.end.rank).departure;
        if departure.get() == 0 && !self.is_inherited() {
            departure.set(Departure::current() as u32 + 1);
            self.end.ring_all();
        }
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.end.departure(rank, true).is_some()
    }

    fn status_board(&self) -> &dyn StatusBoard {
        &self.end.site.statuses
    }

    fn announce(&self, text: &str) {
        let seat = self.end.site.first.seat(self.end.members[self.end.rank]);
        seat.announcement.write(text);
        seat.announcements.set(seat.announcements.get().wrapping_add(1));
    }

    fn heard(&self, rank: usize) -> (u64, String) {
        let seat = self.end.site.first.seat(self.end.members[rank]);
        (seat.announcements.get().into(), seat.announcement.read())
    }
}

impl Endpoint {
    #[inline]
    fn is_threads(&self) -> bool {
        matches!(self.site.host.reach(), Reach::SameProcess)
    }

    #[inline]
    fn domains(&self) -> Option<&Domains> {
        self.domains.get()?.as_ref()
    }
}

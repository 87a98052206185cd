//! The communicator: its state, how it is made, and what its drop does.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use allhands_transports::{Link, lock, try_lock};

use super::callers::Callers;
use super::queue::Queue;
use crate::algorithms::{Executor, Workspace};
use crate::base::Key;
use crate::device::Device;
use crate::group::deadlock::Counts;
use crate::group::{GRACE, Group, Job, Leaving, Members, Owner};
use crate::messages::Messenger;
use crate::{Call, Operation, Path, Result};

/// One rank's handle on a group of ranks that make collective calls together.
///
/// Every rank must make the same collective calls in the same order. Each call checks that they do.
///
/// Any threads may send and receive at once, but they must take turns with collectives. Otherwise all ranks get
/// [`ConcurrentCalls`](crate::Error::ConcurrentCalls), so threads that work independently each use a [`duplicate`](Self::duplicate). A thread
/// may follow another's unfinished, started collective if the two differ in their place in the source or in their
/// [key](Self::keyed), and all ranks make them from the same places.
///
/// Once it and all its requests have been dropped, the other ranks learn that this one has left. Non-blocking
/// collectives and sends that nobody waited for go on first, until they have made no progress for half a second; peers
/// that come later get an error.
#[derive(derive_more::Debug)]
#[debug("Communicator(rank {} of {})", self.rank(), self.size())]
pub struct Communicator {
    pub(super) state: Arc<State>,
    /// Absent in the handle that is lent to the closure of a started collective.
    pub(super) membership: Option<Arc<Membership>>,
    /// Present only in the extra handle that [`Self::keyed`] makes, whose drop means nothing.
    pub(super) key: Option<Arc<Key>>,
}

/// One rank's state of one communicator, which its handles, its requests and its helper threads share.
pub(super) struct State {
    pub group: Arc<Group>,
    pub messenger: Arc<Messenger>,
    pub device: Arc<Device>,
    /// Only a collective may lock it: one that finds it locked takes the holder for a second caller.
    pub workspace: Mutex<Workspace>,
    pub callers: Callers,
    pub queue: Queue,
    /// How many calls of each kind this rank has begun. Only a grid's communicator has halo exchanges, by peer.
    pub collectives_begun: AtomicU64,
    shrinks_begun: AtomicU64,
    halo_posts: OnceLock<Arc<Mutex<Vec<u64>>>>,
    /// For requests to share, even those that a started collective makes.
    pub membership: OnceLock<Weak<Membership>>,
}

impl Owner for State {
    fn group(&self) -> &Group {
        &self.group
    }

    fn counts(&self) -> Option<Counts> {
        if self.queue.is_about_to_run() {
            return None;
        }
        // A thread that has the engine may be waiting for the caller.
        let (engine, group) = (try_lock(&self.messenger.engine)?, &self.group);
        let by_peer = |count: &dyn Fn(usize) -> Option<u64>| {
            group.topology.job_ranks.iter().enumerate().filter_map(|(peer, &rank)| Some((rank, count(peer)?))).collect()
        };
        let halos = self.halo_posts.get().map(|posts| lock(posts).clone());
        Some(Counts {
            comm: group.id,
            has_failed: group.poison().is_some() || group.links.progress().is_err(),
            collectives: self.collectives_begun.load(Ordering::Relaxed),
            shrinks: self.shrinks_begun.load(Ordering::Relaxed),
            envelopes: by_peer(&|peer| Some(engine.envelope_counts(peer).posted).filter(|&posted| posted > 0)),
            halos: by_peer(&|peer| Some(halos.as_ref()?[peer]).filter(|&posted| posted > 0)),
            taken: by_peer(&|peer| engine.is_receiving(peer).then(|| engine.envelope_counts(peer).taken)),
        })
    }

    fn progress(&self) {
        self.messenger.progress_unless_in_background();
    }

    fn abort(&self) {
        self.device.abort();
    }
}

impl Communicator {
    /// The communicator of `members`, which is the world unless it has a `parent`.
    pub(crate) fn new(job: Arc<Job>, members: Members, parent: Option<&Self>) -> Self {
        let state = Arc::new_cyclic(|state: &Weak<State>| {
            let group = Arc::new(Group::new(job, members, state.clone()));
            let messenger = Arc::new(Messenger::new(group.clone()));
            State {
                device: Arc::new(Device::new(&messenger, parent.map(|parent| &**parent.device()))),
                workspace: Mutex::new(Workspace::new(group.size())),
                callers: Callers::new(),
                queue: Queue::default(),
                collectives_begun: 0.into(),
                shrinks_begun: 0.into(),
                halo_posts: OnceLock::new(),
                membership: OnceLock::new(),
                group,
                messenger,
            }
        });
        state.group.job.detector.add(Arc::<State>::downgrade(&state));
        let membership = Arc::new(Membership(state.clone()));
        state.membership.get_or_init(|| Arc::downgrade(&membership));
        Self { state, membership: Some(membership), key: None }
    }

    /// Sets a new communicator up for device buffers if its settings name a transport for them, so that one which
    /// cannot be had is an error at once. It is collective, but takes no number from the program's calls.
    #[track_caller]
    pub(crate) fn connect_devices(&self) -> Result<()> {
        if self.device().is_asked_for() {
            let (group, call) = (self.group(), Call::new(Operation::Connect));
            let _probe = group.tracer.probe(call);
            self.device().connect(&mut Executor { group, call, workspace: lock(&self.state.workspace) })?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn group(&self) -> &Group {
        &self.state.group
    }

    pub(crate) fn messenger(&self) -> &Messenger {
        &self.state.messenger
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.state.device
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        self.key.as_deref()
    }

    /// A further handle, whose calls have `key`.
    pub(crate) fn with_key(&self, key: Arc<Key>) -> Self {
        Self { state: self.state.clone(), membership: self.membership.clone(), key: Some(key) }
    }

    /// The sequence number of the last collective.
    pub(crate) fn collectives_begun(&self) -> u64 {
        self.state.collectives_begun.load(Ordering::Relaxed)
    }

    /// By peer, how many halo exchanges this rank has posted. Deadlocks are found by such counts.
    pub(crate) fn halo_posts(&self) -> Arc<Mutex<Vec<u64>>> {
        self.state.halo_posts.get_or_init(|| Arc::new(Mutex::new(vec![0; self.size()]))).clone()
    }

    /// Runs `shrink`, which is told how many earlier ones there have been, once no other collective runs.
    pub(crate) fn shrinking<R>(&self, shrink: impl FnOnce(u64) -> R) -> R {
        let _one_at_a_time = lock(&self.state.workspace);
        shrink(self.state.shrinks_begun.fetch_add(1, Ordering::Relaxed))
    }

    /// Waits while sends and started collectives make progress. The helper thread runs the latter, since a thread that
    /// has entered a collective cannot leave it unfinished.
    fn linger(&self) {
        let (State { group, messenger, queue, .. }, mut moved_at) = (&*self.state, Instant::now());
        *lock(&group.leaving) = Leaving::Lingering(moved_at);
        loop {
            let (has_moved, has_sends) = messenger.poll_sends();
            if has_moved {
                moved_at = Instant::now();
            }
            let is_task_moving = !queue.is_idle() && *lock(&group.leaving) != Leaving::No && !self.is_inside_task();
            if !((has_sends && moved_at.elapsed() < GRACE) || is_task_moving) {
                break;
            }
            if !has_moved {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        *lock(&group.leaving) = Leaving::No;
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.group().rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.group().size()
    }

    /// How many hosts the ranks are on. Ranks are on one host if they have proven that they can share memory.
    pub fn hosts(&self) -> usize {
        self.group().topology.hosts.len()
    }

    /// The host of `rank`. Hosts are numbered from 0 in the order of their lowest ranks.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn host_of(&self, rank: usize) -> usize {
        self.group().topology.host_of[rank]
    }

    /// This rank's share of its host's cores: how many threads it should compute with. It is at least 1.
    pub fn cores(&self) -> usize {
        *self.group().job.cores.get_or_init(Job::usable_cores)
    }

    /// The path that `operation` takes when a rank's largest buffer has `bytes` of host memory, and why.
    pub fn path(&self, operation: Operation, bytes: usize) -> Path {
        self.group().tables.all.choose(operation.path_of(), bytes)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let links = &self.group().links;
        let Some(membership) = self.membership.as_ref().filter(|_| self.key.is_none() && !links.is_forked_child())
        else {
            return;
        };
        if std::thread::panicking() {
            links.all().for_each(Link::leave);
        } else if Arc::strong_count(membership) > 1 {
            self.linger();
        }
    }
}

/// Keeps this rank in the communicator. The communicator and its unfinished requests share it.
pub(super) struct Membership(Arc<State>);

impl Drop for Membership {
    fn drop(&mut self) {
        let State { group, messenger, device, queue, .. } = &*self.0;
        if group.links.is_forked_child() {
            // Dropping the links would call MPI and NCCL in the parent's name.
            return std::mem::forget(self.0.clone());
        }
        if !std::thread::panicking() {
            *lock(&group.leaving) = Leaving::Ending(Instant::now());
            queue.finish_unless_running_one(&self.0);
            messenger.finish_sends();
        }
        queue.stop();
        messenger.close();
        device.finish();
        group.links.all().for_each(Link::leave);
        device.close();
        group.tracer.leave();
    }
}

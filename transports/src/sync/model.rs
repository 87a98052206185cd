//! The protocol under loom, which tries the interleavings and weak-memory outcomes of each test.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p allhands-transports --lib sync::model`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Condvar, Mutex};

use super::protocol::*;
use super::staging::{StagingBuffer, StagingPool};
use super::wait::wait;
use crate::link::Deadline;
use crate::{Backoff, Fault, Progress};

const SLEEP_AT_ONCE: Deadline = Deadline(Backoff::BACKGROUND);

/// A futex without a timeout, so that a lost wake-up is a deadlock.
pub mod futex {
    use super::*;

    loom::lazy_static! {
        static ref QUEUE: (Mutex<()>, Condvar) = Default::default();
    }

    pub fn wait(word: &AtomicU32, expected: u32, _nap: Duration) {
        let queue = QUEUE.0.lock().unwrap();
        if word.load(Relaxed) == expected {
            drop(QUEUE.1.wait(queue));
        }
    }

    pub fn wake(_word: &AtomicU32) {
        drop(QUEUE.0.lock());
        QUEUE.1.notify_all();
    }
}

/// Plain memory. Loom fails the test if two accesses to it race.
#[derive(Default)]
struct Data(UnsafeCell<u32>);

// SAFETY: loom checks every access.
unsafe impl Sync for Data {}

impl Data {
    fn read(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    fn write(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// The transport's own wait.
fn until(wakeup: &EventCount, failure: &FailureFlag, done: impl Fn() -> bool) -> Result<(), Fault> {
    let poll = || Ok(if done() { Progress::Done } else { Progress::Idle });
    wait(wakeup, &SLEEP_AT_ONCE, poll, |_| failure.raised_by().map_or(Ok(()), |_| Err(Fault::System(String::new()))))
}

fn model<S: Default + Send + Sync + 'static>(ranks: usize, preemptions: usize, rank: fn(&S, usize)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let shared = Arc::new(S::default());
        let start = |number| {
            let shared = shared.clone();
            loom::thread::spawn(move || rank(&shared, number))
        };
        let others: Vec<_> = (1..ranks).map(start).collect();
        rank(&shared, 0);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[derive(Default)]
struct Phases {
    wakeup: EventCount,
    failure: FailureFlag,
    slots: [[(Flag, Data); SLOTS]; 3],
}

impl Phases {
    /// A pair of ranks would `swap` slots, and more would not.
    fn slot(&self, rank: usize, phase: u32, swap: bool) -> &(Flag, Data) {
        &self.slots[rank ^ (phase as usize / SLOTS % 2 * usize::from(swap))][phase as usize % SLOTS]
    }

    /// Goes through phases as a round does: a rank publishes the next before it reads the current. Only the ranks below
    /// `senders` are read.
    fn run(&self, rank: usize, senders: usize, lead: u32, swap: bool) {
        let slot = |rank, phase| self.slot(rank, phase, swap);
        let await_peer = |phase| until(&self.wakeup, &self.failure, || slot(1 - rank, phase).0.get() >= phase).unwrap();
        for phase in 1..=SLOTS as u32 + 2 {
            await_peer((phase - 1).saturating_sub(lead));
            slot(rank, phase).1.write(phase);
            slot(rank, phase).0.set(phase);
            self.wakeup.notify();
            if 1 - rank < senders && phase > 1 {
                await_peer(phase - 1);
                assert_eq!(slot(1 - rank, phase - 1).1.read(), phase - 1);
            }
        }
    }
}

#[test]
fn slots_are_reused_without_a_closing_barrier() {
    model::<Phases>(2, 1, |phases, rank| phases.run(rank, 2, MAX_LEAD, false));
    model::<Phases>(2, 1, |phases, rank| phases.run(rank, 2, MAX_LEAD, true));
}

#[test]
fn a_rank_that_only_sends_may_run_ahead() {
    model::<Phases>(2, 1, |phases, rank| phases.run(rank, 1, MAX_LEAD, false));
    model::<Phases>(2, 1, |phases, rank| phases.run(rank, 1, MAX_LEAD, true));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_longer_lead_would_race() {
    model::<Phases>(2, 1, |phases, rank| phases.run(rank, 1, MAX_LEAD + 1, false));
}

/// Two ranks, whose cells name the staging buffers that hold their data.
#[derive(Default)]
struct Pair {
    cells: Phases,
    pool: [Data; 2 * SLOTS],
}

impl Pair {
    /// Runs a round of several phases for each set of senders. After its first phase, `unread` phases are still to be
    /// read when a buffer is chosen. Tells whether all that this rank read was what the peer wrote for it.
    fn run(&self, rank: usize, rounds: [[bool; 2]; 2], unread: u32) -> bool {
        let Phases { wakeup, failure, .. } = &self.cells;
        let cell = |rank, phase| self.cells.slot(rank, phase, true);
        let kind_of = |phase| cell(1 - rank, phase).1.read();
        let await_peer = |phase| until(wakeup, failure, || cell(1 - rank, phase).0.get() >= phase).unwrap();
        let (mut pool, mut phase, mut published_by_all, mut is_right) = (StagingPool::new(rank), 0, 0, true);
        for (sends, phases) in rounds.into_iter().zip([4, 2]) {
            let mut read = |phase| is_right &= self.pool[StagingBuffer::of(kind_of(phase)).index()].read() == phase;
            for step in 0..phases {
                if phase - published_by_all > MAX_LEAD {
                    published_by_all = phase - MAX_LEAD;
                    await_peer(published_by_all);
                }
                let buffer = pool.pass([phase, published_by_all, unread.min(step)], sends[rank], kind_of);
                phase += 1;
                cell(rank, phase).1.write(buffer.bits());
                if sends[rank] {
                    self.pool[buffer.index()].write(phase);
                }
                cell(rank, phase).0.set(phase);
                wakeup.notify();
                if step == 0 {
                    published_by_all = phase;
                    await_peer(phase);
                } else if sends[1 - rank] {
                    read(phase - 1);
                    await_peer(phase);
                }
            }
            if sends[1 - rank] {
                read(phase);
            }
        }
        is_right
    }
}

#[test]
fn two_ranks_never_use_one_staging_buffer_at_once() {
    model::<Pair>(2, 1, |pair, rank| assert!(pair.run(rank, [[true, true], [true, false]], 1)));
    model::<Pair>(2, 1, |pair, rank| assert!(pair.run(rank, [[true, false], [false, true]], 1)));
}

#[test]
fn taking_a_staging_buffer_before_reading_it_would_lose_data() {
    model::<Pair>(2, 1, |pair, rank| assert!(!pair.run(rank, [[true; 2]; 2], 0)));
}

#[test]
fn the_last_to_arrive_wakes_all_sleepers() {
    model::<Phases>(3, 2, |phases, rank| {
        phases.slots[rank][1].0.set(1);
        until(&phases.wakeup, &phases.failure, || phases.slots.iter().all(|slots| slots[1].0.get() == 1)).unwrap();
        phases.wakeup.notify();
    });
}

/// Two leaders, and one more rank in the domain of the first.
#[derive(Default)]
struct Leaders {
    failure: FailureFlag,
    wakeup: EventCount,
    arrivals: EventCount,
    results: EventCount,
    arrived: Flag,
    partials: [[(Flag, Data); 2]; 2],
    totals: [(Flag, Data); 2],
}

#[test]
fn leaders_reuse_their_cells_every_other_barrier() {
    model::<Leaders>(3, 1, |leaders, rank| {
        for barrier in 1..=3 {
            let turn = barrier as usize % 2;
            let publish = |cell: &(Flag, Data)| (cell.1.write(barrier), cell.0.set(barrier));
            let read = |wakeup, cell: &(Flag, Data)| {
                until(wakeup, &leaders.failure, || cell.0.get() >= barrier).unwrap();
                assert_eq!(cell.1.read(), barrier);
            };
            if rank == 2 {
                leaders.arrived.set(barrier);
                leaders.arrivals.notify();
                read(&leaders.results, &leaders.totals[turn]);
                continue;
            }
            until(&leaders.arrivals, &leaders.failure, || rank == 1 || leaders.arrived.get() == barrier).unwrap();
            publish(&leaders.partials[rank][turn]);
            read(&leaders.wakeup, &leaders.partials[1 - rank][turn]);
            leaders.wakeup.notify();
            if rank == 0 {
                publish(&leaders.totals[turn]);
                leaders.results.notify();
            }
        }
    });
}

#[derive(Default)]
struct Channel {
    wakeups: [EventCount; 2],
    failure: FailureFlag,
    cell: (Flag, Data),
    taken: Flag,
}

#[test]
fn a_full_channel_wakes_both_ends() {
    model::<Channel>(2, 3, |channel, rank| {
        for message in 1..=2 {
            if rank == 0 {
                until(&channel.wakeups[0], &channel.failure, || channel.taken.get() == message - 1).unwrap();
                channel.cell.1.write(message);
                channel.cell.0.set(message);
            } else {
                until(&channel.wakeups[1], &channel.failure, || channel.cell.0.get() == message).unwrap();
                assert_eq!(channel.cell.1.read(), message);
                channel.taken.set(message);
            }
            channel.wakeups[1 - rank].notify();
        }
    });
}

/// Two ranks with two plans. Everything is indexed by the rank that writes it.
#[derive(Default)]
struct Plans {
    wakeups: [EventCount; 2],
    counters: [Sequence; 2],
    slots: [[[(Sequence, Data); 2]; 2]; 2],
}

impl Plans {
    /// Runs each rank's `plans` in order, and leaves `overlap` exchanges under way while it posts the next.
    fn run(&self, rank: usize, plans: [&[usize]; 2], overlap: usize) {
        let (peer, count) = (1 - rank, plans[rank].len());
        let mut double_buffers = [DoubleBuffer::default(), DoubleBuffer::default()];
        for step in 0..count + overlap {
            if let Some(&plan) = plans[rank].get(step) {
                let (front, cells) = &self.slots[rank][plan][double_buffers[plan].slot()];
                cells.write(step as u32 + 1);
                double_buffers[plan].post(step as u64 + 1, front, &self.counters[rank]);
                self.wakeups[peer].notify();
            }
            let Some(step) = step.checked_sub(overlap) else { continue };
            let plan = plans[rank][step];
            let (front, cells) = &self.slots[peer][plan][double_buffers[plan].slot()];
            // As in a halo update, the counter is read only once the wait is about to sleep.
            let (is_late, mut outcome) = (std::cell::Cell::new(false), None);
            let poll = || {
                outcome = double_buffers[plan].poll(front, is_late.get().then_some(&self.counters[peer]));
                Ok(outcome.map_or(Progress::Idle, |_| Progress::Done))
            };
            let check = |_| {
                is_late.set(true);
                Ok(())
            };
            wait(&self.wakeups[rank], &SLEEP_AT_ONCE, poll, check).unwrap();
            assert_eq!(outcome == Some(Outcome::Matched), plans[peer][step] == plan);
            assert!(outcome == Some(Outcome::Mismatched) || cells.read() == step as u32 + 1);
        }
    }
}

#[test]
fn a_plan_refills_a_slot_only_after_the_peer_has_emptied_it() {
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 0, 0]; 2], 0));
}

#[test]
fn ranks_that_run_different_plans_both_find_out_and_match_again() {
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 0, 0], &[0, 1, 0]], 0));
}

#[test]
fn two_plans_may_be_under_way_at_once() {
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 1, 0]; 2], 1));
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 1, 0], &[1, 0, 1]], 1));
}

#[derive(Default)]
struct Failure {
    wakeup: EventCount,
    failure: FailureFlag,
    accesses: AccessCount,
    data: Data,
    racy: AtomicU32,
}

#[test]
fn a_sleeper_hears_of_a_failure_and_its_cause() {
    model::<Failure>(2, 4, |group, rank| {
        if rank == 0 {
            group.data.write(7);
            group.failure.raise(rank);
            group.wakeup.notify();
        } else {
            until(&group.wakeup, &group.failure, || false).unwrap_err();
            assert_eq!(group.data.read(), 7);
        }
    });
}

#[test]
fn a_thread_that_gives_up_waits_for_its_readers() {
    model::<Failure>(2, 4, |group, rank| {
        if rank == 0 {
            group.failure.raise(rank);
            while !group.accesses.is_idle() {
                loom::thread::yield_now();
            }
            group.data.write(1);
        } else if let Some(_reading) = group.accesses.enter(&group.failure) {
            assert_eq!(group.data.read(), 0);
        }
    });
}

#[test]
fn a_process_never_trusts_what_it_read_after_the_owner_gave_up() {
    model::<Failure>(2, 4, |group, rank| {
        if rank == 0 {
            group.failure.raise(rank);
            group.racy.store(1, Relaxed);
        } else {
            let seen = group.racy.load(Relaxed);
            assert!(seen == 0 || !group.failure.is_clear());
        }
    });
}

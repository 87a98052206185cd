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
use super::staging::{Space, Spaces};
use super::wait::wait;
use crate::link::Deadline;
use crate::{Fault, Pace, Progress};

const SLEEP_AT_ONCE: Deadline = Deadline(Pace::BACKGROUND);

/// A futex whose naps never end, so that a lost wake-up is a deadlock.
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
fn until(bell: &Bell, alarm: &Alarm, done: impl Fn() -> bool) -> Result<(), Fault> {
    let poll = || Ok(if done() { Progress::Done } else { Progress::Idle });
    wait(bell, &SLEEP_AT_ONCE, poll, |_| alarm.raised_by().map_or(Ok(()), |_| Err(Fault::System(String::new()))))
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
struct Beats {
    bell: Bell,
    alarm: Alarm,
    slots: [[(Flag, Data); SLOTS]; 3],
}

impl Beats {
    /// A pair of ranks would `swap` slots, and more would not.
    fn slot(&self, rank: usize, beat: u32, swap: bool) -> &(Flag, Data) {
        &self.slots[rank ^ (beat as usize / SLOTS % 2 * usize::from(swap))][beat as usize % SLOTS]
    }

    /// Takes beats as a round does: a rank publishes the next before it reads the current. Only the ranks
    /// below `senders` are read.
    fn run(&self, rank: usize, senders: usize, lead: u32, swap: bool) {
        let slot = |rank, beat| self.slot(rank, beat, swap);
        let await_peer = |beat| until(&self.bell, &self.alarm, || slot(1 - rank, beat).0.get() >= beat).unwrap();
        for beat in 1..=SLOTS as u32 + 2 {
            await_peer((beat - 1).saturating_sub(lead));
            slot(rank, beat).1.write(beat);
            slot(rank, beat).0.set(beat);
            self.bell.ring();
            if 1 - rank < senders && beat > 1 {
                await_peer(beat - 1);
                assert_eq!(slot(1 - rank, beat - 1).1.read(), beat - 1);
            }
        }
    }
}

#[test]
fn slots_are_reused_without_a_closing_barrier() {
    model::<Beats>(2, 1, |beats, rank| beats.run(rank, 2, MAX_LEAD, false));
    model::<Beats>(2, 1, |beats, rank| beats.run(rank, 2, MAX_LEAD, true));
}

#[test]
fn a_rank_that_only_sends_may_run_ahead() {
    model::<Beats>(2, 1, |beats, rank| beats.run(rank, 1, MAX_LEAD, false));
    model::<Beats>(2, 1, |beats, rank| beats.run(rank, 1, MAX_LEAD, true));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_longer_lead_would_race() {
    model::<Beats>(2, 1, |beats, rank| beats.run(rank, 1, MAX_LEAD + 1, false));
}

/// Two ranks, whose lines name the spaces that hold their data.
#[derive(Default)]
struct Pair {
    lines: Beats,
    spaces: [Data; 2 * SLOTS],
}

impl Pair {
    /// Takes a round of several beats for each set of senders. In its later beats, the last one is `unread`.
    /// Tells whether all that this rank read was what the peer wrote for it.
    fn run(&self, rank: usize, rounds: [[bool; 2]; 2], unread: u32) -> bool {
        let Beats { bell, alarm, .. } = &self.lines;
        let line = |rank, beat| self.lines.slot(rank, beat, true);
        let kind_of = |beat| line(1 - rank, beat).1.read();
        let await_peer = |beat| until(bell, alarm, || line(1 - rank, beat).0.get() >= beat).unwrap();
        let (mut spaces, mut beat, mut common, mut is_right) = (Spaces::new(rank), 0, 0, true);
        for (sends, beats) in rounds.into_iter().zip([4, 2]) {
            let mut read = |beat| is_right &= self.spaces[Space::of(kind_of(beat)).index()].read() == beat;
            for step in 0..beats {
                if beat - common > MAX_LEAD {
                    common = beat - MAX_LEAD;
                    await_peer(common);
                }
                let space = spaces.pass([beat, common, unread.min(step)], sends[rank], kind_of);
                beat += 1;
                line(rank, beat).1.write(space.bits());
                if sends[rank] {
                    self.spaces[space.index()].write(beat);
                }
                line(rank, beat).0.set(beat);
                bell.ring();
                if step == 0 {
                    common = beat;
                    await_peer(beat);
                } else if sends[1 - rank] {
                    read(beat - 1);
                    await_peer(beat);
                }
            }
            if sends[1 - rank] {
                read(beat);
            }
        }
        is_right
    }
}

#[test]
fn two_ranks_never_use_one_space_at_once() {
    model::<Pair>(2, 1, |pair, rank| assert!(pair.run(rank, [[true, true], [true, false]], 1)));
    model::<Pair>(2, 1, |pair, rank| assert!(pair.run(rank, [[true, false], [false, true]], 1)));
}

#[test]
fn taking_a_space_before_reading_it_would_lose_data() {
    model::<Pair>(2, 1, |pair, rank| assert!(!pair.run(rank, [[true; 2]; 2], 0)));
}

#[test]
fn the_last_to_arrive_wakes_all_sleepers() {
    model::<Beats>(3, 2, |beats, rank| {
        beats.slots[rank][1].0.set(1);
        until(&beats.bell, &beats.alarm, || beats.slots.iter().all(|slots| slots[1].0.get() == 1)).unwrap();
        beats.bell.ring();
    });
}

/// Two leaders, and one more rank in the domain of the first.
#[derive(Default)]
struct Relays {
    alarm: Alarm,
    bell: Bell,
    arrivals: Bell,
    results: Bell,
    arrived: Flag,
    sums: [[(Flag, Data); 2]; 2],
    totals: [(Flag, Data); 2],
}

#[test]
fn leaders_reuse_their_lines_every_other_meeting() {
    model::<Relays>(3, 1, |relays, rank| {
        for meeting in 1..=3 {
            let turn = meeting as usize % 2;
            let publish = |line: &(Flag, Data)| (line.1.write(meeting), line.0.set(meeting));
            let read = |bell, line: &(Flag, Data)| {
                until(bell, &relays.alarm, || line.0.get() >= meeting).unwrap();
                assert_eq!(line.1.read(), meeting);
            };
            if rank == 2 {
                relays.arrived.set(meeting);
                relays.arrivals.ring();
                read(&relays.results, &relays.totals[turn]);
                continue;
            }
            until(&relays.arrivals, &relays.alarm, || rank == 1 || relays.arrived.get() == meeting).unwrap();
            publish(&relays.sums[rank][turn]);
            read(&relays.bell, &relays.sums[1 - rank][turn]);
            relays.bell.ring();
            if rank == 0 {
                publish(&relays.totals[turn]);
                relays.results.ring();
            }
        }
    });
}

#[derive(Default)]
struct Channel {
    bells: [Bell; 2],
    alarm: Alarm,
    cell: (Flag, Data),
    taken: Flag,
}

#[test]
fn a_full_channel_wakes_both_ends() {
    model::<Channel>(2, 3, |channel, rank| {
        for message in 1..=2 {
            if rank == 0 {
                until(&channel.bells[0], &channel.alarm, || channel.taken.get() == message - 1).unwrap();
                channel.cell.1.write(message);
                channel.cell.0.set(message);
            } else {
                until(&channel.bells[1], &channel.alarm, || channel.cell.0.get() == message).unwrap();
                assert_eq!(channel.cell.1.read(), message);
                channel.taken.set(message);
            }
            channel.bells[1 - rank].ring();
        }
    });
}

/// Two ranks with two plans. Everything is indexed by the rank that writes it.
#[derive(Default)]
struct Plans {
    bells: [Bell; 2],
    counters: [Ordinal; 2],
    slots: [[[(Ordinal, Data); 2]; 2]; 2],
}

impl Plans {
    /// Runs each rank's `plans` in order, and leaves `overlap` exchanges under way while it posts the next.
    fn run(&self, rank: usize, plans: [&[usize]; 2], overlap: usize) {
        let (peer, count) = (1 - rank, plans[rank].len());
        let mut handovers = [Handover::default(), Handover::default()];
        for step in 0..count + overlap {
            if let Some(&plan) = plans[rank].get(step) {
                let (front, cells) = &self.slots[rank][plan][handovers[plan].slot()];
                cells.write(step as u32 + 1);
                handovers[plan].post(step as u64 + 1, front, &self.counters[rank]);
                self.bells[peer].ring();
            }
            let Some(step) = step.checked_sub(overlap) else { continue };
            let plan = plans[rank][step];
            let (front, cells) = &self.slots[peer][plan][handovers[plan].slot()];
            // As in a halo update, the counter is read only once the wait is about to sleep.
            let (is_late, mut outcome) = (std::cell::Cell::new(false), None);
            let poll = || {
                outcome = handovers[plan].poll(front, is_late.get().then_some(&self.counters[peer]));
                Ok(outcome.map_or(Progress::Idle, |_| Progress::Done))
            };
            let check = |_| {
                is_late.set(true);
                Ok(())
            };
            wait(&self.bells[rank], &SLEEP_AT_ONCE, poll, check).unwrap();
            assert_eq!(outcome == Some(Outcome::Met), plans[peer][step] == plan);
            assert!(outcome == Some(Outcome::Missed) || cells.read() == step as u32 + 1);
        }
    }
}

#[test]
fn a_plan_refills_a_slot_only_after_the_peer_has_emptied_it() {
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 0, 0]; 2], 0));
}

#[test]
fn ranks_that_run_different_plans_both_find_out_and_meet_again() {
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 0, 0], &[0, 1, 0]], 0));
}

#[test]
fn two_plans_may_be_under_way_at_once() {
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 1, 0]; 2], 1));
    model::<Plans>(2, 2, |plans, rank| plans.run(rank, [&[0, 1, 0], &[1, 0, 1]], 1));
}

#[derive(Default)]
struct Failure {
    bell: Bell,
    alarm: Alarm,
    visitors: Visitors,
    data: Data,
    racy: AtomicU32,
}

#[test]
fn a_sleeper_hears_of_a_failure_and_its_cause() {
    model::<Failure>(2, 4, |group, rank| {
        if rank == 0 {
            group.data.write(7);
            group.alarm.raise(rank);
            group.bell.ring();
        } else {
            until(&group.bell, &group.alarm, || false).unwrap_err();
            assert_eq!(group.data.read(), 7);
        }
    });
}

#[test]
fn a_thread_that_gives_up_waits_for_its_readers() {
    model::<Failure>(2, 4, |group, rank| {
        if rank == 0 {
            group.alarm.raise(rank);
            while !group.visitors.is_idle() {
                loom::thread::yield_now();
            }
            group.data.write(1);
        } else if let Some(_reading) = group.visitors.enter(&group.alarm) {
            assert_eq!(group.data.read(), 0);
        }
    });
}

#[test]
fn a_process_never_trusts_what_it_read_after_the_owner_gave_up() {
    model::<Failure>(2, 4, |group, rank| {
        if rank == 0 {
            group.alarm.raise(rank);
            group.racy.store(1, Relaxed);
        } else {
            let seen = group.racy.load(Relaxed);
            assert!(seen == 0 || !group.alarm.held());
        }
    });
}

//! Ranks that die, leave or stall.

use std::time::{Duration, Instant, SystemTime};

use allhands::{Communicator, Departure, Error, Op, Region, Result};
use fastrand::Rng;

use crate::case::{Arena, COLLECTIVES, Case, Form, inputs};
use crate::job::{eventually, say};

pub fn now_in_millis() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis()
}

/// Makes calls of every kind until one fails. Whatever succeeds must be right. `between` runs now and then, also in
/// the middle of calls.
pub fn churn(comm: &Communicator, seed: u64, between: &dyn Fn()) -> Error {
    let (rank, size, rng) = (comm.rank(), comm.size(), &mut Rng::with_seed(seed));
    let (next, previous, room) = ((rank + 1) % size, (rank + size - 1) % size, Arena::len_for(100_000, size));
    let mut run = || -> Result<()> {
        let (mut shared, mut private) = (comm.alloc::<u32>(room)?, vec![0; room]);
        let mut other = comm.alloc::<u32>(room)?;
        loop {
            between();
            let len = rng.choice([1, 500, 100_000]).unwrap();
            match rng.u8(..10) {
                0 | 1 => {
                    comm.send_recv(&inputs(rank, len), next, &mut private[..len], previous)?;
                    assert!(private[..len] == inputs(previous, len));
                }
                2 if comm.hosts() == 1 => {
                    comm.window(&mut shared, &[Region { owner: next, range: 0..len }], |lent| {
                        between();
                        lent[0].fill(1);
                    })?
                }
                3 => drop(comm.alloc::<u8>(len)?),
                4 => drop(comm.duplicate()?),
                5 => drop(comm.all_reduce_vec(&private[..len.max(size * 16)], |a: u32, _: u32| (between(), a).1)?),
                _ => {
                    let form = rng.choice([Form::Plain, Form::InPlace, Form::NonBlocking]).unwrap();
                    let (send, recv) = match rng.u8(..3) {
                        0 => (&mut *shared, &mut *private),
                        1 => (&mut *private, &mut *shared),
                        _ => (&mut *shared, &mut *other),
                    };
                    let case = Case { form, ..Case::new(*rng.choice(COLLECTIVES).unwrap(), len) };
                    let outcome = case.perform(comm, &mut Arena(send, recv));
                    outcome.result?;
                    assert!(outcome.right, "{case:?}");
                }
            }
        }
    };
    run().unwrap_err()
}

/// Churns until the trial kills a rank, where the survivors cannot go on without it.
pub fn churn_until_an_error(comm: Communicator, seed: &str) {
    comm.barrier().unwrap();
    say(format!("rank {} has pid {}", comm.rank(), std::process::id()));
    say(churn(&comm, seed.parse().unwrap(), &|| ()));
}

/// Asserts that `error` names `lost`, and that the survivors can go on without it.
pub fn survive(comm: &Communicator, error: &Error, lost: usize, how: Departure) {
    let cause = if let Error::Poisoned { cause, .. } = error { cause } else { error };
    assert!(matches!(cause, Error::RankLost { rank, how: seen, .. } if (*rank, *seen) == (lost, how)), "{error}");
    assert!(matches!(comm.barrier(), Err(Error::Poisoned { .. })));
    let survivors = comm.shrink().unwrap();
    let expected: Vec<usize> = (0..comm.size()).filter(|&rank| rank != lost).collect();
    assert_eq!(survivors.all_gather_one(comm.rank()).unwrap(), expected);
    let mut ones = survivors.alloc::<u32>(50_000).unwrap();
    ones.fill(1);
    assert!(survivors.all_reduce_vec(&ones, Op::Sum).unwrap().iter().all(|&sum| sum as usize == expected.len()));
}

/// Churns until the trial kills the rank that `argument`, `seed,rank`, names.
pub fn victim(comm: Communicator, argument: &str) {
    let (seed, lost) = argument.split_once(',').unwrap();
    say(format!("rank {} has pid {}", comm.rank(), std::process::id()));
    let error = churn(&comm, seed.parse().unwrap(), &|| ());
    say(format!("noticed at {}", now_in_millis()));
    survive(&comm, &error, lost.parse().unwrap(), Departure::Died);
    say("shrunk");
}

/// The last rank goes in the way that `how` names, while the others call a collective.
pub fn leaver(comm: Communicator, how: &str) {
    comm.barrier().unwrap();
    if comm.rank() + 1 < comm.size() {
        if how.ends_with("while-others-compute") {
            std::thread::sleep(Duration::from_secs(600));
        }
        say(comm.all_reduce_one(1, Op::Sum).unwrap_err());
        std::process::exit(if how == "returns" { 0 } else { 9 });
    }
    match how {
        "returns" => {}
        "panics" | "panics-while-others-compute" => panic!("as planned"),
        "exits-with-0" => std::process::exit(0),
        "aborts" => std::process::abort(),
        _ => std::process::exit(3),
    }
}

/// The timeout that [`stall`] needs. It holds for the start of the job too, so it leaves a busy machine some slack.
pub const STALL_SECONDS: u64 = 4;

/// Stays out of all calls until the others have given up.
fn stay_away(comm: &Communicator) {
    if comm.hosts() > 1 {
        // The job is aborted.
        std::thread::sleep(Duration::from_secs(600));
    }
    let mut never_sent = comm.start_recv(vec![0u8], 0, 9);
    eventually("the others have given up", Duration::from_secs(120), || never_sent.is_finished());
}

/// The last rank stays away or stops in the middle of a call, or all wait for messages that nobody sends.
pub fn stall(comm: Communicator, how: &str) {
    let last = comm.size() - 1;
    let start = Instant::now();
    comm.barrier().unwrap();
    say(format!("rank {} has pid {}", comm.rank(), std::process::id()));
    // While a rank has another thread that is awake, its wait is no certain deadlock.
    let (_awake, ended) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || ended.recv_timeout(Duration::from_secs(600)));
    let error = match how {
        "absent" if comm.rank() == last => return stay_away(&comm),
        "absent" => comm.all_reduce_one(1, Op::Sum).unwrap_err(),
        "midway" => {
            let stalling = |a: u8, _: u8| (std::thread::sleep(Duration::from_secs(600 * comm.rank() as u64)), a).1;
            comm.all_reduce_in_place(&mut vec![0; 8 << 20], stalling).unwrap_err()
        }
        _ if comm.rank() == last => comm.recv(&mut [0u8], 0, 2).unwrap_err(),
        _ => comm.send(&[0u8], last, 1).unwrap_err(),
    };
    let Error::Timeout { missing, report, .. } = &error else { panic!("{error}") };
    assert!(start.elapsed() >= Duration::from_secs(STALL_SECONDS));
    if how == "absent" {
        assert!(
            *missing == [last] && report.contains("did not arrive") && report.contains("in all_reduce #2 at"),
            "{error}"
        );
    } else {
        assert!(missing.is_empty() && report.contains("receiving from rank 0 with tag 2"), "{error}");
        assert!(report.contains(&format!("sending to rank {last} with tag 1")), "{error}");
    }
    assert!(matches!(comm.barrier(), Err(Error::Poisoned { .. })));
    say(format!("reported: {error}"));
}

//! Calls of one shape that could meet the wrong ones: from several threads, or in an order that differs between ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, mpsc};
use std::thread::scope;
use std::time::Duration;

use allhands::{Communicator, Disagreement, Error, Message, Op, Request, Result};

pub fn all(comm: &Communicator) {
    for is_started in [false, true] {
        threads_at_once_get_no_wrong_sum(&comm.duplicate().unwrap(), is_started);
    }
    started_collectives_of_one_origin_are_refused(comm);
    started_collectives_can_be_handed_over(comm);
    threads_that_start_in_opposite_orders_are_refused(comm);
    looking_at_the_traffic_is_no_call(comm);
    threads_can_take_turns(comm);
    keys_of_collectives_are_compared(comm);
    keys_of_messages_are_compared(comm);
}

/// The threads begin in opposite orders on odd and even ranks, and go on after errors.
fn threads_at_once_get_no_wrong_sum(comm: &Communicator, is_started: bool) {
    let both = Barrier::new(2);
    let work = |thread: usize| {
        both.wait();
        for round in 0..500 {
            let own = 1000 * thread + round;
            let sum = match is_started {
                true => comm.start_all_reduce_in_place(vec![own], Op::Sum).wait().map(|sum| sum[0]).map_err(Into::into),
                false => comm.all_reduce_one(own, Op::Sum),
            };
            match sum {
                Ok(sum) => assert_eq!(sum, own * comm.size()),
                Err(error) => assert!(matches!(error, Error::ConcurrentCalls { .. }), "{error}"),
            }
        }
    };
    scope(|scope| [0, 1].into_iter().for_each(|turn| _ = scope.spawn(move || work((turn + comm.rank()) % 2))));
}

/// Only rank 1 is at fault. All ranks fail, from then on, and their messages still work.
fn started_collectives_of_one_origin_are_refused(world: &Communicator) {
    let comm = world.duplicate().unwrap();
    let mut sum = [7];
    let error = if comm.rank() == 1 {
        let gate = Gate::hold(&comm);
        let start = || comm.start_all_reduce_in_place(vec![1], Op::Sum);
        let (first, second) = (start(), in_another_thread(start));
        gate.open();
        second.wait().unwrap_err();
        first.wait().unwrap_err().error
    } else {
        comm.all_reduce(&[1], &mut sum, Op::Sum).unwrap_err()
    };
    assert!(
        matches!(error, Error::ConcurrentCalls { rank: 1, .. }) && !error.is_recoverable() && sum == [7],
        "{error}"
    );
    assert!(matches!(comm.barrier(), Err(Error::ConcurrentCalls { rank: 1, .. })));
    let (next, previous) = neighbours(&comm);
    comm.send_recv(&[1], next, &mut sum, previous).unwrap();
    assert_eq!(sum, [1]);
}

/// Keeps the collectives that are started after it from running.
struct Gate(mpsc::Sender<()>, Request<()>);

impl Gate {
    fn hold(comm: &Communicator) -> Self {
        let (open, opened) = mpsc::channel();
        let wait = move |_: &Communicator, _: &mut ()| {
            opened.recv_timeout(Duration::from_secs(60)).unwrap();
            Ok(())
        };
        Self(open, comm.start((), wait))
    }

    fn open(self) {
        self.0.send(()).unwrap();
        self.1.wait().unwrap();
    }
}

fn in_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    scope(|scope| scope.spawn(work).join().unwrap())
}

/// The calls have one shape, and differ in their place or their key.
fn started_collectives_can_be_handed_over(comm: &Communicator) {
    let gate = Gate::hold(comm);
    let keyed = |value: usize| comm.keyed(value).start_all_reduce_in_place(vec![value], Op::Sum);
    let first = comm.start_all_reduce_in_place(vec![1], Op::Sum);
    let second = in_another_thread(|| comm.start_all_reduce_in_place(vec![2], Op::Sum));
    let requests = [first, second, keyed(3), in_another_thread(|| keyed(4))];
    gate.open();
    assert_eq!(in_another_thread(|| comm.all_reduce_one(5, Op::Sum)).unwrap(), 5 * comm.size());
    assert_eq!(requests.map(|request| request.wait().unwrap()[0]), [1, 2, 3, 4].map(|value| value * comm.size()));
}

/// The ranks agree on the first call, which must not use up the check of the others.
fn threads_that_start_in_opposite_orders_are_refused(world: &Communicator) {
    let comm = world.duplicate().unwrap();
    let (gate, agreed) = (Gate::hold(&comm), comm.start_barrier());
    let own = || comm.start_all_reduce_in_place(vec![1], Op::Sum);
    let other = || in_another_thread(|| comm.start_all_reduce_in_place(vec![2], Op::Sum));
    let requests = if comm.rank() == 1 { [own(), other()] } else { [other(), own()] };
    gate.open();
    agreed.wait().unwrap();
    for request in requests {
        assert!(matches!(request.wait().unwrap_err().error, Error::ConcurrentCalls { .. }));
    }
}

fn looking_at_the_traffic_is_no_call(world: &Communicator) {
    let (comm, is_done) = (world.duplicate().unwrap(), AtomicBool::new(false));
    let before = comm.traffic().steps;
    let outcome: Result<()> = scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                std::hint::black_box(comm.traffic());
            }
        });
        let outcome = (0..50).try_for_each(|_| comm.barrier().and_then(|()| Ok(comm.start_barrier().wait()?)));
        is_done.store(true, Ordering::Relaxed);
        outcome
    });
    outcome.unwrap();
    assert!(comm.traffic().steps >= before + 100);
}

/// Each rank changes threads at other calls, in which mistakes are still found.
fn threads_can_take_turns(comm: &Communicator) {
    for round in 0..24 {
        let calls = || match round % 4 {
            0 => assert_mismatch(comm.broadcast(&mut [0u8], comm.rank()), Disagreement::Root, "names root"),
            1 => assert_eq!(comm.start_all_reduce_in_place(vec![1], Op::Sum).wait().unwrap(), [comm.size()]),
            2 => assert!(comm.all_reduce_vec(&vec![1; 100_000], Op::Sum).unwrap() == vec![comm.size(); 100_000]),
            _ => assert_eq!(comm.all_gather_vec(&[comm.rank()]).unwrap(), Vec::from_iter(0..comm.size())),
        };
        if round % (comm.rank() + 2) == 0 { scope(|scope| scope.spawn(calls).join().unwrap()) } else { calls() }
    }
}

fn neighbours(comm: &Communicator) -> (usize, usize) {
    ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size())
}

#[track_caller]
fn assert_mismatch<T>(outcome: Result<T>, expected: Disagreement, words: &str) {
    let Err(error) = outcome else { panic!("it should have failed with `{words}`") };
    assert!(matches!(error, Error::Mismatch { what, .. } if what == expected), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn keys_of_collectives_are_compared(comm: &Communicator) {
    let is_odd = comm.rank() == 1;
    let (own, words) = (comm.keyed(if is_odd { "bias" } else { "weight" }), r#"gives the key "bias", but"#);
    assert_mismatch(own.all_reduce_one(1, Op::Sum), Disagreement::Key, words);
    assert_mismatch(own.all_gather_vec(&[1]), Disagreement::Key, words);
    assert_mismatch(own.start_barrier().wait().map_err(Into::into), Disagreement::Key, words);
    assert_mismatch(own.keyed(3).barrier(), Disagreement::Key, r#"gives the key "bias", 3, but"#);
    assert_mismatch(if is_odd { comm } else { &own }.barrier(), Disagreement::Key, "gives no key, but");

    // The key of a request outlives its handle, and is not that of the next call.
    let started = comm.keyed(("layer", 2)).start_all_reduce_in_place(vec![1], Op::Sum);
    assert_eq!(comm.all_reduce_one(1, Op::Sum).unwrap(), comm.size());
    assert_eq!(started.wait().unwrap(), [comm.size()]);
}

fn keys_of_messages_are_compared(comm: &Communicator) {
    let ((next, previous), mut received) = (neighbours(comm), [0]);
    let mut messages = [Message::send(&[5], next, 0), Message::recv(&mut received, previous, 0)];
    assert_mismatch(comm.keyed(comm.rank()).exchange(&mut messages), Disagreement::Key, "expects another key");
    comm.exchange(&mut messages).unwrap();
    assert_eq!(received, [5]);

    let sends = [6, 7].map(|value| comm.keyed("halo").start_send(vec![value], next, 0));
    assert_mismatch(comm.recv_vec::<i32>(previous, 0), Disagreement::Key, "sends with a key, but");
    assert_eq!(comm.keyed("halo").recv_vec::<i32>(previous, 0).unwrap(), [7]);
    assert_eq!(sends.map(|send| send.wait().is_ok()), [false, true]);
}

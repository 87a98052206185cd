//! Calls of one shape that could meet the wrong ones: from several threads, or in an order that differs between ranks.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::scope;
use std::time::Duration;

use allhands::{Communicator, Disagreement, Error, Message, Op, Result};

use crate::job::eventually;

pub fn all(comm: &Communicator) {
    for is_started in [false, true] {
        threads_at_once_get_no_wrong_sum(&comm.duplicate().unwrap(), is_started);
    }
    a_started_collective_is_a_call_of_its_thread(comm);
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
fn a_started_collective_is_a_call_of_its_thread(world: &Communicator) {
    static MAY_GO_ON: AtomicBool = AtomicBool::new(false);
    let comm = world.duplicate().unwrap();
    let mut sum = [7];
    let error = if comm.rank() == 1 {
        let first = comm.start((), |comm, ()| {
            eventually("the second has been started", Duration::from_secs(60), || MAY_GO_ON.load(Ordering::SeqCst));
            comm.all_reduce(&[1], &mut [0], Op::Sum)
        });
        let second = scope(|scope| scope.spawn(|| comm.start_barrier()).join().unwrap());
        MAY_GO_ON.store(true, Ordering::SeqCst);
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

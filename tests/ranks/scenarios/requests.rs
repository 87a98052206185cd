//! Requests that are dropped or outlive their communicator, and receives from any rank.

use std::sync::{Arc, mpsc};

use allhands::{Cancellation, Communicator, Error, Message, Op};

use crate::case::inputs;
use crate::job::say;

/// Riding with the notice, and transferred.
const LENS: [usize; 2] = [3, 300_007];

pub fn all(comm: &Communicator) {
    let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    for len in LENS {
        dropped_receives_take_nothing(comm, next, previous, len);
        cancelling_tells_what_happened(comm, next, previous, len);
        cancelling_loses_no_message(comm, next, previous, len);
        receives_keep_their_order(comm, next, previous, len);
        a_dropped_exchange_goes_on(comm, next, previous, len);
    }
    requests_outlive_their_communicator(comm);
    no_rank_is_served_twice_while_another_waits(comm);
}

/// They are more than a ring holds, and some would not fit the message.
fn dropped_receives_take_nothing(comm: &Communicator, next: usize, previous: usize, len: usize) {
    (0..40).for_each(|number| drop(comm.start_recv(vec![0u32; len + number % 2], previous, 0)));
    drop(comm.start_exchange(vec![0u32; len], |data| vec![Message::recv(data, previous, 0)]));
    comm.barrier().unwrap();
    let sends = [0, 1].map(|number| comm.start_send(inputs(number, len), next, 0));
    assert!(comm.recv_vec::<u32>(previous, 0).unwrap() == inputs(0, len));
    assert!(comm.start_recv(vec![0u32; len], previous, 0).wait().unwrap() == inputs(1, len));
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

fn cancelling_tells_what_happened(comm: &Communicator, next: usize, previous: usize, len: usize) {
    let start = || comm.start_recv(vec![9u32; len], previous, 0);
    assert!(start().cancel().unwrap() == Cancellation::Cancelled(vec![9; len]));
    let matched = start();
    let half_matched = comm.start_exchange([[0u8]; 2], |[first, second]| {
        vec![Message::recv(first, previous, 1), Message::recv(second, previous, 2)]
    });
    comm.barrier().unwrap();
    let send = comm.start_send(inputs(0, len), next, 0);
    assert!(send.cancel().unwrap() == Cancellation::Completed(inputs(0, len)));
    comm.send(&[1u8], next, 1).unwrap();
    assert_eq!(comm.start_barrier().cancel().unwrap(), Cancellation::Completed(()));
    assert!(matched.cancel().unwrap() == Cancellation::Completed(inputs(0, len)));
    let late = comm.start_send(vec![2u8], next, 2);
    assert_eq!(half_matched.cancel().unwrap(), Cancellation::Completed([[1], [2]]));
    late.wait().unwrap();
    let failed = comm.start_recv(vec![9u8], comm.size(), 0).cancel().unwrap_err();
    assert!(matches!(failed.error, Error::InvalidArgument { .. }) && failed.buffers == [9]);
}

/// Each receive is cancelled while its send is on the way.
fn cancelling_loses_no_message(comm: &Communicator, next: usize, previous: usize, len: usize) {
    for number in 0..20 {
        let (receive, send) = (comm.start_recv(vec![0; len], previous, 0), comm.start_send(vec![number; len], next, 0));
        std::thread::sleep(std::time::Duration::from_micros(10 * number));
        let received = match receive.cancel().unwrap() {
            Cancellation::Cancelled(buffer) => comm.start_recv(buffer, previous, 0).wait().unwrap(),
            Cancellation::Completed(buffer) => buffer,
        };
        assert!(received == vec![number; len]);
        send.wait().unwrap();
    }
}

/// Both ranks exit with success.
#[cfg(feature = "mpi")]
pub fn nobody_receives_a_dropped_send(comm: Communicator, _: &str) {
    drop((comm.rank() == 0).then(|| comm.start_send(vec![0u8], 1, 5)));
}

/// The receives are of different lengths and kinds, so both ends must pair them alike.
fn receives_keep_their_order(comm: &Communicator, next: usize, previous: usize, len: usize) {
    let [first, dropped, second] = [0, 9, 1].map(|more| comm.start_recv(vec![0u32; len + more], previous, 0));
    let third = comm.start_exchange(vec![0u32; len + 2], |data| {
        vec![Message::recv(data, previous, 0), Message::send(&[0u8], next, 1)]
    });
    drop(dropped);
    comm.barrier().unwrap();
    let send_all = || {
        (0..3).for_each(|number| comm.send(&inputs(number, len + number), next, 0).unwrap());
        comm.recv(&mut [0u8], previous, 1).unwrap();
    };
    // Odd ranks are waiting, for the second one, when their messages come.
    let sends_first = comm.rank().is_multiple_of(2);
    sends_first.then(send_all);
    let second = second.wait().unwrap();
    (!sends_first).then(send_all);
    let received = [first.wait().unwrap(), second, third.wait().unwrap()];
    assert!(received == [0, 1, 2].map(|number| inputs(number, len + number)));
}

fn a_dropped_exchange_goes_on(comm: &Communicator, next: usize, previous: usize, len: usize) {
    drop(comm.start_exchange((inputs(0, len), vec![0u32; len]), |(own, theirs)| {
        vec![Message::send(own, next, 0), Message::recv(theirs, previous, 0)]
    }));
    let mut received = vec![0; len];
    comm.send_recv(&inputs(1, len), next, &mut received, previous).unwrap();
    assert!(received == inputs(1, len));
}

/// The others come only once rank 0 has dropped its communicator.
fn requests_outlive_their_communicator(world: &Communicator) {
    let (comm, len) = (world.duplicate().unwrap(), LENS[1]);
    if world.rank() == 0 {
        let inner = comm.start(None, move |comm, send| {
            *send = Some(comm.start_send(inputs(1, len), 1, 1));
            Ok(())
        });
        let inner = inner.wait().unwrap().unwrap();
        let sum = comm.start_all_reduce_in_place(vec![1], Op::Sum);
        let (send, receive) = (comm.start_send(inputs(0, len), 1, 0), comm.start_recv(vec![0u32; len], 1, 0));
        drop(comm);
        world.barrier().unwrap();
        assert_eq!(sum.wait().unwrap(), [world.size()]);
        assert!(receive.wait().unwrap() == inputs(2, len));
        send.wait().unwrap();
        world.barrier().unwrap();
        inner.wait().unwrap();
        return;
    }
    world.barrier().unwrap();
    assert_eq!(comm.all_reduce_one(1, Op::Sum).unwrap(), world.size());
    if world.rank() == 1 {
        assert!(comm.recv_vec::<u32>(0, 0).unwrap() == inputs(0, len));
        comm.send(&inputs(2, len), 0, 0).unwrap();
    }
    world.barrier().unwrap();
    assert!(world.rank() > 1 || comm.recv_vec::<u32>(0, 1).unwrap() == inputs(1, len));
}

/// All workers always have a request waiting, and the master's replies and other tags must not bias its choice.
fn no_rank_is_served_twice_while_another_waits(comm: &Communicator) {
    const ROUNDS: usize = 6;
    let workers = 1..comm.size();
    if comm.rank() > 0 {
        let asks: Vec<_> = (0..2 * ROUNDS).map(|number| comm.start_send(vec![0u8], 0, number as u32 % 2)).collect();
        comm.send(&[0u8], 0, 2).unwrap();
        return asks.into_iter().for_each(|ask| drop(ask.wait().unwrap()));
    }
    workers.clone().for_each(|worker| comm.recv(&mut [0u8], worker, 2).unwrap());
    for _ in 0..ROUNDS {
        let mut served = [Vec::new(), Vec::new()];
        for _ in workers.clone() {
            (0..2).for_each(|tag| served[tag].push(comm.recv_any::<u8>(tag as u32).unwrap().0));
            comm.send_recv(&[0u8], 0, &mut [0], 0).unwrap();
        }
        served.iter_mut().for_each(|served| served.sort_unstable());
        assert_eq!(served, [(); 2].map(|()| Vec::from_iter(workers.clone())));
    }
}

/// Rank 0's closure drops the communicator itself, and then a send. Rank 1 must not read that one's buffer.
pub fn a_closure_that_outlives_its_rank_sends_nothing(world: &Communicator) {
    let comm = Arc::new(world.duplicate().unwrap());
    if world.rank() == 0 {
        let ((give, given), (alive, ended)) = (mpsc::channel::<Arc<Communicator>>(), mpsc::channel::<()>());
        drop(comm.start(alive, move |lent, _| {
            drop(given.recv());
            drop(lent.start_send(inputs(0, LENS[1]), 1, 0));
            Ok(())
        }));
        give.send(comm).unwrap();
        ended.recv().unwrap_err();
        world.barrier().unwrap();
    } else {
        world.barrier().unwrap();
        if world.rank() == 1 {
            assert!(matches!(comm.recv_vec::<u32>(0, 0).map(drop), Err(Error::RankLost { rank: 0, .. })));
            say("nothing was sent");
        }
    }
    world.barrier().unwrap();
}

/// If each receive took a pass over the others, to find a cancellable one with its tag, the job would miss its deadline.
pub fn many_receives_follow_a_cancellable_one(comm: &Communicator) {
    let (own, sent) = (comm.rank(), (0..500_000).collect::<Vec<u32>>());
    let (older, mut received) = (comm.start_recv(vec![9u32], own, 0), vec![0u32; sent.len()]);
    let receives = received.chunks_mut(1).map(|number| Message::recv(number, own, 1));
    comm.exchange(receives.chain(sent.chunks(1).map(|number| Message::send(number, own, 1))).collect::<Vec<_>>())
        .unwrap();
    assert!(received == sent);
    assert_eq!(older.cancel().unwrap(), Cancellation::Cancelled(vec![9]));
}

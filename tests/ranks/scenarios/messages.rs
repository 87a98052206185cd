//! Point-to-point calls.

use std::sync::Arc;
use std::time::Duration;

use allhands::{Communicator, Message};

use crate::case::inputs;
use crate::job::eventually;

/// Beside the flag, riding with the notice, just too long for that, and many blocks.
const LENS: [usize; 6] = [0, 3, 992, 8192, 8193, 300_007];

pub fn all(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut shared = comm.alloc::<u32>(LENS[5]).unwrap();
    shared.copy_from_slice(&inputs(rank, LENS[5]));
    for len in LENS {
        for send in [&inputs(rank, len)[..], &shared[..len]] {
            let mut recv = vec![0; len];
            comm.send_recv(send, next, &mut recv, previous).unwrap();
            assert!(recv == inputs(previous, len));
        }
        // A line instead of a ring: the ends have no neighbour.
        let mut recv = vec![0; len];
        comm.send_recv(&shared[..len], (next > rank).then_some(next), &mut recv, rank.checked_sub(1)).unwrap();
        assert!(recv == if rank == 0 { vec![0; len] } else { inputs(previous, len) });
    }

    // More than the rings hold, taken in the opposite order of tags, and in order within a tag.
    let message = |from: usize, number: usize| inputs(from + number, LENS[number % 6] / 4 * (1 + number % 4));
    let sends: Vec<_> = (0..30).map(|number| comm.start_send(message(rank, number), next, number as u32 / 2)).collect();
    for number in (0..15).rev().flat_map(|tag| [2 * tag, 2 * tag + 1]) {
        assert!(comm.recv_vec::<u32>(previous, number as u32 / 2).unwrap() == message(previous, number));
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));

    // The receiver only waits in a barrier, so its helper thread has to do the work.
    let mut receive = comm.start_recv(vec![0u32; LENS[5]], previous, 40);
    let send = comm.start_send(inputs(rank, LENS[5]), next, 40);
    if rank == 0 {
        send.wait().unwrap();
    }
    comm.barrier().unwrap();
    eventually("the message has come", Duration::from_secs(60), || receive.is_finished());
    assert!(receive.wait().unwrap() == inputs(previous, LENS[5]));

    std::mem::forget(comm.start_send(vec![7u8; 5], next, 41));
    let mut room = [0u8; 8];
    assert_eq!((comm.recv_at_most(&mut room, previous, 41).unwrap(), room), (5, [7, 7, 7, 7, 7, 0, 0, 0]));

    let own = comm.start_send(vec![rank; rank], 0, 42);
    if rank == 0 {
        let mut all: Vec<_> = (0..size).map(|_| comm.recv_any::<usize>(42).unwrap()).collect();
        all.sort();
        assert_eq!(all, (0..size).map(|from| (from, vec![from; from])).collect::<Vec<_>>());
    }
    own.wait().unwrap();

    messages_can_be_run_again(comm, next, previous);
    started_far_ahead(comm, next, previous);
    dropped_requests_are_freed(comm, next, previous);

    let halos = comm.start_exchange((inputs(rank, 5000), vec![vec![0u32; 5000]; size]), |(own, all)| {
        let sends = (0..all.len()).map(|to| Message::send(own, to, 43));
        sends.chain(all.iter_mut().enumerate().map(|(from, theirs)| Message::recv(theirs, from, 43))).collect()
    });
    assert!(halos.wait().unwrap().1 == (0..size).map(|from| inputs(from, 5000)).collect::<Vec<_>>());
}

/// Odd ranks keep their messages, even ranks make new ones, and all end with the last value sent.
fn messages_can_be_run_again(comm: &Communicator, next: usize, previous: usize) {
    let (last, mut received) = ([20], [0]);
    if comm.rank().is_multiple_of(2) {
        (1..=20).for_each(|value| comm.send_recv(&[value], next, &mut received, previous).unwrap());
    } else {
        let mut messages = [Message::send(&last, next, 0), Message::recv(&mut received, previous, 0)];
        (1..=20).for_each(|_| comm.exchange(&mut messages).unwrap());
    }
    assert_eq!(received, last);

    // A message is not blamed for a bad one that it once ran with.
    let (own, nobody) = (comm.rank(), comm.size());
    let mut messages =
        [Message::send(&[7], own, 0), Message::recv(&mut received, own, 0), Message::send(&last, nobody, 0)];
    assert!(comm.exchange(&mut messages).unwrap_err().is_recoverable());
    comm.exchange(&mut messages[..2]).unwrap();
    assert_eq!(received, [7]);
}

/// A message must end although those started after it fill the rings, and the peer has no use for them yet.
fn started_far_ahead(comm: &Communicator, next: usize, previous: usize) {
    for len in [1, 200, 20_000] {
        let receives: Vec<_> = (0..12).map(|_| comm.start_recv(vec![0u32; len], previous, 50)).collect();
        for receive in receives {
            comm.send(&inputs(comm.rank(), len), next, 50).unwrap();
            assert!(receive.wait().unwrap() == inputs(previous, len));
            comm.barrier().unwrap();
        }
        let sends: Vec<_> = (0..12).map(|_| comm.start_send(inputs(comm.rank(), len), next, 51)).collect();
        for send in sends {
            assert!(comm.recv_vec::<u32>(previous, 51).unwrap() == inputs(previous, len));
            send.wait().unwrap();
            comm.barrier().unwrap();
        }
    }
}

fn dropped_requests_are_freed(comm: &Communicator, next: usize, previous: usize) {
    let (standing, data) = (comm.start_recv(vec![0u8], previous, 60), Arc::<[u8]>::from([1]));
    for _ in 0..20 {
        drop(comm.start_send(data.clone(), next, 61));
        comm.recv(&mut [0u8], previous, 61).unwrap();
        comm.send_recv(&[0u8], previous, &mut [0], next).unwrap();
    }
    assert!(Arc::strong_count(&data) <= 3);
    comm.send(&[0u8], next, 60).unwrap();
    standing.wait().unwrap();
}

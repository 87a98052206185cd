//! Every collective against the serial reference.

use std::collections::BTreeMap;
use std::time::Duration;

use allhands::{Communicator, Op, Operation};

use crate::case::{Arena, COLLECTIVES, Case, Combine, Form, inputs};
use crate::job::eventually;

/// Empty, beside the flag, in one slot, and several chunks with a ragged end.
const LENS: [usize; 5] = [0, 1, 25, 1031, 70_001];

/// Each length in private memory, in shared memory, and with the ranks differing in that.
pub fn all_forms(comm: &Communicator) {
    let room = Arena::len_for(LENS[LENS.len() - 1], comm.size());
    let mut private = [vec![0; room], vec![0; room]];
    let mut shared = [(); 2].map(|()| comm.alloc::<u32>(room).unwrap());
    let mut turn = 0;
    for len in LENS {
        for &operation in COLLECTIVES {
            for (form, memory) in [
                (Form::Plain, 0),
                (Form::Plain, 1),
                (Form::InPlace, 0),
                (Form::InPlace, 1),
                (Form::InPlace, 2),
                (Form::NonBlocking, 0),
            ] {
                turn += 1 + usize::from(memory == 2);
                let mut arena =
                    match (memory == 1 || (memory == 2 && comm.rank().is_multiple_of(2)), &mut shared, &mut private) {
                        (true, [send, recv], _) => Arena(send, recv),
                        (false, _, [send, recv]) => Arena(send, recv),
                    };
                let combine = [Combine::Sum, Combine::Closure, Combine::Xor][turn % 3];
                Case { form, root: turn / 2 % comm.size(), combine, ..Case::new(operation, len) }
                    .verify(comm, &mut arena);
            }
        }
    }
}

/// Buffers large enough for several segments and for streaming stores.
pub fn past_the_caches(comm: &Communicator) {
    let len = (17 << 20) / size_of::<u32>() + 3;
    let room = Arena::len_for(len, 1) + 8 * comm.size();
    let (mut send, mut recv) = (comm.alloc::<u32>(room).unwrap(), vec![0; room]);
    for &operation in COLLECTIVES {
        let is_whole =
            matches!(operation, Operation::Broadcast | Operation::Reduce | Operation::AllReduce | Operation::Scan);
        let case = Case::new(operation, if is_whole { len } else { len / comm.size() });
        case.verify(comm, &mut Arena(&mut send, &mut recv));
        Case { form: Form::InPlace, root: comm.size() - 1, ..case }.verify(comm, &mut Arena(&mut recv, &mut send));
    }
    let mut written_by_peers = comm.alloc::<u32>(room).unwrap();
    for (operation, len) in
        [(Operation::AllReduce, len), (Operation::Broadcast, len), (Operation::GatherV, len / comm.size())]
    {
        Case::new(operation, len).verify(comm, &mut Arena(&mut send, &mut written_by_peers));
    }
    let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    comm.send_recv(&inputs(comm.rank(), len), next, &mut recv[..len], previous).unwrap();
    assert!(recv[..len] == inputs(previous, len));
}

pub fn inferred_counts(comm: &Communicator) {
    let (rank, size, root) = (comm.rank(), comm.size(), comm.size() / 2);
    let list = |from: usize, to: usize| inputs(from, (from + to) % 3 * 700);
    let all: Vec<Vec<u32>> = (0..size).map(|from| list(from, 1)).collect();
    assert_eq!(comm.all_gather_vecs(&list(rank, 1)).unwrap(), all);
    assert_eq!(comm.all_gather_vec(&list(rank, 1)).unwrap(), all.concat());
    assert_eq!(comm.gather_vec(&list(rank, 1), root).unwrap(), if rank == root { all.concat() } else { Vec::new() });
    assert_eq!(comm.broadcast_vec(&list(rank, 1), root).unwrap(), list(root, 1));
    let parts: Vec<Vec<u32>> = (0..size).map(|to| list(rank, to)).collect();
    assert_eq!(comm.scatter_vec(&parts, root).unwrap(), list(root, rank));
    assert_eq!(comm.all_to_all_vecs(&parts).unwrap(), (0..size).map(|from| list(from, rank)).collect::<Vec<_>>());
    assert_eq!(comm.all_gather_one(rank).unwrap(), (0..size).collect::<Vec<_>>());
    assert_eq!(comm.all_reduce_vec(&[rank, 1], Op::Sum).unwrap(), [size * (size - 1) / 2, size]);

    let value = |rank: usize| BTreeMap::from([(format!("rank {rank}"), vec![Some(rank as f64); rank])]);
    assert_eq!(comm.broadcast_value((rank == root).then(|| value(rank)).as_ref(), root).unwrap(), value(root));
    assert_eq!(comm.all_gather_values(&value(rank)).unwrap(), (0..size).map(value).collect::<Vec<_>>());
    assert_eq!(comm.gather_values(&value(rank), root).unwrap().len(), if rank == root { size } else { 0 });
}

pub fn sub_communicators(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let room = Arena::len_for(3000, size);
    // Memory from the parent must serve the child, and the other way round.
    let mut from_parent = comm.alloc::<u32>(room).unwrap();
    let reversed = comm.split(rank % 2, size - rank).unwrap();
    let members: Vec<usize> = (0..size).rev().filter(|other| other % 2 == rank % 2).collect();
    assert_eq!(reversed.all_gather_one(rank).unwrap(), members);
    let mut from_child = reversed.alloc::<u32>(room).unwrap();
    // Even ranks first: across hosts, this interleaves the hosts' ranks.
    let dealt = comm.split(0, rank % 2).unwrap();
    for (turn, &operation) in COLLECTIVES.iter().enumerate() {
        for (team, swap) in [(&reversed, false), (comm, true), (&dealt, false)] {
            let (send, recv) =
                if swap { (&mut from_child, &mut from_parent) } else { (&mut from_parent, &mut from_child) };
            Case { root: turn % team.size(), ..Case::new(operation, 3000) }.verify(team, &mut Arena(send, recv));
        }
    }
    let host = comm.split_by_host().unwrap();
    let neighbours: Vec<usize> = (0..size).filter(|&other| comm.host_of(other) == comm.host_of(rank)).collect();
    assert_eq!((host.hosts(), host.all_gather_one(rank).unwrap()), (1, neighbours));
}

pub fn overlapping_requests(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let mut first = comm.start_all_reduce_in_place(vec![1usize; 100_000], Op::Sum);
    // It ends without this thread calling the library to move it.
    eventually("the request has finished", Duration::from_secs(60), || first.is_finished());
    drop(comm.start_all_reduce_in_place(vec![1u8; 50_000], Op::Max));
    std::mem::forget(comm.start_broadcast(vec![rank; 10], 0));
    let last = comm.start_all_gather(vec![rank], vec![0; size]);
    // A blocking call matches a non-blocking one.
    if rank == 0 {
        comm.barrier().unwrap()
    } else {
        comm.start_barrier().wait().unwrap()
    }
    assert_eq!(last.wait().unwrap().1, (0..size).collect::<Vec<_>>());
    assert!(first.wait().unwrap().iter().all(|&sum| sum == size));

    // A started sequence may make its calls on another thread, as it would in a thread pool.
    let elsewhere = comm.start(0, |comm, total| {
        let calls = || comm.start_barrier().wait().map_err(Into::into).and_then(|()| comm.all_reduce_one(1, Op::Sum));
        std::thread::scope(|scope| scope.spawn(calls).join().unwrap()).map(|sum| *total = sum)
    });
    assert_eq!(elsewhere.wait().unwrap(), size);
}

pub fn from_several_threads(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let copies = [(); 2].map(|()| comm.duplicate().unwrap());
    std::thread::scope(|scope| {
        for (thread, copy) in copies.iter().enumerate() {
            scope.spawn(move || {
                for round in 0..10 {
                    assert_eq!(copy.all_reduce_one(thread + round, Op::Sum).unwrap(), (thread + round) * size);
                }
            });
        }
        // Messages need no duplicate: one thread's receive must not block another's send.
        scope.spawn(|| {
            (0..10).for_each(|round| assert_eq!(comm.recv_vec::<usize>((rank + 1) % size, 9).unwrap(), [round; 900]))
        });
        scope.spawn(|| (0..10usize).for_each(|round| comm.send(&[round; 900], (rank + size - 1) % size, 9).unwrap()));
    });
}

//! Shared buffers, windows, and sizes at the limits.

use allhands::{Communicator, Error, Op, Region};

use crate::job::say;

pub fn all(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let len_of = |rank: usize| [1000, 0, 300_000][rank % 3];
    let mut shared = comm.alloc::<u64>(len_of(rank)).unwrap();
    assert!(
        shared.len() == len_of(rank) && shared.as_ptr().addr().is_multiple_of(4096) && shared.iter().all(|&x| x == 0)
    );
    let neighbours: Vec<usize> = (0..size).filter(|&other| comm.host_of(other) == comm.host_of(rank)).collect();

    let owners = neighbours.iter().copied().filter(|&owner| len_of(owner) > 0);
    let regions: Vec<Region> = owners.map(|owner| Region { owner, range: 10 * rank..10 * rank + 10 }).collect();
    comm.window(&mut shared, &regions, |lent| lent.iter_mut().for_each(|region| region.fill(rank as u64 + 1))).unwrap();
    assert!(shared.is_empty() || neighbours.iter().all(|&writer| shared[10 * writer + 9] == writer as u64 + 1));

    let lens = comm.window_raw(&mut shared, |window| {
        comm.barrier().unwrap();
        (0..=size).map(|other| window.part(other).map(|part| part.len())).collect::<Vec<_>>()
    });
    assert_eq!(
        lens.unwrap(),
        (0..=size).map(|other| neighbours.contains(&other).then(|| len_of(other))).collect::<Vec<_>>()
    );

    let before = shared.to_vec();
    let on_rank_0 = |regions: &[Region]| if rank == 0 { regions.to_vec() } else { Vec::new() };
    for (regions, complaint) in [
        (
            on_rank_0(&[Region { owner: 0, range: 0..10 }, Region { owner: 0, range: 9..12 }]),
            "0..10 of rank 0's buffer",
        ),
        (on_rank_0(&[Region { owner: 0, range: 999..1001 }]), "not within the 1000 elements"),
        (on_rank_0(&[Region { owner: size, range: 0..1 }]), "not on this host"),
    ] {
        let error = comm.window(&mut shared, &regions, |_| unreachable!()).unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }) && error.to_string().contains(complaint), "{error}");
    }
    if size > 1 {
        let first = Region { owner: neighbours[0], range: 0..len_of(neighbours[0]) };
        let overlap = comm.window(&mut shared, &[first], |_| ()).is_err();
        assert_eq!(overlap, (1..size).any(|other| comm.host_of(other) == 0), "two ranks ask for rank 0's buffer");
        let mut other = comm.alloc::<u64>(1).unwrap();
        let error = comm.window_raw(if rank == 1 { &mut other } else { &mut shared }, |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("as the allocation"), "{error}");
        // Rank 0 is still inside when the others want to leave.
        let inner = comm.window_raw(&mut shared, |_| rank == 0 && comm.barrier().is_err());
        assert!(if rank == 0 { inner.unwrap() } else { inner.unwrap_err().is_recoverable() });
    }
    assert!(*shared == before);

    // A rank that has dropped its buffer can still read the others'.
    let mut ones = comm.alloc::<u32>(5000).unwrap();
    ones.fill(1);
    let (kept, private) = ((rank > 0).then_some(ones), vec![1; 5000]);
    let sums = comm.all_reduce_vec(kept.as_deref().unwrap_or(&private), Op::Sum).unwrap();
    assert!(sums.iter().all(|&sum| sum as usize == size));

    refuses(comm, 1 << 50);
    assert!(matches!(comm.alloc::<u64>(usize::MAX), Err(Error::OutOfMemory { .. })));
}

/// Spends nearly all its time writing the other ranks' buffers, until a call fails.
pub fn keep_writing_peers(comm: &Communicator) {
    let mut data = comm.alloc::<u32>(16 << 20).unwrap();
    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
    say(format!("rank {} has pid {}", comm.rank(), std::process::id()));
    let error = std::iter::repeat_with(|| comm.all_reduce_in_place(&mut data, Op::Sum)).find_map(Result::err);
    panic!("the call returned: {error:?}");
}

/// All ranks are refused when the last one asks for `bytes`, and can go on.
pub fn refuses(comm: &Communicator, bytes: usize) {
    match comm.alloc::<u8>(if comm.rank() + 1 == comm.size() { bytes } else { 0 }) {
        Err(Error::OutOfMemory { requested, available, .. }) => {
            assert!(requested == bytes as u64 && available < requested)
        }
        other => panic!("{:?}", other.map(|shared| shared.len())),
    }
    assert_eq!(comm.alloc::<u8>(2 << 20).unwrap().len(), 2 << 20);
}

/// Counts and offsets beyond 2^31 elements and 4 GiB, on two ranks. It needs 17 GiB.
pub fn beyond_four_gib(comm: &Communicator) {
    const LONG: usize = (4 << 30) + 4099;
    // The period is prime, so that a piece in the wrong place shows.
    let pattern =
        |seed: usize| -> Vec<u8> { (0..1_000_003).map(|index| (index * 31 + index / 251 + seed) as u8).collect() };
    let fill = |data: &mut [u8], with: &[u8]| {
        data.chunks_mut(with.len()).for_each(|part| part.copy_from_slice(&with[..part.len()]))
    };
    let holds = |data: &[u8], with: &[u8]| data.chunks(with.len()).all(|part| *part == with[..part.len()]);
    let (rank, other) = (comm.rank(), 1 - comm.rank());
    let (mut send, mut recv) = (vec![0u8; LONG + 5], vec![0u8; LONG + 5]);
    fill(&mut send, &pattern(rank));

    comm.all_reduce(&send, &mut recv, Op::BitXor).unwrap();
    assert!(holds(&recv, &pattern(0).iter().zip(pattern(1)).map(|(a, b)| a ^ b).collect::<Vec<_>>()));
    comm.send_recv(&send, other, &mut recv, other).unwrap();
    assert!(holds(&recv, &pattern(other)));
    let counts = [LONG, 5];
    comm.all_gather_v(&send[..counts[rank]], &mut recv, &counts).unwrap();
    assert!(holds(&recv[..LONG], &pattern(0)) && holds(&recv[LONG..], &pattern(1)));
    let counts = [[5, LONG], [LONG, 5]][rank];
    comm.all_to_all_v(&send, &counts, &mut recv, &counts).unwrap();
    let mut shifted = pattern(0);
    shifted.rotate_left(5);
    assert!(if rank == 0 {
        holds(&recv[5..], &pattern(1))
    } else {
        holds(&recv[..LONG], &shifted) && recv[LONG..] == send[LONG..]
    });
    comm.broadcast(&mut send, 1).unwrap();
    assert!(holds(&send, &pattern(1)));
}

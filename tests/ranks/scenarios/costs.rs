//! What calls cost: allocations, CPU time while waiting, steps and bytes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use allhands::{Algorithm, Communicator, Op, Operation, Traffic};

use crate::case::{Arena, Case};

/// Counts each thread's allocations.
pub struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

// SAFETY: it passes everything on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn steady_calls_allocate_nothing(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let (shared, private) = (comm.alloc::<f32>(200_000 * size).unwrap(), vec![0.0; 200_000 * size]);
    let mut recv = private.clone();
    let counts = [1, 300, 200_000].map(|part| vec![part; size]);
    let mut all_calls = || {
        let before = ALLOCATIONS.get();
        for (send, counts) in
            [&shared[..], &private[..]].into_iter().flat_map(|send| counts.iter().map(move |c| (send, c)))
        {
            let (part, send, recv) = (counts[0], &send[..counts[0] * size], &mut recv[..counts[0] * size]);
            comm.barrier().unwrap();
            comm.all_reduce(send, recv, Op::Sum).unwrap();
            comm.reduce(send, recv, Op::Max, 0).unwrap();
            comm.reduce_scatter(send, &mut recv[..part], Op::Sum).unwrap();
            comm.scan(send, recv, Op::Sum).unwrap();
            comm.broadcast(recv, 1).unwrap();
            comm.all_gather_v(&send[..part], recv, counts).unwrap();
            comm.all_to_all_v(send, counts, recv, counts).unwrap();
            comm.send_recv(send, (rank + 1) % size, recv, (rank + size - 1) % size).unwrap();
        }
        ALLOCATIONS.get() - before
    };
    assert!(all_calls() > 0, "the first calls make their scratch memory, which shows that counting works");
    // A queue may first be needed in a later pass, depending on which rank is ahead.
    assert_eq!([(); 4].map(|()| all_calls()).into_iter().min(), Some(0));
}

pub fn a_waiting_rank_sleeps(comm: &Communicator) {
    let cpu_time = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is ours to fill.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    let start = cpu_time();
    let dawdle = || std::thread::sleep(Duration::from_millis(if comm.rank() == 0 { 500 } else { 0 }));
    dawdle();
    comm.barrier().unwrap();
    dawdle();
    comm.send_recv(&[0u8], 1 - comm.rank(), &mut [0], 1 - comm.rank()).unwrap();
    assert!(cpu_time() - start < Duration::from_millis(50), "{:?}", cpu_time() - start);
}

/// What one verified call adds to this rank's traffic, as steps, bytes sent, received, and sent over the network.
fn traffic_of(comm: &Communicator, case: Case) -> [usize; 4] {
    let room = Arena::len_for(case.len, if case.reduces() || case.has_root() { 1 } else { comm.size() });
    let room = if case.operation == Operation::ReduceScatter { Arena::len_for(case.len, comm.size()) } else { room };
    let totals = |traffic: Traffic| [traffic.steps, traffic.sent, traffic.received, traffic.sent_over_network];
    let before = totals(comm.traffic());
    case.verify(comm, &mut Arena(&mut vec![0; room], &mut vec![0; room]));
    let after = totals(comm.traffic());
    std::array::from_fn(|index| (after[index] - before[index]) as usize)
}

/// Compares with the table of costs in the manual, for a buffer of one segment.
pub fn are_as_stated(comm: &Communicator, algorithm: Algorithm) {
    let (p, part) = (comm.size(), 64);
    let (n, log) = (part * p, p.next_power_of_two().ilog2() as usize);
    let most = |operation, bytes: usize| {
        let mut most = traffic_of(comm, Case::new(operation, bytes / size_of::<u32>()));
        comm.all_reduce_in_place(&mut most, Op::Max).unwrap();
        [most[0], most[1], most[2]]
    };
    let others = n - part;
    let [all_reduce, reduce, broadcast] = match algorithm {
        Algorithm::Direct => [[1, (p - 1) * n, (p - 1) * n], [1, n, (p - 1) * n], [1, (p - 1) * n, n]],
        Algorithm::Split => [[2, 2 * others, 2 * others], [2, n, 2 * others], [2, 2 * others, n]],
        _ => [[2 * log, log * n, log * n], [log + 1, n, log * n], [log, log * n, n]],
    };
    assert_eq!(most(Operation::AllReduce, n), all_reduce);
    assert_eq!(most(Operation::Reduce, n), reduce);
    assert_eq!(most(Operation::Broadcast, n), broadcast);
    for operation in [Operation::AllGather, Operation::AllToAll, Operation::ReduceScatter] {
        assert_eq!(most(operation, part), [1, others, others]);
    }
    assert_eq!(most(Operation::Scan, n), [1, (p - 1) * n, (p - 1) * n]);
}

/// Compares with the manual's costs on a host of `count` domains, which all have the same size.
pub fn cross_each_domain_once(comm: &Communicator, count: usize) {
    let (p, g) = (comm.size(), comm.size() / count);
    let n = (64 * p).max(32 << 10).next_multiple_of(64 * p);
    let piece = n / p;
    let domain = comm.split(comm.rank() / g, 0).unwrap();
    // The steps, the most that a rank receives, and the most that enters a domain.
    let most = |operation, bytes: usize| {
        let before = comm.traffic().received_across_domains;
        let [steps, _, received, _] = traffic_of(comm, Case::new(operation, bytes / size_of::<u32>()));
        let entered = domain.all_reduce_one(comm.traffic().received_across_domains - before, Op::Sum).unwrap();
        comm.all_reduce_vec(&[steps, received, entered as usize], Op::Max).unwrap()
    };
    let others = n - n / count;
    assert_eq!(most(Operation::AllReduce, n), [4, 2 * (n - piece), 2 * others]);
    assert_eq!(most(Operation::Reduce, n), [4, 2 * (n - piece), 2 * others]);
    assert_eq!(most(Operation::Broadcast, n), [2, n, n]);
    assert_eq!(most(Operation::AllGather, piece), [2, n, others]);
}

/// An `all_reduce` of shared buffers takes two steps however long it is, and goes by segments if any is private.
pub fn shared_buffers_are_reduced_in_one_pass(comm: &Communicator) {
    let (p, n) = (comm.size(), comm.size() * (3 << 20));
    let [mut send, mut recv] = [(); 2].map(|()| comm.alloc::<u32>(n / 4 + 1).unwrap());
    let mut private = vec![0; recv.len()];
    let mut cost = |recv: &mut [u32]| {
        let before = comm.traffic();
        Case::new(Operation::AllReduce, n / 4).verify(comm, &mut Arena(&mut send, recv));
        (comm.traffic().steps - before.steps, (comm.traffic().received - before.received) as usize)
    };
    let bytes = 2 * (n - n / p) + (p - 1);
    assert_eq!(cost(&mut recv), (2, bytes));
    let (steps, received) = cost(if comm.rank() == 1 { &mut private } else { &mut recv });
    assert!(steps > 2 && received == bytes);
}

/// The bytes that this host's network interface has sent.
fn bytes_on_link() -> usize {
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    let counters = table.lines().find_map(|line| line.trim().strip_prefix("link0:")).unwrap();
    counters.split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// On two hosts of two ranks, the kernel's own count shows that data crosses once per host.
pub fn each_link_is_crossed_once(comm: &Communicator) {
    const BYTES: usize = 6 << 20;
    assert_eq!((comm.hosts(), comm.size()), (2, 4));
    let from_root = if comm.host_of(comm.rank()) == comm.host_of(1) { BYTES } else { 0 };
    for (operation, len, expected) in [
        (Operation::AllReduce, BYTES, BYTES),
        (Operation::Broadcast, BYTES, from_root),
        (Operation::Reduce, BYTES, BYTES - from_root),
        (Operation::AllGather, BYTES / 4, BYTES / 2),
        (Operation::ReduceScatter, BYTES / 4, BYTES / 2),
        (Operation::AllToAll, BYTES / 4, BYTES),
    ] {
        let before = bytes_on_link();
        comm.barrier().unwrap();
        let counted = traffic_of(comm, Case { root: 1, ..Case::new(operation, len / size_of::<u32>()) })[3];
        comm.barrier().unwrap();
        let on_link = bytes_on_link() - before;
        assert!((expected..expected + BYTES / 10).contains(&on_link), "{operation}: {on_link} bytes, not {expected}");
        assert_eq!(comm.split_by_host().unwrap().all_reduce_one(counted, Op::Sum).unwrap(), expected, "{operation}");
    }
}

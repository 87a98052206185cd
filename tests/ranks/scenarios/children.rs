//! Ranks that have children.

use std::panic::{AssertUnwindSafe, catch_unwind};

use allhands::{Communicator, Departure, Error, Op};

use super::faults::survive;
use crate::job::say;

/// Runs `work` in a forked child, which exits with 0 unless that panics. The parent's copy of `work` is forgotten.
fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child never returns, and the C library's allocator works after a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        std::mem::forget(work);
        assert!(child > 0);
        child
    }
}

/// The last rank ends without a word. If `how` is "forks", it leaves a child behind.
pub fn outlive_their_rank(comm: Communicator, how: &str) {
    let last = comm.size() - 1;
    let linger = || {
        // SAFETY: the child prints nothing. mpirun would wait for these to close.
        (0..3).for_each(|standard| _ = unsafe { libc::close(standard) });
        std::thread::sleep(std::time::Duration::from_secs(120));
    };
    let child = if comm.rank() == last && how == "forks" { fork(linger) } else { 0 };
    let child = comm.all_reduce_one(child, Op::Max).unwrap();
    if comm.rank() == last {
        // SAFETY: it is always sound. With this code, no launcher ends the others.
        unsafe { libc::_exit(0) }
    }
    survive(&comm, &comm.barrier().unwrap_err(), last, Departure::Died);
    if comm.rank() == 0 && child > 0 {
        crate::trials::signal(child, libc::SIGKILL);
    }
    say("survived");
}

/// Each rank's child is refused its parent's calls, and drops all that it has inherited.
pub fn leave_their_parents_alone(comm: Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let mut shared = comm.alloc::<u32>(500_000).unwrap();
    shared.fill(1);
    let request = comm.start_recv(vec![0usize], (rank + size - 1) % size, 1);
    let mut inherited = Some((comm, shared, request));
    let child = fork(|| {
        let (comm, shared, _request) = inherited.take().unwrap();
        // The parent's progress thread may have held the lock on the messages at the fork.
        let started = comm.start_send(vec![0u8], (rank + 1) % size, 0).wait().map(drop).map_err(Error::from);
        for outcome in [comm.barrier(), comm.send(&[0u8], (rank + 1) % size, 0), started, comm.shrink().map(drop)] {
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::InvalidArgument { .. }) && error.to_string().contains("fork"), "{error}");
        }
        assert!(shared.iter().all(|&value| value == 1));
    });
    let mut status = -1;
    // SAFETY: it writes only `status`.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

    let (comm, shared, request) = inherited.unwrap();
    comm.barrier().unwrap();
    comm.send(&[rank], (rank + 1) % size, 1).unwrap();
    assert_eq!(request.wait().unwrap(), [(rank + size - 1) % size]);
    // This is when a rank unmaps the allocations that all seem to have dropped.
    drop(comm.alloc::<u8>(1).unwrap());
    assert!(comm.all_reduce_vec(&shared, Op::Sum).unwrap().iter().all(|&sum| sum as usize == size));
}

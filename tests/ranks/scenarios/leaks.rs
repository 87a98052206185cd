//! What becomes of the shared buffer of a rank that is lost. The last of three ranks is that one.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use allhands::{Communicator, Error, Region, Shared};

use crate::job::{eventually, say};

const LOST: usize = 2;
const BYTES: usize = 16 << 20;

/// A buffer of sevens, and the address at which this rank maps that of the lost rank.
fn allocate(comm: &Communicator) -> (Shared<u8>, usize) {
    let mut shared = comm.alloc::<u8>(BYTES).unwrap();
    shared.fill(7);
    let address = comm.window_raw(&mut shared, |window| window.part(LOST).unwrap().addr().get()).unwrap();
    assert!(takes_memory(address));
    comm.barrier().unwrap();
    (shared, address)
}

/// Whether any page of the buffer at `address` is in memory.
fn takes_memory(address: usize) -> bool {
    let mut pages = vec![0u8; BYTES / 4096];
    // SAFETY: the list has a byte for each page, and the kernel checks the address.
    assert_eq!(unsafe { libc::mincore(std::ptr::without_provenance_mut(address), BYTES, pages.as_mut_ptr()) }, 0);
    pages.iter().any(|page| page & 1 == 1)
}

fn await_release(address: usize) {
    eventually("the lost rank's pages are free", Duration::from_secs(30), || !takes_memory(address));
}

/// The length of this process's longest mapping of shared memory.
fn longest_shared_mapping() -> usize {
    let length = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:allhands")).filter_map(length).max().unwrap()
}

fn die_if_lost(comm: &Communicator) {
    if comm.rank() == LOST {
        // SAFETY: it is always sound. With this code, no launcher ends the others.
        unsafe { libc::_exit(0) }
    }
}

#[track_caller]
fn assert_lost<T>(outcome: allhands::Result<T>) {
    let error = outcome.err().expect("the call needs the lost rank");
    assert!(matches!(error, Error::RankLost { rank: LOST, .. }), "{error}");
}

pub fn run(comm: Communicator, when: &str) {
    match when {
        "between-calls" => between_calls(&comm),
        "unnoticed" => unnoticed(&comm),
        "in-a-window" => in_a_window(&comm),
        "while-sending" => while_sending(&comm),
        _ => panics_in_a_window(&comm),
    }
    say("checked");
}

fn between_calls(comm: &Communicator) {
    let (shared, address) = allocate(comm);
    die_if_lost(comm);
    assert_lost(comm.barrier());
    let survivors = comm.shrink().unwrap();
    assert!(!takes_memory(address) && shared.iter().all(|&byte| byte == 7));
    drop(shared);
    survivors.barrier().unwrap();
    drop(survivors.alloc::<u8>(1).unwrap());
    assert!(longest_shared_mapping() < BYTES);
}

/// No call of the survivors fails, but they ask for more memory.
fn unnoticed(comm: &Communicator) {
    let others = comm.split(usize::from(comm.rank() == LOST), 0).unwrap();
    let (_shared, address) = allocate(comm);
    die_if_lost(comm);
    eventually("an allocation has freed the lost rank's pages", Duration::from_secs(30), || {
        drop(others.alloc::<u8>(1).unwrap());
        !others.all_gather_one(u8::from(takes_memory(address))).unwrap().contains(&1)
    });
}

/// What a window has lent stays as it is until the window closes.
fn in_a_window(comm: &Communicator) {
    let (other, (mut shared, address)) = (comm.duplicate().unwrap(), allocate(comm));
    let half = comm.rank() * BYTES / 2..(comm.rank() + 1) * BYTES / 2;
    let regions = Vec::from_iter((comm.rank() != LOST).then_some(Region { owner: LOST, range: half }));
    assert_lost(comm.window(&mut shared, &regions, |lent| {
        other.barrier().unwrap();
        die_if_lost(comm);
        assert_lost(other.barrier());
        other.shrink().unwrap();
        assert!(lent[0].iter().all(|&byte| byte == 7));
    }));
    await_release(address);
}

/// A message that lay in the freed pages is an error, and not zeros.
fn while_sending(comm: &Communicator) {
    let (other, (shared, address)) = (comm.duplicate().unwrap(), allocate(comm));
    if comm.rank() == LOST {
        let _request = comm.start_send(shared, 0, 0);
        die_if_lost(comm);
    }
    assert_lost(other.barrier());
    let survivors = other.shrink().unwrap();
    assert!(!takes_memory(address));
    survivors.barrier().unwrap();
    if comm.rank() == 0 {
        assert_lost(comm.recv(&mut vec![0u8; BYTES], LOST, 0));
    }
    await_release(address);
    survivors.barrier().unwrap();
}

/// All ranks keep their buffers, which are private now, so nobody needs the old pages.
fn panics_in_a_window(comm: &Communicator) {
    let (other, (mut shared, address)) = (comm.duplicate().unwrap(), allocate(comm));
    let inner = comm.duplicate().unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let inner = inner;
        inner.window_raw(&mut shared, |_| {
            other.barrier().unwrap();
            if comm.rank() == LOST {
                resume_unwind(Box::new("as planned"));
            }
        })
    }));
    outcome.into_iter().for_each(assert_lost);
    comm.barrier().unwrap();
    assert!(!takes_memory(address));
}

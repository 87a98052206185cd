//! Programs of two ranks that start and end MPI in unusual ways, or use up its tags.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allhands::mpi::{self, Threading, ffi};
use allhands::{Builder, Communicator};

use super::{DUPLICATES, REQUESTED_LEVEL, TAG_LIMIT};
use crate::job::say;

/// Enough for the tags to go round several times.
const ROUNDS: u32 = 3 * TAG_LIMIT as u32;
/// So many `u32`s are too long to ride with their notice, and short enough for MPI to send before their receive.
const EAGER: usize = 995;

pub fn run(program: &str) {
    let on_own_mpi = |body: fn(&dyn Fn() -> Communicator)| {
        let (universe, _) = mpi::initialize_with_threading(Threading::Single).unwrap();
        body(&|| Builder::new().init_on(&universe.world()).unwrap());
    };
    match program {
        "init_in_another_thread" => std::thread::spawn(|| allhands::init().unwrap().barrier().unwrap()).join().unwrap(),
        "thread_level" => thread_level(),
        "late_drop" => on_own_mpi(|init| drop_late(init())),
        "repeated_init_on" => on_own_mpi(repeated_init_on),
        "group_tags" => on_own_mpi(|init| group_tags(&init())),
        "late_sender" => on_own_mpi(|init| late_sender(&init())),
        "transfer_tags" => on_own_mpi(|init| transfer_tags(&init())),
        "too_many_communicators" => on_own_mpi(|init| too_many_communicators(&init())),
        _ => panic!("no program is called {program}"),
    }
}

fn thread_level() {
    drop(allhands::init().unwrap());
    // SAFETY: it is a constant.
    let is_multiple = REQUESTED_LEVEL.load(Relaxed) == unsafe { ffi::RSMPI_THREAD_MULTIPLE };
    say(format!("multiple: {is_multiple}, {}", mpi::environment::library_version().unwrap()));
}

/// Rank 1 says that it leaves when rank 0 no longer listens.
fn drop_late(comm: Communicator) {
    std::thread::sleep(Duration::from_millis(50) * comm.rank() as u32);
}

fn repeated_init_on(init: &dyn Fn() -> Communicator) {
    let (kept, mut kept_by_one) = (init(), None);
    for round in 0..12 {
        let comm = init();
        assert_eq!(comm.all_gather_one(round).unwrap(), [round; 2]);
        match (comm.rank(), round % 4) {
            (0, 0) => kept_by_one = Some(comm),
            _ => drop_late(comm),
        }
        // Two each for `kept`, for this round's, and for the two that rank 0 may have kept.
        assert!(DUPLICATES.lock().unwrap().len() <= 8, "round {round}");
    }
    kept.barrier().unwrap();
    drop(kept_by_one);
}

fn pass(comm: &Communicator, value: u32, len: usize) {
    let mut data = vec![0; len];
    match comm.rank() {
        0 => comm.send(&vec![value; len], 1, 0).unwrap(),
        _ => assert_eq!(comm.recv(&mut data, 0, 0).map(|()| data).unwrap(), vec![value; len]),
    }
}

/// A message waits in one communicator while many others come and go.
fn group_tags(comm: &Communicator) {
    let kept = comm.duplicate().unwrap();
    let sent = (comm.rank() == 0).then(|| kept.start_send(vec![u32::MAX], 1, 0));
    (0..ROUNDS).for_each(|round| pass(&comm.duplicate().unwrap(), round, 1));
    match sent {
        Some(sent) => drop(sent.wait().unwrap()),
        None => assert_eq!(kept.recv_vec::<u32>(0, 0).unwrap(), [u32::MAX]),
    }
}

/// As that, but the receiver has dropped the communicator.
fn late_sender(comm: &Communicator) {
    let kept = Some(comm.duplicate().unwrap()).filter(|comm| comm.rank() == 0);
    for round in 0..ROUNDS {
        let new = comm.duplicate().unwrap();
        // Waiting for it would end in an error.
        std::mem::forget(kept.as_ref().map(|kept| kept.start_send(vec![u32::MAX], 1, 0)));
        pass(&new, round, 1);
    }
    std::mem::forget(kept);
}

/// A long message has left its sender, but its receiver looks only after many more in another communicator.
fn transfer_tags(comm: &Communicator) {
    let other = comm.duplicate().unwrap();
    let received = (comm.rank() == 1).then(|| comm.start_recv(vec![0u32; EAGER], 0, 0));
    other.barrier().unwrap();
    let mut sent = (comm.rank() == 0).then(|| comm.start_send(vec![u32::MAX; EAGER], 1, 0));
    for round in 0..ROUNDS {
        pass(&other, round, EAGER);
        let _only_moves_it_on = sent.as_mut().map(|sent| sent.is_finished());
    }
    sent.into_iter().for_each(|sent| drop(sent.wait().unwrap()));
    received.into_iter().for_each(|received| assert_eq!(received.wait().unwrap(), [u32::MAX; EAGER]));
}

fn too_many_communicators(comm: &Communicator) {
    say((0..ROUNDS).map(|_| comm.duplicate()).collect::<Result<Vec<_>, _>>().unwrap_err());
}

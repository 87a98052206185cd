//! Waits that cannot end, and long waits that only look like them. They take four ranks.

use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use allhands::grid::{Corners, Grid, Halo, Sharding, Split};
use allhands::{Communicator, Departure, Error, Op, Result};

use crate::job::say;

/// Several times as long as it takes to find a deadlock.
const LONG: Duration = Duration::from_secs(2);

fn send(comm: &Communicator, to: usize, tag: u32) -> Result<()> {
    comm.send(&[0u8], to, tag)
}

fn recv(comm: &Communicator, from: usize, tag: u32) -> Result<()> {
    comm.recv(&mut [0u8], from, tag)
}

/// Runs `calls` on two new communicators. The `involved` ranks must get the error of a deadlock, with all the `words`.
/// Each rank drops the communicators at once, and the others, which wait for them on the world, must come through.
fn deadlocks(
    world: &Communicator,
    involved: &[usize],
    words: &[&str],
    calls: impl FnOnce(&Communicator, &Communicator) -> Result<()>,
) {
    let (first, second) = (world.duplicate().unwrap(), world.duplicate().unwrap());
    let start = Instant::now();
    let outcome = calls(&first, &second);
    drop((first, second));
    if involved.contains(&world.rank()) {
        let error = outcome.unwrap_err();
        say(format!("after {:.1?}: {error}", start.elapsed()));
        assert!(matches!(&error, Error::Timeout { missing, .. } if missing.is_empty()), "{error}");
        let place = format!("on the communicator made at {}:", file!());
        assert!([": deadlock: ", &place].iter().chain(words).all(|word| error.to_string().contains(word)), "{error}");
    } else {
        outcome.unwrap();
    }
    world.barrier().unwrap();
}

/// Deadlocks of every kind, one after the other.
pub fn certain(world: Communicator, _: &str) {
    let (rank, all) = (world.rank(), &[0, 1, 2, 3]);
    let ring = ["world ranks 0 → 1 → 2 → 3 → 0", "sending to world rank 2 with tag 0", "`send_recv`"];
    deadlocks(&world, all, &ring, |comm, _| send(comm, (rank + 1) % 4, 0));
    deadlocks(&world, all, &["0 → 3 → 2 → 1 → 0"], |comm, _| comm.recv_vec::<u8>((rank + 3) % 4, 0).map(drop));
    deadlocks(&world, &[2], &["world rank 2 waits for itself", "`start_send`"], |comm, _| match rank {
        2 => comm.send(&vec![0u8; 1 << 20], 2, 0),
        _ => Ok(()),
    });
    deadlocks(&world, all, &["0 → 3 → 0", "is in recv #1", "is in barrier #1", "same side"], |comm, _| match rank {
        0 => recv(comm, 3, 0),
        _ => comm.barrier(),
    });
    deadlocks(&world, all, &["is in barrier #1", "same order"], |first, second| match rank {
        0 | 1 => first.barrier().and_then(|()| second.barrier()),
        _ => second.barrier().and_then(|()| first.barrier()),
    });
    deadlocks(
        &world,
        &[0, 1, 2],
        &["any rank with tag 0 (world rank 3 has left)", "`recv_any`"],
        |comm, _| match rank {
            0 => comm.recv_any::<u8>(0).map(drop),
            3 => Ok(()),
            _ => recv(comm, 0, 1),
        },
    );
    deadlocks(&world, &[1, 3], &["world rank 3 has a pending send with tag 7", "same tag"], |comm, _| match rank {
        1 => recv(comm, 3, 8),
        3 => send(comm, 1, 7),
        _ => Ok(()),
    });
    deadlocks(&world, all, &["is in exchange", "is in barrier"], |comm, _| {
        let sharding = Sharding::new(&Grid::balanced(comm, &[true])?, &[8], &[Split::over([0]).halo(1, 1)])?;
        let halo = Halo::<u8>::new(&sharding, Corners::With)?;
        if rank == 0 { halo.update(&mut [0u8; 4]) } else { comm.barrier() }
    });
    // No rank is in all the communicators of this cycle.
    deadlocks(&world, all, &["0 → 1 → 2 → 3 → 0", "same order"], |comm, _| {
        let pairs = [comm.split(rank / 2, 0)?, comm.split(rank.div_ceil(2) % 2, 0)?];
        pairs[rank % 2].barrier()
    });
    with_threads_that_cannot_help(&world);
    say("all were found");
}

/// The library's helpers, a thread that sleeps until it is given work, and one that waits for the stalled one's end.
fn with_threads_that_cannot_help(world: &Communicator) {
    let (rank, all) = (world.rank(), &[0, 1, 2, 3]);
    deadlocks(world, all, &["0 → 1 → 2 → 3 → 0"], |comm, _| {
        comm.start_send(vec![0u8], (rank + 1) % 4, 0).wait().map(drop).map_err(Error::from)
    });
    deadlocks(world, all, &["same order"], |first, second| {
        let comm = if rank < 2 { first } else { second };
        let [request, _behind_it] = [(); 2].map(|()| comm.start_barrier());
        request.wait().map_err(Error::from)
    });
    deadlocks(world, all, &["0 → 1 → 2 → 3 → 0"], |comm, _| {
        std::thread::scope(|scope| {
            let (_open, work) = mpsc::channel::<()>();
            scope.spawn(move || work.recv());
            scope.spawn(|| send(comm, (rank + 1) % 4, 0)).join().unwrap()
        })
    });
}

/// Correct calls in which ranks wait for long, and some of them in a cycle. A real deadlock follows them.
pub fn slow(comm: Communicator, _: &str) {
    let (rank, other) = (comm.rank(), comm.duplicate().unwrap());
    // Threads that are given no name inherit this one, as they do that of a program.
    // SAFETY: the name is a C string.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_NAME, c"allhands-demo".as_ptr()) }, 0);
    // A chain that ends at a slow rank, with a receive from any rank in it.
    match rank {
        0 => comm.recv_any::<u8>(0).and_then(|_| send(&comm, 1, 0)),
        1 => recv(&comm, 0, 0),
        2 => Ok(()),
        _ => (sleep(LONG), send(&comm, 0, 0)).1,
    }
    .unwrap();
    comm.barrier().unwrap();
    // Rank 0 is held up in its closure, when the others are through and wait for it.
    let once = std::sync::Once::new();
    let dawdle = |a: u8, _: u8| (once.call_once(|| sleep(if rank == 0 { LONG } else { Duration::ZERO })), a).1;
    comm.all_reduce_one(0, dawdle).and_then(|_| other.barrier()).unwrap();
    // A ring of receives, which a thread that has never made a call breaks. It sleeps, or a sleeper wakes it.
    for is_woken in [false, true] {
        std::thread::scope(|scope| {
            let ((wake, woken), comm) = (mpsc::channel::<()>(), &comm);
            if rank == 3 {
                scope.spawn(move || (sleep(if is_woken { LONG } else { Duration::ZERO }), drop(wake)));
                scope.spawn(move || {
                    let _closed = woken.recv();
                    sleep(if is_woken { Duration::ZERO } else { LONG });
                    send(comm, 0, 0).unwrap();
                });
            }
            recv(comm, (rank + 3) % 4, 0).unwrap();
            (rank < 3).then(|| send(comm, rank + 1, 0).unwrap());
        });
    }
    // Rank 0 waits for a job of its own, in which one rank is slow.
    if rank == 0 {
        let request = comm.start_barrier();
        allhands::Builder::new()
            .transport(allhands::Transport::Shm)
            .spawn(2, |inner| (sleep(LONG * inner.rank() as u32), inner.barrier().unwrap()))
            .unwrap();
        other.barrier().and(request.wait().map_err(Error::from)).unwrap();
    } else {
        other.barrier().and_then(|()| comm.barrier()).unwrap();
    }
    // Only a helper of rank 0 waits, for longer than it takes to report a likely deadlock.
    if rank == 0 {
        let request = comm.start_barrier();
        sleep(3 * LONG);
        other.barrier().and(request.wait().map_err(Error::from)).unwrap();
    } else {
        other.barrier().and_then(|()| comm.barrier()).unwrap();
    }
    // None of this passed only because the detector was off, or has left it unable to find a real deadlock.
    deadlocks(&comm, &[0, 1, 2, 3], &["0 → 1 → 2 → 3 → 0"], |comm, _| send(comm, (rank + 1) % 4, 0));
    say("only the last was found");
}

/// A ring of receives, which a rank of a job that one of rank 3's threads has spawned breaks after a while.
pub fn lent_to_an_inner_job(comm: Communicator, _: &str) {
    let rank = comm.rank();
    std::thread::scope(|scope| {
        if rank == 3 {
            let builder = allhands::Builder::new().transport(allhands::Transport::Shm);
            let comm = &comm;
            scope.spawn(move || builder.spawn(1, |_| (sleep(LONG), send(comm, 0, 0).unwrap())).unwrap());
        }
        recv(&comm, (rank + 3) % 4, 0).unwrap();
        (rank < 3).then(|| send(&comm, rank + 1, 0).unwrap());
    });
}

/// Rank 0 spawns a job whose two ranks wait for each other, until a thread of one has heard from a slow outer rank.
pub fn waiting_for_an_outer_job(world: Communicator, _: &str) {
    let inner = |comm: Communicator| {
        std::thread::scope(|scope| {
            if comm.rank() == 0 {
                scope.spawn(|| recv(&world, 1, 0).and_then(|()| send(&comm, 1, 0)).unwrap());
            }
            recv(&comm, 1 - comm.rank(), 0).unwrap();
            (comm.rank() == 1).then(|| send(&comm, 0, 0).unwrap());
        })
    };
    match world.rank() {
        0 => drop(allhands::Builder::new().transport(allhands::Transport::Shm).spawn(2, inner).unwrap()),
        1 => (sleep(LONG), send(&world, 0, 0).unwrap()).1,
        _ => {}
    }
}

/// A ring of sends, which another thread of rank 0 breaks once the trial has seen the report and made `file`.
pub fn likely(comm: Communicator, file: &str) {
    let rank = comm.rank();
    std::thread::scope(|scope| {
        if rank == 0 {
            scope.spawn(|| {
                while !std::path::Path::new(file).exists() {
                    sleep(Duration::from_millis(20));
                }
                recv(&comm, 3, 0).unwrap();
            });
        }
        send(&comm, (rank + 1) % 4, 0).unwrap();
        (rank > 0).then(|| recv(&comm, rank - 1, 0).unwrap());
    });
}

/// World rank 3 dies while all work in rows and columns. The others shrink the world after their first error.
pub fn shrink_among_rows(world: Communicator, how: &str) {
    let rank = world.rank();
    let (row, column) = (world.split(rank / 2, 0).unwrap(), world.split(rank % 2, 0).unwrap());
    let spared = world.split(usize::from(rank == 3), 0).unwrap();
    world.barrier().unwrap();
    match (rank, how) {
        (3, "exit") => std::process::exit(3),
        (3, _) => return std::mem::forget((world, row, column, spared)),
        _ => {}
    }
    let error = row.barrier().and_then(|()| column.barrier()).unwrap_err();
    let Error::RankLost { rank: lost, how, .. } = error else { panic!("{error}") };
    let (expected, words) = match rank {
        0 => (Departure::Shrinking, "rank 1 (world rank 2, host "),
        _ => (Departure::Died, "rank 1 (world rank 3, host "),
    };
    assert_eq!((lost, how), (1, expected), "{error}");
    let words = [words, "world rank 3", &format!("of the communicator made at {}:", file!())];
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    assert_eq!(world.shrink().unwrap().all_reduce_one(rank, Op::Sum).unwrap(), 3);
    // A communicator on which nobody was in the way works on.
    spared.barrier().unwrap();
    say(format!("shrunk after {error}"));
}

/// Two ranks shrink different communicators, and later all shrink one that a deadlock has ended.
pub fn shrink_after_deadlocks(world: Communicator, _: &str) {
    let rank = world.rank();
    let twins = [(); 2].map(|()| world.split(rank / 2, 0).unwrap());
    let error = twins[rank % 2].shrink().err();
    drop(twins);
    assert!(error.as_ref().is_none_or(|error| error.to_string().contains(": deadlock: ")), "{error:?}");
    assert!(world.all_reduce_one(usize::from(error.is_some()), Op::Sum).unwrap() >= 2);

    assert!(matches!(send(&world, (rank + 1) % 4, 0), Err(Error::Timeout { .. })));
    sleep(if rank == 0 { LONG } else { Duration::ZERO });
    assert_eq!(world.shrink().unwrap().all_reduce_one(1, Op::Sum).unwrap(), 4);
}

/// On a communicator whose ranks are those of the world in reverse, errors give both numbers and blame the right ranks.
pub fn blame(world: Communicator, _: &str) {
    let reversed = || world.split(0, 3 - world.rank()).unwrap();
    let says = |error: Error, words: &str| assert!(error.to_string().contains(words), "{error}");
    let (comm, rank) = (reversed(), 3 - world.rank());
    says(comm.all_reduce_vec(&vec![0u8; 1 + usize::from(rank == 0)], Op::Sum).unwrap_err(), "rank 0 (world rank 3, ");
    if rank == 0 {
        says(comm.recv_any::<u8>(0).unwrap_err(), "all others have left the communicator made at");
    }
    drop(comm);

    // Rank 1 has sent with another tag and stays away, rank 2 has left, and rank 3, which stays away too, is not waited for.
    let comm = (rank != 2).then_some(reversed());
    match (rank, &comm) {
        (0, Some(comm)) => {
            let error = recv(comm, 1, 8).unwrap_err();
            assert!(matches!(&error, Error::Timeout { missing, .. } if *missing == [1]), "{error}");
            says(error, "receiving from world rank 2 with tag 8 (world rank 2 has a pending send with tag 7)");
            say("the right ranks were blamed");
        }
        (_, Some(comm)) => {
            let mut request = comm.start_send(vec![0u8], 0, 7);
            while !request.is_finished() {
                sleep(Duration::from_millis(20));
            }
        }
        _ => {}
    }
}

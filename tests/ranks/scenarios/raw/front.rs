//! What a front gives the library besides its calls: call sites, a wait hook and a rendezvous.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use allhands::raw::{ForeignSite, Rendezvous, with_call_site};
use allhands::{Builder, Communicator, Error, Message, Op, Result};

use crate::job::{eventually, say};

const PATIENCE: Duration = Duration::from_secs(120);

/// A line of a file whose name has to be escaped in JSON. Describing line 0 panics.
fn line(number: usize) -> ForeignSite {
    ForeignSite {
        token: number,
        describe: |number| format!(r#"my "app"\solver.py:{}"#, Some(number).filter(|&n| n > 0).unwrap()),
    }
}

/// Errors of every kind on two ranks name the foreign lines 10 to 41, and never a Rust file.
pub fn sites(world: Communicator, _: &str) {
    let rank = world.rank();
    let names = |outcome: Result<()>, lines: &[usize]| {
        let text = outcome.unwrap_err().to_string();
        assert!(
            lines.iter().all(|line| text.contains(&format!("solver.py:{line}"))) && !text.contains(".rs"),
            "{text}"
        );
    };
    let crossed = |comm: &Communicator| if comm.rank() == 0 { comm.barrier() } else { comm.broadcast(&mut [0], 0) };
    names(with_call_site(line(10 + rank), || crossed(&world)), &[10, 11]);

    // A call keeps the site at which it was started, whichever thread runs it.
    let mut started = with_call_site(line(20 + rank), || world.start((), move |comm, ()| crossed(comm)));
    eventually("the helper thread has run it", PATIENCE, || started.is_finished());
    names(started.wait().map_err(Into::into), &[20, 21]);
    let start = || if rank == 0 { world.start_send(vec![0u8; 2], 1, 0) } else { world.start_recv(vec![0; 3], 0, 0) };
    names(with_call_site(line(30), start).wait().map(drop).map_err(Into::into), &[30]);

    let comm = with_call_site(line(39), || world.duplicate()).unwrap();
    names(with_call_site(line(40 + rank), || comm.recv(&mut [0u8], 1 - rank, 0)), &[39, 40, 41]);

    let unknown = with_call_site(line(0), || crossed(&world)).unwrap_err().to_string();
    let in_rust = crossed(&world).unwrap_err().to_string();
    assert!(unknown.contains("at an unknown site") && in_rust.contains(file!()), "{unknown}\n{in_rust}");
}

/// A builder whose hook does `interrupt` on its third call on the thread of rank 0, and never again.
fn interrupted_once(interrupt: impl Fn() -> Result<(), String> + Send + Sync + 'static) -> Builder {
    let calls = AtomicUsize::new(0);
    let is_due = move || IS_WATCHED.get() && calls.fetch_add(1, Ordering::Relaxed) == 2;
    Builder::new()
        .timeout(PATIENCE)
        .wait_hook(Duration::from_millis(1), move || if is_due() { interrupt() } else { Ok(()) })
}

thread_local! {
    static IS_WATCHED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

fn is_interruption(outcome: Result<()>, reason: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::System { .. }) && error.to_string().ends_with(reason), "{error}");
}

/// Ranks 0 and 1 wait in each kind of call for rank 2, which makes no call until both have been interrupted.
pub fn a_hook_ends_every_kind_of_wait() {
    let waits: [fn(&Communicator) -> Result<()>; 6] = [
        |comm| comm.all_reduce_in_place(&mut vec![0u8; 1 << 20], Op::Sum),
        |comm| comm.send(&vec![0u8; 1 << 20], 2, 0),
        |comm| comm.recv_any::<u8>(0).map(drop),
        |comm| Ok(comm.start_recv(vec![0u8], 2, 0).wait().map(drop)?),
        |comm| Ok(comm.start_barrier().wait()?),
        |comm| {
            let (has_begun, begun) = mpsc::channel();
            let on_helper_thread = comm.start((), move |comm, ()| (has_begun.send(()).unwrap(), comm.barrier()).1);
            begun.recv_timeout(PATIENCE).unwrap();
            Ok(on_helper_thread.wait()?)
        },
    ];
    for (wait, panics) in waits.into_iter().flat_map(|wait| [(wait, false), (wait, true)]) {
        let builder =
            interrupted_once(
                move || if panics { std::panic::resume_unwind(Box::new(())) } else { Err("Ctrl-C".into()) },
            );
        let (reason, ended) = (if panics { "its hook panicked" } else { "interrupted: Ctrl-C" }, AtomicUsize::new(0));
        let have_started = Barrier::new(3);
        let rank = |comm: Communicator| {
            have_started.wait();
            if comm.rank() == 2 {
                eventually("the others have been interrupted", PATIENCE, || ended.load(Ordering::Relaxed) == 2);
                return is_interruption(comm.barrier(), reason);
            }
            IS_WATCHED.set(comm.rank() == 0);
            let outcome = wait(&comm);
            ended.fetch_add(1, Ordering::Relaxed);
            is_interruption(outcome, reason);
            assert!(matches!(comm.barrier(), Err(Error::Poisoned { .. })));
        };
        builder.spawn(3, rank).unwrap();
    }
}

/// One of two messages arrives while the hook runs. The hook fails only once, as Python's check for signals does.
pub fn progress_does_not_swallow_an_interruption() {
    let stage = Arc::new(AtomicUsize::new(0));
    let reach = |stage: &AtomicUsize, goal| {
        eventually("the other rank has moved", PATIENCE / 4, || stage.load(Ordering::SeqCst) >= goal)
    };
    let in_hook = stage.clone();
    let builder = interrupted_once(move || {
        in_hook.store(1, Ordering::SeqCst);
        reach(&in_hook, 2);
        Err("Ctrl-C".into())
    });
    let have_started = Barrier::new(2);
    let rank = |comm: Communicator| {
        have_started.wait();
        if comm.rank() == 1 {
            reach(&stage, 1);
            let _first = comm.start_send(vec![0u8], 0, 1);
            stage.store(2, Ordering::SeqCst);
            return reach(&stage, 3);
        }
        IS_WATCHED.set(true);
        let outcome = comm.exchange(&mut [Message::recv(&mut [0u8], 1, 1), Message::recv(&mut [0u8], 1, 2)]);
        stage.store(3, Ordering::SeqCst);
        is_interruption(outcome, "Ctrl-C");
    };
    builder.spawn(2, rank).unwrap();
}

/// Rank 0 is interrupted in `init`, which no other rank calls.
pub fn a_hook_ends_init() {
    IS_WATCHED.set(true);
    match std::env::var("ALLHANDS_RANK").unwrap().as_str() {
        "0" => say(interrupted_once(|| Err("Ctrl-C".into())).init().unwrap_err()),
        _ => std::thread::sleep(PATIENCE),
    }
}

/// A rendezvous through a communicator, which passes all that it has gathered through a function.
struct Through<'a>(&'a Communicator, fn(Vec<u8>) -> std::io::Result<Vec<u8>>);

impl Rendezvous for Through<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, own: &[u8]) -> std::io::Result<Vec<u8>> {
        self.1(self.0.all_gather_vec(own).map_err(std::io::Error::other)?)
    }
}

/// Starts a second job of the same ranks in reverse order, and says how that went.
pub fn rendezvous(world: Communicator, _: &str) {
    let reversed = world.split(0, world.size() - world.rank()).unwrap();
    let refusal = |builder: Builder, change| builder.init_with(&Through(&reversed, change)).unwrap_err().to_string();
    assert!(refusal(Builder::new(), |_| Err(std::io::Error::other("no store"))).ends_with("failed: no store"));
    assert!(refusal(Builder::new(), |all| Ok(all[1..].into())).contains("the rendezvous gave rank"));
    let comm = match interrupted_once(|| Err("Ctrl-C".into())).init_with(&Through(&reversed, Ok)) {
        Ok(comm) => comm,
        Err(error) => return say(error),
    };
    let forced = refusal(Builder::new().transport(allhands::Transport::Custom), Ok);
    assert!(forced.contains("not started by `Builder::init_over`"), "{forced}");
    assert!(comm.all_gather_one(world.rank()).unwrap().into_iter().eq((0..world.size()).rev()));
    super::collectives::in_host_memory(&comm, &[5000], 0);
    // The others wait for long enough to ask whether rank 0 is alive.
    std::thread::sleep(Duration::from_millis(if comm.rank() == 0 { 200 } else { 0 }));
    comm.barrier().unwrap();

    // The hook of rank 0 ends the wait of all that are waiting for the last rank.
    world.barrier().unwrap();
    IS_WATCHED.set(comm.rank() == 0);
    if comm.rank() + 1 < comm.size() {
        is_interruption(comm.barrier(), "Ctrl-C");
    }
    world.barrier().unwrap();
    say("the ranks met");
}

//! Grids, adjoints and exact sums, and their examples.
//!
//! Ranks are threads and then processes. If a launcher starts this program with `--test-threads=1 --skip launchers`,
//! the same tests run on its ranks and its transport instead.

mod adjoints;
mod exact;
mod grids;
mod half_floats;
mod halos;
#[cfg(target_os = "linux")]
mod launchers;
mod ndarray_views;
mod tape;

use std::sync::LazyLock;
use std::time::Duration;

use allhands::testing::Ranks;
use allhands::{Builder, Communicator, Error, Result};

/// Spawns thread ranks with a deadline, whatever transport the environment asks for.
fn threads() -> Builder {
    Builder::new().transport(None).timeout(Duration::from_secs(60))
}

/// Runs `test` on 1 to 5 threads and on 3 processes, or on the ranks of the launcher.
fn on_ranks(test: impl Fn(&Communicator) -> Result<()> + Clone + Send + Sync + 'static) {
    on_at_least(1, test);
}

fn on_at_least(ranks: usize, test: impl Fn(&Communicator) -> Result<()> + Clone + Send + Sync + 'static) {
    if allhands::launched() {
        static WORLD: LazyLock<Communicator> = LazyLock::new(|| allhands::init().unwrap());
        assert!(WORLD.size() >= ranks, "this test needs {ranks} ranks");
        return test(&WORLD).unwrap();
    }
    let run = |ranks: Ranks, settings| {
        let test = test.clone();
        ranks.settings(settings).deadline(Duration::from_secs(200)).run(move |comm| Ok(test(comm)?))
    };
    (ranks..=5).for_each(|ranks| run(Ranks::threads(ranks), threads()));
    #[cfg(target_os = "linux")]
    for transport in [None, Some(allhands::Transport::Shm)] {
        run(Ranks::processes(3), threads().transport(transport));
    }
}

/// Asserts a recoverable error that names the caller's file and has `words` in it.
#[track_caller]
fn assert_refused<T>(outcome: Result<T>, words: &str) -> Error {
    let Err(error) = outcome else { panic!("expected an error with `{words}`") };
    let (message, file) = (error.to_string(), std::panic::Location::caller().file());
    assert!(
        error.is_recoverable() && message.contains(words) && message.contains(&format!(" at {file}:")),
        "{message}"
    );
    error
}

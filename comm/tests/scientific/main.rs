//! Grids, adjoints and exact sums, and their examples.
//!
//! Ranks are threads, unless a launcher starts this program with `--test-threads=1 --skip processes`: then the same
//! tests run on its ranks and its transport.

mod adjoints;
mod exact;
mod grids;
mod halos;
#[cfg(target_os = "linux")]
mod processes;
mod tape;
mod views;

use std::sync::LazyLock;
use std::time::Duration;

use allhands::{Builder, Communicator, Error, Result};

/// Spawns thread ranks with a deadline, whatever transport the environment asks for.
fn threads() -> Builder {
    Builder::new().transport(None).timeout(Duration::from_secs(60))
}

/// Runs `test` on 1 to 5 ranks, or on those of the launcher.
fn on_ranks(test: impl Fn(&Communicator) -> Result<()> + Sync) {
    on_at_least(1, test);
}

fn on_at_least(ranks: usize, test: impl Fn(&Communicator) -> Result<()> + Sync) {
    if allhands::launched() {
        static WORLD: LazyLock<Communicator> = LazyLock::new(|| allhands::init().unwrap());
        assert!(WORLD.size() >= ranks, "this test needs {ranks} ranks");
        return test(&WORLD).unwrap();
    }
    for ranks in ranks..=5 {
        threads().spawn(ranks, |comm| test(&comm).unwrap()).unwrap();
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

//! The trials, by subject.

mod conformance;
mod containers;
mod deadlocks;
mod faults;
#[cfg(feature = "nccl")]
mod gpu;
mod grids;
#[cfg(feature = "mpi")]
mod mpi;
mod raw;
mod resources;
mod settings;
mod sockets;

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub use faults::signal;
use libtest_mimic::Trial;

pub fn all() -> Vec<Trial> {
    let subjects = [
        conformance::trials(),
        faults::trials(),
        deadlocks::trials(),
        grids::trials(),
        containers::trials(),
        resources::trials(),
        settings::trials(),
        raw::trials(),
        sockets::trials(),
        #[cfg(feature = "nccl")]
        gpu::trials(),
        #[cfg(feature = "mpi")]
        mpi::trials(),
    ];
    subjects.into_iter().flatten().collect()
}

/// A trial that fails by panicking, or by not ending.
fn trial(name: impl Into<String>, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        let (alive, ended) = mpsc::channel::<()>();
        let thread = std::thread::spawn(move || {
            let _alive = alive;
            body();
        });
        if ended.recv_timeout(Duration::from_secs(400)) == Err(RecvTimeoutError::Timeout) {
            return Err("it hangs".into());
        }
        thread.join().map_err(|panic| resume_unwind(panic))
    })
}

//! The aids to finding faults in a job: timelines, counters, the doctor and the test kit.
#![cfg(target_os = "linux")]

mod deadlocks;
#[cfg(feature = "cli")]
mod doctor;
mod test_kit;
mod timelines;

/// A command that runs what follows under Open MPI, on hosts with so many `slots`.
#[cfg(feature = "mpi")]
fn on_hosts(slots: &str) -> assert_cmd::Command {
    let mut command = assert_cmd::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rigs/hosts.sh"));
    command.arg(slots).timeout(std::time::Duration::from_secs(120));
    command
}

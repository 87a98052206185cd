//! What the launcher hands down to a rank.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::FdFlags;
use rustix::process::{PTracer, getppid, set_ptracer};

use super::Sockets;

const RANK: &str = "ALLHANDS_RANK";
const SIZE: &str = "ALLHANDS_SIZE";
pub(super) const LAUNCHER: &str = "ALLHANDS_LAUNCHER_PID";
/// `descriptor:inode` for the *lifeline* to the launcher, the rank's inbox, and the writing ends of all inboxes.
const DESCRIPTORS: &str = "ALLHANDS_DESCRIPTORS";

/// Describes `files` to the rank that `command` starts. They are in the order of [`DESCRIPTORS`].
pub(super) fn hand_down(command: &mut Command, rank: usize, files: &[&OwnedFd]) -> io::Result<()> {
    let describe = |file: &&OwnedFd| Ok(format!("{}:{}", file.as_raw_fd(), rustix::fs::fstat(file)?.st_ino));
    let descriptors = files.iter().map(describe).collect::<io::Result<Vec<_>>>()?;
    command.env(RANK, rank.to_string()).env(SIZE, (files.len() - 2).to_string());
    command.env(LAUNCHER, std::process::id().to_string()).env(DESCRIPTORS, descriptors.join(","));
    Ok(())
}

/// Whether this process was started by [`Launch`](super::Launch).
pub fn is_launched() -> bool {
    std::env::var_os(DESCRIPTORS).is_some()
}

/// Takes over what the launcher handed down, and ends this process if the launcher ever dies.
pub fn inherited() -> Result<Sockets, String> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Err("this process has already joined its job; use `duplicate` for a second communicator".into());
    }
    let variable = |name| std::env::var(name).unwrap_or_default();
    let files: Option<Vec<OwnedFd>> = variable(DESCRIPTORS).split(',').map(adopt).collect();
    let mut files = files.unwrap_or_default().into_iter();
    let (Some(lifeline), Some(inbox), Ok(rank)) = (files.next(), files.next(), variable(RANK).parse::<usize>()) else {
        return Err(format!(
            "the descriptors that `allhands run` handed down are closed: a wrapper such as sudo closed them, or this \
             process is the child of a rank (unset {DESCRIPTORS} to run it alone)"
        ));
    };
    if rank >= files.len() {
        return Err(format!("{RANK} is {rank}, but the job has {} ranks", files.len()));
    }
    // Under Yama this admits the launcher's descendants, that is the job, and nobody else. Without Yama it fails.
    if let Some(parent) = getppid().filter(|parent| parent.as_raw_pid().to_string() == variable(LAUNCHER)) {
        let _best_effort = set_ptracer(PTracer::ProcessID(parent));
    }
    let launcher = lifeline.try_clone().ok();
    let watcher = std::thread::Builder::new().name("allhands/lifeline".into()).stack_size(64 << 10).spawn(|| {
        let _hung_up = std::fs::File::from(lifeline).read_to_end(&mut Vec::new());
        // SAFETY: `_exit` is always sound, and runs no handlers that could hang.
        unsafe { libc::_exit(1) }
    });
    watcher.map_err(|error| format!("starting a thread: {}", crate::explain(&error)))?;
    Ok(Sockets { rank, inbox, launcher, job_ranks: (0..files.len()).collect(), peers: files.collect() })
}

/// Takes a descriptor if it still is what the launcher handed down.
fn adopt(entry: &str) -> Option<OwnedFd> {
    let (number, inode) = entry.split_once(':')?;
    let number: RawFd = number.parse().ok().filter(|number| *number >= 0)?;
    // SAFETY: if the number is not open, `fstat` fails and nothing else is done with it.
    let file = unsafe { BorrowedFd::borrow_raw(number) };
    (rustix::fs::fstat(file).ok()?.st_ino.to_string() == inode).then_some(())?;
    rustix::io::fcntl_setfd(file, FdFlags::CLOEXEC).ok()?;
    // SAFETY: the inode shows that the launcher opened it for us, and `inherited` takes it only once.
    Some(unsafe { OwnedFd::from_raw_fd(number) })
}

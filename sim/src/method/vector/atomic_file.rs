//! A file that all ranks write to, and that replaces its destination only once it is complete.
//!
//! Where it can, the file has no name until then, so the system removes it however the run ends. Other hosts cannot
//! open such a file, and some file systems cannot make one. It then has a hidden name beside the destination.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use allhands::raw::transports::lock;
use allhands::{Communicator, Op};
use rustix::fs::{AtFlags, CWD};

use crate::Error;
use crate::agree::all_succeed;

/// The flag that makes a file without a name, which only Linux has.
const O_TMPFILE: Option<i32> = cfg_select! {
    target_os = "linux" => Some(rustix::fs::OFlags::TMPFILE.bits() as i32),
    _ => None,
};

pub(super) struct AtomicFile {
    /// The destination.
    pub path: PathBuf,
    pub file: File,
    /// Whether this is rank 0, which makes the file and puts it in place.
    pub is_owner: bool,
    hidden: HiddenName,
    is_named: bool,
}

impl AtomicFile {
    /// It is collective. Rank 0 calls `initialise` on the new file.
    pub fn create(
        comm: &Communicator,
        path: &Path,
        initialise: impl Fn(&File) -> io::Result<()>,
    ) -> Result<Self, Error> {
        // A link is followed, so that the file it names is the one replaced.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let (is_owner, failed) = (comm.rank() == 0, |cause| Error::state_file(&path, cause));
        let options = all_succeed(comm, is_owner.then(|| options(&path)).transpose().map_err(failed))?;
        // Every rank must be able to remove the file, as a launcher may kill the others as soon as one has ended.
        let token = comm.all_gather_one(RandomState::new().hash_one(()))?[0];
        let hidden = HiddenName::new(path.with_file_name(format!(".allhands-{token:016x}.npy")));

        let unnamed = if comm.hosts() == 1 { open_unnamed(comm, &hidden.0, options.clone())? } else { None };
        let is_named = unnamed.is_none();
        let file = match unnamed {
            Some(file) => file,
            None => {
                let create =
                    |mut options: OpenOptions| hidden.unless_abandoned(|name| options.create_new(true).open(name));
                all_succeed(comm, options.map(create).transpose().map_err(failed))?;
                let unshared = |cause| {
                    let advice = "the folder must be shared by all hosts";
                    Error::state_file(&path, format!("rank {} cannot write there ({cause}); {advice}", comm.rank()))
                };
                all_succeed(comm, File::options().write(true).open(&hidden.0).map_err(unshared))?
            }
        };
        all_succeed(comm, is_owner.then(|| initialise(&file)).transpose().map_err(failed))?;
        Ok(Self { path, file, is_owner, hidden, is_named })
    }

    /// Puts the file in place of the destination.
    pub fn commit(self, comm: &Communicator) -> Result<(), Error> {
        let replace = |hidden: &Path| {
            // A link cannot replace a file, so it takes two steps.
            if !self.is_named {
                let file = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                rustix::fs::linkat(CWD, file, CWD, hidden, AtFlags::SYMLINK_FOLLOW)?;
            }
            std::fs::rename(hidden, &self.path)
        };
        let replaced = if self.is_owner { self.hidden.unless_abandoned(replace) } else { Ok(()) };
        all_succeed(comm, replaced.map_err(|cause| Error::state_file(&self.path, cause)))
    }
}

/// How to make a file that can replace `path`.
fn options(path: &Path) -> io::Result<OpenOptions> {
    let existing = path.metadata().ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("this is not a regular file"));
    }
    Ok(File::options().write(true).mode(existing.map_or(0o666, |existing| existing.mode())).clone())
}

/// A file without a name in the folder of `beside`, if rank 0 can make one with its `options` and all can open it.
fn open_unnamed(comm: &Communicator, beside: &Path, options: Option<OpenOptions>) -> Result<Option<File>, Error> {
    let made = options
        .zip(O_TMPFILE)
        .and_then(|(mut options, flag)| options.custom_flags(flag).open(beside.with_file_name(".")).ok());
    let address = made.as_ref().and_then(|file| {
        let found = file.metadata().ok()?;
        Some([std::process::id().into(), file.as_raw_fd() as u64, found.dev(), found.ino()])
    });
    let [process, descriptor, device, inode] = comm.all_gather_one(address.unwrap_or_default())?[0];
    let link = PathBuf::from(format!("/proc/{process}/fd/{descriptor}"));
    // In another container, the same numbers may lead to another file.
    let is_same = link.metadata().is_ok_and(|found| (found.dev(), found.ino()) == (device, inode));
    let file = is_same.then(|| File::options().write(true).open(link).ok()).flatten();
    let all_have_it = comm.all_reduce_one(u8::from(file.is_some()), Op::Min)? == 1;
    Ok(file.filter(|_| all_have_it))
}

/// Removes the hidden files of this process's unfinished saves, and makes those saves and all later ones fail.
///
/// A program calls it just before it ends on a signal, from a thread and not from the handler itself. The library
/// installs no handler. On one host a save seldom has a hidden file; see [`Simulator::save_state`].
///
/// [`Simulator::save_state`]: crate::Simulator::save_state
pub fn abandon_saves() {
    let mut names = hidden_names();
    for name in names.take().into_iter().flatten() {
        _ = std::fs::remove_file(name);
    }
}

/// The names in use, or nothing once saves are abandoned.
fn hidden_names() -> MutexGuard<'static, Option<BTreeSet<PathBuf>>> {
    static NAMES: Mutex<Option<BTreeSet<PathBuf>>> = Mutex::new(Some(BTreeSet::new()));
    lock(&NAMES)
}

/// A name whose file, if it has one, is removed on drop or by [`abandon_saves`].
struct HiddenName(PathBuf);

impl HiddenName {
    fn new(name: PathBuf) -> Self {
        hidden_names().as_mut().map(|names| names.insert(name.clone()));
        Self(name)
    }

    /// Holds the lock during `action`, so that no file appears after [`abandon_saves`] has looked.
    fn unless_abandoned<T>(&self, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let names = hidden_names();
        if names.is_some() { action(&self.0) } else { Err(io::Error::other("the save was abandoned")) }
    }
}

impl Drop for HiddenName {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
        hidden_names().as_mut().map(|names| names.remove(&self.0));
    }
}

//! Child processes for tests, which end with the thread that started them.

use std::io::{self, PipeReader};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// A child process. Dropping it kills it. Reading its output never blocks.
pub struct Subprocess {
    pid: Pid,
    status: Option<ExitStatus>,
    /// Its standard output and standard error.
    pub output: PipeReader,
}

/// A pipe whose reading end does not block.
fn output_pipe() -> io::Result<(PipeReader, io::PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    Ok((reader, writer))
}

/// A `parent` that has ended before the signal was set would not send it.
fn die_with(parent: Pid) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// Whether this process has a thread other than its main one and the calling one.
pub fn has_further_threads() -> bool {
    let known = if rustix::thread::gettid() == process::getpid() { 1 } else { 2 };
    crate::Task::all().is_none_or(|threads| threads.len() != known)
}

impl Subprocess {
    /// Runs `command`, with an empty standard input.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let ((output, output_end), parent) = (output_pipe()?, process::getpid());
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(move || die_with(parent)) };
        let child = command.stdin(Stdio::null()).stdout(output_end.try_clone()?).stderr(output_end).spawn()?;
        Ok(Self { pid: Pid::from_child(&child), status: None, output })
    }

    /// Runs `body` in a copy of this process, which then exits.
    ///
    /// # Safety
    /// The copy has only the calling thread, so `body` must not use data that another may have left half changed.
    pub unsafe fn fork(body: impl FnOnce()) -> io::Result<Self> {
        let ((output, output_end), parent) = (output_pipe()?, process::getpid());
        // SAFETY: the caller vouches for the other threads.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            return Err(io::Error::last_os_error());
        }
        if let Some(pid) = Pid::from_raw(pid) {
            return Ok(Self { pid, status: None, output });
        }
        // SAFETY: the standard streams stay open, and only lead elsewhere.
        let redirect = |stream| unsafe { libc::dup2(output_end.as_raw_fd(), stream) } == stream;
        let is_ready = die_with(parent).is_ok() && redirect(libc::STDOUT_FILENO) && redirect(libc::STDERR_FILENO);
        // Unwinding would drop what the parent still uses.
        std::process::exit(if is_ready && catch_unwind(AssertUnwindSafe(body)).is_ok() { 0 } else { 101 })
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        if self.status.is_none() {
            let (_, status) = process::waitpid(Some(self.pid), WaitOptions::NOHANG).ok()??;
            self.status = Some(ExitStatus::from_raw(status.as_raw()));
        }
        self.status
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        if self.status.is_none() && process::kill_process(self.pid, Signal::KILL).is_ok() {
            let _reaped = rustix::io::retry_on_intr(|| process::waitpid(Some(self.pid), WaitOptions::empty()));
        }
    }
}

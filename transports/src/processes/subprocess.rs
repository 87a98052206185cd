//! Child processes for tests, which end with the thread that started them.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// A child process. Dropping it kills it. Its pipes never block this end.
pub struct Subprocess {
    pid: Pid,
    status: Option<ExitStatus>,
    /// Its standard input, unless it shares ours.
    pub input: Option<PipeWriter>,
    /// Its standard output and standard error.
    pub output: PipeReader,
}

fn non_blocking<F: AsFd>(file: F) -> io::Result<F> {
    rustix::io::ioctl_fionbio(&file, true)?;
    Ok(file)
}

/// A `parent` that has ended before the signal was set would not send it.
fn die_with(parent: Pid) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// Whether this process has a thread other than its main one and the calling one.
pub fn has_further_threads() -> bool {
    let known = if rustix::thread::gettid() == process::getpid() { 1 } else { 2 };
    !std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == known)
}

impl Subprocess {
    /// Runs `command`.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let ((input_end, input), (output, output_end), parent) = (io::pipe()?, io::pipe()?, process::getpid());
        let (input, output) = (Some(non_blocking(input)?), non_blocking(output)?);
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(move || die_with(parent)) };
        let child = command.stdin(input_end).stdout(output_end.try_clone()?).stderr(output_end).spawn()?;
        Ok(Self { pid: Pid::from_child(&child), status: None, input, output })
    }

    /// Runs `body` in a copy of this process, which then exits.
    ///
    /// # Safety
    /// No other thread is in the middle of changing anything that `body` uses, since the copy has only this one.
    pub unsafe fn fork(body: impl FnOnce()) -> io::Result<Self> {
        let ((output, output_end), parent) = (io::pipe()?, process::getpid());
        let output = non_blocking(output)?;
        // SAFETY: the caller vouches for the other threads.
        let pid = unsafe { libc::fork() };
        if pid < 0 {
            return Err(io::Error::last_os_error());
        }
        if let Some(pid) = Pid::from_raw(pid) {
            return Ok(Self { pid, status: None, input: None, output });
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

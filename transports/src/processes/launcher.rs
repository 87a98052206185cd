//! Starting and supervising the processes of a job.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::io::FdFlags;
use rustix::process::{self, Pid, Resource, Signal, WaitId, WaitIdOptions, WaitOptions};
use rustix::thread::{CpuSet, sched_setaffinity};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::{inherit, liveness, socket};
use crate::lock;
use crate::os::topology::{self, Cpu};

/// How long the other ranks may go on after one has failed, and again after they were asked to stop.
const GRACE: Duration = Duration::from_secs(2);

const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
/// A signal that can be caught, and that nothing else sends to a job.
const PARENT_DIED: Signal = Signal::POWER;

/// How to start a job.
#[derive(Clone, Debug)]
pub struct Launch {
    /// How many processes.
    pub ranks: usize,
    /// Give each its own share of the cores.
    pub pin: bool,
    /// Let the others run on when one fails.
    pub keep_going: bool,
    /// Adopt the ranks' orphans, and kill them at the end.
    pub kill_orphans: bool,
    /// Whether it is one of two launchers.
    pub role: Role,
}

/// No process can clean up after its own SIGKILL. So `allhands run` launches a copy of itself, which launches the
/// ranks. Both kill orphans, and either does so if the other is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The only launcher.
    Alone,
    /// Its one process is the inner launcher.
    Outer,
    /// It kills the ranks and returns if its parent dies.
    Inner,
}

impl Launch {
    /// Runs the job to its end and returns the exit code for it.
    pub fn run(&self, program: &OsStr, args: &[OsString]) -> io::Result<u8> {
        let has_other_children = self.kill_orphans && !children().is_empty();
        if self.kill_orphans {
            process::set_child_subreaper(Some(process::getpid()))?;
        }
        // Each rank holds a socket to every other.
        let files = process::getrlimit(Resource::Nofile);
        if files.current.is_some_and(|limit| limit < self.ranks as u64 * 2 + 256) {
            process::setrlimit(Resource::Nofile, process::Rlimit { current: files.maximum, ..files })?;
        }
        // Under nohup, the ranks must inherit that hang-ups are ignored.
        let forwarded = FORWARDED.into_iter().filter(|&signal| disposition(signal) != libc::SIG_IGN);
        let _supervising = suspend_default_actions()?;
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(forwarded.chain([SIGCHLD]))?;
        if self.role == Role::Inner {
            signals.add_signal(PARENT_DIED.as_raw())?;
            process::set_parent_process_death_signal(Some(PARENT_DIED))?;
        }
        // It hangs up on the ranks if we die, and they tell us through it which rank they have lost.
        let (losses, lifeline) = socket::inbox()?;
        let mut job = Job { running: Vec::new(), inboxes: Vec::new(), failures: Vec::new() };
        self.start(program, args, &lifeline, &mut job)?;
        let mut launchers = vec![std::process::id()];
        launchers.extend(job.running.iter().filter(|_| self.role == Role::Outer).map(|(_, inner)| inner.id()));

        let (sender, events) = mpsc::channel();
        let stop_listening = signals.handle();
        // The terminal signals the whole foreground group, so the ranks already have what the kernel sent. Only a
        // hang-up may reach the session's leader alone.
        let listen = move || {
            signals
                .forever()
                .try_for_each(|info| sender.send((info.si_signo, info.si_code <= 0 || info.si_signo == SIGHUP)))
        };
        std::thread::Builder::new().spawn(listen)?;
        let outcome = job.supervise(&events, &losses, self);
        stop_listening.close();
        if self.kill_orphans {
            kill_orphans(|pid| !has_other_children || descends_from(pid, &launchers));
        }
        outcome
    }

    fn start(&self, program: &OsStr, args: &[OsString], lifeline: &OwnedFd, job: &mut Job) -> io::Result<()> {
        let inboxes = (0..self.ranks).map(|_| socket::inbox()).collect::<io::Result<Vec<_>>>()?;
        let (inboxes, writing_ends): (Vec<_>, Vec<_>) = inboxes.into_iter().unzip();
        let shares = if self.pin && self.ranks > 1 { shares(self.ranks) } else { Vec::new() };
        for (rank, inbox) in inboxes.into_iter().enumerate() {
            let mut command = Command::new(program);
            command.args(args).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            let files: Vec<&OwnedFd> = [lifeline, &inbox].into_iter().chain(&writing_ends).collect();
            inherit::hand_down(&mut command, rank, &files)?;
            let numbers: Vec<RawFd> = files.iter().map(|file| file.as_raw_fd()).collect();
            let share = shares.get(rank).copied();
            let prepare = move || {
                process::set_parent_process_death_signal(Some(Signal::KILL))?;
                let _best_effort = share.as_ref().map(|share| sched_setaffinity(None, share));
                // SAFETY: the parent keeps these descriptors open until `spawn` returns.
                let keep =
                    |&number| rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::empty());
                Ok(numbers.iter().try_for_each(keep)?)
            };
            // SAFETY: the closure makes only system calls, and neither allocates nor locks.
            job.running.push((rank, unsafe { command.pre_exec(prepare) }.spawn()?));
        }
        job.inboxes = writing_ends;
        Ok(())
    }
}

fn disposition(signal: i32) -> libc::sighandler_t {
    // SAFETY: this only reads the disposition, into plain data of our own.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current);
        current.sa_sigaction
    }
}

/// Until the guard is dropped, signals that would end this process are only passed on. Their handlers cannot be
/// removed, so afterwards they do what the default would.
fn suspend_default_actions() -> io::Result<impl Drop> {
    static JOBS: Mutex<usize> = Mutex::new(0);
    static IS_IDLE: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
    let mut jobs = lock(&JOBS);
    for signal in FORWARDED.into_iter().filter(|&signal| disposition(signal) == libc::SIG_DFL) {
        signal_hook::flag::register_conditional_default(signal, IS_IDLE.clone())?;
    }
    *jobs += 1;
    IS_IDLE.store(false, Ordering::SeqCst);
    Ok(std::mem::DropGuard::new((), |()| {
        let mut jobs = lock(&JOBS);
        *jobs -= 1;
        IS_IDLE.store(*jobs == 0, Ordering::SeqCst);
    }))
}

/// The CPUs of each rank, or none if pinning would be unfair.
fn shares(ranks: usize) -> Vec<CpuSet> {
    let cpus = topology::allowed();
    let has_quota = std::thread::available_parallelism().is_ok_and(|usable| usable.get() < cpus.len());
    if has_quota || (ranks > cpus.len() && !ranks.is_multiple_of(cpus.len())) {
        return Vec::new();
    }
    let set = |share: &[Cpu]| {
        let mut set = CpuSet::new();
        share.iter().for_each(|cpu| set.set(cpu.number));
        set
    };
    topology::partition(&cpus, ranks).into_iter().map(set).collect()
}

fn children() -> Vec<Pid> {
    if process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_err() {
        return Vec::new();
    }
    let parent_of = |pid: Pid| {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
        stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse::<u32>().ok()
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter(|&pid| parent_of(pid) == Some(std::process::id())).collect()
}

/// Whether the process was started by a rank of one of `launchers`, as the environment that it inherited shows.
fn descends_from(pid: Pid, launchers: &[u32]) -> bool {
    let environment = std::fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
    let mut marks = launchers.iter().map(|launcher| format!("{}={launcher}", inherit::LAUNCHER));
    marks.any(|mark| environment.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes()))
}

/// Kills and reaps what the ranks have left behind. Other children, such as a shell's `>(gzip)`, are not ours to end.
fn kill_orphans(is_of_this_job: impl Fn(Pid) -> bool) {
    let end = |&pid: &Pid| {
        is_of_this_job(pid)
            && process::kill_process(pid, Signal::KILL).is_ok()
            && process::waitpid(Some(pid), WaitOptions::empty()).is_ok()
    };
    // Ending one process makes its children ours.
    while children().into_iter().filter(end).count() > 0 {}
}

struct Job {
    running: Vec<(usize, Child)>,
    /// The writing ends, by rank.
    inboxes: Vec<OwnedFd>,
    /// In the order seen.
    failures: Vec<(usize, ExitStatus)>,
}

impl Job {
    fn signal(&self, signal: Signal) {
        // A child that has not been reaped keeps its id, so this cannot hit another process.
        for (_, child) in &self.running {
            let _best_effort = process::kill_process(Pid::from_child(child), signal);
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        let mut index = 0;
        while let Some((rank, child)) = self.running.get_mut(index) {
            let Some(status) = child.try_wait()? else {
                index += 1;
                continue;
            };
            liveness::hang_up_if_unlocked(&self.inboxes[*rank]);
            self.failures.extend((!status.success()).then_some((*rank, status)));
            self.running.remove(index);
        }
        Ok(())
    }

    /// Waits for all ranks. Each event is a signal, and whether the ranks have yet to get it.
    fn supervise(&mut self, events: &Receiver<(i32, bool)>, losses: &OwnedFd, launch: &Launch) -> io::Result<u8> {
        let ranks = self.running.len();
        let mut deadline: Option<Instant> = None;
        let mut interrupted = false;
        // How many ranks had failed by themselves when the rest were stopped.
        let mut stopped_after = None;
        loop {
            self.reap()?;
            if self.running.is_empty() {
                break;
            }
            if !self.failures.is_empty() && !launch.keep_going {
                deadline.get_or_insert_with(|| Instant::now() + GRACE);
            }
            let timeout = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            match events.recv_timeout(timeout) {
                Ok((SIGCHLD, _)) => {}
                Ok((signal, _)) if signal == PARENT_DIED.as_raw() => {
                    interrupted = true;
                    self.signal(Signal::KILL);
                }
                Ok((signal, from_process)) => {
                    interrupted |= ![SIGUSR1, SIGUSR2].contains(&signal);
                    Signal::from_named_raw(signal).filter(|_| from_process).into_iter().for_each(|s| self.signal(s));
                }
                Err(_) => {
                    self.signal(if stopped_after.is_none() { Signal::TERM } else { Signal::KILL });
                    stopped_after.get_or_insert(self.failures.len());
                    deadline = Some(Instant::now() + GRACE);
                }
            }
        }
        // The survivors of a crash exit with an error too, and may be seen first.
        let own = &self.failures[..stopped_after.unwrap_or(self.failures.len())];
        let lost: Vec<Vec<u8>> = std::iter::from_fn(|| Some(socket::receive(losses).ok()??.0)).collect();
        let blame = |(rank, status): &&(usize, ExitStatus)| {
            (lost.iter().position(|lost| *lost == rank.to_ne_bytes()).unwrap_or(usize::MAX), status.signal().is_none())
        };
        let Some(&(rank, status)) = own.iter().min_by_key(blame) else {
            return Ok(0);
        };
        let all_alike = own.len() == ranks && own.iter().all(|(_, other)| other.code() == status.code());
        if !interrupted && (status.signal().is_some() || !all_alike) {
            let stopped = if stopped_after.is_some() { "; the ranks still running were stopped" } else { "" };
            let who = if launch.role == Role::Outer {
                "the launcher's second process".into()
            } else {
                format!("rank {rank}")
            };
            crate::report(format_args!("{who} ended with {status}{stopped}"));
        }
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).map_or(1, |code| code as u8))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.running.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }
}

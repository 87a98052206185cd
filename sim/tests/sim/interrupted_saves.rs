//! What the command leaves in a folder when it is stopped before its state is saved.

use std::collections::BTreeMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use tempfile::TempDir;

/// It would run for minutes, so a signal always comes first.
const ENDLESS: &str = "qubit[24] q; for int layer in [1:4000] { ry(0.3) q; for int i in [0:22] cx q[i], q[i + 1]; }";
const EARLIER: &[u8] = b"earlier results";

/// A run that saves over `state.npy` in a folder of its own.
struct Run {
    child: Child,
    folder: TempDir,
}

impl Run {
    /// `wrapper` is a launcher, or options of `env`.
    fn start(source: &str, ranks: usize, wrapper: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("state.npy"), EARLIER).unwrap();
        let mut command = Command::new("env");
        command.arg("--default-signal").args(wrapper).arg(env!("CARGO_BIN_EXE_allhands-sim"));
        command.args(["run", "-", "--threads=1", "--save-state=state.npy", &format!("--ranks={ranks}")]);
        command.current_dir(&folder).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut child = command.spawn().unwrap();
        std::io::Write::write_all(&mut child.stdin.take().unwrap(), source.as_bytes()).unwrap();
        Self { child, folder }
    }

    /// Waits until that many processes have a file in the folder open, with a name or without, and returns them.
    fn wait_for_writers(&self, count: usize) -> Vec<Pid> {
        let folder = self.folder.path().canonicalize().unwrap();
        let entries = |path| std::fs::read_dir(path).into_iter().flatten().flatten();
        let writes = |process: &std::fs::DirEntry| {
            entries(process.path().join("fd"))
                .any(|link| link.path().read_link().is_ok_and(|file| file.starts_with(&folder)))
        };
        let pid = |process: std::fs::DirEntry| Pid::from_raw(process.file_name().to_str()?.parse().ok()?);
        let writers = || Vec::from_iter(entries("/proc".into()).filter(writes).filter_map(pid));
        wait_until(|| Some(writers()).filter(|writers| writers.len() == count))
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The exit code as a shell shows it.
    fn end(&mut self) -> i32 {
        let status = wait_until(|| self.child.try_wait().unwrap());
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap()
    }

    fn files(&self) -> usize {
        self.folder.path().read_dir().unwrap().count()
    }

    fn saved(&self) -> Vec<u8> {
        std::fs::read(self.folder.path().join("state.npy")).unwrap()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn wait_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match attempt() {
            Some(result) => return result,
            None => assert!(Instant::now() < deadline, "the deadline passed"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `test` on a thread for which, as on NFS, there is no `O_TMPFILE`. Its child processes inherit that.
fn without_unnamed_files(test: fn()) {
    let flag = OFlags::TMPFILE.bits().into();
    let has_flag = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(flag), flag).unwrap();
    let rules = BTreeMap::from([(libc::SYS_openat, vec![SeccompRule::new(vec![has_flag]).unwrap()])]);
    let refusal = SeccompAction::Errno(Errno::OPNOTSUPP.raw_os_error() as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into().unwrap());
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    std::thread::spawn(move || seccompiler::apply_filter(&program).map(|()| test()).unwrap()).join().unwrap();
}

/// Stops a run with `signal`, after checking that the folder has `files` while it runs.
fn assert_nothing_is_left(ranks: usize, signal: Signal, files: usize) {
    let mut run = Run::start(ENDLESS, ranks, &[]);
    run.wait_for_writers(ranks);
    assert_eq!(run.files(), files);
    // Ctrl-C goes to the whole group, and other signals to the process that the user started.
    let send = if signal == Signal::INT { kill_process_group } else { kill_process };
    send(run.pid(), signal).unwrap();
    let code = run.end();
    // One rank may report the loss of another before its own signal ends it.
    assert!(code == 128 + signal.as_raw() || ranks > 1 && code == 1, "{code}");
    assert_eq!((run.files(), run.saved()), (1, EARLIER.into()), "{ranks} ranks, {signal:?}");
}

#[test]
fn on_one_host_even_a_killed_run_leaves_nothing() {
    for ranks in [1, 3] {
        for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
            assert_nothing_is_left(ranks, signal, 1);
        }
    }
}

#[test]
fn a_file_that_needs_a_name_is_removed_when_the_run_is_stopped() {
    without_unnamed_files(|| {
        for ranks in [1, 3] {
            for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
                assert_nothing_is_left(ranks, signal, 2);
            }
        }
    });
}

/// Needs root, as the hosts are network namespaces.
#[cfg(feature = "mpi")]
#[test]
fn on_several_hosts_the_file_is_removed_when_any_rank_is_stopped() {
    let mut run = Run::start(ENDLESS, 3, &[concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/rigs/hosts.sh"), "2,1"]);
    let ranks = run.wait_for_writers(3);
    assert_eq!(run.files(), 2);
    kill_process(ranks[2], Signal::TERM).unwrap();
    assert_ne!(run.end(), 0);
    assert_eq!((run.files(), run.saved()), (1, EARLIER.into()));
}

#[test]
fn a_file_that_needs_a_name_is_saved_by_all_ranks() {
    without_unnamed_files(|| {
        let mut run = Run::start("qubit[18] q; h q;", 3, &[]);
        assert_eq!((run.end(), run.files()), (0, 1));
        let state: Vec<num_complex::Complex64> = npyz::NpyFile::new(&run.saved()[..]).unwrap().into_vec().unwrap();
        assert!(state.len() == 1 << 18 && state.iter().all(|amplitude| (amplitude * 512.0 - 1.0).norm() < 1e-12));
    });
}

#[test]
fn an_ignored_hang_up_stays_ignored() {
    let mut run = Run::start(ENDLESS, 1, &["--ignore-signal=HUP"]);
    run.wait_for_writers(1);
    [Signal::HUP, Signal::TERM].into_iter().try_for_each(|signal| kill_process(run.pid(), signal)).unwrap();
    assert_eq!(run.end(), 128 + Signal::TERM.as_raw());
}

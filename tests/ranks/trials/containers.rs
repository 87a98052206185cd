//! Ranks that a container restricts. Trials that need root are ignored without it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use super::trial;
use crate::job::{INIT_FAILED, Job, this_program};

/// Whether this user can run a program under `wrapper`.
pub fn is_allowed(wrapper: &[&str]) -> bool {
    let mut probe = Command::new(wrapper[0]);
    probe.args(&wrapper[1..]).arg("true").stderr(Stdio::null()).status().is_ok_and(|status| status.success())
}

/// `auto` must fall back to shared memory and be right, and `cma` must say why it cannot be had.
fn without_cma(wrapper: &[&str], reason: &str) {
    let job = Job::local(3).wrapped(wrapper);
    // A table that was tuned outside the container would use it everywhere.
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, "[ranks=3 hosts=1]\n*=cma").unwrap();
    let tuned = |job: &Job| job.clone().env("ALLHANDS_TUNING", table.path().to_str().unwrap());
    tuned(&Job::local(3)).passes("describe", "").says("by cma/", 1);
    tuned(&job).passes("conformance", "").says("3 ranks on 1 hosts", 1).says("by shm/", 1);
    let forced = job.env("ALLHANDS_TRANSPORT", "cma").run("describe", "").says(reason, 3);
    assert_eq!(forced.status.code(), Some(INIT_FAILED.into()));
}

/// A memory cgroup below this process's own.
struct Cgroup(PathBuf);

impl Cgroup {
    fn limited_to(bytes: usize) -> Option<Self> {
        let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = |marker| groups.lines().find_map(|line| Some(line.split_once(marker)?.1));
        let (mount, group, limit) = match own(":memory:/") {
            Some(group) => ("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"),
            None => ("/sys/fs/cgroup", own("0::/")?, "memory.max"),
        };
        let path = Path::new(mount).join(group).join(format!("allhands-test-{}", std::process::id()));
        let cgroup = std::fs::create_dir(&path).ok().map(|()| Self(path))?;
        std::fs::write(cgroup.0.join(limit), bytes.to_string()).ok().map(|()| cgroup)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        std::fs::remove_dir(&self.0).unwrap();
    }
}

fn a_cgroup_limit_is_an_error() {
    let cgroup = Cgroup::limited_to(200 << 20).unwrap();
    let enter = ["sh", "-c", r#"echo $$ >"$0"/cgroup.procs && exec "$@""#, cgroup.0.to_str().unwrap()];
    Job::local(2).inside(&enter).passes("too-much", &(300 << 20).to_string());
}

pub fn trials() -> Vec<Trial> {
    const USER: &[&str] = &["unshare", "--user", "--map-root-user"];
    const PIDS: &[&str] = &["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "setarch", "-R"];
    const SMALL_SHM: &[&str] =
        &["unshare", "--mount", "sh", "-c", r#"mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@""#, "sh"];
    vec![
        trial("containers::seccomp_forbids_cma", || without_cma(&[&this_program(), "without-cma"], "it is forbidden")),
        trial("containers::a_user_namespace_each", || without_cma(USER, "it is forbidden"))
            .with_ignored_flag(!is_allowed(USER)),
        trial("containers::equal_pids_and_no_aslr", || without_cma(PIDS, "different PID namespaces"))
            .with_ignored_flag(!is_allowed(PIDS)),
        trial("containers::a_small_dev_shm", || drop(Job::local(5).inside(SMALL_SHM).passes("past-the-caches", "")))
            .with_ignored_flag(!is_allowed(SMALL_SHM)),
        trial("containers::a_cgroup_limit_is_an_error", a_cgroup_limit_is_an_error)
            .with_ignored_flag(Cgroup::limited_to(200 << 20).is_none()),
    ]
}

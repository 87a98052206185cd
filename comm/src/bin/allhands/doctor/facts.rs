//! What a rank can find out about itself.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use allhands::inspect::Foreign;
use allhands_transports::processes;

use super::report::{Finding, Status};

/// The variables that a user sets, and those that `allhands run` does, without their prefix.
const SETTINGS: [&str; 9] = ["TRANSPORT", "PATHS", "TUNING", "TIMEOUT", "SPLIT", "DOMAINS", "TRACE", "SUMMARY", "LOG"];
const HANDED_DOWN: [&str; 4] = ["RANK", "SIZE", "LAUNCHER_PID", "DESCRIPTORS"];

/// How this process was started.
pub(super) struct Start {
    pub launcher: &'static str,
    pub is_foreign: bool,
    pub rank: usize,
    pub size: Option<usize>,
}

impl Start {
    pub fn detect() -> Self {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        match Foreign::detect().filter(|_| !processes::is_launched()) {
            Some(Foreign { name, rank, size, .. }) => Self { launcher: name, is_foreign: true, rank, size },
            None => Self {
                launcher: "allhands",
                is_foreign: false,
                rank: number("ALLHANDS_RANK").unwrap_or(0),
                size: number("ALLHANDS_SIZE"),
            },
        }
    }
}

pub(super) fn of_this_rank(start: &Start) -> Vec<Finding> {
    let mut findings = vec![settings()];
    findings.extend(unknown_variables());
    findings.extend(mpi(start));
    #[cfg(feature = "nccl")]
    findings.extend(super::gpu::libraries());
    #[cfg(not(feature = "nccl"))]
    findings.push(without_feature("gpu", "nccl", "for device buffers", Status::Absent));
    findings
}

/// A misspelt name is no error, since scripts may have variables of their own.
fn unknown_variables() -> Option<Finding> {
    let is_unknown = |name: &String| match name.strip_prefix("ALLHANDS_") {
        Some(rest) => !SETTINGS.contains(&rest) && !HANDED_DOWN.contains(&rest),
        None => name.to_ascii_uppercase().starts_with("ALLHANDS_"),
    };
    let mut names: Vec<String> =
        std::env::vars_os().map(|(name, _)| name.display().to_string()).filter(is_unknown).collect();
    names.sort();
    (!names.is_empty()).then(|| {
        Finding::new("settings", Status::Warning, format!("allhands does not read {}", names.join(", ")))
            .advising(format!("check the spelling. After ALLHANDS_ comes one of {}.", SETTINGS.join(", ")))
    })
}

fn settings() -> Finding {
    let value =
        |name| std::env::var_os(format!("ALLHANDS_{name}")).map(|value| format!("ALLHANDS_{name}={}", value.display()));
    let set: Vec<String> = SETTINGS.into_iter().filter_map(value).collect();
    Finding::ok("settings", if set.is_empty() { "the defaults".into() } else { set.join(" ") })
}

#[cfg(not(all(feature = "mpi", feature = "nccl")))]
fn without_feature(topic: &str, feature: &str, purpose: &str, status: Status) -> Finding {
    Finding::new(topic, status, format!("this command was built without the `{feature}` feature"))
        .advising(format!("{purpose}, build this command and your program with `--features {feature}`."))
}

#[cfg(not(feature = "mpi"))]
fn mpi(_start: &Start) -> Vec<Finding> {
    vec![without_feature("mpi", "mpi", "for several hosts", Status::Absent)]
}

#[cfg(feature = "mpi")]
fn mpi(start: &Start) -> Vec<Finding> {
    let version = allhands_transports::mpi::library_version();
    // Open MPI adds its package and its date.
    let version = version.split(", ").next().unwrap_or_default();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let is_mpi = |path: &&str| ["/libmpi.so", "/libmpich.so", "/libmpi_abi.so"].iter().any(|name| path.contains(name));
    let mut paths: Vec<&str> = maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).filter(is_mpi).collect();
    paths.dedup();
    let from = if paths.is_empty() { String::new() } else { format!(", loaded from {}", paths.join(" and ")) };
    let library = Finding::ok("mpi", format!("{version}{from}"));
    let mut findings = vec![match (paths.len(), start.is_foreign) {
        (2.., _) => Finding { status: Status::Warning, ..library }
            .advising("two MPI libraries are loaded. Take one out of LD_PRELOAD, or rebuild what needs it."),
        (_, false) => {
            library.advising("to try MPI and the links between hosts, run this command under mpirun or srun.")
        }
        (_, true) => library,
    }];
    if is_of_another_mpi(start, version) {
        let detail = format!("{} does not belong to {version}, so no job on several hosts can start", start.launcher);
        findings.push(Finding::failed("launcher", detail).advising(
            "use the mpirun that came with that library, or rebuild with MPICC set to the mpicc beside this launcher. \
             LD_LIBRARY_PATH decides which library is loaded.",
        ));
    }
    findings
}

/// Hydra speaks PMI, which Open MPI does not. MPICH may have been built for Open MPI's launcher, so that is left to a trial.
#[cfg(feature = "mpi")]
fn is_of_another_mpi(start: &Start, version: &str) -> bool {
    start.launcher.starts_with("Hydra") && version.contains("Open MPI")
}

/// What to do when a step that may have used MPI has failed.
pub(super) fn after_a_failure() -> String {
    let launcher = match Start::detect().launcher {
        _ if !cfg!(feature = "mpi") => return String::new(),
        "allhands" => return String::new(),
        "srun" => {
            "`srun --mpi=` names what the MPI library was built for: pmix for Open MPI, usually pmi2 for MPICH and Intel MPI"
        }
        _ => "this launcher came with the MPI library",
    };
    format!(
        "see what MPI and the other ranks print on standard error, and any warning above. Check that {launcher}; that all \
         hosts load the same library; and that no firewall or network namespace keeps the ranks apart. Jobs on one host do not need MPI."
    )
}

/// What the kernel looks at when one process reads another.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Confinement {
    pid_namespace: u64,
    user_namespace: u64,
    user: u64,
    ptrace_scope: u64,
    is_filtered: u64,
    /// The same for the processes of one running kernel.
    pub kernel: u64,
}

impl Confinement {
    pub fn own() -> Self {
        use std::os::unix::fs::MetadataExt;
        let namespace = |kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino());
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        Self {
            pid_namespace: namespace("pid"),
            user_namespace: namespace("user"),
            user: std::fs::metadata("/proc/self").map_or(0, |folder| folder.uid().into()),
            ptrace_scope: scope.trim().parse().unwrap_or(0),
            is_filtered: (!processes::can_read_itself()).into(),
            kernel: BuildHasherDefault::<DefaultHasher>::new().hash_one(allhands_transports::kernel_id()),
        }
    }
}

/// Why CMA fails among ranks of one host that are confined like this, if that shows.
pub(super) fn cma_obstacle(host: &[Confinement]) -> Option<Finding> {
    let differ = |part: fn(&Confinement) -> u64| host.iter().any(|rank| part(rank) != part(&host[0]));
    let (cause, remedy) = match host[0].ptrace_scope {
        _ if host.iter().any(|rank| rank.is_filtered != 0) => (
            "a seccomp filter forbids process_vm_readv".into(),
            "allow that call in the container's seccomp profile; with Docker, `--cap-add SYS_PTRACE` does",
        ),
        _ if differ(|rank| rank.pid_namespace) => (
            "the ranks of a host are in different PID namespaces".into(),
            "run a host's ranks in one container, or in the host's PID namespace (`--pid=host`)",
        ),
        _ if differ(|rank| rank.user_namespace) => (
            "the ranks of a host are in different user namespaces".into(),
            "run a host's ranks in one container, not in one each",
        ),
        _ if differ(|rank| rank.user) => ("the ranks of a host run as different users".into(), "run them as one user"),
        0 => return None,
        1 => (
            "kernel.yama.ptrace_scope is 1, so ranks may not read each other".into(),
            "start them with `allhands run`, or set it to 0",
        ),
        scope => (format!("kernel.yama.ptrace_scope is {scope}"), "have it set to 0 or 1"),
    };
    Some(Finding::new("cma", Status::Warning, cause).advising(format!(
        "{remedy}. allhands does without CMA, but MPI libraries may crash, hang or lose data over it. These turn it off: \
         UCX_TLS=^cma, OMPI_MCA_btl_vader_single_copy_mechanism=none (Open MPI 4), OMPI_MCA_smsc=^cma (Open MPI 5), \
         MPIR_CVAR_CH4_CMA_ENABLE=0 (MPICH)."
    )))
}

/// What is sure to stop CMA, whatever the other ranks are like.
pub(super) fn cma_alone() -> Option<Finding> {
    cma_obstacle(&[Confinement { ptrace_scope: 0, ..Confinement::own() }])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_obstacle_to_cma_is_told_from_the_others() {
        let free = Confinement::default();
        assert_eq!(cma_obstacle(&[free; 2]), None);
        for (confined, word) in [
            (Confinement { is_filtered: 1, ptrace_scope: 1, ..free }, "seccomp"),
            (Confinement { pid_namespace: 7, ..free }, "PID namespaces"),
            (Confinement { user_namespace: 7, user: 3, ..free }, "user namespaces"),
            (Confinement { user: 3, ..free }, "different users"),
            (Confinement { ptrace_scope: 1, ..free }, "ptrace_scope is 1"),
            (Confinement { ptrace_scope: 3, ..free }, "ptrace_scope is 3"),
        ] {
            assert!(cma_obstacle(&[confined, free]).unwrap().detail.contains(word), "{word}");
        }
    }
}

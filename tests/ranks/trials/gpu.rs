//! Device buffers. `gpu::` runs on one GPU or on the double, and `emulated::` needs the double's settings.

use std::path::Path;
use std::time::Duration;

use libtest_mimic::Trial;

use super::conformance::LOW_SPLIT;
use super::faults::signal;
use super::trial;
use crate::job::Job;

const TRANSPORTS: [&str; 3] = ["nccl", "ipc", "pinned"];

/// A release whose non-blocking mode crashes, and that PyTorch has often bundled.
const OLD_NCCL: &str = "22105";
const RECENT_NCCL: &str = "22809";

fn is_emulated() -> bool {
    std::env::var_os("GPU_DOUBLE_DIRECTORY").is_some()
}

/// Lets NCCL take ranks on one GPU for ranks on several hosts, and keeps it to the loopback interface.
fn on_one_gpu(job: Job, transport: &str) -> Job {
    let variables =
        [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_NET", "Socket"), ("NCCL_IB_DISABLE", "1"), ("NCCL_RAS_ENABLE", "0")];
    let job = variables.into_iter().fold(job, |job, (name, value)| job.env(name, value));
    let job = job.wrapped(&["sh", "-c", r#"NCCL_HOSTID="rank$ALLHANDS_RANK" exec "$@""#, "sh"]);
    job.env("ALLHANDS_TRANSPORT", transport)
}

fn ranks(ranks: usize, transport: &str) -> Job {
    on_one_gpu(Job::local(ranks), transport)
}

fn suites(job: &Job, ranks: usize, description: &str) {
    job.passes("gpu", "conformance").says(description, 1);
    if ranks > 1 {
        job.passes("gpu", &format!("mistakes:{ranks}"));
    }
}

fn killed_at_random_moments(job: impl Fn(Job) -> Job, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    for seed in 0..if is_emulated() { 3 } else { 1 } {
        let (size, lost) = (2 + seed % 2, rng.usize(..2));
        let job = job(Job::keeping_going(size)).start("gpu", &format!("victim:{seed},{lost}"));
        let pids = job.pids(size);
        std::thread::sleep(Duration::from_millis(rng.u64(20..300)));
        signal(pids[lost], libc::SIGKILL);
        job.wait().says("shrunk", size - 1);
    }
}

fn on_any_gpu() -> Vec<Trial> {
    let mut trials = Vec::new();
    for transport in TRANSPORTS {
        for size in [1, 2] {
            trials.push(trial(format!("gpu::suites::{transport}::{size}_ranks"), move || {
                suites(&ranks(size, transport), size, &format!("by {transport}/"));
            }));
        }
        trials.push(trial(format!("gpu::raw::{transport}"), move || {
            for (size, algorithm) in [(1, "direct"), (2, "split"), (3, "direct")] {
                let job = ranks(size, transport).env("ALLHANDS_PATHS", &format!("*={transport}/{algorithm}"));
                job.env("ALLHANDS_SPLIT", LOW_SPLIT)
                    .passes("gpu", &format!("raw:{size}"))
                    .says(&format!("by {transport}/"), 1);
            }
        }));
        // A rule that names an algorithm has our kernels reduce, whose results are those of the host.
        trials.push(trial(format!("gpu::elements::{transport}"), move || {
            ranks(2, transport).env("ALLHANDS_PATHS", &format!("*={transport}/split")).passes("gpu", "elements");
        }));
        trials.push(trial(format!("gpu::long::{transport}"), move || {
            let len: usize = if is_emulated() { (17 << 20) + 5 } else { (1 << 32) + (1 << 20) + 5 };
            ranks(2, transport).passes("gpu", &format!("long:{len}"));
        }));
        trials.push(trial(format!("gpu::patterns::{transport}"), move || {
            ranks(2, transport).passes("gpu", "patterns:2");
        }));
        trials.push(trial(format!("gpu::killed::{transport}"), move || {
            killed_at_random_moments(|job| on_one_gpu(job, transport), transport.len() as u64);
        }));
    }
    let blocking = |job| on_one_gpu(job, "nccl").env("NCCL_COMM_BLOCKING", "1");
    trials.push(trial("gpu::blocking_nccl::collectives", move || {
        blocking(Job::local(2)).passes("gpu", "duplicate").says("by nccl/", 1);
    }));
    trials
        .push(trial("gpu::blocking_nccl::patterns", move || drop(blocking(Job::local(2)).passes("gpu", "patterns:2"))));
    trials.push(trial("gpu::blocking_nccl::killed", move || killed_at_random_moments(blocking, 0)));
    trials.push(trial("gpu::events_can_be_timed", || {
        Job::local(1).env("GPU_DOUBLE_DRIVER_VERSION", "12010").passes("gpu", "timed");
    }));
    trials.push(trial("gpu::threads", || suites(&Job::threads(2), 2, " on a GPU, by ")));
    trials
}

fn with_gpus(job: Job, count: usize) -> Job {
    job.env("GPU_DOUBLE_DEVICES", &count.to_string())
}

fn paths_follow_the_machine() {
    let takes = |job: Job, path: &str| drop(job.passes("gpu", "brief").says(path, 1));
    let apart = || with_gpus(Job::local(2), 2);
    takes(apart(), "1 on a GPU, by nccl/direct (built in)");
    takes(with_gpus(Job::local(3), 2), "2 on a GPU, by ipc/split (built in)");
    takes(apart().env("GPU_DOUBLE_NCCL_VERSION", "21001"), "by ipc/");
    takes(with_gpus(Job::threads(2), 2).env("GPU_DOUBLE_NCCL_VERSION", "21001"), "by ipc/");
    takes(Job::local(2).env("GPU_DOUBLE_NO_IPC", "1"), "by pinned/direct (built in)");
    takes(apart().env("ALLHANDS_TRANSPORT", "shm"), "by pinned/direct (by ALLHANDS_TRANSPORT)");
    takes(apart().env("ALLHANDS_PATHS", "all_reduce:1M..=ipc,*:..200K=pinned,*=shm"), "by ipc/direct (by a rule");
    takes(apart().env("NCCL_COMM_BLOCKING", "1"), "by nccl/");
    apart().passes("gpu", "another-gpu");
}

fn what_cannot_be_had_says_why() {
    let refused = |job: Job, transport: &str, reason: &str| {
        let ended = job.env("ALLHANDS_TRANSPORT", transport).run("gpu", "brief").failed();
        ended.says(&format!("ALLHANDS_TRANSPORT asks for {transport}, but on rank "), 2).says(reason, 2);
    };
    refused(Job::local(2), "nccl", "Duplicate GPU detected");
    refused(Job::local(2).env("GPU_DOUBLE_NCCL_VERSION", "21001"), "nccl", "NCCL 2.10 was found");
    let non_blocking = Job::local(2).env("GPU_DOUBLE_NCCL_VERSION", OLD_NCCL).env("NCCL_COMM_BLOCKING", "0");
    refused(non_blocking, "nccl", "NCCL_COMM_BLOCKING=0 crashes or hangs NCCL before 2.27");
    refused(Job::local(2).env("GPU_DOUBLE_NO_IPC", "1"), "ipc", "CUDA_ERROR_INVALID_CONTEXT");
    refused(with_gpus(Job::local(2), 0), "pinned", "no GPU can be used");
    refused(Job::local(2).env("GPU_DOUBLE_MEMORY", "1000"), "ipc", "out of memory");
}

fn an_nccl_that_moves_no_data_is_not_used() {
    for (fault, cause) in [
        ("error,1", "NCCL reports remote process exited"),
        ("wrong,1", "NCCL gave wrong data"),
        ("wrong,2", "NCCL gave wrong data"),
        ("stall,2", "NCCL did not move a first message within 2"),
    ] {
        let job = with_gpus(Job::local(2), 2).env("GPU_DOUBLE_NCCL_FAULT", fault).env("ALLHANDS_TIMEOUT", "2");
        job.clone().env("ALLHANDS_LOG", "info").passes("gpu", "brief").says("on a GPU, by ipc/", 1).says(cause, 1);
        job.env("ALLHANDS_TRANSPORT", "nccl").run("gpu", "brief").failed().says(cause, 2);
    }
}

fn the_compiler_suits_the_driver() {
    let compiles = |job: Job, text: &str| drop(job.passes("gpu", "compile").says(text, 1));
    let old_driver = || Job::local(1).env("GPU_DOUBLE_DRIVER_VERSION", "12010");
    // The double comes before any NVRTC that the machine has.
    let (directory, path) = (tempfile::tempdir().unwrap(), std::env::var("LD_LIBRARY_PATH").unwrap());
    let double = Path::new(&std::env::var_os("GPU_DOUBLE_DIRECTORY").unwrap()).join("lib/libnvrtc.so");
    let both = old_driver().env("LD_LIBRARY_PATH", &format!("{}:{path}", directory.path().display()));
    let other = directory.path().join("libnvrtc.so.12");

    std::os::unix::fs::symlink(&double, &other).unwrap();
    let remedy = "cannot load its kernels: put the directory of libnvrtc.so.12 on LD_LIBRARY_PATH; \
                  `pip install nvidia-cuda-nvrtc-cu12` has it";
    compiles(both.clone(), remedy);
    compiles(both.clone().env("GPU_DOUBLE_NVRTC_VERSION", "12010"), "compiled");
    std::os::unix::fs::symlink(&double, directory.path().join("libnvrtc.so.13")).unwrap();
    compiles(both.clone().env("GPU_DOUBLE_NVRTC_VERSION", "12000"), "NVRTC 12.0 was found, but 12.1 or later");
    std::fs::remove_file(&other).and_then(|()| std::fs::copy(double, other)).unwrap();
    compiles(both, "compiled");

    let too_old = Job::local(1).env("GPU_DOUBLE_DRIVER_VERSION", "12000");
    too_old.passes("gpu", "absent").says("is for CUDA 12.0, but 12.1 is needed; install driver 530", 2);
}

/// A toolkit with NVRTC 12.1 comes first on the path, under both of its names, and a later release comes last.
fn the_newest_compiler_wins() {
    let ([toolkit, wheel], path) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), std::env::var("LD_LIBRARY_PATH"));
    let double = Path::new(&std::env::var_os("GPU_DOUBLE_DIRECTORY").unwrap()).join("lib/libnvrtc.so");
    let path = format!("{}:{}:{}", toolkit.path().display(), path.unwrap(), wheel.path().display());
    let job = Job::local(1).env("LD_LIBRARY_PATH", &path).env("GPU_DOUBLE_NVRTC_VERSION", "12010");
    std::os::unix::fs::symlink(&double, toolkit.path().join("libnvrtc.so.12")).unwrap();
    job.passes("gpu", "compile").says("NVRTC 12.1 spills", 1);
    std::fs::copy(double, wheel.path().join("libnvrtc.so.12")).unwrap();
    job.passes("gpu", "compile").says("compiled", 1).says("spills", 0);
}

fn an_old_nccl_makes_several_communicators() {
    for (job, version) in [(Job::local(2), OLD_NCCL), (Job::threads(2), OLD_NCCL), (Job::local(2), "22605")] {
        with_gpus(job, 2).env("GPU_DOUBLE_NCCL_VERSION", version).passes("gpu", "duplicate").says("by nccl/", 1);
    }
}

fn a_peer_that_dies_inside_nccl_is_an_error() {
    for version in [OLD_NCCL, RECENT_NCCL] {
        for fault in ["exit,0", "exit,3"] {
            let job = with_gpus(Job::keeping_going(3), 3).env("GPU_DOUBLE_NCCL_VERSION", version);
            job.env("GPU_DOUBLE_NCCL_FAULT", fault).run("gpu", "connecting").says("reported: ", 2);
        }
    }
}

fn thread_ranks_launch_together() {
    for scenario in ["frees:all_reduce", "frees:send_recv", "loads"] {
        with_gpus(Job::threads(3), 3).env("ALLHANDS_TRANSPORT", "nccl").passes("gpu", scenario);
    }
}

/// A rank that spins asks a thousand times before NCCL's thread has run.
fn nccls_thread_gets_the_core() {
    let ended = ranks(1, "nccl").env("GPU_DOUBLE_NCCL_TRACE", "1").passes("gpu", "one-core");
    let polls = ended.output.lines().filter_map(|line| line.split_once("polls: ")?.1.parse::<u32>().ok());
    assert!(polls.filter(|&polls| polls < 500).count() > 90, "{}", ended.output);
}

fn stuck_kernels_are_aborted(version: &str) {
    // Work starts only when it is waited for, so a rank that dies has not done its part.
    let job = || {
        let job = on_one_gpu(Job::keeping_going(3), "nccl").env("GPU_DOUBLE_LAG", "60000000");
        job.env("GPU_DOUBLE_NCCL_VERSION", version)
    };
    let reports = |ended: crate::job::Ended, cause: &str, ranks: usize| {
        assert!(ended.output.contains("NCCL is aborted"), "{}", ended.output);
        let reports = ended.output.lines().filter(|line| line.starts_with("reported: ") && line.contains(cause));
        assert_eq!(reports.count(), ranks, "{}", ended.output);
    };
    reports(job().run("gpu", "stuck:dies"), "rank 2 (host ", 2);
    reports(
        job().env("GPU_DOUBLE_NCCL_FAULT", "error,4").passes("gpu", "stuck"),
        "NCCL reports remote process exited",
        3,
    );
    // In the last two, the driver answers no thread of a rank until its kernel has ended.
    for (fault, scenario) in [("stall,4", "stuck"), ("stall,4", "stuck:frees"), ("freeze,4", "stuck")] {
        let stalled = job().env("GPU_DOUBLE_NCCL_FAULT", fault).env("ALLHANDS_TIMEOUT", "2");
        reports(stalled.passes("gpu", scenario), "no progress for ", 3);
    }
}

/// The double is worth only what it catches.
fn the_double_catches_planted_mistakes() {
    for (mistake, finding) in [
        ("barrier_not_reached", "has returned"),
        ("barrier_left_out", "the sums differ"),
        ("shared_memory_not_set", "the sums differ"),
        ("just_past_the_end", "wrote past the end of an allocation"),
        ("misaligned_vector", "misaligned address"),
        ("read_before_the_stream_is_done", "the sums differ"),
    ] {
        let ended = Job::local(1).env("GPU_DOUBLE_LAG", "60000000").run("gpu", &format!("planted:{mistake}")).failed();
        assert!(ended.output.contains(finding), "{mistake}: {}", ended.output);
    }
    Job::local(1).passes("gpu", "planted:none");
}

fn on_the_double() -> Vec<Trial> {
    let mut trials = vec![
        trial("emulated::paths_follow_the_machine", paths_follow_the_machine),
        trial("emulated::what_cannot_be_had_says_why", what_cannot_be_had_says_why),
        trial("emulated::the_double_catches_planted_mistakes", the_double_catches_planted_mistakes),
        trial("emulated::a_programs_own_kernels_have_no_deadline", || {
            ranks(1, "nccl").env("ALLHANDS_TIMEOUT", "0.3").passes("gpu", "slow");
        }),
        trial("emulated::an_nccl_that_moves_no_data_is_not_used", an_nccl_that_moves_no_data_is_not_used),
        trial("emulated::the_compiler_suits_the_driver", the_compiler_suits_the_driver),
        trial("emulated::nccls_thread_gets_the_core", nccls_thread_gets_the_core),
        trial("emulated::a_pair_stays_on_nccl_when_one_is_late", || {
            let ended = ranks(2, "nccl").env("GPU_DOUBLE_NCCL_TRACE", "1").passes("gpu", "late");
            ended.says("group 3 has 2 calls", 2).says("group 4 has 2 calls", 2);
        }),
        trial("emulated::patterns::nccl", || {
            for size in 3..=5 {
                let ended = ranks(size, "nccl").env("ALLHANDS_LOG", "debug").passes("gpu", &format!("patterns:{size}"));
                assert!(ended.output.contains("leaves NCCL, since another is late"));
            }
        }),
        trial("emulated::patterns::fallbacks", || {
            for transport in ["ipc", "pinned"] {
                ranks(4, transport).passes("gpu", "patterns:4");
            }
        }),
        trial("emulated::stuck_kernels_are_aborted::non_blocking", || stuck_kernels_are_aborted(RECENT_NCCL)),
        trial("emulated::stuck_kernels_are_aborted::blocking", || stuck_kernels_are_aborted(OLD_NCCL)),
        trial("emulated::the_newest_compiler_wins", the_newest_compiler_wins),
        trial("emulated::an_old_nccl_makes_several_communicators", an_old_nccl_makes_several_communicators),
        trial("emulated::a_peer_that_dies_inside_nccl_is_an_error", a_peer_that_dies_inside_nccl_is_an_error),
        trial("emulated::thread_ranks_launch_together", thread_ranks_launch_together),
        trial("emulated::the_set_up_waits_for_its_copies", || {
            let job = ranks(2, "nccl").env("GPU_DOUBLE_LATE_COPIES", "1").env("GPU_DOUBLE_LAG", "60000000");
            job.passes("gpu", "connect").says("by nccl/", 1);
        }),
        trial("emulated::a_rank_that_leaves_first_does_its_part", || {
            ranks(2, "nccl").env("GPU_DOUBLE_LAG", "60000000").passes("gpu", "hasty");
        }),
        trial("emulated::threads_with_a_gpu_each", || {
            with_gpus(Job::threads(3), 3).passes("gpu", "conformance").says("1 on a GPU, by nccl/", 1);
        }),
        trial("emulated::elements_on_five_ranks", || {
            ranks(5, "nccl").env("ALLHANDS_PATHS", "*=nccl/direct").passes("gpu", "elements");
        }),
    ];
    for transport in TRANSPORTS {
        trials.push(trial(format!("emulated::in_many_pieces::{transport}"), move || {
            suites(&ranks(3, transport).env("ALLHANDS_SPLIT", LOW_SPLIT), 3, &format!("by {transport}/"));
        }));
    }
    #[cfg(feature = "mpi")]
    trials.push(trial("emulated::on_several_hosts", || {
        let job = with_gpus(super::mpi::hosts("2,1"), 2);
        suites(&job.clone().env("GPU_DOUBLE_NCCL_VERSION", "21001"), 3, "by pinned/");
        job.passes("gpu", "brief").says("by nccl/", 1);
    }));
    trials
}

pub fn trials() -> Vec<Trial> {
    // It opens no context here, which would take memory from the ranks.
    let has_gpu = is_emulated() || Path::new("/dev/nvidiactl").exists();
    let without = trial("gpu::without_a_gpu_there_is_a_plain_error", || {
        let job = Job::local(2).env("LD_LIBRARY_PATH", "").env("CUDA_VISIBLE_DEVICES", "");
        job.passes("gpu", "absent").says("no GPU can be used: the ", 4);
    });
    let any = on_any_gpu().into_iter().map(|trial| trial.with_ignored_flag(!has_gpu));
    any.chain(on_the_double().into_iter().map(|trial| trial.with_ignored_flag(!is_emulated())))
        .chain([without])
        .collect()
}

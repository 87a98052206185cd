//! Naming the limit behind a refusal of Linux, whose error numbers seldom do.

use std::fs::{File, read_to_string};
use std::io::{self, BufRead, BufReader};

use rustix::process::{Resource, getrlimit};

/// The call that failed may have made and undone a few mappings.
const SPARE_MAPPINGS: usize = 8;

/// Describes `error`, with the limit to raise if it comes from one. Call it before anything is freed.
pub fn explain(error: &io::Error) -> String {
    let advice = match error.raw_os_error() {
        // The second is for descriptors that have been sent and not yet received.
        Some(libc::EMFILE | libc::ETOOMANYREFS) => ulimit(Resource::Nofile, 'n', "open files"),
        Some(libc::ENFILE) => Some("the host's limit on open files with `sysctl fs.file-max`".into()),
        Some(libc::EFBIG) => ulimit(Resource::Fsize, 'f', "bytes in a file"),
        Some(libc::ENOMEM) => on_mapping(),
        // A new thread or process needs a task, and a thread needs a mapping for its stack.
        Some(libc::EAGAIN) => {
            let tasks = "the limit on threads and processes with `ulimit -u` or the cgroup's pids.max";
            Some(on_mapping().map_or(tasks.into(), |other| format!("{other}, or {tasks}")))
        }
        _ => None,
    };
    advice.map_or_else(|| error.to_string(), |advice| format!("{error}; raise {advice}"))
}

fn ulimit(resource: Resource, option: char, unit: &str) -> Option<String> {
    getrlimit(resource).current.map(|limit| format!("the limit of {limit} {unit} with `ulimit -{option}`"))
}

/// The limit that is likeliest to have refused a mapping.
fn on_mapping() -> Option<String> {
    let on_count = || {
        let limit: usize = read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()?;
        // The whole list would need a mapping of its own.
        let count = BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n').map_while(Result::ok).count();
        (count + SPARE_MAPPINGS >= limit)
            .then(|| format!("the limit of {limit} mappings with `sysctl vm.max_map_count`"))
    };
    on_count()
        .or_else(|| ulimit(Resource::As, 'v', "bytes of address space"))
        .or_else(|| ulimit(Resource::Data, 'd', "bytes of data"))
}

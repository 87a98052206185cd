//! How much memory a process can still get on Linux.

use std::fs::read_to_string;
use std::path::Path;

/// The names under which one version of cgroups accounts for memory.
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Page cache, which counts as used but gives way.
    reclaimable: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_inactive_file", "total_active_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: ["inactive_file", "active_file"],
};

/// The bytes of memory that this host can still give this process without swapping, cgroup limits included.
pub fn available_memory() -> u64 {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let read = |path: &str| read_to_string(root.join(path)).unwrap_or_default();
    let mut available = field(&read("proc/meminfo"), "MemAvailable:").map_or(u64::MAX, |kib| kib * 1024);
    for line in read("proc/self/cgroup").lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (&V2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (&V1, group),
            _ => continue,
        };
        // Each ancestor's limit binds too, and a container sees its own group at the top.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let room = controller.room(&root.join(controller.mount).join(group));
            available = available.min(room.unwrap_or(u64::MAX));
        }
    }
    available
}

impl Controller {
    fn room(&self, group: &Path) -> Option<u64> {
        let number = |name| read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let stat = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

/// The number after `name` on the line that starts with it.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next() == Some(name)).then(|| words.next()?.parse().ok()).flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn without_a_cgroup_the_host_decides() {
        assert_eq!(available_with(&[]), 8000 * 1024);
    }

    #[test]
    fn a_parent_limit_binds_and_page_cache_gives_way() {
        let files = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "700\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(available_with(&files), 600);
    }

    #[test]
    fn a_container_finds_its_version_1_limit_at_the_top() {
        let files = [
            ("proc/self/cgroup", "4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available_with(&files), 4000);
    }
}

//! Which CPUs share a core, a last-level cache and a NUMA node, as sysfs tells.

use std::collections::HashMap;
use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

/// A logical CPU. Each level is named by its lowest CPU, and is 0 where the system does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cpu {
    node: usize,
    cache: usize,
    core: usize,
    pub number: usize,
}

impl Cpu {
    /// How far it is to `other`: 0 within a core, and 3 between nodes.
    fn distance(self, other: Self) -> usize {
        let differs = [self.core != other.core, self.cache != other.cache, self.node != other.node];
        differs.iter().rposition(|&differs| differs).map_or(0, |level| level + 1)
    }
}

/// The CPUs that the calling thread may run on, with near ones together.
pub(crate) fn allowed() -> Vec<Cpu> {
    describe(Path::new("/sys/devices/system"), &super::allowed_cpus())
}

/// The CPUs in a file such as `0-3,8-11`.
fn list(file: &Path) -> Vec<usize> {
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    read_to_string(file).unwrap_or_default().trim().split(',').filter_map(run).flatten().collect()
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn describe(system: &Path, cpus: &[usize]) -> Vec<Cpu> {
    // One file names a whole group, so a host of hundreds of CPUs takes few reads.
    let mut known = HashMap::new();
    let mut lowest = |level: &'static str, cpu: usize, file: &dyn Fn() -> Option<PathBuf>| {
        if !known.contains_key(&(level, cpu)) {
            let group = file().map_or(Vec::new(), |file| list(&file));
            known.extend(group.iter().map(|&member| ((level, member), group[0])));
        }
        known.get(&(level, cpu)).copied().unwrap_or(0)
    };
    let describe = |&number: &usize| {
        let own = system.join(format!("cpu/cpu{number}"));
        let node = || {
            let names = entries(&own).filter_map(|entry| entry.file_name()?.to_str().map(String::from));
            let mut nodes = names.filter(|name| name.starts_with("node"));
            nodes.next().map(|node| system.join("node").join(node).join("cpulist"))
        };
        let level = |cache: &PathBuf| read_to_string(cache.join("level")).ok()?.trim().parse::<u32>().ok();
        let cache = || entries(&own.join("cache")).max_by_key(level).map(|cache| cache.join("shared_cpu_list"));
        let core = || Some(own.join("topology/thread_siblings_list"));
        let (node, cache) = (lowest("node", number, &node), lowest("cache", number, &cache));
        Cpu { node, cache, core: lowest("core", number, &core), number }
    };
    let mut cpus: Vec<Cpu> = cpus.iter().map(describe).collect();
    cpus.sort_unstable();
    cpus
}

/// Names the smallest cache or node that holds all of `cpus`, which are in order. It is 0 if none does.
pub(crate) fn domain(cpus: &[Cpu]) -> u64 {
    let (Some(first), Some(last)) = (cpus.first(), cpus.last()) else { return 0 };
    let cache = if first.cache == last.cache { first.cache as u64 + 1 } else { 0 };
    if first.node == last.node { (first.node as u64 + 1) << 32 | cache } else { 0 }
}

/// Gives each rank a range of `cpus`, which are in order. Ranges end where CPUs are farthest apart, as long as no rank
/// gets fewer than an even division would give it, since all ranks wait for the slowest.
pub(crate) fn partition(cpus: &[Cpu], ranks: usize) -> Vec<&[Cpu]> {
    fn bisect(cpus: &[Cpu], ranks: usize, least: usize) -> Vec<&[Cpu]> {
        let fair = |cut: usize| {
            let (fewest, most) =
                (ranks.saturating_sub((cpus.len() - cut) / least).max(1), (cut / least).min(ranks - 1));
            (fewest <= most).then(|| (cut, ((ranks * cut + cpus.len() / 2) / cpus.len()).clamp(fewest, most)))
        };
        let merit = |&(cut, _): &(usize, usize)| (cpus[cut - 1].distance(cpus[cut]), cut.min(cpus.len() - cut));
        match (1..cpus.len()).filter_map(fair).max_by_key(merit) {
            Some((cut, left)) => {
                [bisect(&cpus[..cut], left, least), bisect(&cpus[cut..], ranks - left, least)].concat()
            }
            None => vec![cpus],
        }
    }
    match cpus.len() / ranks {
        0 => (0..ranks).map(|rank| std::slice::from_ref(&cpus[rank * cpus.len() / ranks])).collect(),
        least => bisect(cpus, ranks, least),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A made-up host of 2 nodes × 2 caches × 3 cores × 2 threads. CPUs `n` and `n + 12` share a core.
    fn host(allowed: impl Iterator<Item = usize>) -> Vec<Cpu> {
        let system = tempfile::tempdir().unwrap();
        let write = |name: String, text: String| {
            let path = system.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text + "\n").unwrap();
        };
        for cpu in 0..24 {
            let group = |cores: usize| {
                let first = cpu % 12 / cores * cores;
                format!("{first}-{},{}-{}", first + cores - 1, first + 12, first + cores + 11)
            };
            let (node, siblings) = (cpu % 12 / 6, format!("{},{}", cpu % 12, cpu % 12 + 12));
            write(format!("node/node{node}/cpulist"), group(6));
            write(format!("cpu/cpu{cpu}/node{node}"), String::new());
            write(format!("cpu/cpu{cpu}/cache/uevent"), String::new());
            write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), siblings.clone());
            for (index, level, list) in [(0, 1, siblings.clone()), (2, 2, siblings), (3, 3, group(3))] {
                write(format!("cpu/cpu{cpu}/cache/index{index}/level"), level.to_string());
                write(format!("cpu/cpu{cpu}/cache/index{index}/shared_cpu_list"), list);
            }
        }
        describe(system.path(), &allowed.collect::<Vec<_>>())
    }

    fn numbers(shares: Vec<&[Cpu]>) -> Vec<Vec<usize>> {
        shares.iter().map(|share| share.iter().map(|cpu| cpu.number).collect()).collect()
    }

    #[test]
    fn ranks_get_whole_caches_and_cores_where_that_costs_nobody_a_cpu() {
        let cpus = host(0..24);
        assert_eq!(numbers(partition(&cpus, 4))[..2], [[0, 12, 1, 13, 2, 14], [3, 15, 4, 16, 5, 17]]);
        assert_eq!(numbers(partition(&cpus, 12))[7], [7, 19]);
        // An even cut would put rank 2 of 5 across the nodes, and rank 4 of 9 too.
        for (ranks, farthest) in [(5, 2), (9, 1), (10, 1), (13, 1)] {
            assert!(partition(&cpus, ranks).iter().all(|share| share[0].distance(share[share.len() - 1]) <= farthest));
        }
    }

    #[test]
    fn every_partition_is_fair_and_uses_each_cpu_once() {
        for cpus in [host(0..24), host((0..24).filter(|cpu| cpu % 5 != 0)), describe(Path::new("/none"), &[1, 2, 3])] {
            for ranks in 1..=cpus.len() {
                let shares = partition(&cpus, ranks);
                assert!(shares.len() == ranks && shares.iter().all(|share| share.len() >= cpus.len() / ranks));
                assert_eq!(shares.concat(), cpus);
            }
        }
        assert_eq!(numbers(partition(&host(0..2), 4)), [[0], [0], [1], [1]]);
    }

    #[test]
    fn a_rank_is_in_the_smallest_domain_that_holds_its_cpus() {
        let cpus = host(0..24);
        let of = |run: std::ops::Range<usize>| domain(&cpus[run]);
        assert!(of(0..1) == of(2..6) && of(0..12) == of(5..7) && of(11..13) == 0);
        let mut distinct = vec![0, of(0..6), of(6..12), of(12..18), of(0..12), of(12..24)];
        distinct.sort_unstable();
        distinct.dedup();
        assert_eq!(distinct.len(), 6);
    }
}

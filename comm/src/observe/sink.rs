//! Where a rank's records go.
//!
//! The ranks on the host of rank 0 write the timeline themselves, and leave their counters in a table in shared memory.
//! The others send both to rank 0, the *hub*, which does so for them. Whoever adds the last counters prints the summary.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allhands_transports::{Fault, Link as _, Uplink, Watch, all_gather, local, lock, report};
use bytemuck::Zeroable;

use super::clock::Clock;
use super::event::{Record, Writer};
use super::summary::{RankCounters, Summary};
use super::timeline::Timeline;
use crate::base::{padded, unpadded};
use crate::config::Settings;
use crate::links::{Links, Placement, SharedMemory};

/// Viewers cannot open much more than this. A rank that has used its share writes only its failed and its slow calls.
const TIMELINE_BYTES: usize = 1 << 30;
const LEAST_SHARE: usize = 16 << 20;
/// How long a rank waits at its end for the uplink, if nothing will send its lines on later.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Starts the line that carries a rank's counters.
const COUNTERS_MARK: char = '#';
const WORDS: usize = size_of::<RankCounters>() / size_of::<u64>();

/// The counters of the ranks that have ended, after a count of them.
struct CounterTable {
    words: std::ptr::NonNull<[AtomicU64]>,
    /// The ranks' host names, if the summary is to be printed.
    hosts: Option<Vec<String>>,
    _memory: local::Buffer,
}

// SAFETY: it is only used through atomics.
unsafe impl Send for CounterTable {}
// SAFETY: as above.
unsafe impl Sync for CounterTable {}

impl CounterTable {
    /// It is collective among the ranks of `group`.
    fn new(group: &SharedMemory, ranks: usize, hosts: Option<Vec<String>>, watch: &dyn Watch) -> Result<Self, Fault> {
        let (key, mut lens) = (all_gather(group, group.reserve_id(), watch)?[0], vec![0; group.size()]);
        lens[0] = (1 + ranks * WORDS) * size_of::<u64>();
        let memory = group.allocate(u64::MAX, key, &lens, 1, watch)?;
        let start = group.part(&memory, 0).expect("rank 0 has a part").cast();
        Ok(Self { words: std::ptr::NonNull::slice_from_raw_parts(start, 1 + ranks * WORDS), hosts, _memory: memory })
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the part is aligned and zeroed, `_memory` keeps it mapped, and all ranks use it through atomics.
        unsafe { self.words.as_ref() }
    }

    fn is_full(&self) -> bool {
        self.words()[0].load(Ordering::Acquire) as usize == self.words.len() / WORDS
    }

    fn post(&self, rank: usize, totals: &[u64]) {
        let (count, by_rank) = (&self.words()[0], &self.words()[1..]);
        by_rank[rank * WORDS..].iter().zip(totals).for_each(|(word, &value)| word.store(value, Ordering::Relaxed));
        let is_last = count.fetch_add(1, Ordering::AcqRel) as usize + 1 == by_rank.len() / WORDS;
        if let Some(hosts) = self.hosts.clone().filter(|_| is_last) {
            let words: Vec<u64> = by_rank.iter().map(|word| word.load(Ordering::Relaxed)).collect();
            report(format_args!("{}", Summary::new(bytemuck::cast_slice(&words).to_vec(), hosts)));
        }
    }
}

/// What a rank on the hub's host writes to.
struct Collector {
    table: CounterTable,
    /// With whether its trouble has been reported.
    timeline: Option<Mutex<(Timeline, bool)>>,
}

impl Collector {
    fn take(&self, lines: &str) -> bool {
        let (counters, events): (Vec<&str>, Vec<&str>) =
            lines.split_inclusive('\n').partition(|line| line.starts_with(COUNTERS_MARK));
        let is_written = self.timeline.as_ref().filter(|_| !events.is_empty()).is_none_or(|timeline| {
            let (timeline, is_reported) = &mut *lock(timeline);
            let Err(error) = timeline.append(&events.concat()) else { return true };
            if !std::mem::replace(is_reported, true) {
                report(format_args!("ALLHANDS_TRACE: events are missing from the timeline: {error}"));
            }
            false
        });
        for line in counters {
            let numbers: Vec<u64> = line[1..].split_whitespace().filter_map(|number| number.parse().ok()).collect();
            self.table.post(numbers[0] as usize, &numbers[1..]);
        }
        is_written
    }
}

pub(super) struct TraceSink {
    rank: usize,
    /// Absent if there is no timeline.
    writer: Option<Writer>,
    /// The bytes that are left of this rank's share of the timeline, and then of as much again for the notable calls.
    budget: [usize; 2],
    /// How many calls and spans are not on the timeline.
    left_out: usize,
    collector: Option<Arc<Collector>>,
    uplink: Option<Arc<dyn Uplink>>,
}

/// What rank 0 says about the file: its token and its whole path, or else what is wrong.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
struct FileStatus {
    token: u64,
    has_failed: u64,
    text: [u8; 1008],
}

impl TraceSink {
    /// It is collective.
    pub fn open(
        settings: &Settings,
        links: &Links,
        placements: &[Placement],
        clock: &Clock,
        watch: &dyn Watch,
    ) -> Result<Self, Fault> {
        let (widest, ranks) = (links.widest(), placements.len());
        let (rank, share) = (widest.rank(), (TIMELINE_BYTES / ranks).max(LEAST_SHARE));
        let mut sink = Self { rank, writer: None, budget: [share; 2], left_out: 0, collector: None, uplink: None };
        if settings.trace.is_none() && !settings.summary {
            return Ok(sink);
        }
        let is_with_rank_0 = placements[rank].host == placements[0].host;
        let mut timeline = None;
        if let Some(path) = &settings.trace {
            let agreed = |own: FileStatus| -> Result<FileStatus, Fault> {
                let all = all_gather(widest, own, watch)?;
                let failure = all.iter().find(|status| status.has_failed != 0);
                failure.map_or(Ok(all[0]), |failure| Err(Fault::System(unpadded(&failure.text))))
            };
            let refusal = |error: std::io::Error| {
                let text = format!("ALLHANDS_TRACE: rank {rank} cannot write {}: {error}", path.display());
                FileStatus { token: 0, has_failed: 1, text: padded(&text) }
            };
            let create = || {
                let text = padded(&std::path::absolute(path)?.to_string_lossy());
                Ok(FileStatus { token: Timeline::create(path)?, has_failed: 0, text })
            };
            let made = agreed(if rank == 0 { create().unwrap_or_else(refusal) } else { FileStatus::zeroed() })?;
            let open = || {
                Timeline::open(path, made.token).or_else(|_| Timeline::open(unpadded(&made.text).as_ref(), made.token))
            };
            // A rank with other mounts than rank 0 can use the uplink, if there is one.
            let opened =
                is_with_rank_0.then(open).filter(|opened| opened.is_ok() || rank == 0 || widest.uplink().is_none());
            agreed(opened.transpose().map(|opened| timeline = opened).map_or_else(refusal, |()| FileStatus::zeroed()))?;
            sink.writer = Some(Writer::new(rank, &placements[rank].hostname, clock.now(), clock.tolerance));
        }
        if is_with_rank_0 {
            let hosts = settings.summary.then(|| placements.iter().map(|place| place.hostname.clone()).collect());
            let table = CounterTable::new(links.shared_memory(), ranks, hosts, watch)?;
            let can_write = timeline.is_some() || settings.trace.is_none();
            let timeline = timeline.map(|timeline| Mutex::new((timeline, false)));
            sink.collector = can_write.then(|| Arc::new(Collector { table, timeline }));
        }
        sink.uplink = widest.uplink().filter(|_| rank == 0 || sink.collector.is_none());
        if let (Some(uplink), Some(collector)) = (&sink.uplink, sink.collector.clone()) {
            uplink.receive(Box::new(move |lines| _ = collector.take(lines)));
        }
        // Nothing is sent before the hub listens, and even a rank that dies at once has its track.
        all_gather(widest, 0u8, watch)?;
        sink.publish(&[]);
        Ok(sink)
    }

    pub fn is_hub(&self) -> bool {
        self.uplink.is_some() && self.collector.is_some()
    }

    pub fn is_borrowed(&self) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.is_borrowed())
    }

    fn deliver(&self, lines: &str) -> bool {
        let is_taken = match (&self.collector, &self.uplink) {
            _ if lines.is_empty() => true,
            (Some(collector), _) => collector.take(lines),
            (None, uplink) => uplink.as_ref().is_some_and(|uplink| uplink.send(lines)),
        };
        self.uplink.iter().for_each(|uplink| _ = uplink.progress());
        is_taken
    }

    pub fn publish(&mut self, records: &[Record]) {
        let Some(writer) = &mut self.writer else {
            self.deliver("");
            return;
        };
        let mut written = 0;
        for record in records {
            let is_notable = record.end.is_none() || record.is_announced || record.has_failed();
            let (before, tier) = (writer.lines.len(), usize::from(self.budget[0] == 0));
            if tier == 1 && !(is_notable && self.budget[1] > 0) {
                self.left_out += usize::from(record.end.is_some());
                continue;
            }
            writer.record(record);
            written += usize::from(record.end.is_some());
            self.budget[tier] = self.budget[tier].saturating_sub(writer.lines.len() - before);
            if tier == 0 && self.budget[0] == 0 {
                writer.mark(
                    "the timeline is full",
                    record.end.unwrap_or(record.start),
                    "kept",
                    "\"failed and slow calls\"",
                );
            }
        }
        let lines = std::mem::take(&mut writer.lines);
        self.left_out += if self.deliver(&lines) { 0 } else { written };
    }

    pub fn close(mut self, totals: &RankCounters, now: u64) {
        let mut lines = String::new();
        if let Some(mut writer) = self.writer.take() {
            writer.mark("left", now, "events_left_out", self.left_out);
            lines = writer.lines;
        }
        let words: String = bytemuck::cast_slice(&[*totals]).iter().map(|word: &u64| format!(" {word}")).collect();
        let (lines, start) = (format!("{lines}{COUNTERS_MARK}{}{words}\n", self.rank), Instant::now());
        let Some(uplink) = &self.uplink else {
            self.deliver(&lines);
            return;
        };
        let wait_until = |is_done: &dyn Fn() -> bool| {
            while !is_done() && start.elapsed() < FLUSH_TIMEOUT {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        wait_until(&|| self.deliver(&lines) || self.is_hub());
        if uplink.is_borrowed() {
            wait_until(&|| {
                !uplink.progress() && self.collector.as_ref().is_none_or(|collector| collector.table.is_full())
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::event::Subject;
    use super::*;

    #[test]
    fn a_full_timeline_takes_only_notable_records_and_then_none() {
        #[derive(Default)]
        struct Kept(Mutex<String>);
        impl Uplink for Kept {
            fn send(&self, lines: &str) -> bool {
                lock(&self.0).push_str(lines);
                true
            }
            fn receive(&self, _sink: allhands_transports::Sink) {}
            fn progress(&self) -> bool {
                false
            }
            fn is_borrowed(&self) -> bool {
                false
            }
        }
        let (kept, writer) = (Arc::new(Kept::default()), Some(Writer::new(1, "host", 0, Duration::ZERO)));
        let mut sink =
            TraceSink { rank: 1, writer, budget: [1000; 2], left_out: 0, collector: None, uplink: Some(kept.clone()) };
        for (name, is_announced) in [("quick", false), ("slow", true)] {
            let subject = Subject::Span { name: name.into(), details: Vec::new() };
            let record = Record { id: 0, thread: 1, is_helper: false, start: 1, end: Some(2), is_announced, subject };
            sink.publish(&vec![record; 100]);
        }
        let lines = lock(&kept.0);
        let [quick, slow, full] = ["\"quick\"", "\"slow\"", "is full"].map(|word| lines.matches(word).count());
        assert!(quick > 0 && slow > 0 && full == 1 && lines.len() < 3000, "{lines}");
        assert_eq!(quick + slow + sink.left_out, 200);
    }
}

//! Observing a run: counters, their summary, and the timeline.
//!
//! A rank that is observed has an [`Observer`], and each call holds a [`Probe`] from its start to its end. A rank that
//! is not has none, and a call then only tests for it.
//!
//! Nothing is left for the ranks to do together at the end, when some may be dead or stuck. Each [publishes](sink)
//! its records as it goes.

mod clock;
mod event;
mod sink;
mod summary;
mod timeline;

use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use allhands_transports::{Fault, Stopwatch, Watch, at_exit, explain, lock};

use clock::Clock;
use event::{CallRecord, Record, Subject};
use sink::TraceSink;
use summary::RankCounters;
pub use summary::{Counters, Summary, Traffic};

use crate::base::{IS_HELPER_THREAD, this_thread};
use crate::config::Settings;
use crate::links::{Links, Placement};
use crate::{Call, Error, Operation, Path};

/// How often records are published, and so how much of its timeline a rank takes with it when it is killed.
const PERIOD: Duration = Duration::from_millis(20);
/// A thread that finds so many records unpublished publishes them itself, which bounds their memory.
const BACKLOG: usize = 4096;

/// The observers that have not finished, and the process that made each: a forked child inherits the list.
static RUNNING: Mutex<Vec<(u32, Weak<Observer>)>> = Mutex::new(Vec::new());

/// Records one rank's calls and spans, on all its communicators.
pub(crate) struct Observer {
    clock: Clock,
    has_timeline: bool,
    /// No thread of ours may publish, so the program's calls do.
    publishes_in_calls: bool,
    /// How many communicators the rank is in.
    memberships: AtomicUsize,
    records: Mutex<Records>,
    /// It is gone once the observer has finished.
    sink: Mutex<Option<TraceSink>>,
}

#[derive(Default)]
struct Records {
    /// In the order begun.
    open: Vec<Record>,
    ended: Vec<Record>,
    next_id: u64,
    published_at: u64,
    totals: RankCounters,
}

extern "C" fn finish_all() {
    let running = std::mem::take(&mut *lock(&RUNNING));
    let own = running.iter().filter(|(process, _)| *process == std::process::id());
    own.filter_map(|(_, observer)| observer.upgrade()).for_each(|observer| observer.finish());
}

impl Observer {
    /// Starts observing, if the settings ask for it. It is collective.
    pub fn start(
        settings: &Settings,
        links: &Links,
        placements: &[Placement],
        watch: &dyn Watch,
    ) -> Result<Option<Arc<Self>>, Fault> {
        if !(settings.count || settings.summary || settings.trace.is_some()) {
            return Ok(None);
        }
        let clock = Clock::agree(links.widest(), placements, watch)?;
        let sink = TraceSink::open(settings, links, placements, &clock, watch)?;
        let records = Records { totals: RankCounters::starting_at(clock.now()), ..Records::default() };
        let (has_timeline, publishes_in_calls) = (settings.trace.is_some(), sink.is_borrowed());
        let (is_hub, needs_thread) = (sink.is_hub(), (has_timeline || settings.summary) && !publishes_in_calls);
        let observer = Arc::new(Self {
            clock,
            has_timeline,
            publishes_in_calls,
            memberships: 0.into(),
            records: records.into(),
            sink: Some(sink).into(),
        });
        if needs_thread {
            let (observer, uplink) = (observer.clone(), links.widest().uplink().filter(|_| is_hub));
            let publish = move || {
                // The hub goes on listening, for the ranks that end later.
                while observer.publish() || uplink.as_ref().inspect(|uplink| _ = uplink.progress()).is_some() {
                    std::thread::sleep(PERIOD);
                }
            };
            let thread = std::thread::Builder::new().name("allhands/trace".into()).spawn(publish);
            thread.map_err(|error| Fault::System(format!("starting a thread: {}", explain(&error))))?;
        }
        lock(&RUNNING).push((std::process::id(), Arc::downgrade(&observer)));
        // Registering anew puts the handler before the one that ends MPI.
        at_exit(finish_all);
        Ok(Some(observer))
    }

    fn finish(&self) {
        self.publish();
        let totals = lock(&self.records).totals;
        lock(&self.sink).take().into_iter().for_each(|sink| sink.close(&totals, self.clock.now()));
    }

    /// Publishes the calls that have ended and the starts of the others, and tells whether the observer goes on.
    fn publish(&self) -> bool {
        let (mut sink, mut records) = (lock(&self.sink), lock(&self.records));
        let mut batch = std::mem::take(&mut records.ended);
        for record in records.open.iter_mut().filter(|record| self.has_timeline && !record.is_announced) {
            batch.push(record.clone());
            record.is_announced = true;
        }
        records.published_at = self.clock.now();
        drop(records);
        sink.as_mut().map(|sink| sink.publish(&batch)).is_some()
    }

    fn begin(&self, subject: Subject) -> u64 {
        let (start, mut records) = (self.clock.now(), lock(&self.records));
        let (id, is_helper) = (records.next_id, IS_HELPER_THREAD.get());
        records.next_id += 1;
        records.open.push(Record {
            id,
            thread: this_thread(),
            is_helper,
            start,
            end: None,
            is_announced: false,
            subject,
        });
        id
    }

    fn end(&self, id: u64, waiting: Duration) {
        let (now, mut records) = (self.clock.now(), lock(&self.records));
        let Some(index) = records.open.iter().rposition(|record| record.id == id) else { return };
        let mut record = records.open.remove(index);
        record.end = Some(now);
        if let Subject::Call(observed) = &mut record.subject {
            observed.waiting = waiting;
            let is_outermost = !record.is_helper && records.current().is_none();
            records.totals.count(observed, record.start..now, is_outermost);
        } else if let Some(next) = records.open[index..].iter().find(|later| later.thread == record.thread) {
            // Viewers drop slices of a thread that overlap without nesting.
            record.end = Some(next.start.saturating_sub(1).max(record.start));
        }
        // The job may be about to be aborted.
        let is_urgent = record.has_failed();
        records.ended.extend(self.has_timeline.then_some(record));
        let is_due = self.publishes_in_calls && now.saturating_sub(records.published_at) > PERIOD.as_nanos() as u64;
        if is_urgent || is_due || records.ended.len() >= BACKLOG {
            drop(records);
            self.publish();
        }
    }

    #[cold]
    fn note(&self, change: impl FnOnce(&mut CallRecord)) {
        if let Some(call) = lock(&self.records).current() {
            change(call);
        }
    }
}

impl Records {
    fn current(&mut self) -> Option<&mut CallRecord> {
        let thread = this_thread();
        self.open.iter_mut().rev().find_map(|record| match &mut record.subject {
            Subject::Call(observed) if record.thread == thread => Some(observed),
            _ => None,
        })
    }
}

/// Keeps the record of a call open until it is dropped. It is empty if the rank is not observed.
pub(crate) struct Probe(Option<Box<OpenCall>>);

struct OpenCall {
    observer: Arc<Observer>,
    id: u64,
    waits: Stopwatch,
}

impl Drop for Probe {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[expect(clippy::boxed_local, reason = "the box is freed here and not in every caller")]
        fn end(open: Box<OpenCall>) {
            open.observer.end(open.id, open.waits.elapsed());
        }
        if let Some(open) = self.0.take() {
            end(open);
        }
    }
}

/// Reports the calls of one communicator to its rank's observer. If there is none, each method only tests for that.
pub(crate) struct Tracer {
    observer: Option<Arc<Observer>>,
    /// The communicator's id, the world rank of its rank 0, and its size.
    communicator: (u64, usize, usize),
}

impl Tracer {
    pub fn new(observer: Option<Arc<Observer>>, id: u64, world_ranks: &[usize]) -> Self {
        observer.iter().for_each(|observer| _ = observer.memberships.fetch_add(1, Ordering::Relaxed));
        Self { observer, communicator: (id, world_ranks[0], world_ranks.len()) }
    }

    /// Records that the rank has left the communicator. The observer finishes after the last, or when the process exits.
    pub fn leave(&self) {
        if let Some(observer) = &self.observer
            && observer.memberships.fetch_sub(1, Ordering::AcqRel) == 1
        {
            lock(&RUNNING).retain(|(_, running)| !std::ptr::eq(running.as_ptr(), &**observer));
            observer.finish();
        }
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.observer.is_some()
    }

    /// This rank's counters so far.
    pub fn counters(&self) -> Option<RankCounters> {
        let observer = self.observer.as_ref()?;
        let mut totals = lock(&observer.records).totals;
        totals.active[1] = observer.clock.now();
        Some(totals)
    }

    #[inline]
    pub fn span(&self, name: impl Display) -> Span {
        let begin = |observer: &Arc<Observer>| {
            (observer.clone(), observer.begin(Subject::Span { name: event::clipped(name), details: Vec::new() }))
        };
        Span { open: self.observer.as_ref().filter(|observer| observer.has_timeline).map(begin), thread: PhantomData }
    }

    /// Observes `call`, if this rank is observed.
    #[inline(always)]
    pub fn probe(&self, call: Call) -> Probe {
        #[cold]
        fn begin(tracer: &Tracer, observer: &Arc<Observer>, call: Call) -> Box<OpenCall> {
            let id = observer.begin(Subject::Call(CallRecord::new(call, tracer.communicator)));
            Box::new(OpenCall { observer: observer.clone(), id, waits: Stopwatch::start() })
        }
        Probe(self.observer.as_ref().map(|observer| begin(self, observer, call)))
    }

    /// Applies `change` to the record of the innermost call that this thread is in.
    #[inline(always)]
    fn note(&self, change: impl FnOnce(&mut CallRecord)) {
        if let Some(observer) = &self.observer {
            observer.note(change);
        }
    }

    /// Records the path and the bytes of an algorithm that the current call runs. The last one with data stands for the
    /// call, unless that has been [described](Self::note_whole).
    #[inline(always)]
    pub fn note_path(&self, path: Path, bytes: usize) {
        self.note(move |call| {
            if !call.is_described && (bytes > 0 || call.path.is_none()) {
                (call.path, call.bytes) = (Some(path), bytes);
            }
        });
    }

    /// Records what the current call moves as a whole, and a `detail` such as its peers.
    pub fn note_whole(&self, path: Option<Path>, bytes: usize, detail: impl FnOnce() -> String) {
        let detail =
            self.observer.as_ref().filter(|observer| observer.has_timeline).map(|_| detail()).unwrap_or_default();
        self.note(|call| (call.path, call.bytes, call.detail, call.is_described) = (path, bytes, detail, true));
    }

    /// Records that the current call has failed, and passes the error on.
    #[cold]
    pub fn note_error(&self, error: Error) -> Error {
        self.note(|call| _ = call.error.get_or_insert_with(|| error.to_string()));
        error
    }

    /// Runs `algorithms` that serve a check or an error, and so must not stand for the current call.
    pub fn unnoted<R>(&self, algorithms: impl FnOnce() -> R) -> R {
        let mut was_described = false;
        self.note(|call| was_described = std::mem::replace(&mut call.is_described, true));
        let result = algorithms();
        self.note(|call| call.is_described = was_described);
        result
    }

    /// Observes the wait for a call that was started earlier.
    #[inline(always)]
    #[track_caller]
    pub fn probe_wait(&self) -> Probe {
        if self.is_enabled() { self.probe(Call::new(Operation::Wait)) } else { Probe(None) }
    }
}

/// A stretch of the program's own work on the timeline. It ends when it is dropped.
///
/// If a span that its thread began later is still open then, as after `span = comm.span("next")`, it ends where that began.
#[derive(derive_more::Debug)]
#[must_use = "a span ends when it is dropped"]
#[debug("Span {{ .. }}")]
pub struct Span {
    open: Option<(Arc<Observer>, u64)>,
    /// It is on the track of the thread that began it.
    thread: PhantomData<*const ()>,
}

impl Span {
    /// Adds a value that Perfetto shows when the span is selected.
    pub fn with(self, key: &str, value: impl Display) -> Self {
        if let Some((observer, id)) = &self.open {
            let detail = (event::clipped(key), event::clipped(value));
            let mut records = lock(&observer.records);
            let subject = records.open.iter_mut().rfind(|record| record.id == *id).map(|record| &mut record.subject);
            if let Some(Subject::Span { details, .. }) = subject {
                details.push(detail);
            }
        }
        self
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some((observer, id)) = &self.open {
            observer.end(*id, Duration::ZERO);
        }
    }
}

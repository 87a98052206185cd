//! Streams and events.
//!
//! Each stream has a thread that runs its work as late as it can: when something waits for that work, or else after a
//! lag. So a missing wait shows as stale data.
//!
//! A free or the loading of a module waits for the work on all GPUs that are peers. While a free waits, no thread of the
//! process can use an event or launch an NCCL group.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::device::{INVALID_HANDLE, NOT_READY, POOL_ACCESS, current, driver_version, expect_current};
use crate::{Code, code, lock, setting, violation};

static LAG: LazyLock<Duration> = LazyLock::new(|| Duration::from_micros(setting("GPU_DOUBLE_LAG", 5000)));
/// By handle. A device's default stream has the handle `DEFAULT + device`.
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
const DEFAULT: usize = 1 << 40;
/// The work that frees are waiting for, inside the driver's lock.
static HOLDING_UP: Mutex<Vec<Mark>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Queue {
    tasks: VecDeque<(Instant, Box<dyn FnOnce() + Send>)>,
    issued: u64,
    /// How many tasks something waits for.
    demanded: u64,
    done: u64,
    is_destroyed: bool,
}

pub struct Stream {
    pub device: usize,
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Stream {
    fn start(device: usize) -> Arc<Self> {
        let stream = Arc::new(Self { device, queue: Mutex::default(), changed: Condvar::new() });
        let worker = stream.clone();
        std::thread::spawn(move || worker.work());
        stream
    }

    fn work(&self) {
        let mut queue = lock(&self.queue);
        loop {
            let rest = match queue.tasks.front() {
                None if queue.is_destroyed => return,
                None => Duration::from_secs(3600),
                Some(_) if queue.demanded > queue.done => Duration::ZERO,
                Some((issued, _)) => LAG.saturating_sub(issued.elapsed()),
            };
            if !rest.is_zero() {
                queue = self.changed.wait_timeout(queue, rest).expect("a panic aborts").0;
                continue;
            }
            let task = queue.tasks.pop_front().expect("there is a task").1;
            drop(queue);
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(task)).is_err() {
                violation("a stream's task panicked");
            }
            queue = lock(&self.queue);
            queue.done += 1;
            self.changed.notify_all();
        }
    }

    /// The stream of `handle`, whatever context is current unless it is a default stream.
    pub fn find(handle: usize) -> Result<Arc<Self>, Code> {
        if handle > 2 {
            return Ok(lock(&STREAMS)
                .get(&handle)
                .cloned()
                .unwrap_or_else(|| violation("a stream that does not exist")));
        }
        let device = current()?;
        Ok(lock(&STREAMS).entry(DEFAULT + device).or_insert_with(|| Self::start(device)).clone())
    }

    /// The stream of `handle`, which must belong to the current context.
    pub fn current(handle: usize) -> Result<Arc<Self>, Code> {
        Self::find(handle).and_then(|stream| expect_current(stream.device).map(|()| stream))
    }

    pub fn push(&self, task: impl FnOnce() + Send + 'static) {
        let mut queue = lock(&self.queue);
        queue.tasks.push_back((Instant::now(), Box::new(task)));
        queue.issued += 1;
        if queue.issued == queue.done + 1 {
            self.changed.notify_all();
        }
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark(self.clone(), lock(&self.queue).issued)
    }
}

/// The work that a stream had been given at some moment.
#[derive(Clone)]
pub struct Mark(Arc<Stream>, u64);

impl Mark {
    pub fn is_done(&self) -> bool {
        lock(&self.0.queue).done >= self.1
    }

    /// Has the work start without further lag, and tells whether it is done.
    fn demand(&self) -> bool {
        let mut queue = lock(&self.0.queue);
        if queue.demanded < self.1 {
            queue.demanded = self.1;
            self.0.changed.notify_all();
        }
        queue.done >= self.1
    }

    pub fn wait(&self) {
        self.demand();
        drop(self.0.changed.wait_while(lock(&self.0.queue), |queue| queue.done < self.1));
    }
}

fn work_on(is_wanted: impl Fn(usize) -> bool) -> Vec<Mark> {
    lock(&STREAMS).values().filter(|stream| is_wanted(stream.device)).map(Stream::mark).collect()
}

/// All work on `device`, and on the devices that may use its pool.
pub fn work_with_peers(device: usize) -> Vec<Mark> {
    work_on(|other| other == device || lock(&POOL_ACCESS).contains(&(device, other)))
}

pub fn finish(marks: &[Mark]) {
    for mark in marks {
        mark.demand();
    }
    marks.iter().for_each(Mark::wait);
}

/// Waits for all work on `device`.
pub fn finish_all(device: usize) {
    finish(&work_on(|other| other == device));
}

/// Locks the driver until `marks` are done.
pub fn lock_driver(marks: impl IntoIterator<Item = Mark>) {
    lock(&HOLDING_UP).extend(marks);
}

pub fn is_driver_locked() -> bool {
    let mut marks = lock(&HOLDING_UP);
    marks.retain(|mark| !mark.demand());
    !marks.is_empty()
}

pub fn await_driver() {
    while is_driver_locked() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(handle: &mut usize, flags: u32) -> Code {
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    if flags != 1 {
        violation("only non-blocking streams are emulated");
    }
    code(|| {
        *handle = NEXT.fetch_add(1, Ordering::Relaxed);
        let stream = Stream::start(current()?);
        lock(&STREAMS).insert(*handle, stream);
        Ok(())
    })
}

/// A priority promises nothing about order.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(handle: &mut usize, flags: u32) -> Code {
    cuStreamCreate(handle, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: &mut i32, greatest: &mut i32) -> Code {
    code(|| current().map(|_| (*least, *greatest) = (0, -5)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(handle: usize) -> Code {
    code(|| {
        let stream = Stream::current(handle)?;
        // Its work goes on, and a synchronisation of the context still waits for that.
        let ending = stream.clone();
        stream.push(move || {
            lock(&STREAMS).remove(&handle);
            lock(&ending.queue).is_destroyed = true;
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(handle: usize) -> Code {
    code(|| Stream::current(handle).map(|stream| stream.mark().wait()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(handle: usize) -> Code {
    code(|| if Stream::current(handle)?.mark().demand() { Ok(()) } else { Err(NOT_READY) })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(handle: usize, event: &Event, _flags: u32) -> Code {
    code(|| {
        let stream = Stream::current(handle)?;
        if let Some(mark) = event.mark().filter(|mark| !Arc::ptr_eq(&mark.0, &stream) && !mark.is_done()) {
            stream.push(move || mark.wait());
        }
        Ok(())
    })
}

struct Event {
    device: usize,
    is_timed: bool,
    /// The work that it was last recorded after, and when that ended.
    recorded: Mutex<Option<(Mark, Arc<OnceLock<Instant>>)>>,
}

impl Event {
    fn mark(&self) -> Option<Mark> {
        lock(&self.recorded).as_ref().map(|recorded| recorded.0.clone())
    }

    fn time(&self) -> Result<Instant, Code> {
        let time = lock(&self.recorded).clone().filter(|_| self.is_timed).ok_or(INVALID_HANDLE)?.1;
        time.get().copied().ok_or(NOT_READY)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut *mut Event, flags: u32) -> Code {
    const DISABLE_TIMING: u32 = 2;
    await_driver();
    let new = |device| Event { device, is_timed: flags & DISABLE_TIMING == 0, recorded: Mutex::default() };
    code(|| current().map(|device| *event = Box::into_raw(Box::new(new(device)))))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(_event: Box<Event>) -> Code {
    await_driver();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: &Event, handle: usize) -> Code {
    await_driver();
    code(|| {
        expect_current(event.device)?;
        let (stream, time) = (Stream::current(handle)?, Arc::new(OnceLock::new()));
        if event.is_timed {
            let time = time.clone();
            stream.push(move || _ = time.set(Instant::now()));
        }
        *lock(&event.recorded) = Some((stream.mark(), time));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: &Event) -> Code {
    await_driver();
    if event.mark().is_none_or(|mark| mark.demand()) { 0 } else { NOT_READY }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: &Event) -> Code {
    event.mark().iter().for_each(Mark::wait);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: &mut f32, start: &Event, end: &Event) -> Code {
    if driver_version() < 12_080 {
        violation("drivers before 12.8 have no cuEventElapsedTime_v2");
    }
    cuEventElapsedTime(milliseconds, start, end)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: &mut f32, start: &Event, end: &Event) -> Code {
    code(|| {
        *milliseconds = (end.time()? - start.time()?).as_secs_f32() * 1e3;
        Ok(())
    })
}

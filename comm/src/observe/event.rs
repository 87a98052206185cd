//! What is recorded, and how it is written in the Trace Event Format.

use std::collections::HashSet;
use std::fmt::{self, Display, Write};
use std::time::Duration;

use crate::{Call, Path};

/// The most bytes that are kept of a text.
const LONGEST_TEXT: usize = 2000;

/// A call or a span. Times are nanoseconds on the job's clock.
#[derive(Clone)]
pub(super) struct Record {
    pub id: u64,
    pub thread: u64,
    pub is_helper: bool,
    pub start: u64,
    pub end: Option<u64>,
    /// Its start has been published.
    pub is_announced: bool,
    pub subject: Subject,
}

#[derive(Clone)]
pub(super) enum Subject {
    Call(CallRecord),
    Span { name: String, details: Vec<(String, String)> },
}

#[derive(Clone)]
pub(super) struct CallRecord {
    pub call: Call,
    /// Tells the communicator from the others of its ranks, with the job's number for its rank 0 and its size.
    communicator: (u64, usize, usize),
    pub path: Option<Path>,
    pub bytes: usize,
    pub detail: String,
    /// Further steps do not change the path and the bytes.
    pub is_described: bool,
    pub waiting: Duration,
    pub error: Option<String>,
}

impl CallRecord {
    pub fn new(call: Call, communicator: (u64, usize, usize)) -> Self {
        Self {
            call,
            communicator,
            path: None,
            bytes: 0,
            detail: String::new(),
            is_described: false,
            waiting: Duration::ZERO,
            error: None,
        }
    }
}

impl Record {
    pub fn has_failed(&self) -> bool {
        matches!(&self.subject, Subject::Call(observed) if observed.error.is_some())
    }
}

pub(super) fn clipped(text: impl Display) -> String {
    let mut text = text.to_string();
    text.truncate(text.floor_char_boundary(LONGEST_TEXT));
    text.shrink_to(2 * LONGEST_TEXT);
    text
}

/// A JSON string. Depending on `serde_json` for it would change type inference in users' programs.
struct Quoted<T>(T);

struct Escaping<'a, 'f>(&'a mut fmt::Formatter<'f>);

impl Write for Escaping<'_, '_> {
    fn write_str(&mut self, mut text: &str) -> fmt::Result {
        while let Some(index) = text.bytes().position(|byte| matches!(byte, b'"' | b'\\' | ..b' ')) {
            write!(self.0, "{}\\u{:04x}", &text[..index], text.as_bytes()[index])?;
            text = &text[index + 1..];
        }
        self.0.write_str(text)
    }
}

impl<T: Display> Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        write!(Escaping(f), "{}", self.0)?;
        f.write_char('"')
    }
}

/// Nanoseconds, in the format's unit.
#[derive(derive_more::Display)]
#[display("{}.{:03}", _0 / 1000, _0 % 1000)]
struct Micros(u64);

/// Writes one rank's events, each as a line that starts with a comma. A rank is a process of the timeline.
pub(super) struct Writer {
    /// Perfetto takes process 0 for the kernel, so this is the rank plus 1.
    process: usize,
    named_threads: HashSet<u64>,
    pub lines: String,
}

impl Writer {
    pub fn new(rank: usize, hostname: &str, now: u64, tolerance: Duration) -> Self {
        let mut writer = Self { process: rank + 1, named_threads: HashSet::new(), lines: String::new() };
        writer.metadata("process_name", 0, "name", Quoted(format_args!("rank {rank} on {hostname}")));
        writer.metadata("process_sort_index", 0, "sort_index", rank);
        writer.mark("joined", now, "clock_tolerance_us", Micros(tolerance.as_nanos() as u64));
        writer
    }

    fn put(&mut self, text: fmt::Arguments<'_>) {
        let _strings_take_all = self.lines.write_fmt(text);
    }

    fn metadata(&mut self, name: &str, thread: u64, key: &str, value: impl Display) {
        let process = self.process;
        self.put(format_args!(
            r#",{{"ph":"M","name":"{name}","pid":{process},"tid":{thread},"args":{{"{key}":{value}}}}}"#
        ));
        self.lines.push('\n');
    }

    /// A moment in the life of the whole rank.
    pub fn mark(&mut self, name: &str, time: u64, key: &str, value: impl Display) {
        let (process, time) = (self.process, Micros(time));
        self.put(format_args!(
            r#",{{"ph":"i","s":"p","name":"{name}","pid":{process},"ts":{time},"args":{{"{key}":{value}}}}}"#
        ));
        self.lines.push('\n');
    }

    pub fn record(&mut self, record: &Record) {
        // Thread numbers must differ between processes too.
        let (process, thread) = (self.process, (record.thread % 2000 + 1) * 1_000_000 + self.process as u64);
        if self.named_threads.insert(thread) {
            self.metadata("thread_name", thread, "name", Quoted(if record.is_helper { "helper" } else { "program" }));
        }
        self.put(format_args!(r#",{{"pid":{process},"tid":{thread},"#));
        let start = Micros(record.start);
        match (record.end, record.is_announced) {
            (None, _) => self.put(format_args!(r#""ph":"B","ts":{start}"#)),
            (Some(end), true) => self.put(format_args!(r#""ph":"E","ts":{}"#, Micros(end))),
            (Some(end), false) => {
                self.put(format_args!(r#""ph":"X","ts":{start},"dur":{}"#, Micros(end - record.start)))
            }
        }
        match &record.subject {
            Subject::Call(observed) => self.call(observed, record.end.is_some()),
            Subject::Span { name, details } => {
                self.put(format_args!(r#","cat":"span","name":{},"args":{{"#, Quoted(name)));
                for (index, (key, value)) in details.iter().enumerate() {
                    self.put(format_args!("{}{}:{}", if index == 0 { "" } else { "," }, Quoted(key), Quoted(value)));
                }
            }
        }
        self.lines.push_str("}}\n");
    }

    fn call(&mut self, observed: &CallRecord, has_ended: bool) {
        let CallRecord {
            call: call @ Call { operation, sequence, .. }, communicator: (id, first, size), bytes, ..
        } = *observed;
        let site = Quoted(call.place());
        self.put(format_args!(r#","cat":"call","name":"{operation}","args":{{"site":{site},"bytes":{bytes},"#));
        match id {
            0 => self.lines.push_str(r#""communicator":"world""#),
            _ => self.put(format_args!(r#""communicator":"{:06x} of {size} from rank {first}""#, id >> 40)),
        }
        if sequence > 0 {
            self.put(format_args!(r#","number":{sequence}"#));
        }
        if let Some(Path { transport, algorithm, .. }) = observed.path {
            self.put(format_args!(r#","path":"{transport}/{algorithm}""#));
        }
        if has_ended {
            self.put(format_args!(r#","waiting_us":{}"#, Micros(observed.waiting.as_nanos() as u64)));
        }
        if !observed.detail.is_empty() {
            self.put(format_args!(r#","detail":{}"#, Quoted(&observed.detail)));
        }
        if let Some(error) = &observed.error {
            self.put(format_args!(r#","error":{}"#, Quoted(clipped(error))));
        }
    }
}

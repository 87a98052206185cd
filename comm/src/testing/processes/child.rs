//! Following a child process, whose output holds both what it prints and messages to its parent.

use std::io::{self, Read, Write};
use std::process::ExitStatus;

use allhands_transports::processes::Subprocess;

use crate::testing::failure::POLL;

/// Starts a message, which runs to the end of the line. These control characters are not expected in a test's output.
const MESSAGE: &str = "\x1dallhands ";
/// Stands for a line break within a message.
const LINE_BREAK: &str = "\x1e";
/// Separates the fields of a message.
const SEPARATOR: &str = "\x1f";
/// The most bytes read in one poll, so that a child which never stops printing cannot hold up the deadline. It is more
/// than a pipe holds, so one poll reads all that a child has left at its exit.
const MOST_READ: u64 = 2 << 20;

/// Sends a message from a child to its parent.
pub(super) fn tell_parent(fields: &[&str]) {
    let fields: Vec<_> = fields.iter().map(|field| field.replace(SEPARATOR, " ").replace('\n', LINE_BREAK)).collect();
    // One write, so that what other threads print to standard error does not land inside the message.
    let _parent_has_ended = io::stdout().write_all(format!("{MESSAGE}{}\n", fields.join(SEPARATOR)).as_bytes());
}

/// What a child has done.
pub(super) enum Event {
    Printed(String),
    /// It has called [`tell_parent`]. The first field is the message's kind.
    Told(String, Vec<String>),
    Exited(ExitStatus),
}

/// A child process. Dropping it kills it.
pub(super) struct Child {
    process: Subprocess,
    /// The start of a line whose end has not been written yet.
    partial_line: Vec<u8>,
    pub has_exited: bool,
}

impl From<Subprocess> for Child {
    fn from(process: Subprocess) -> Self {
        Self { process, partial_line: Vec::new(), has_exited: false }
    }
}

impl Child {
    fn new_events(&mut self) -> Vec<Event> {
        // The status is read first, so that no output can follow the exit.
        let (status, unread) = (self.process.status(), &mut self.partial_line);
        let _until_empty = self.process.output.by_ref().take(MOST_READ).read_to_end(unread);
        self.has_exited = status.is_some();
        let whole_lines = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let bytes = unread.drain(..if self.has_exited { unread.len() } else { whole_lines });
        let mut events = Vec::new();
        for line in String::from_utf8_lossy(bytes.as_slice()).lines() {
            let (text, message) = line.split_once(MESSAGE).unwrap_or((line, ""));
            events.extend((!text.is_empty()).then(|| Event::Printed(text.into())));
            let mut fields = message.split(SEPARATOR).map(|field| field.replace(LINE_BREAK, "\n"));
            events
                .extend(fields.next().filter(|kind| !kind.is_empty()).map(|kind| Event::Told(kind, fields.collect())));
        }
        events.extend(status.map(Event::Exited));
        events
    }
}

/// The children's new events, each with the index of its child. If there are none, it sleeps for [`POLL`].
pub(super) fn poll(children: &mut [Child]) -> Vec<(usize, Event)> {
    let mut events = Vec::new();
    for (index, child) in children.iter_mut().enumerate().filter(|(_, child)| !child.has_exited) {
        events.extend(child.new_events().into_iter().map(|event| (index, event)));
    }
    if events.is_empty() {
        std::thread::sleep(POLL);
    }
    events
}

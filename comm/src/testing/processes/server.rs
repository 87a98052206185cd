//! The fork server, as the test's own process sees it.

use std::process::ExitStatus;

use super::copy::{Copy, Line, Order, decode, never_arrived};
use super::{Past, Verdict};
use crate::testing::inquest::{Ending, Inquest, POLL};

pub(super) struct Server {
    copy: Copy,
    /// How many calls it has been given orders for, and how many it has come to.
    ordered: usize,
    reached: usize,
    /// It has reported a result, and runs no more of the test until it is sent a line.
    is_paused: bool,
    /// Its lines since it last came to a call or reported a result.
    printed: Vec<String>,
}

/// Why the server has not come to a call.
pub(super) enum Absence {
    Ended(ExitStatus),
    Late,
}

impl Server {
    pub fn start() -> std::io::Result<Self> {
        Ok(Self { copy: Copy::start()?, ordered: 0, reached: 0, is_paused: false, printed: Vec::new() })
    }

    pub fn printed(&self) -> String {
        self.printed.join("\n    ")
    }

    /// Lets it run the test up to the call that follows `past`.
    pub fn advance(&mut self, past: &[Past], inquest: &mut Inquest) -> Result<(), Absence> {
        if std::mem::take(&mut self.is_paused) {
            self.copy.send("");
        }
        for call in &past[std::mem::replace(&mut self.ordered, past.len())..] {
            self.copy.send(&Order::Replay(call.verdict.clone()).line());
        }
        while self.reached <= past.len() {
            let (lines, status) = self.poll();
            for line in lines {
                match line {
                    Line::Printed(text) => self.printed.push(text),
                    Line::News { .. } => (self.reached, self.printed) = (self.reached + 1, Vec::new()),
                }
            }
            status.map_or(Ok(()), |status| Err(Absence::Ended(status)))?;
            if self.copy.is_off_the_clock {
                inquest.excuse_delay();
            }
            inquest.has_time_left().then_some(()).ok_or(Absence::Late)?;
        }
        Ok(())
    }

    /// Has it run the ranks of the call that follows `past`. It can serve further calls unless this is an error.
    pub fn ask(&mut self, past: &[Past], call: u64, mut inquest: Inquest) -> Result<Verdict, Verdict> {
        match self.advance(past, &mut inquest) {
            Ok(()) => self.copy.send(&Order::Serve { call }.line()),
            Err(Absence::Late) => return Err(inquest.verdict()),
            Err(Absence::Ended(status)) => {
                return Err(inquest.verdict_on_all(Ending::Failed(never_arrived(status, &self.printed))));
            }
        }
        (self.ordered, self.is_paused) = (self.ordered + 1, true);
        // The server keeps the deadline from here on.
        loop {
            let (lines, status) = self.poll();
            for line in lines {
                match line {
                    // The harness captures this, and shows it if the test fails.
                    Line::Printed(text) => println!("{text}"),
                    Line::News { kind, message } if kind == "result" => return Ok(decode(&message)),
                    Line::News { kind, message } if kind == "refused" => panic!("{message}"),
                    Line::News { message, .. } => return Err(inquest.verdict_on_all(Ending::Failed(message))),
                }
            }
            if let Some(status) = status {
                return Err(inquest.verdict_on_all(Ending::Failed(format!("had a parent that ended with {status}"))));
            }
        }
    }

    fn poll(&mut self) -> (Vec<Line>, Option<ExitStatus>) {
        let (lines, status) = self.copy.poll();
        if lines.is_empty() {
            std::thread::sleep(POLL);
        }
        (lines, status)
    }
}

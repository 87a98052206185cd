//! Statuses and the uplink over MPI. Both send lines of text, cut into as many control messages as they need.

use std::collections::{HashMap, HashSet};

use super::library::Ownership;
use super::session::{Control, ControlState, MAX_TEXT, Session};
use crate::{Fault, Sink, StatusBoard, Uplink, lock};

/// The uplink takes no more lines while so many control messages are in flight.
const MAX_OUTBOX: usize = 2048;

/// Joins the pieces that ranks send into lines. It holds each rank's unfinished line.
#[derive(Default)]
pub(super) struct Assembler(HashMap<usize, String>);

impl Assembler {
    /// Returns the lines that `piece` completes.
    pub fn add(&mut self, from: usize, piece: &str) -> String {
        let text = self.0.entry(from).or_default();
        text.push_str(piece);
        text.drain(..text.rfind('\n').map_or(0, |end| end + 1)).collect()
    }
}

#[derive(Default)]
pub(super) struct Statuses {
    /// This rank's status with its line break, or nothing before the first.
    own: String,
    /// The ranks that are to get it, and those whose answers we wait for.
    pub askers: Vec<usize>,
    asked: HashSet<usize>,
    unfinished: Assembler,
    arrived: HashMap<usize, String>,
}

impl Statuses {
    pub fn take_piece(&mut self, from: usize, piece: &str) {
        if let Some(status) = self.unfinished.add(from, piece).strip_suffix('\n') {
            self.arrived.insert(from, status.into());
            self.asked.remove(&from);
        }
    }
}

impl Session {
    fn send_lines(&self, state: &mut ControlState, to: &[usize], kind: Control, mut lines: &str) -> Result<(), Fault> {
        while !lines.is_empty() {
            let (piece, rest) = lines.split_at(lines.floor_char_boundary(MAX_TEXT));
            self.send_control_locked(state, to.iter().map(|&rank| (rank, 0)), kind, piece)?;
            lines = rest;
        }
        Ok(())
    }

    /// Sends this rank's status, if it has one, to all that are to get it.
    pub fn send_status(&self, state: &mut ControlState) -> Result<(), Fault> {
        if state.statuses.own.is_empty() || state.statuses.askers.is_empty() {
            return Ok(());
        }
        let (askers, status) = (std::mem::take(&mut state.statuses.askers), state.statuses.own.clone());
        self.send_lines(state, &askers, Control::Status, &status)
    }
}

// Errors are ignored here: if MPI refuses a control message, the wait that it is about fails too.
impl StatusBoard for Session {
    fn set(&self, status: &str) {
        lock(&self.state).statuses.own = format!("{status}\n");
    }

    fn ask(&self, rank: usize) {
        if lock(&self.state).statuses.asked.insert(rank) {
            let _best_effort = self.send_control([(rank, 0)].into_iter(), Control::StatusRequest, "");
        }
    }

    fn show(&self, rank: usize) {
        let state = &mut *lock(&self.state);
        state.statuses.askers.push(rank);
        let _best_effort = self.send_status(state);
    }

    fn take(&self) -> Vec<(usize, String)> {
        lock(&self.state).statuses.arrived.drain().collect()
    }
}

impl Uplink for Session {
    fn send(&self, lines: &str) -> bool {
        let state = &mut *lock(&self.state);
        state.outbox.len() < MAX_OUTBOX && self.send_lines(state, &[0], Control::Lines, lines).is_ok()
    }

    fn receive(&self, sink: Sink) {
        lock(&self.state).sink = Some(sink);
    }

    fn progress(&self) -> bool {
        self.poll_control() == Ok(false)
    }

    fn is_borrowed(&self) -> bool {
        self.ownership != Ownership::Own
    }
}

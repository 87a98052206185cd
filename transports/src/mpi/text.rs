//! Statuses and the uplink over MPI. Both send lines of text, cut into as many control messages as they need.

use std::collections::{HashMap, HashSet};

use super::library::Tenure;
use super::session::{Board, MAX_TEXT, News, Session};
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
    fn send_lines(&self, board: &mut Board, to: &[usize], news: News, mut lines: &str) -> Result<(), Fault> {
        while !lines.is_empty() {
            let (piece, rest) = lines.split_at(lines.floor_char_boundary(MAX_TEXT));
            self.tell_on(board, to.iter().map(|&rank| (rank, 0)), news, piece)?;
            lines = rest;
        }
        Ok(())
    }

    /// Sends this rank's status, if it has one, to all that are to get it.
    pub fn send_status(&self, board: &mut Board) -> Result<(), Fault> {
        if board.statuses.own.is_empty() || board.statuses.askers.is_empty() {
            return Ok(());
        }
        let (askers, status) = (std::mem::take(&mut board.statuses.askers), board.statuses.own.clone());
        self.send_lines(board, &askers, News::Status, &status)
    }
}

// Errors are ignored here: if MPI refuses a control message, the wait that it is about fails too.
impl StatusBoard for Session {
    fn set(&self, status: &str) {
        lock(&self.board).statuses.own = format!("{status}\n");
    }

    fn ask(&self, rank: usize) {
        if lock(&self.board).statuses.asked.insert(rank) {
            let _best_effort = self.tell([(rank, 0)], News::Question, "");
        }
    }

    fn show(&self, rank: usize) {
        let board = &mut *lock(&self.board);
        board.statuses.askers.push(rank);
        let _best_effort = self.send_status(board);
    }

    fn take(&self) -> Vec<(usize, String)> {
        lock(&self.board).statuses.arrived.drain().collect()
    }
}

impl Uplink for Session {
    fn send(&self, lines: &str) -> bool {
        let board = &mut *lock(&self.board);
        board.outbox.len() < MAX_OUTBOX && self.send_lines(board, &[0], News::Lines, lines).is_ok()
    }

    fn receive(&self, sink: Sink) {
        lock(&self.board).sink = Some(sink);
    }

    fn tend(&self) -> bool {
        self.listen() == Ok(false)
    }

    fn is_borrowed(&self) -> bool {
        self.tenure != Tenure::Own
    }
}

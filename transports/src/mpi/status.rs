//! Statuses over MPI. Each is sent as news, in pieces, and ends with a line break.

use std::collections::{HashMap, HashSet};

use super::session::{Board, MAX_TEXT, News, Session};
use crate::{Fault, StatusBoard, lock};

#[derive(Default)]
pub(super) struct Statuses {
    /// None before the first.
    own: Option<String>,
    /// The ranks that are to get it, and those whose answers we wait for.
    pub askers: Vec<usize>,
    asked: HashSet<usize>,
    begun: HashMap<usize, String>,
    arrived: HashMap<usize, String>,
}

impl Statuses {
    pub fn take_piece(&mut self, from: usize, piece: &str) {
        self.begun.entry(from).or_default().push_str(piece.trim_end_matches('\n'));
        if piece.ends_with('\n') {
            self.arrived.extend(self.begun.remove_entry(&from));
            self.asked.remove(&from);
        }
    }
}

impl Session {
    /// Sends this rank's status, if it has one, to all that are to get it.
    pub fn send_status(&self, board: &mut Board) -> Result<(), Fault> {
        let Some(status) = board.statuses.own.as_ref().filter(|_| !board.statuses.askers.is_empty()).cloned() else {
            return Ok(());
        };
        let (askers, mut rest) = (std::mem::take(&mut board.statuses.askers), &status[..]);
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(MAX_TEXT));
            self.tell_on(board, askers.iter().map(|&rank| (rank, 0)), News::Status, piece)?;
        }
        Ok(())
    }
}

// If MPI refuses some news, the wait that it is about fails too.
impl StatusBoard for Session {
    fn set(&self, status: &str) {
        lock(&self.board).statuses.own = Some(format!("{status}\n"));
    }

    fn ask(&self, rank: usize) {
        let board = &mut *lock(&self.board);
        if board.statuses.asked.insert(rank) {
            let _best_effort = self.tell_on(board, [(rank, 0)].into_iter(), News::Question, "");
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

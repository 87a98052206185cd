//! The messages of exchanges that were started, and whose plans were dropped before they had ended.

use std::sync::Mutex;

use allhands_transports::{lock, report};

use super::links::Letters;
use crate::Request;

/// A grid's abandoned exchanges. Dropping it waits for them, since a message leaves only once its peer asks for it.
///
/// The drop of a communicator would give them up after half a second, and under MPI that fails the whole job. Waiting
/// here and not in the plan's drop lets a rank go on to other calls for as long as it keeps the grid.
#[derive(Default)]
pub(super) struct Abandoned(Mutex<Vec<Request<Vec<Letters>>>>);

impl Abandoned {
    /// Keeps `request` going, and frees those that have ended.
    pub fn adopt(&self, request: Request<Vec<Letters>>) {
        let mut requests = lock(&self.0);
        requests.push(request);
        requests.extract_if(.., Request::is_finished).for_each(conclude);
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            lock(&self.0).drain(..).for_each(conclude);
        }
    }
}

/// Waits for `request`. A fault fails the job and has no caller to go to, so it is printed.
fn conclude(request: Request<Vec<Letters>>) {
    if let Err(failed) = request.wait()
        && !failed.error.is_recoverable()
    {
        report(format_args!("a halo update or reshard that was started and dropped has failed: {failed}"));
    }
}

//! The settings of a job.

use std::panic::{RefUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allhands_transports::{Backoff, Fault};

use super::{Rule, Transport, Tuning};
use crate::base::{IS_HELPER_THREAD, digest};

#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// The transport that is forced, if it is one for host memory.
    pub transport: Option<Transport>,
    /// If it is one for device memory, which leaves the host's to be chosen.
    pub gpu_transport: Option<Transport>,
    pub paths: Vec<Rule>,
    pub tuning: Tuning,
    pub timeout: Duration,
    /// What ranks compare. It differs from `timeout` only in the doctor's trials.
    pub asked_timeout: Duration,
    /// The most bytes that are handed to the kernel or to a library at once.
    pub max_transfer: usize,
    pub trace: Option<PathBuf>,
    /// The summary is printed at the end.
    pub summary: bool,
    pub count: bool,
    pub wait_hook: Option<WaitHook>,
}

impl Settings {
    pub fn forced(&self) -> Option<Transport> {
        self.transport.or(self.gpu_transport)
    }

    /// Whether `transport` is forced, or named by a rule.
    #[cfg(target_os = "linux")]
    pub fn asks_for(&self, transport: Transport) -> bool {
        self.transport == Some(transport) || self.paths.iter().any(|rule| rule.transport == Some(transport))
    }

    /// Calls the program's hook, if it has one and this is its thread. A panic there becomes a fault, since a wait must
    /// not unwind while peers use its buffers.
    pub fn poll_wait_hook(&self) -> Result<(), Fault> {
        let Some(hook) = self.wait_hook.as_ref().filter(|_| !IS_HELPER_THREAD.get()) else { return Ok(()) };
        let outcome = catch_unwind(&*hook.function).unwrap_or_else(|_| Err("its hook panicked".into()));
        outcome.map_err(|reason| Fault::System(format!("a wait was interrupted: {reason}")))
    }

    /// One line for each setting that must be equal on all ranks.
    pub fn listing(&self) -> String {
        let paths: Vec<String> = self.paths.iter().map(Rule::to_string).collect();
        let tuning = match self.tuning == Tuning::default() {
            true => String::new(),
            false => format!("a table with checksum {:016x}", digest(format!("{:?}", self.tuning).as_bytes())),
        };
        format!(
            "ALLHANDS_TRANSPORT={}\nALLHANDS_TIMEOUT={}\nALLHANDS_SPLIT={}\nALLHANDS_TUNING={tuning}\n\
             ALLHANDS_TRACE is {}\nALLHANDS_SUMMARY={}\nBuilder::count({})\nALLHANDS_PATHS={}",
            self.forced().map_or("auto", Transport::name),
            self.asked_timeout.as_secs_f64(),
            self.max_transfer,
            if self.trace.is_some() { "set" } else { "not set" },
            if self.summary { "on" } else { "off" },
            self.count,
            paths.join(","),
        )
    }
}

/// A function of the program's that waits call. See [`crate::Builder::wait_hook`].
#[derive(derive_more::Debug, Clone)]
#[debug("a hook for every {period:?}")]
pub(crate) struct WaitHook {
    pub period: Duration,
    pub function: Arc<dyn Fn() -> Result<(), String> + Send + Sync + RefUnwindSafe>,
}

impl WaitHook {
    /// `backoff` with no stage that is longer than the period.
    pub fn limit(&self, backoff: Backoff) -> Backoff {
        Backoff {
            yield_for: backoff.yield_for.min(self.period),
            max_sleep: backoff.max_sleep.min(self.period),
            ..backoff
        }
    }
}

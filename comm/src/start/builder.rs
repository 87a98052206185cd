//! The settings, from a [`Builder`] or else from the environment.

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::config::{Settings, Tuning, WaitHook, parse_rules, parse_size};
use crate::{Error, Result, Transport};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// Well within both MPI's `int` counts and the most that `process_vm_readv` moves.
const MAX_SPLIT: usize = 1 << 30;
/// A table is a few dozen lines.
const MAX_TUNING_BYTES: u64 = 64 << 10;

/// Settings for starting a job. What is not set here comes from the environment.
///
/// ```
/// use allhands::{Builder, Operation, Transport};
///
/// let builder = Builder::new().paths("all_reduce:1M..=shm/split").timeout(std::time::Duration::from_secs(10));
/// builder.spawn(2, |comm| assert_eq!(comm.path(Operation::AllReduce, 1 << 20).transport, Transport::Shm))?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    transport: Option<Option<Transport>>,
    paths: Option<String>,
    tuning: Option<PathBuf>,
    timeout: Option<Duration>,
    /// Takes the place of the timeout, which is still read and compared. The doctor sets it.
    pub(crate) trial_timeout: Option<Duration>,
    split: Option<usize>,
    trace: Option<PathBuf>,
    count: bool,
    wait_hook: Option<WaitHook>,
}

impl Builder {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces one transport, or with `None` none, in place of `ALLHANDS_TRANSPORT`.
    pub fn transport(self, transport: impl Into<Option<Transport>>) -> Self {
        Self { transport: Some(transport.into()), ..self }
    }

    /// Rules such as `all_reduce:..64K=shm,all_to_all=mpi`, in place of `ALLHANDS_PATHS`.
    pub fn paths(self, rules: impl Into<String>) -> Self {
        Self { paths: Some(rules.into()), ..self }
    }

    /// A table that `allhands tune` wrote, in place of `ALLHANDS_TUNING`.
    pub fn tuning(self, file: impl Into<PathBuf>) -> Self {
        Self { tuning: Some(file.into()), ..self }
    }

    /// How long a wait may go without progress, in place of `ALLHANDS_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub(crate) fn or_timeout(self, timeout: Duration) -> Self {
        Self { timeout: self.timeout.or(Some(timeout)), ..self }
    }

    /// The most bytes handed to the kernel or to MPI, or staged for a GPU, at once, in place of `ALLHANDS_SPLIT`: from 1 KiB to 1 GiB.
    pub fn split(self, bytes: usize) -> Self {
        Self { split: Some(bytes), ..self }
    }

    /// A file for a Perfetto timeline of all ranks, in place of `ALLHANDS_TRACE`. It is written on the host of rank 0.
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Whether calls are [counted](crate::Communicator::counters) even if there is no timeline and no printed summary.
    pub fn count(self, count: bool) -> Self {
        Self { count, ..self }
    }

    /// Has every thread of the program that waits for other ranks call `hook`, at least about once in each `period`.
    ///
    /// A front for another language uses it to notice signals, or to keep another library's messages moving. An error
    /// ends the wait as an [`Error::System`] with that text, on all ranks, and poisons the communicator. A call that
    /// completes just then succeeds, and a later one fails. The hook must not call this library.
    pub fn wait_hook(self, period: Duration, hook: impl Fn() -> Result<(), String> + Send + Sync + 'static) -> Self {
        let hook = AssertUnwindSafe(hook);
        Self { wait_hook: Some(WaitHook { period, function: Arc::new(move || (*hook)()) }), ..self }
    }

    pub(super) fn settings(&self) -> Result<Settings> {
        start_log()?;
        let paths = self.paths.as_deref().map(parse_rules);
        let forced = setting("TRANSPORT", self.transport.map(Ok), Transport::parse_or_auto)?.flatten();
        let timeout = setting("TIMEOUT", self.timeout.map(check_timeout), parse_timeout)?.unwrap_or(DEFAULT_TIMEOUT);
        let parse_split = |text: &str| parse_size(text, 0).and_then(check_split);
        Ok(Settings {
            transport: forced.filter(|forced| !forced.is_for_gpus()),
            gpu_transport: forced.filter(|forced| forced.is_for_gpus()),
            paths: setting("PATHS", paths, parse_rules)?.unwrap_or_default(),
            tuning: setting("TUNING", self.tuning.as_ref().map(read_tuning), |file| read_tuning(file))?
                .unwrap_or_default(),
            timeout: self.trial_timeout.unwrap_or(timeout),
            asked_timeout: timeout,
            max_transfer: setting("SPLIT", self.split.map(check_split), parse_split)?.unwrap_or(MAX_SPLIT),
            trace: setting("TRACE", self.trace.clone().map(Ok), |file| Ok(file.into()))?,
            summary: setting("SUMMARY", None, parse_switch)?.unwrap_or(false),
            count: self.count,
            wait_hook: self.wait_hook.clone(),
        })
    }
}

/// The value that the program gave, or else the variable `ALLHANDS_{name}` if it is set and not blank.
fn setting<T>(
    name: &str,
    given: Option<Result<T, String>>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let variable = format!("ALLHANDS_{name}");
    let source = if given.is_some() { format!("Builder::{}", name.to_ascii_lowercase()) } else { variable.clone() };
    let from_environment = || {
        let text = std::env::var_os(variable)?.to_string_lossy().trim().to_owned();
        (!text.is_empty()).then(|| parse(&text))
    };
    given.or_else(from_environment).transpose().map_err(|error| Error::Config(format!("{source}: {error}")))
}

fn parse_switch(text: &str) -> Result<bool, String> {
    match &*text.to_ascii_lowercase() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err(format!("`{text}` is no switch; use on or off")),
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let seconds = text.trim_end_matches(['s', 'S']).trim().parse::<f64>().ok().filter(|seconds| *seconds >= 0.0);
    let seconds = seconds.ok_or_else(|| format!("`{text}` is no number of seconds"))?;
    check_timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

fn check_timeout(timeout: Duration) -> Result<Duration, String> {
    match timeout.is_zero() {
        true => Err("it must be above 0 seconds; `inf` or `Duration::MAX` means no limit".into()),
        false => Ok(timeout),
    }
}

fn check_split(bytes: usize) -> Result<usize, String> {
    if (1024..=MAX_SPLIT).contains(&bytes) { Ok(bytes) } else { Err("it must be from 1K to 1G".into()) }
}

fn read_tuning(file: impl AsRef<std::path::Path>) -> Result<Tuning, String> {
    use std::io::Read;
    let mut text = String::new();
    let read = std::fs::File::open(&file).and_then(|open| open.take(MAX_TUNING_BYTES + 1).read_to_string(&mut text));
    let tuning = match read {
        Err(error) => Err(error.to_string()),
        Ok(len) if len as u64 > MAX_TUNING_BYTES => Err(format!("a table has at most {MAX_TUNING_BYTES} bytes")),
        Ok(_) => Tuning::parse(&text),
    };
    tuning.map_err(|error| format!("{}: {error}", file.as_ref().display()))
}

/// Prints `tracing` events on standard error if `ALLHANDS_LOG` asks for it and the program has no subscriber.
fn start_log() -> Result<()> {
    let parse = |text: &str| {
        let level = text.parse::<tracing::level_filters::LevelFilter>();
        level.map_err(|_| format!("`{text}` is no level; use one of off, error, warn, info, debug, trace"))
    };
    if let Some(level) = setting("LOG", None, parse)? {
        let log = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr);
        let _unless_there_is_one = log.with_timer(tracing_subscriber::fmt::time::uptime()).try_init();
    }
    Ok(())
}

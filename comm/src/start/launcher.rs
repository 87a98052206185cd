//! Starting ranks as processes of this host.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use allhands_transports::explain;
use allhands_transports::processes::{Launch, Role};

use crate::{Error, Result};

/// What `allhands run` does, for programs that start their own ranks.
///
/// ```no_run
/// fn main() -> Result<std::process::ExitCode, Box<dyn std::error::Error>> {
///     if !allhands::launched() {
///         return Ok(allhands::Launcher::new(4).run(std::env::current_exe()?, std::env::args_os().skip(1))?);
///     }
///     println!("this is rank {}", allhands::init()?.rank());
///     Ok(std::process::ExitCode::SUCCESS)
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Launcher(Launch);

impl Launcher {
    /// A launcher of `ranks` processes.
    pub fn new(ranks: usize) -> Self {
        Self(Launch { ranks, pin: true, keep_going: false, kill_orphans: false, role: Role::Alone })
    }

    /// Whether each rank is pinned to its share of the cores, where they divide fairly. The default is yes.
    pub fn pin(self, pin: bool) -> Self {
        Self(Launch { pin, ..self.0 })
    }

    /// Whether the other ranks may run on after one has failed, so that they can
    /// [`shrink`](crate::Communicator::shrink). By default they get two seconds to report, and are then stopped.
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self(Launch { keep_going, ..self.0 })
    }

    /// Whether processes that the ranks leave behind are killed at the end. This process then adopts the orphans of
    /// all its descendants for good, so the default is no.
    pub fn kill_orphans(self, kill_orphans: bool) -> Self {
        Self(Launch { kill_orphans, ..self.0 })
    }

    /// The first of the two processes of `allhands run`, which launches the second.
    #[doc(hidden)]
    pub fn outer() -> Self {
        Self(Launch { kill_orphans: true, role: Role::Outer, ..Self::new(1).0 })
    }

    /// The second, which launches `ranks`.
    #[doc(hidden)]
    pub fn inner(ranks: usize) -> Self {
        Self(Launch { kill_orphans: true, role: Role::Inner, ..Self::new(ranks).0 })
    }

    /// Runs the ranks to their end, and returns the code for this process to exit with: success if all succeeded,
    /// and else that of the first to fail, or 128 plus the signal that killed it.
    ///
    /// The ranks share this process's standard output and error, and rank 0 gets its standard input. They die if this
    /// process does. During this call, it passes termination signals on to them instead of dying of them.
    pub fn run(
        &self,
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Result<ExitCode> {
        if self.0.ranks == 0 {
            return Err(Error::Config("a job needs at least one rank".into()));
        }
        let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
        let program = program.as_ref();
        let failed = |error: std::io::Error| {
            let (name, is_bare) = (program.display(), !program.as_encoded_bytes().contains(&b'/'));
            let is_here = error.kind() == ErrorKind::NotFound && is_bare && Path::new(program).is_file();
            let hint = if is_here { format!("; for the one in this folder, write ./{name}") } else { String::new() };
            Error::Startup(format!("cannot run {name}: {}{hint}", explain(&error)))
        };
        self.0.run(program, &args).map(ExitCode::from).map_err(failed)
    }
}

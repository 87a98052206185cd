//! Setting a communicator up for device buffers, and choosing their paths.
//!
//! Every step of the set-up succeeds on all ranks or counts as failed on all, so all come to the same paths.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use allhands_transports::gpu::{self, Arena, Import, Kernel, Queue, Region, nccl};
use allhands_transports::{Fault, lock};

use crate::communicator::Core;
use crate::cudarc::driver::{CudaContext, CudaEvent};
use crate::path::Rule;
use crate::turn::Turn;
use crate::{Algorithm, Call, Communicator, Error, Operation, Path, Reason, Result, Transport};

/// The size from which more than two ranks split an all-reduce: the second round then costs less than it saves.
const SPLIT_FROM: usize = 256 << 10;

/// What carries a communicator's device buffers.
pub(crate) struct Connection {
    pub(super) nccl: Option<nccl::Communicator>,
    /// Each rank's arena, if IPC is used.
    imports: Vec<Import>,
    arena: Mutex<Arena>,
    /// The last call that may have left work on a stream, and the end of that work.
    pub(super) unfinished: Mutex<Option<(Call, Arc<CudaEvent>)>>,
    /// The call that has started an NCCL group but has yet to record the end of its work, and when it did so.
    pub(super) launching: Mutex<Option<(Call, Instant)>>,
    /// Whether all ranks can reduce with our kernels.
    pub(super) has_kernels: bool,
    /// The rules for device buffers. The last one matches every call.
    rules: Vec<(Reason, Rule)>,
    ranks: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub path: Path,
    /// A rule names the algorithm, so NCCL's own collectives are not to be used.
    pub names_algorithm: bool,
}

impl Connection {
    pub fn choose(&self, operation: Operation, bytes: usize) -> Choice {
        let bytes = if operation.has_private_size() { usize::MAX - 1 } else { bytes };
        let matches =
            |rule: &Rule| rule.operation.is_none_or(|named| named == operation) && rule.bytes.contains(&bytes);
        let (reason, rule) = self.rules.iter().find(|(_, rule)| matches(rule)).expect("the last rule matches");
        let splits = rule.algorithm.map_or(self.ranks > 2 && bytes >= SPLIT_FROM, |named| named == Algorithm::Split);
        let algorithm = if splits && operation == Operation::AllReduce { Algorithm::Split } else { Algorithm::Direct };
        let path = Path { transport: rule.transport.unwrap_or(Transport::Pinned), algorithm, reason: *reason };
        Choice { path, names_algorithm: rule.algorithm.is_some() }
    }

    /// The arena of `rank`, on a path through IPC.
    pub fn arena_of(&self, rank: usize) -> Region<'_> {
        self.imports[rank].region()
    }

    /// Lends `body` this rank's arena. Calls that do so take turns, on the host and on the GPU, and are watched.
    pub fn with_arena<R>(&self, call: Call, queue: &Queue, body: impl FnOnce(Region<'_>) -> R) -> Result<R, Fault> {
        let mut arena = lock(&self.arena);
        let outcome = arena.with(queue, |region| {
            let outcome = body(region);
            // Unless the watchdog has taken the event, the arena can then record it anew.
            lock(&self.unfinished).take();
            outcome
        })?;
        *lock(&self.unfinished) = Some((call, arena.uses()));
        *lock(&self.launching) = None;
        Ok(outcome)
    }

    /// Puts `calls` on the stream as one group. The arena must be [held](Self::with_arena).
    pub fn start_nccl<'a>(
        &self,
        core: &Core,
        call: Call,
        queue: &Queue,
        calls: impl IntoIterator<Item = nccl::Call<'a>>,
    ) -> Result<(), Fault> {
        let nccl = self.nccl.as_ref().expect("a path names NCCL only if there is one");
        *lock(&self.launching) = Some((call, Instant::now()));
        // SAFETY: the last holder of the arena left it ready, and this one leaves it ready or has it aborted.
        unsafe { nccl.start(queue, calls) };
        core.await_nccl(call, nccl).inspect_err(|fault| drop(core.fail(call, fault.clone())))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A failed call may have left reads of peers' arenas on a stream.
        if self.last_work().is_some() {
            std::mem::forget(std::mem::take(&mut self.imports));
        }
    }
}

/// The rules for device buffers that the settings give.
fn asked(core: &Core) -> Vec<(Reason, Rule)> {
    let for_gpus = core.rules.iter().filter(|rule| rule.transport.is_some_and(Transport::is_for_gpus));
    let forced = core.job.settings.gpu_transport.map(|forced| (Reason::Forced, Rule::everything(forced)));
    for_gpus.map(|rule| (Reason::Rule, rule.clone())).chain(forced).collect()
}

/// What a step of the set-up gave this rank, or why it failed on some rank.
pub(super) type Verdict<T> = std::result::Result<T, String>;

impl Turn<'_> {
    pub(super) fn verdict<T>(&mut self, own: std::result::Result<T, impl ToString>) -> Result<Verdict<T>> {
        let problem = own.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let lens = self.share(problem.len())?;
        let Some(first) = lens.iter().position(|&len| len > 0) else { return Ok(own.map_err(|_| problem)) };
        let problems = self.share_lists(problem.as_bytes(), &lens)?;
        Ok(Err(format!("on {}, {}", self.core.name(&[first]), String::from_utf8_lossy(&problems[..lens[first]]))))
    }

    fn map_arenas(&mut self, context: &Arc<CudaContext>, arena: &Arena) -> Result<Verdict<Vec<Import>>> {
        let core = self.core;
        if core.topology.hosts.len() > 1 {
            return Ok(Err(format!("the ranks are on {} hosts", core.topology.hosts.len())));
        }
        let one_process = core.links.local.is_threads() || core.size() == 1;
        let exports = match self.verdict(arena.export(one_process))? {
            Ok(own) => self.share(own)?,
            Err(problem) => return Ok(Err(problem)),
        };
        // SAFETY: each is a rank's export, made for this kind of peer.
        let import = |(rank, export)| unsafe { Import::new(context, export, one_process || rank == core.rank) };
        self.verdict(exports.into_iter().enumerate().map(import).collect::<std::result::Result<Vec<_>, _>>())
    }
}

impl Communicator {
    #[track_caller]
    pub(crate) fn connect_if_asked(&self) -> Result<()> {
        match asked(&self.core).is_empty() {
            true => Ok(()),
            false => self.connection(&mut Turn::before_all(&self.core, Operation::Connect)).map(drop),
        }
    }

    /// The connection, which is set up now if there is none. All ranks have agreed on the call of `turn`.
    pub(super) fn connection(&self, turn: &mut Turn<'_>) -> Result<&Connection> {
        if let Some(connection) = self.core.gpus.get() {
            return Ok(connection);
        }
        let connection = self.set_up(turn)?;
        let connection = self.core.gpus.get_or_init(|| connection);
        if connection.nccl.is_some() && self.core.links.all().all(|link| link.allows_helper_threads()) {
            super::watch::start_watchdog(&self.core, &super::context(self)?).map_err(|fault| turn.fail(fault))?;
        }
        Ok(connection)
    }

    fn set_up(&self, turn: &mut Turn<'_>) -> Result<Connection> {
        let (core, mut rules) = (&*self.core, asked(&self.core));
        let asks_for = |transport| rules.iter().find(|(_, rule)| rule.transport == Some(transport));
        let refusal = |(reason, rule): &(Reason, Rule), problem: &str| {
            let source = if *reason == Reason::Forced { "ALLHANDS_TRANSPORT" } else { "a path rule" };
            Error::Config(format!("{source} asks for {}, but {problem}", rule.transport.unwrap_or(Transport::Pinned)))
        };
        let open = || {
            let context = super::context(self).map_err(|error| Fault::System(error.to_string()))?;
            Ok::<_, Fault>((gpu::identity(&context)?, Arena::new(&context)?, context))
        };
        let (identity, arena, context) = turn.verdict(open())?.map_err(|problem| match rules.first() {
            Some(rule) => refusal(rule, &problem),
            None => Error::Gpu(format!("{}: {problem}", turn.call)),
        })?;
        let mut gpus = turn.share(identity)?;
        gpus.sort_unstable();
        gpus.dedup();

        // A transport that is forced for the host carries device buffers too, through pinned memory.
        let is_free = core.job.settings.forced().is_none();
        let nccl = match asks_for(Transport::Nccl) {
            Some(rule) => Ok(turn.join_nccl(&context)?.map_err(|problem| refusal(rule, &problem))?),
            None if !is_free => Err("another transport is forced".into()),
            None if core.size() == 1 => Err("there is one rank".into()),
            None if gpus.len() < core.size() => Err("ranks share a GPU".into()),
            None => turn.join_nccl(&context)?,
        };
        let imports = match asks_for(Transport::Ipc) {
            Some(rule) => Ok(turn.map_arenas(&context, &arena)?.map_err(|problem| refusal(rule, &problem))?),
            None if is_free && nccl.is_err() => turn.map_arenas(&context, &arena)?,
            None => Err("it is not needed".into()),
        };
        let compiler = turn.verdict(gpu::compiler_version())?;
        if core.rank == 0 {
            for (what, problem) in
                [("nccl", nccl.as_ref().err()), ("ipc", imports.as_ref().err()), ("nvrtc", compiler.as_ref().err())]
            {
                problem.inspect(|problem| tracing::info!(target: "allhands", "{what} is not used: {problem}"));
            }
        }
        rules.push(match (is_free, &nccl, &imports) {
            (false, ..) => (Reason::Forced, Rule::everything(Transport::Pinned)),
            (true, Ok(_), _) => (Reason::BuiltIn, Rule::everything(Transport::Nccl)),
            (true, _, Ok(_)) => (Reason::BuiltIn, Rule::everything(Transport::Ipc)),
            (true, ..) => (Reason::BuiltIn, Rule::everything(Transport::Pinned)),
        });
        Ok(Connection {
            nccl: nccl.ok(),
            imports: imports.unwrap_or_default(),
            arena: Mutex::new(arena),
            unfinished: Mutex::default(),
            launching: Mutex::default(),
            has_kernels: compiler.is_ok() && core.size() <= Kernel::MAX_SOURCES,
            rules,
            ranks: core.size(),
        })
    }
}

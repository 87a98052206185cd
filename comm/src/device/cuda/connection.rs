//! Setting a communicator up for device buffers, and choosing their paths.
//!
//! Every step of the set-up succeeds on all ranks or counts as failed on all, so all come to the same paths.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use allhands_transports::gpu::{self, Arena, Import, Kernel, Queue, Region, nccl};
use allhands_transports::{Fault, lock};

use super::Device;
use crate::algorithms::Executor;
use crate::config::Rule;
use crate::group::Group;
use crate::{Algorithm, Call, Error, Operation, Path, Reason, Result, Transport};
use allhands_transports::gpu::cudarc::driver::{CudaContext, CudaEvent};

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
            // Unless the monitor has taken the event, the arena can then record it anew.
            lock(&self.unfinished).take();
            outcome
        })?;
        *lock(&self.unfinished) = Some((call, arena.uses()));
        *lock(&self.launching) = None;
        Ok(outcome)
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
fn asked(group: &Group) -> Vec<(Reason, Rule)> {
    let for_gpus = group.rules.iter().filter(|rule| rule.transport.is_some_and(Transport::is_for_gpus));
    let forced = group.job.settings.gpu_transport.map(|forced| (Reason::Forced, Rule::everything(forced)));
    for_gpus.map(|rule| (Reason::Rule, rule.clone())).chain(forced).collect()
}

/// What a step of the set-up gave this rank, or why it failed on some rank.
pub(super) type Verdict<T> = std::result::Result<T, String>;

impl Executor<'_> {
    pub(super) fn verdict<T>(&mut self, own: std::result::Result<T, impl ToString>) -> Result<Verdict<T>> {
        let problem = own.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let problems = self.all_gather_text(&problem)?;
        let Some(first) = problems.iter().position(|problem| !problem.is_empty()) else {
            return Ok(own.map_err(|_| problem));
        };
        Ok(Err(format!("on {}, {}", self.group.name(&[first]), problems[first])))
    }

    fn map_arenas(&mut self, context: &Arc<CudaContext>, arena: &Arena) -> Result<Verdict<Vec<Import>>> {
        let group = self.group;
        if group.topology.hosts.len() > 1 {
            return Ok(Err(format!("the ranks are on {} hosts", group.topology.hosts.len())));
        }
        let one_process = group.links.ranks_are_threads() || group.size() == 1;
        let exports = match self.verdict(arena.export(one_process))? {
            Ok(own) => self.all_gather(own)?,
            Err(problem) => return Ok(Err(problem)),
        };
        // SAFETY: each is a rank's export, made for this kind of peer.
        let import = |(rank, export)| unsafe { Import::new(context, export, one_process || rank == group.rank) };
        self.verdict(exports.into_iter().enumerate().map(import).collect::<std::result::Result<Vec<_>, _>>())
    }
}

impl Device {
    /// Whether the settings name a transport for device buffers.
    pub fn is_asked_for(&self) -> bool {
        !asked(&self.group).is_empty()
    }

    /// The connection, which is set up now if there is none. All ranks have agreed on the call of `executor`.
    pub fn connect(self: &Arc<Self>, executor: &mut Executor<'_>) -> Result<&Connection> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let connection = self.set_up(executor)?;
        let connection = self.connection.get_or_init(|| connection);
        if connection.nccl.is_some() && self.group.links.allow_helper_threads() {
            self.start_monitor(&self.context()?).map_err(|fault| executor.fail(fault))?;
        }
        Ok(connection)
    }

    /// Puts `calls` on the stream as one NCCL group. The arena must be [held](Connection::with_arena).
    pub(super) fn start_nccl<'a>(
        &self,
        call: Call,
        queue: &Queue,
        calls: impl IntoIterator<Item = nccl::Call<'a>>,
    ) -> Result<(), Fault> {
        let (connection, nccl) =
            self.connection.get().zip(self.nccl()).expect("a path names NCCL only if there is one");
        *lock(&connection.launching) = Some((call, Instant::now()));
        // SAFETY: the last holder of the arena left it ready, and this one leaves it ready or has it aborted.
        unsafe { nccl.start(queue, calls) };
        self.await_nccl(call, nccl).inspect_err(|fault| drop(self.group.fail(call, fault.clone())))
    }

    fn set_up(&self, executor: &mut Executor<'_>) -> Result<Connection> {
        let (group, mut rules) = (&*self.group, asked(&self.group));
        let asks_for = |transport| rules.iter().find(|(_, rule)| rule.transport == Some(transport));
        let refusal = |(reason, rule): &(Reason, Rule), problem: &str| {
            let source = if *reason == Reason::Forced { "ALLHANDS_TRANSPORT" } else { "a path rule" };
            Error::Config(format!("{source} asks for {}, but {problem}", rule.transport.unwrap_or(Transport::Pinned)))
        };
        let open = || {
            let context = self.context().map_err(|error| Fault::System(error.to_string()))?;
            Ok::<_, Fault>((gpu::identity(&context)?, Arena::new(&context)?, context))
        };
        let (identity, arena, context) = executor.verdict(open())?.map_err(|problem| match rules.first() {
            Some(rule) => refusal(rule, &problem),
            None => Error::Gpu(format!("{}: {problem}", executor.call)),
        })?;
        let mut gpus = executor.all_gather(identity)?;
        gpus.sort_unstable();
        gpus.dedup();

        // A transport that is forced for the host carries device buffers too, through pinned memory.
        let is_free = group.job.settings.forced().is_none();
        let nccl = match asks_for(Transport::Nccl) {
            Some(rule) => Ok(executor.join_nccl(&context)?.map_err(|problem| refusal(rule, &problem))?),
            None if !is_free => Err("another transport is forced".into()),
            None if group.size() == 1 => Err("there is one rank".into()),
            None if gpus.len() < group.size() => Err("ranks share a GPU".into()),
            None => executor.join_nccl(&context)?,
        };
        let imports = match asks_for(Transport::Ipc) {
            Some(rule) => Ok(executor.map_arenas(&context, &arena)?.map_err(|problem| refusal(rule, &problem))?),
            None if is_free && nccl.is_err() => executor.map_arenas(&context, &arena)?,
            None => Err("it is not needed".into()),
        };
        let compiler = executor.verdict(gpu::compiler_version())?;
        if group.rank == 0 {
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
            has_kernels: compiler.is_ok() && group.size() <= Kernel::MAX_SOURCES,
            rules,
            ranks: group.size(),
        })
    }
}

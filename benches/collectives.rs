//! The bandwidth of each collective, per transport and size, over real processes.
//!
//!     cargo bench -p allhands-benches --bench collectives [--features mpi] -- [FILTER]
//!
//! It starts `RANKS` (default 2) copies of itself, through `MPIRUN` if it has the feature. Rank 0 runs criterion, and
//! tells the others what to take part in.

#[cfg(feature = "mpi")]
#[path = "peers/raw_mpi.rs"]
mod raw_mpi;
#[path = "../comm/src/bin/allhands/workload.rs"]
mod workload;

use std::process::ExitCode;
use std::time::Duration;

use allhands::Operation::{self, *};
use allhands::{Builder, Communicator, Result};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use workload::{Buffers, Workload};

const OPERATIONS: [Operation; 7] = [AllReduce, AllGather, AllGatherV, AllToAll, ReduceScatter, Broadcast, SendRecv];
const SIZES: [usize; 6] = [64, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20];
const LARGEST: usize = SIZES[SIZES.len() - 1];

/// One way of making the calls.
struct Contender {
    name: &'static str,
    comm: Communicator,
    shared: bool,
    call: fn(&mut Workload<'_>) -> Result<()>,
}

/// The index of a contender, of an operation, a size, and how many calls to time. No calls means the end.
type Order = [usize; 4];

struct Rank {
    world: Communicator,
    contenders: Vec<Contender>,
    /// Private and shared.
    buffers: [Buffers; 2],
}

impl Rank {
    /// Each of `ways` is a name, path rules, and whether the buffers are shared. Those that cannot be had are left out.
    fn new(world: Communicator, ways: &[(&'static str, &str, bool)]) -> Result<Self> {
        let contender = |&(name, rules, shared)| {
            world.with_paths(rules).ok().map(|comm| Contender { name, comm, shared, call: |workload| workload.call() })
        };
        let contenders = ways.iter().filter_map(contender).collect();
        Ok(Self {
            buffers: [Buffers::new(&world, LARGEST, false)?, Buffers::new(&world, LARGEST, true)?],
            contenders,
            world,
        })
    }

    /// Carries out rank 0's `order`, and tells how long it took.
    fn obey(&mut self, mut order: Order) -> Result<Option<Duration>> {
        self.world.broadcast(&mut order, 0)?;
        let [contender, operation, bytes, calls @ (1..)] = order else { return Ok(None) };
        let Contender { comm, shared, call, .. } = &self.contenders[contender];
        let mut workload = Workload::new(comm, OPERATIONS[operation], bytes, &mut self.buffers[usize::from(*shared)]);
        let time = workload.time(calls as u64, call)?;
        workload.verify().map(|()| Some(time))
    }

    fn run(mut self) -> Result<()> {
        if self.world.rank() > 0 {
            while self.obey(Order::default())?.is_some() {}
            return Ok(());
        }
        let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100));
        let mut criterion = brief.measurement_time(Duration::from_millis(500)).configure_from_args();
        for (operation, name) in OPERATIONS.iter().enumerate() {
            let mut group = criterion.benchmark_group(name.name());
            for (bytes, contender) in SIZES
                .into_iter()
                .flat_map(|bytes| (0..self.contenders.len()).map(move |c| (bytes, c)))
                .collect::<Vec<_>>()
            {
                group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes(bytes as u64));
                group.bench_function(BenchmarkId::new(self.contenders[contender].name, bytes), |bencher| {
                    bencher.iter_custom(|calls| {
                        self.obey([contender, operation, bytes, calls as usize]).unwrap().unwrap()
                    });
                });
            }
        }
        self.obey(Order::default()).map(drop)
    }
}

fn run_as_process() -> Result<()> {
    // A rule that names MPI starts it. This one matches no call.
    let builder = if cfg!(feature = "mpi") { Builder::new().paths("barrier:1G..=mpi") } else { Builder::new() };
    let ways = [
        ("auto", "", false),
        ("shared", "", true),
        ("shm", "*=shm", false),
        ("cma", "*=cma", false),
        ("mpi", "*=mpi", false),
    ];
    #[cfg_attr(not(feature = "mpi"), expect(unused_mut))]
    let mut rank = Rank::new(builder.init()?, &ways)?;
    #[cfg(feature = "mpi")]
    rank.contenders.push(Contender {
        name: "raw-mpi",
        comm: rank.world.duplicate()?,
        shared: false,
        call: raw_mpi::call,
    });
    rank.run()
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    if allhands::launched() {
        return Ok(run_as_process().map(|()| ExitCode::SUCCESS)?);
    }
    let ranks: usize = std::env::var("RANKS").map_or(Ok(2), |ranks| ranks.parse())?;
    allhands::spawn(ranks, |world| Rank::new(world, &[("threads", "", false)])?.run())?
        .into_iter()
        .collect::<Result<()>>()?;
    let (program, args) = (std::env::current_exe()?, std::env::args_os().skip(1));
    if !cfg!(feature = "mpi") {
        return Ok(allhands::Launcher::new(ranks).run(program, args)?);
    }
    let mpirun = format!(r#"${{MPIRUN:-mpirun}} -n {ranks} "$@""#);
    let status = std::process::Command::new("sh").args(["-c", &mpirun, "sh"]).arg(program).args(args).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

//! Device buffers on each transport beside raw NCCL, and the local reduction beside a copy.
//!
//!     allhands run -n 2 PROGRAM --bench [FILTER]
//!
//! `cargo bench -p allhands-benches --bench gpu --features nccl --no-run` builds the program and prints its path.
//! `LARGEST` is the most bytes of a collective, by default 64 MiB; a local reduction has 16 times as many. Rank 0 runs
//! criterion and tells the others what to take part in. At the end it sets the medians against the targets.

#[path = "peers/raw_nccl.rs"]
mod raw_nccl;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands::Operation::{self, *};
use allhands::cudarc::driver::{CudaSlice, CudaStream};
use allhands::{Communicator, Complex, Number, Op, Result, f16, gpu, reduce_local};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use raw_nccl::RawNccl;

const OPERATIONS: [Operation; 6] = [AllReduce, AllGather, ReduceScatter, Broadcast, AllToAll, SendRecv];
const CONTENDERS: [&str; 4] = ["raw-nccl", "nccl", "ipc", "pinned"];
const RAW: usize = 0;

/// The index of a contender and of an operation, the bytes, how many calls to time, and whether the time ends before
/// the GPU has done them. No calls means the end.
type Order = [usize; 5];

struct Rank {
    world: Communicator,
    raw: Option<RawNccl>,
    /// For each contender but the first, its communicator if it can be had.
    ours: Vec<Option<Communicator>>,
    stream: Arc<CudaStream>,
    send: CudaSlice<f32>,
    recv: CudaSlice<f32>,
}

impl Rank {
    fn new(world: Communicator, largest: usize) -> Result<Self> {
        let context = gpu::context(&world)?;
        // SAFETY: there is one stream. Tracking would add the same events to every contender's calls.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let connect =
            |name: &&str| world.with_paths(&format!("*={name}")).inspect_err(|error| eprintln!("{error}")).ok();
        let ours: Vec<_> = CONTENDERS[1..].iter().map(connect).collect();
        let raw = ours[0].is_some().then(|| RawNccl::new(&world)).transpose()?;
        let (send, recv) = (stream.clone_htod(&vec![1.0; largest / 4])?, stream.alloc_zeros(largest / 4)?);
        Ok(Self { world, raw, ours, stream, send, recv })
    }

    /// Carries out rank 0's `order`, and tells how long it took.
    fn obey(&mut self, mut order: Order) -> Result<Option<Duration>> {
        self.world.broadcast(&mut order, 0)?;
        let [contender, operation, bytes, calls @ (1..), host_only] = order else { return Ok(None) };
        let (rank, size, operation) = (self.world.rank(), self.world.size(), OPERATIONS[operation]);
        let part = bytes / 4 / size;
        let len = |is_part| if is_part { part } else { part * size };
        let (send, mut recv) =
            (self.send.slice(..len(operation == AllGather)), self.recv.slice_mut(..len(operation == ReduceScatter)));
        // The root of a broadcast then has ones to send, and whoever gets nothing is found out.
        self.stream.memset_zeros(&mut recv)?;
        if operation == Broadcast && rank == 0 {
            self.stream.memcpy_dtod(&send, &mut recv)?;
        }
        self.stream.synchronize()?;
        self.world.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            let Some(comm) = contender.checked_sub(1).and_then(|index| self.ours[index].as_ref()) else {
                self.raw.as_ref().expect("only contenders run").call(operation, &send, &mut recv, &self.stream);
                continue;
            };
            match operation {
                AllReduce => comm.all_reduce(&send, &mut recv, Op::Sum),
                AllGather => comm.all_gather(&send, &mut recv),
                ReduceScatter => comm.reduce_scatter(&send, &mut recv, Op::Sum),
                Broadcast => comm.broadcast(&mut recv, 0),
                AllToAll => comm.all_to_all(&send, &mut recv),
                _ => comm.send_recv(&send, (rank + 1) % size, &mut recv, (rank + size - 1) % size),
            }?;
        }
        let enqueued = start.elapsed();
        self.stream.synchronize()?;
        self.world.barrier()?;
        let time = if host_only == 1 { enqueued } else { start.elapsed() };
        let expected = if matches!(operation, AllReduce | ReduceScatter) { size as f32 } else { 1.0 };
        let ends = [0..recv.len().min(64), recv.len().saturating_sub(64)..recv.len()];
        for end in ends.into_iter().filter(|end| !end.is_empty()) {
            assert!(self.stream.clone_dtoh(&recv.slice(end))?.iter().all(|&got| got == expected), "{operation}");
        }
        Ok(Some(time))
    }

    fn has(&self, contender: usize) -> bool {
        self.ours[contender.saturating_sub(1)].is_some()
    }
}

/// Criterion, and the seconds per call of every sample that it has taken, by group, bytes and contender.
struct Bench {
    criterion: Criterion,
    samples: BTreeMap<(String, usize, &'static str), Vec<f64>>,
}

impl Bench {
    fn time(&mut self, group: &str, name: &'static str, bytes: usize, mut run: impl FnMut(u64) -> Result<Duration>) {
        let mut benchmarks = self.criterion.benchmark_group(group);
        benchmarks.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes(bytes as u64));
        benchmarks.bench_function(BenchmarkId::new(name, bytes), |bencher| {
            // The first call may connect, or compile.
            run(1).unwrap();
            bencher.iter_custom(|calls| {
                let time = run(calls).unwrap();
                self.samples.entry((group.into(), bytes, name)).or_default().push(time.as_secs_f64() / calls as f64);
                time
            });
        });
    }

    fn local<T: Number>(&mut self, name: &'static str, operand: &CudaSlice<u8>, accumulator: &mut CudaSlice<u8>) {
        let (stream, bytes) = (operand.stream(), operand.len());
        // SAFETY: the buffers hold so many elements of plain data.
        let (operand, mut accumulator) = unsafe {
            (
                operand.transmute::<T>(bytes / size_of::<T>()).unwrap(),
                accumulator.transmute_mut(bytes / size_of::<T>()).unwrap(),
            )
        };
        self.time("reduce_local", name, bytes, |calls| {
            let start = Instant::now();
            for _ in 0..calls {
                match name {
                    "copy" => stream.memcpy_dtod(&operand, &mut accumulator)?,
                    _ => reduce_local(&operand, &mut accumulator, Op::Sum)?,
                }
            }
            Ok(stream.synchronize().map(|()| start.elapsed())?)
        });
    }

    fn report(mut self, device: &str, ranks: usize) {
        self.samples.values_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
        let median =
            |group: &str, bytes, name| self.samples.get(&(group.into(), bytes, name)).map(|all| all[all.len() / 2]);
        println!("\nMedians with {ranks} rank{} on {device}", if ranks == 1 { "" } else { "s" });
        for (group, bytes, name) in self.samples.keys() {
            let time = median(group, *bytes, name).unwrap_or_default();
            let verdict = match (group.as_str(), *name) {
                ("host_time", "nccl") if *bytes == 0 => Some("the checks alone; the target is 5 µs or less".into()),
                // A reduction reads two buffers and writes one, and a copy reads one.
                ("reduce_local", _) => median(group, *bytes, "copy")
                    .filter(|_| *name != "copy")
                    .map(|copy| format!("{:.0}% of the copy's bandwidth; the target is 85%", 150.0 * copy / time)),
                (_, "raw-nccl") => None,
                _ => median(group, *bytes, CONTENDERS[RAW]).filter(|_| *bytes > 0).map(|raw| {
                    let target = if *name == "nccl" && *bytes >= 16 << 20 { "; the target is 1.05" } else { "" };
                    format!("{:.2} × raw NCCL's time{target}", time / raw)
                }),
            };
            println!("{group:<15}{bytes:>11} {name:<12}{:>12.2} µs  {}", time * 1e6, verdict.unwrap_or_default());
        }
    }
}

fn main() -> Result<()> {
    let largest = std::env::var("LARGEST").map_or(64 << 20, |bytes| bytes.parse().expect("LARGEST is a number"));
    let mut rank = Rank::new(allhands::init()?, largest)?;
    if rank.world.rank() > 0 {
        while rank.obey(Order::default())?.is_some() {}
        return Ok(());
    }
    let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(30)).nresamples(1001);
    let criterion = brief.measurement_time(Duration::from_millis(150)).configure_from_args();
    let mut bench = Bench { criterion, samples: BTreeMap::new() };
    // A call on no elements does all that we add to one, and nothing in NCCL.
    let on_host = [0, 4096].map(|bytes| ("host_time", 0, bytes, 1));
    let whole = (0..OPERATIONS.len())
        .flat_map(|index| [4096, largest / 4, largest].map(|bytes| (OPERATIONS[index].name(), index, bytes, 0)));
    for (group, operation, bytes, host_only) in on_host.into_iter().chain(whole) {
        for (contender, name) in CONTENDERS.into_iter().enumerate() {
            if rank.has(contender) && (host_only == 0 || contender <= 1) {
                let mut run = |calls| rank.obey([contender, operation, bytes, calls as usize, host_only]);
                bench.time(group, name, bytes, |calls| run(calls).map(Option::unwrap_or_default));
            }
        }
    }
    rank.obey(Order::default())?;
    if rank.world.size() == 1 {
        let (operand, mut accumulator) =
            (rank.stream.alloc_zeros(16 * largest)?, rank.stream.alloc_zeros(16 * largest)?);
        bench.local::<u8>("copy", &operand, &mut accumulator);
        bench.local::<u8>("u8", &operand, &mut accumulator);
        bench.local::<f16>("f16", &operand, &mut accumulator);
        bench.local::<f32>("f32", &operand, &mut accumulator);
        bench.local::<Complex<f64>>("complex-f64", &operand, &mut accumulator);
    }
    bench.report(&rank.stream.context().name()?, rank.world.size());
    Ok(())
}

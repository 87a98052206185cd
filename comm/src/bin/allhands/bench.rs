//! `allhands bench`: a table of latency and bandwidth.

use allhands::Operation::{self, *};
use allhands::{Communicator, Result};
use serde_json::json;

use crate::core_latency::PingPong;
use crate::workload::{Buffers, Workload};

const BATCHES: usize = 7;

#[derive(clap::Args)]
pub struct Options {
    /// The operations to time; `all` stands for every one.
    #[arg(long, value_delimiter = ',', value_parser = parse_operation,
          default_value = "all_reduce,all_gather,all_gather_v,all_to_all,reduce_scatter,broadcast,send_recv")]
    operations: Vec<&'static [Operation]>,
    /// The bytes of a rank's largest buffer.
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "64,1K,16K,256K,4M,64M")]
    sizes: Vec<usize>,
    /// Use buffers from `alloc` instead of ordinary ones.
    #[arg(long)]
    shared: bool,
    /// Start each call in its non-blocking form, and wait for it at once.
    #[arg(long)]
    non_blocking: bool,
    /// Give the time that a cache line takes between ranks 0 and 1, before and after each row. It shows when a
    /// hypervisor moves their cores.
    #[arg(long, requires = "json")]
    trips: bool,
    /// Print one JSON object per line instead of a table.
    #[arg(long)]
    json: bool,
}

pub fn parse_operation(text: &str) -> Result<&'static [Operation], String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Operation::WITH_PATHS);
    }
    let found = Operation::WITH_PATHS.iter().find(|operation| text.parse() == Ok(**operation));
    found.map(std::slice::from_ref).ok_or_else(|| {
        let names: Vec<&str> = Operation::WITH_PATHS.iter().map(|operation| operation.name()).collect();
        format!("use one of {}, all", names.join(", "))
    })
}

pub fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text).map_err(|_| "write 4096, 64K, 2M or 1G")?;
    usize::try_from(bytes).map_err(|error| error.to_string())
}

/// Makes the call as a request.
fn start_and_wait(workload: &mut Workload<'_>) -> Result<()> {
    let (comm, address) = (workload.comm, std::ptr::from_mut(workload).expose_provenance());
    // SAFETY: the workload stays borrowed, and unused by this thread, until the request has ended.
    let call = move |_: &Communicator, _: &mut ()| unsafe {
        (*std::ptr::with_exposed_provenance_mut::<Workload<'_>>(address)).call()
    };
    Ok(comm.start((), call).wait()?)
}

/// The median time of a verified `call` in seconds, with the rounds of each batch divided by `haste`.
pub fn measure<'a>(
    mut workload: Workload<'a>,
    call: impl Fn(&mut Workload<'a>) -> Result<()>,
    bytes: usize,
    haste: u64,
) -> Result<f64> {
    let rounds = match bytes {
        ..=0x400 => 2000,
        0x401..=0x4_0000 => 200,
        0x4_0001..=0x40_0000 => 20,
        _ => 2u64,
    };
    let rounds = rounds.div_ceil(haste).max(2);
    workload.time(rounds, &call)?;
    let mut times = (0..BATCHES).map(|_| workload.time(rounds, &call)).collect::<Result<Vec<_>>>()?;
    workload.verify()?;
    times.sort();
    Ok(times[BATCHES / 2].as_secs_f64() / rounds as f64)
}

/// What the busiest link must carry per byte of the buffer. It makes bandwidths comparable across rank counts.
fn bus_factor(operation: Operation, ranks: usize) -> f64 {
    let others = (ranks - 1) as f64 / ranks as f64;
    match operation {
        AllReduce => 2.0 * others,
        Broadcast | Reduce | Scan | ExclusiveScan | SendRecv => 1.0,
        _ => others,
    }
}

pub fn run(comm: &Communicator, options: &Options) -> Result<()> {
    let (ranks, hosts, memory) = (comm.size(), comm.hosts(), if options.shared { "shared" } else { "private" });
    let largest = options.sizes.iter().copied().max().unwrap_or(0);
    let mut buffers = Buffers::new(comm, largest, options.shared)?;
    let mut ping_pong = options.trips.then(|| PingPong::new(comm)).transpose()?;
    let mut trip = || ping_pong.as_mut().map(PingPong::nanoseconds).transpose();
    if !options.json {
        let columns = format!("{:<17}{:>11}{:>14}{:>10}{:>10}", "operation", "bytes", "time (µs)", "GB/s", "bus GB/s");
        let title = format!("# {ranks} ranks on {hosts} host(s), {memory} f32 buffers, results verified");
        crate::print(comm, &format!("{title}\n{columns}  path\n"))?;
    }
    for &operation in options.operations.iter().copied().flatten() {
        for &bytes in if operation == Barrier { &[0] } else { &options.sizes[..] } {
            let (workload, before) = (Workload::new(comm, operation, bytes, &mut buffers), trip()?);
            let seconds = match options.non_blocking {
                true => measure(workload, start_and_wait, bytes, 1)?,
                false => measure(workload, Workload::call, bytes, 1)?,
            };
            let trips = before.zip(trip()?);
            let (microseconds, rate, path) = (seconds * 1e6, bytes as f64 / seconds / 1e9, comm.path(operation, bytes));
            let (bus_rate, path) =
                (rate * bus_factor(operation, ranks), format!("{}/{}", path.transport, path.algorithm));
            let row = if options.json {
                let mut row = json!({"operation": operation.name(), "bytes": bytes, "ranks": ranks, "hosts": hosts,
                    "memory": memory, "microseconds": microseconds, "gb_per_second": rate,
                    "bus_gb_per_second": bus_rate, "path": path});
                trips.into_iter().for_each(|trips| row["trip_nanoseconds"] = json!(trips));
                row.to_string()
            } else {
                format!("{operation:<17}{bytes:>11}{microseconds:>14.3}{rate:>10.2}{bus_rate:>10.2}  {path}")
            };
            crate::print(comm, &(row + "\n"))?;
        }
    }
    Ok(())
}

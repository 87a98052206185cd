//! Our time beside that of the MPI library called directly, in the same processes.
//!
//!     mpirun -n 2 -x ALLHANDS_TRANSPORT=mpi PROGRAM [OPERATION,… [BYTES,…]]
//!
//! `cargo bench -p allhands-benches --bench mpi --features mpi --no-run` builds the program and prints its path. The
//! two take turns in short batches, so that a change in the machine's state meets both.

#[path = "peers/raw_mpi.rs"]
mod raw_mpi;
#[path = "../comm/src/bin/allhands/workload.rs"]
mod workload;

use std::error::Error;

use allhands::{Builder, Operation};
use workload::{Buffers, Workload};

const OPERATIONS: &str = "all_reduce,all_gather,all_gather_v,all_to_all,reduce_scatter,broadcast,send_recv";
const SIZES: &str = "64,1024,16384,262144,4194304";
const TURNS: usize = 21;

/// The three quartiles.
fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let (operations, sizes) = (args.next().unwrap_or(OPERATIONS.into()), args.next().unwrap_or(SIZES.into()));
    let sizes = sizes.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    // A rule that names MPI starts it. This one matches no call.
    let comm = Builder::new().paths("barrier:1G..=mpi").init()?;
    let mut buffers = Buffers::new(&comm, sizes.iter().copied().max().unwrap_or(0), false)?;
    if comm.rank() == 0 {
        println!("{:<17}{:>10}{:>12}{:>12}  ratio (quartiles)", "operation", "bytes", "ours (µs)", "MPI (µs)");
    }
    for operation in operations.split(',') {
        let operation: Operation = operation.parse()?;
        for &bytes in &sizes {
            let mut workload = Workload::new(&comm, operation, bytes, &mut buffers);
            let calls = ((8 << 20) / bytes.max(1)).clamp(1, 500) as u64;
            let mut time = |call: fn(&mut Workload<'_>) -> allhands::Result<()>| {
                let time = workload.time(calls, call)?;
                workload.verify().map(|()| time.as_secs_f64() * 1e6 / calls as f64)
            };
            let turn = |_| Ok((time(|workload| workload.call())?, time(raw_mpi::call)?));
            let turns = (0..TURNS).map(turn).collect::<allhands::Result<Vec<_>>>()?;
            let [_, ours, _] = quartiles(turns.iter().map(|turn| turn.0));
            let [_, raw, _] = quartiles(turns.iter().map(|turn| turn.1));
            let [low, ratio, high] = quartiles(turns.iter().map(|turn| turn.0 / turn.1));
            if comm.rank() == 0 {
                let name = operation.name();
                println!("{name:<17}{bytes:>10}{ours:>12.3}{raw:>12.3}  {ratio:.2} ({low:.2} to {high:.2})");
            }
        }
    }
    Ok(())
}

//! A halo update beside the same exchange through MPI's neighbour collectives, on the processes of one host.
//!
//!     cargo bench -p allhands-benches --features mpi --bench halo -- [FILTER]
//!
//! It starts `RANKS` (default 2) copies of itself through `MPIRUN`. MPI is timed both ways that programs use it: with
//! subarray types, and with faces packed by hand. Target: 1.5 times the speed of the faster.
//! With `UNCHANGED` set, the field is not written between updates.

use std::ffi::c_int;
use std::ops::Range;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use allhands::grid::{Corners, Grid, Halo, Sharding, Split};
use allhands::mpi::datatype::Equivalence;
use allhands::mpi::ffi;
use allhands::mpi::raw::AsRaw;
use allhands::mpi::topology::{CartesianCommunicator, SimpleCommunicator};
use allhands::mpi::traits::Communicator as _;
use allhands::{Communicator, Op, Result};
use criterion::{Criterion, SamplingMode};

/// A name, each rank's shard, the halo's width in each dimension, and the dimension that is split. All wrap around.
type Case = (&'static str, [usize; 3], [usize; 3], usize);

const CASES: [Case; 12] = [
    ("2d-32", [1, 32, 32], [0, 1, 1], 1),
    ("2d-512", [1, 512, 512], [0, 1, 1], 1),
    ("2d-4096", [1, 4096, 4096], [0, 2, 2], 1),
    ("3d-16", [16; 3], [1; 3], 0),
    ("3d-64", [64; 3], [1; 3], 0),
    ("3d-192", [192; 3], [2; 3], 0),
    // In these, no rank is its own neighbour: all cells cross between processes.
    ("rows-32", [1, 32, 32], [0, 1, 0], 1),
    ("rows-2048", [1, 64, 2048], [0, 1, 0], 1),
    ("planes-128", [16, 128, 128], [1, 0, 0], 0),
    ("planes-512", [16, 512, 512], [1, 0, 0], 0),
    ("columns-512", [1, 512, 512], [0, 0, 1], 2),
    ("columns-64x64", [64; 3], [0, 0, 2], 2),
];

type Face = [Range<usize>; 3];

/// The exchange in MPI's terms. Lists have an entry for the lower and the upper neighbour in each dimension.
struct Neighbourhood {
    cartesian: CartesianCommunicator,
    shape: [usize; 3],
    /// What is sent, and what is received.
    faces: [Vec<Face>; 2],
    types: [Vec<ffi::MPI_Datatype>; 2],
    /// 1 where there is a face.
    type_counts: Vec<c_int>,
    counts: Vec<c_int>,
    starts: Vec<c_int>,
    packed: [Vec<f64>; 2],
}

impl Neighbourhood {
    fn new(sharding: &Sharding, widths: [usize; 3]) -> Self {
        let ranks: Vec<c_int> = sharding.grid().shape().iter().map(|&len| len as c_int).collect();
        let cartesian =
            SimpleCommunicator::world().create_cartesian_communicator(&ranks, &widths.map(|width| width > 0), false);
        let shape: [usize; 3] = sharding.local_shape().try_into().unwrap();
        let face = |neighbour: usize, is_halo: usize| {
            let (mut face, width): (Face, _) = (sharding.interior().try_into().unwrap(), widths[neighbour / 2]);
            let edges = &mut face[neighbour / 2];
            let start = [[edges.start, 0], [edges.end - width, edges.end]][neighbour % 2][is_halo];
            *edges = start..start + width;
            face
        };
        let faces = [0, 1].map(|is_halo| (0..6).map(|neighbour| face(neighbour, is_halo)).collect::<Vec<_>>());
        let counts: Vec<c_int> =
            faces[0].iter().map(|face| face.iter().map(Range::len).product::<usize>() as c_int).collect();
        Self {
            cartesian: cartesian.unwrap(),
            shape,
            types: faces.each_ref().map(|faces| faces.iter().map(|face| subarray(shape, face)).collect()),
            faces,
            type_counts: counts.iter().map(|&count| count.min(1)).collect(),
            starts: (0..6).map(|neighbour| counts[..neighbour].iter().sum()).collect(),
            packed: [(); 2].map(|()| vec![0.0; counts.iter().sum::<c_int>() as usize]),
            counts,
        }
    }

    fn update_by_types(&self, field: &mut [f64]) {
        let (data, counts, starts) = (field.as_mut_ptr().cast(), self.type_counts.as_ptr(), [0; 6]);
        let [sent, received] = self.types.each_ref().map(|types| types.as_ptr());
        let (starts, comm) = (starts.as_ptr(), self.cartesian.as_raw());
        // SAFETY: the types describe disjoint parts of the field.
        unsafe { ffi::MPI_Neighbor_alltoallw(data, counts, starts, sent, data, counts, starts, received, comm) };
    }

    fn update_by_packing(&mut self, field: &mut [f64]) {
        let [sent, received] = &mut self.packed;
        for_each_row(self.shape, &self.faces[0], |row, packed| copy(&field[row], &mut sent[packed]));
        let (counts, starts, double) =
            (self.counts.as_ptr(), self.starts.as_ptr(), f64::equivalent_datatype().as_raw());
        let (from, to, comm) = (sent.as_ptr().cast(), received.as_mut_ptr().cast(), self.cartesian.as_raw());
        // SAFETY: both buffers have room for the counts.
        unsafe { ffi::MPI_Neighbor_alltoallv(from, counts, starts, double, to, counts, starts, double, comm) };
        for_each_row(self.shape, &self.faces[1], |row, packed| copy(&received[packed], &mut field[row]));
    }
}

fn subarray(shape: [usize; 3], face: &Face) -> ffi::MPI_Datatype {
    let mut datatype = f64::equivalent_datatype().as_raw();
    if face.iter().all(|range| !range.is_empty()) {
        let lists = [shape, face.each_ref().map(Range::len), face.each_ref().map(|range| range.start)];
        let lists = lists.map(|list| list.map(|value| value as c_int));
        let [sizes, lens, starts] = lists.each_ref().map(|list| list.as_ptr());
        // SAFETY: each list has three entries.
        unsafe {
            ffi::MPI_Type_create_subarray(3, sizes, lens, starts, ffi::MPI_ORDER_C as c_int, datatype, &mut datatype);
            ffi::MPI_Type_commit(&mut datatype);
        }
    }
    datatype
}

/// Short rows are copied without a call, as a careful program would.
#[inline(always)]
fn copy(from: &[f64], to: &mut [f64]) {
    match from.len() {
        1 => to[0] = from[0],
        2 => to[..2].copy_from_slice(&from[..2]),
        _ => to.copy_from_slice(from),
    }
}

/// Visits each row of `faces`, with its place in the field and among the packed cells.
#[inline(always)]
fn for_each_row(shape: [usize; 3], faces: &[Face], mut visit: impl FnMut(Range<usize>, Range<usize>)) {
    let mut at = 0;
    for [planes, rows, columns] in faces.iter().filter(|face| !face[2].is_empty()) {
        for plane in planes.clone() {
            for row in rows.clone() {
                let start = (plane * shape[1] + row) * shape[2] + columns.start;
                visit(start..start + columns.len(), at..at + columns.len());
                at += columns.len();
            }
        }
    }
}

/// Rank 0 has `criterion` run `update`, which times itself, and tells the other ranks how many calls to make, or none to stop.
fn measure(
    comm: &Communicator,
    criterion: &mut Criterion,
    names: [&str; 2],
    mut update: impl FnMut() -> Duration,
) -> Result<()> {
    let mut obey = |calls: u64| -> Result<Option<Duration>> {
        let calls = comm.all_reduce_one(calls, Op::Max)?;
        Ok((calls > 0).then(|| (0..calls).map(|_| update()).sum()))
    };
    if comm.rank() == 0 {
        let mut group = criterion.benchmark_group(format!("halo-{}", names[0]));
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function(names[1], |bencher| bencher.iter_custom(|calls| obey(calls).unwrap().unwrap()));
    }
    while obey(0)?.is_some() {}
    Ok(())
}

fn compare(comm: &Communicator, criterion: &mut Criterion, (name, mut shape, widths, split): Case) -> Result<()> {
    let ranks = [0, 1, 2].map(|axis| if axis == split { comm.size() } else { 1 });
    shape[split] *= comm.size();
    let splits = [0, 1, 2].map(|axis| Split::over([axis]).halo(widths[axis], widths[axis]));
    let sharding = Sharding::new(&Grid::new(comm, &ranks, &[true; 3])?, &shape, &splits)?;
    let (halo, mut neighbourhood) = (Halo::new(&sharding, Corners::Without)?, Neighbourhood::new(&sharding, widths));

    let initial =
        || (0..sharding.local_len()).map(|cell| (cell * comm.size() + comm.rank()) as f64).collect::<Vec<_>>();
    let [mut field, mut by_types, mut by_packing] = [(); 3].map(|()| initial());
    halo.update(&mut field)?;
    neighbourhood.update_by_types(&mut by_types);
    neighbourhood.update_by_packing(&mut by_packing);
    assert!(field == by_types && field == by_packing && field != initial(), "the three exchanges differ in {name}");

    // A program changes its field between updates. Otherwise a peer that reads it in place would find it in its own
    // cache, and nothing would travel. One write to each cache line of the faces has the same effect at little cost.
    let mut lines = Vec::new();
    for_each_row(neighbourhood.shape, &neighbourhood.faces[0], |row, _| lines.extend(row.step_by(8)));
    if std::env::var_os("UNCHANGED").is_some() {
        lines.clear();
    }
    let mut measure = |way: &str, update: &mut dyn FnMut(&mut [f64])| {
        measure(comm, criterion, [name, way], || {
            lines.iter().for_each(|&cell| field[cell] += 1.0);
            let start = Instant::now();
            update(&mut field);
            start.elapsed()
        })
    };
    measure("allhands", &mut |field| halo.update(field).unwrap())?;
    measure("mpi-types", &mut |field| neighbourhood.update_by_types(field))?;
    measure("mpi-packed", &mut |field| neighbourhood.update_by_packing(field))
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    if !allhands::launched() {
        let mut mpirun = Command::new("sh");
        mpirun.args(["-c", r#"${MPIRUN:-mpirun} -n "${RANKS:-2}" "$@""#, "sh"]);
        let status = mpirun.arg(std::env::current_exe()?).args(std::env::args_os().skip(1)).status()?;
        return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let _universe = allhands::mpi::initialize();
    let comm = allhands::init()?;
    let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100));
    let mut criterion = brief.measurement_time(Duration::from_millis(300)).configure_from_args();
    CASES.into_iter().try_for_each(|case| compare(&comm, &mut criterion, case))?;
    Ok(ExitCode::SUCCESS)
}

//! The reduction kernels for each element type, on buffers in cache, with MPI's beside them if it has the feature.

use std::hint::black_box;
use std::time::Duration;

use allhands::{Complex, Located, Number, Op, bf16, f16, reduce_local};
use criterion::{Criterion, Throughput};

const BYTES: usize = 128 << 10;

fn buffers<T: Number>() -> [Vec<T>; 2] {
    [(); 2].map(|()| vec![T::zeroed(); BYTES / size_of::<T>()])
}

fn time(criterion: &mut Criterion, group: &str, name: &str, mut reduce: impl FnMut()) {
    let mut group = criterion.benchmark_group(group);
    group.throughput(Throughput::Bytes(BYTES as u64)).bench_function(name, |bencher| bencher.iter(&mut reduce));
}

fn ours<T: Number>(criterion: &mut Criterion, name: &str, ops: &[Op]) {
    let [operand, mut accumulator] = buffers::<T>();
    for &op in ops {
        time(criterion, op.name(), name, || reduce_local(black_box(&operand), &mut accumulator, op).unwrap());
    }
}

#[cfg(feature = "mpi")]
fn theirs<T: Number + allhands::mpi::traits::Equivalence>(criterion: &mut Criterion, name: &str) {
    use allhands::mpi::collective::{SystemOperation, reduce_local_into};
    let [operand, mut accumulator] = buffers::<T>();
    for (group, op) in [("sum", SystemOperation::sum()), ("max", SystemOperation::max())] {
        time(criterion, group, &format!("{name}-raw-mpi"), || {
            reduce_local_into(&operand[..], &mut accumulator[..], op)
        });
    }
}

fn main() {
    let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(50));
    let criterion = &mut brief.measurement_time(Duration::from_millis(150)).nresamples(1001).configure_from_args();
    macro_rules! ours {
        ($($type:ty),*) => { $(ours::<$type>(criterion, stringify!($type), &[Op::Sum, Op::Max, Op::Average]);)* };
    }
    ours!(u8, i16, i32, u64, f16, bf16, f32, f64);
    ours::<Complex<f64>>(criterion, "complex-f64", &[Op::Sum, Op::Product]);
    ours::<Located<f64>>(criterion, "located-f64", &[Op::Max]);
    #[cfg(feature = "mpi")]
    {
        let _universe = allhands::mpi::initialize();
        macro_rules! theirs {
            ($($type:ty),*) => { $(theirs::<$type>(criterion, stringify!($type));)* };
        }
        theirs!(u8, i32, u64, f32, f64);
    }
}

//! Kernels compile, load and run, on a GPU or on the double.

use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use allhands::cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use allhands::cudarc::driver::{LaunchConfig, PushKernelArg};
use allhands::{Communicator, Result, gpu};

/// Reverses each block's values through shared memory, scales them, and sums them by warp.
const SOURCE: &str = r#"
template <class T, int N> struct Table { T factors[N]; };
extern "C" __global__ void __launch_bounds__(THREADS, 2)
warp_sums(const double* __restrict__ values, const __grid_constant__ Table<double, 1024> table, double* sums) {
    extern __shared__ __align__(16) unsigned char shared[];
    __shared__ double factors[THREADS];
    double* tile = reinterpret_cast<double*>(shared);
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    tile[threadIdx.x] = __ldg(values + at);
    factors[threadIdx.x] = table.factors[blockIdx.x];
    __syncthreads();
    double sum = tile[THREADS - 1 - threadIdx.x] * factors[threadIdx.x ^ 64];
    for (int flip = 16; flip; flip /= 2) sum += __shfl_xor_sync(~0u, sum, flip);
    if (threadIdx.x % 32 == 0) sums[at / 32] = sum;
}"#;

pub fn kernels(comm: &Communicator) -> Result<()> {
    let context = gpu::context(comm)?;
    let stream = context.new_stream()?;
    let function = gpu::load_kernels(&context, SOURCE, &["-DTHREADS=128".into()])?.load_function("warp_sums")?;
    let values = stream.clone_htod(&(0..384).map(f64::from).collect::<Vec<_>>())?;
    let mut sums = stream.alloc_zeros::<f64>(12)?;
    let table: [f64; 1024] = std::array::from_fn(|block| block as f64 + 1.0);
    let config = LaunchConfig { grid_dim: (3, 1, 1), block_dim: (128, 1, 1), shared_mem_bytes: 64 << 10 };
    // SAFETY: the arguments are those of the kernel, and hold what it reads and writes.
    let mut launch =
        || unsafe { stream.launch_builder(&function).arg(&values).arg(&table).arg(&mut sums).launch(config) };
    assert!(launch().is_err(), "more than 48 KiB of shared memory needs the opt-in");
    function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 64 << 10)?;
    launch()?;
    let expected = |warp: usize| (0..32).map(|lane| (warp ^ 3) * 32 + lane).sum::<usize>() as f64 * table[warp / 4];
    assert_eq!(stream.clone_dtoh(&sums)?, (0..12).map(expected).collect::<Vec<_>>());

    let error = gpu::load_kernels(&context, "not_a_type x;", &[]).unwrap_err().to_string();
    assert!(error.contains("not_a_type"), "{error}");
    Ok(())
}

/// Each kernel but the last should set `sums[i]` to `i + (i ^ 32)`, and all but the first make a mistake.
const PLANTED: &str = r#"
#define KERNEL(name, body) extern "C" __global__ void name(int* sums) { __shared__ int all[64]; int i = threadIdx.x; body }
KERNEL(none, all[i] = i; __syncthreads(); if (i < 60) sums[i] = i + all[i ^ 32];)
KERNEL(barrier_not_reached, all[i] = i; if (i >= 60) return; __syncthreads(); sums[i] = i + all[i ^ 32];)
KERNEL(barrier_left_out, all[i] = i; if (i < 60) sums[i] = i + all[i ^ 32];)
KERNEL(shared_memory_not_set, all[i] += i; __syncthreads(); if (i < 60) sums[i] = i + all[i ^ 32];)
KERNEL(just_past_the_end, all[i] = i; __syncthreads(); sums[i] = i + all[i ^ 32];)
KERNEL(misaligned_vector, *reinterpret_cast<int4*>(sums + 1) = make_int4(i, i, i, i);)
extern "C" __global__ void until_set(volatile int* flag) { while (!*flag) {} }
"#;
const ONE_BLOCK: LaunchConfig = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };

/// Makes the mistake called `name`. It is for the double alone.
pub fn planted(comm: &Communicator, name: &str) -> Result<()> {
    let context = gpu::context(comm)?;
    // SAFETY: at worst a read comes too early, which is one of the mistakes.
    unsafe { context.disable_event_tracking() };
    let (stream, is_too_early) = (context.new_stream()?, name == "read_before_the_stream_is_done");
    let function =
        gpu::load_kernels(&context, PLANTED, &[])?.load_function(if is_too_early { "none" } else { name })?;
    let mut sums = stream.alloc_zeros::<i32>(60)?;
    // SAFETY: the double contains whatever the kernel does.
    unsafe { stream.launch_builder(&function).arg(&mut sums).launch(ONE_BLOCK) }?;
    let found = if is_too_early { context.new_stream()? } else { stream.clone() }.clone_dtoh(&sums)?;
    assert!((0..60).map(|index| index + (index ^ 32)).eq(found), "the sums differ");
    drop(sums);
    Ok(stream.synchronize()?)
}

/// Waits for a kernel that runs for a second.
pub fn slow(comm: &Communicator) -> Result<()> {
    static FLAG: AtomicI32 = AtomicI32::new(0);
    let context = gpu::context(comm)?;
    let (stream, function) =
        (context.new_stream()?, gpu::load_kernels(&context, PLANTED, &[])?.load_function("until_set")?);
    // SAFETY: the double's kernels can read host memory.
    unsafe { stream.launch_builder(&function).arg(&(FLAG.as_ptr() as usize)).launch(ONE_BLOCK) }?;
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_secs(1));
        FLAG.store(1, Ordering::Relaxed);
    });
    gpu::wait(comm, &stream)
}

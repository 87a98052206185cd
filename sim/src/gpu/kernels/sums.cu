// Probabilities, and the last steps of every sum. All are added in f64 and in a fixed order.

// The index of a condition's first amplitude, and the place of its first sum.
struct Condition {
    u64 index, sum;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
probabilities(const __grid_constant__ Marginals query, const Amplitude *__restrict__ state, const Condition *conditions,
              u64 count, double *sums) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >> query.digit_count >= count) return;
    Condition own = conditions[thread >> query.digit_count];
    for (u32 digit = 0; digit < query.digit_count; digit++) {
        if (thread >> digit & 1) own = {own.index | query.positions[digit], own.sum + query.strides[digit]};
    }
    double sum = 0;
    u64 rest = 0;
    // Unrolling keeps enough loads in flight to fill the memory bus.
    _Pragma("unroll 8") for (u64 left = 1ull << __popcll(query.inner); left != 0; left--) {
        Amplitude a = state[own.index | rest];
        sum += a.re * a.re + a.im * a.im;
        rest = (rest - query.inner) & query.inner;
    }
    sums[own.sum] += sum;
}

// Adds up the `count` numbers as rows of `kept`, into the first row.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) sum_rows(double *sums, u64 count, u64 kept) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= kept) return;
    double sum = 0;
    for (u64 at = thread; at < count; at += kept) sum += sums[at];
    sums[thread] = sum;
}

// Probabilities, and the last steps of every sum. All are added in f64 and in a fixed order.

struct Weighing {
    // For each bit of a thread's number within its case: its position, and how far apart it puts the sums.
    u64 positions[MAX_DIGITS];
    u64 strides[MAX_DIGITS];
    u64 digit_count;
    // The positions that one thread adds up.
    u64 inner;
};

static_assert(sizeof(Weighing) == WEIGHING_BYTES, "the host has another layout");

// The index of a case's first amplitude, and the place of its first sum.
struct Case {
    u64 index, sum;
};

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
weigh(const __grid_constant__ Weighing weighing, const Amplitude *__restrict__ state, const Case *cases, u64 case_count,
      double *sums) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >> weighing.digit_count >= case_count) return;
    Case own = cases[thread >> weighing.digit_count];
    for (u32 digit = 0; digit < weighing.digit_count; digit++) {
        if (thread >> digit & 1) own = {own.index | weighing.positions[digit], own.sum + weighing.strides[digit]};
    }
    double sum = 0;
    u64 rest = 0;
    // Unrolling keeps enough loads in flight to fill the memory bus.
    _Pragma("unroll 8") for (u64 left = 1ull << __popcll(weighing.inner); left != 0; left--) {
        Amplitude a = state[own.index | rest];
        sum += a.re * a.re + a.im * a.im;
        rest = (rest - weighing.inner) & weighing.inner;
    }
    sums[own.sum] += sum;
}

// Leaves in the first `kept` numbers the sums of all `count` that are a multiple of `kept` further on.
extern "C" __global__ void __launch_bounds__(PLAIN_THREADS) fold(double *sums, u64 count, u64 kept) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= kept) return;
    double sum = 0;
    for (u64 at = thread; at < count; at += kept) sum += sums[at];
    sums[thread] = sum;
}

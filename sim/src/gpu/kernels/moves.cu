// Copies between the state and small buffers.

struct Copying {
    Spread from, to;
    // What each bit of a block's number adds to both indices.
    u64 from_blocks[MAX_DIGITS];
    u64 to_blocks[MAX_DIGITS];
    double factor[2];
};

static_assert(sizeof(Copying) == COPY_BYTES, "the host has another layout");

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
copy(const __grid_constant__ Copying copy, const Amplitude *from, Amplitude *to) {
    Amplitude a[REGISTERS];
    gather(a, from, combine<MAX_DIGITS>(copy.from_blocks, blockIdx.x), copy.from);
    FOR_REGISTERS(r) a[r] = times(a[r], {(real)copy.factor[0], (real)copy.factor[1]});
    scatter(a, to, combine<MAX_DIGITS>(copy.to_blocks, blockIdx.x), copy.to);
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
pick(const Amplitude *state, const u64 *indices, u64 count, double *parts) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= count) return;
    Amplitude a = state[indices[thread]];
    parts[2 * thread] = a.re;
    parts[2 * thread + 1] = a.im;
}

// Copies between the state and small buffers.

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
copy(const __grid_constant__ Copying copy, const Amplitude *from, Amplitude *to) {
    Amplitude a[REGISTERS];
    gather(a, from, combine<MAX_DIGITS>(copy.from_blocks, blockIdx.x), copy.from);
    FOR_REGISTERS(r) a[r] = times(a[r], {(real)copy.factor[0], (real)copy.factor[1]});
    scatter(a, to, combine<MAX_DIGITS>(copy.to_blocks, blockIdx.x), copy.to);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
read_amplitudes(const Amplitude *state, const u64 *indices, u64 count, double *parts) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= count) return;
    Amplitude a = state[indices[thread]];
    parts[2 * thread] = a.re;
    parts[2 * thread + 1] = a.im;
}

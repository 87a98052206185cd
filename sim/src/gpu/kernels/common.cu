// What all kernels use. abi.rs defines REAL, the limits, and the structs that the host fills in.
//
// A thread holds 16 amplitudes, each in one of its *registers*. An amplitude's number within a tile has one *digit* for
// each bit of the register's number and of the thread's, and every address is the XOR of one mask per digit that is 1.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef double f64;
typedef REAL real;

struct __align__(2 * sizeof(real)) Amplitude {
    real re, im;
};

typedef Amplitude Numbers[NUMBER_BYTES / sizeof(Amplitude)];
SHARED_TYPES

extern __shared__ __align__(16) unsigned char shared[];

constexpr int REGISTERS = 1 << REGISTER_BITS;
constexpr u32 ALL_LANES = 0xffffffff;

#define INLINE static __device__ __forceinline__
#define FOR_REGISTERS(r) _Pragma("unroll") for (int r = 0; r < REGISTERS; r++)

INLINE Amplitude times(Amplitude a, Amplitude b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// sum + a * b
INLINE Amplitude add_product(Amplitude sum, Amplitude a, Amplitude b) {
    return {sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re};
}

INLINE Amplitude conjugate(Amplitude a) { return {a.re, -a.im}; }

INLINE Amplitude &in_shared(u32 offset) { return *(Amplitude *)(shared + offset); }

// The XOR of the masks whose digits are 1 in `number`.
template <int DIGITS, typename Mask> INLINE Mask combine(const Mask *masks, u32 number) {
    Mask sum = 0;
    _Pragma("unroll") for (int digit = 0; digit < DIGITS; digit++) sum ^= number >> digit & 1 ? masks[digit] : 0;
    return sum;
}

// Spreads the low bits of `value` over the ones of `mask`, a run of ones at a time.
INLINE u64 deposit(u64 value, u64 mask) {
    u64 spread = 0;
    while (mask != 0) {
        u64 lowest = mask & -mask, run = mask & ~(mask + lowest);
        spread |= value * lowest & run;
        value >>= __popcll(run);
        mask ^= run;
    }
    return spread;
}

INLINE bool is_present(const TileMasks &masks, int r) {
    return (threadIdx.x & masks.absent_threads | r & masks.absent_registers) == 0;
}

// Absent digits must have empty masks. Loading regardless keeps the warp's control flow uniform, which lets the
// compiler keep what is the same for all threads out of their registers.
INLINE void gather(Amplitude (&a)[REGISTERS], const Amplitude *state, u64 first, const TileMasks &masks) {
    u64 own = first ^ combine<MAX_THREAD_BITS>(masks.threads, threadIdx.x);
    FOR_REGISTERS(r) a[r] = state[own ^ combine<REGISTER_BITS>(masks.registers, r)];
    if (masks.absent_threads | masks.absent_registers) {
        FOR_REGISTERS(r) a[r] = is_present(masks, r) ? a[r] : Amplitude{0, 0};
    }
}

INLINE void scatter(const Amplitude (&a)[REGISTERS], Amplitude *state, u64 first, const TileMasks &masks) {
    u64 own = first ^ combine<MAX_THREAD_BITS>(masks.threads, threadIdx.x);
    FOR_REGISTERS(r) {
        Amplitude *place = state + (own ^ combine<REGISTER_BITS>(masks.registers, r));
        if (is_present(masks, r)) *place = a[r];
    }
}

// The number of this thread's warp in the grid. Each warp has its own row of sums, so that their order is fixed.
INLINE u64 warp_in_grid() { return ((u64)blockIdx.x * blockDim.x + threadIdx.x) >> 5; }

// The sum over the lanes whose numbers differ only in bits from `lowest` up.
INLINE double warp_sum(double value, int lowest) {
    _Pragma("unroll") for (int step = 16; step >= lowest; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

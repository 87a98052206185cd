// What CUDA C++ has built in, for g++. `Block` and `Kernel` are mirrored in kernel.rs.
#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 900
#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// These are markers, which compiler.rs replaces once macros have been expanded.
#define __global__ DOUBLE_GLOBAL
#define __launch_bounds__(...) DOUBLE_BOUNDS[__VA_ARGS__]
#define __grid_constant__ DOUBLE_GRID_CONSTANT
#define __shared__ DOUBLE_SHARED

typedef unsigned long size_t;

#define DOUBLE_VECTORS(name, T)                                             \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                      \
    struct name##3 { T x, y, z; };                                          \
    struct alignas(16) name##4 { T x, y, z, w; };                           \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }              \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DOUBLE_VECTORS(int, int)
DOUBLE_VECTORS(uint, unsigned)
DOUBLE_VECTORS(float, float)
DOUBLE_VECTORS(double, double)
DOUBLE_VECTORS(ulonglong, unsigned long long)

namespace emulation {
struct Block {
    uint3 thread, block, block_dim, grid_dim;
    unsigned linear_thread;
    // Runs the block's other threads. `site` is 0 for a warp's barrier, and else the line of the block's.
    void (*pause)(Block*, unsigned site);
    unsigned long long lanes[1024];
};
static __thread Block* running;

struct Kernel {
    void (*call)(void** arguments);
    unsigned long max_threads, argument_count;
    unsigned long sizes[64];
};

template <class T> struct Plain { using Type = T; };
template <class T> struct Plain<T&> { using Type = T; };
template <unsigned long...> struct Indices {};
template <auto function, class... A, unsigned long... I> constexpr Kernel describe(Indices<I...>, unsigned long bound) {
    return {[](void** arguments) { function(*(typename Plain<A>::Type*)arguments[I]...); }, bound, sizeof...(A), {sizeof(A)...}};
}
template <auto function, class... A> constexpr Kernel describe(void (*)(A...), unsigned long bound, unsigned long = 0) {
    return describe<function, A...>(Indices<__integer_pack(sizeof...(A))...>{}, bound);
}

template <class To, class From> To bits(From value) { return __builtin_bit_cast(To, value); }

#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif
inline unsigned short to_f16(float value) { Half half = value; return __builtin_bit_cast(unsigned short, half); }
inline float to_f32(unsigned short value) { return __builtin_bit_cast(Half, value); }

inline void warp_barrier(unsigned mask) {
    if (mask != ~0u) __builtin_trap();
    running->pause(running, 0);
}

template <class T> T shuffle(unsigned mask, T value, unsigned lane) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    __builtin_memcpy(&running->lanes[running->linear_thread], &value, sizeof(T));
    warp_barrier(mask);
    __builtin_memcpy(&value, &running->lanes[(running->linear_thread & ~31u) | (lane & 31)], sizeof(T));
    warp_barrier(mask);
    return value;
}
}  // namespace emulation

// Dynamic shared memory, which a kernel must call by this name.
static __thread unsigned char* shared;

extern "C" void double_enter(emulation::Block* block, unsigned char* dynamic) {
    emulation::running = block;
    shared = dynamic;
}

#define threadIdx (uint3(::emulation::running->thread))
#define blockIdx (uint3(::emulation::running->block))
#define blockDim (uint3(::emulation::running->block_dim))
#define gridDim (uint3(::emulation::running->grid_dim))
constexpr int warpSize = 32;

#define __syncthreads() ::emulation::running->pause(::emulation::running, __LINE__)
inline void __syncwarp(unsigned mask = ~0u) { emulation::warp_barrier(mask); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane) { return emulation::shuffle(mask, value, lane); }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return emulation::shuffle(mask, value, emulation::running->linear_thread ^ flip);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by) {
    unsigned lane = emulation::running->linear_thread & 31;
    return emulation::shuffle(mask, value, lane + by < 32 ? lane + by : lane);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    unsigned lane = emulation::running->linear_thread & 31;
    return emulation::shuffle(mask, value, lane >= by ? lane - by : lane);
}
inline int __any_sync(unsigned mask, int predicate) {
    unsigned long long* lanes = emulation::running->lanes + (emulation::running->linear_thread & ~31u);
    lanes[emulation::running->linear_thread & 31] = predicate != 0;
    emulation::warp_barrier(mask);
    int any = 0;
    for (int lane = 0; lane < 32; lane++) any |= lanes[lane];
    emulation::warp_barrier(mask);
    return any;
}

// A launch runs on one thread of the host.
template <class T, class U> T atomicAdd(T* at, U value) { T old = *at; *at = old + value; return old; }
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcs(const T* at) { return *at; }
template <class T> void __stcs(T* at, T value) { *at = value; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline float __uint_as_float(unsigned x) { return emulation::bits<float>(x); }
inline float __int_as_float(int x) { return emulation::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emulation::bits<unsigned>(x); }
inline int __float_as_int(float x) { return emulation::bits<int>(x); }
inline double __longlong_as_double(long long x) { return emulation::bits<double>(x); }
inline long long __double_as_longlong(double x) { return emulation::bits<long long>(x); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline void* memcpy(void* to, const void* from, size_t len) { return __builtin_memcpy(to, from, len); }

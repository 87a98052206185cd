// The built-in reductions of one element type, which give the bits that the host's give.
//
// One of INTEGER, FLOAT and COMPLEX names the type or its part; F16 and BF16 are just defined. An integer comes with
// WRAPPING, an unsigned type that is not promoted, and WIDE, in which an average is summed.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// `Value` is what elements are combined in.
#if defined(INTEGER)
typedef __int128 i128;
typedef unsigned __int128 u128;
typedef INTEGER Element;
typedef Element Value;
#elif defined(FLOAT)
typedef FLOAT Element;
typedef Element Value;
#elif defined(COMPLEX)
struct Element {
    COMPLEX re, im;
    __device__ Element operator+(Element other) const { return {re + other.re, im + other.im}; }
    __device__ Element operator*(Element other) const {
        return {re * other.re - im * other.im, re * other.im + im * other.re};
    }
    __device__ Element operator/(u32 divisor) const { return {re / divisor, im / divisor}; }
};
typedef Element Value;
#else
struct Element {
    u16 bits;
    Element() = default;
#ifdef F16
    __device__ explicit Element(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
#else
    // Rounds to nearest, ties to even. A NaN stays one.
    __device__ explicit Element(float value) {
        u32 wide = __float_as_uint(value);
        bits = (value != value ? wide | 1 << 22 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    __device__ explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
#endif
};
typedef float Value;
#endif

// As in reduce.rs. A source is the target or does not overlap it.
struct Operands {
    Element* target;
    u64 count;
    u32 source_count;
    // Whether all pointers are multiples of 16.
    u32 is_aligned;
    const Element* sources[MAX_SOURCES];
};

// N elements that one instruction loads or stores as a `Word`.
template <class Word> struct Pack {
    static constexpr int N = sizeof(Word) / sizeof(Element);
    Element lanes[N];

    __device__ static Pack load(const Element* array, u64 index) {
        Word word = reinterpret_cast<const Word*>(array)[index];
        Pack pack;
        memcpy(&pack, &word, sizeof word);
        return pack;
    }

    __device__ void store(Element* array, u64 index) const {
        Word word;
        memcpy(&word, this, sizeof word);
        reinterpret_cast<Word*>(array)[index] = word;
    }
};

// Combines the words from `first` to `end` of all sources, from left to right, in `A`.
template <class Word, class A, class Combine, class Finish>
__device__ __forceinline__ void fold_words(const Operands& operands, u64 first, u64 end, Combine combine, Finish finish) {
    using P = Pack<Word>;
    u64 stride = u64(gridDim.x) * blockDim.x;
    for (u64 index = first + u64(blockIdx.x) * blockDim.x + threadIdx.x; index < end; index += stride) {
        // Both loads are under way before either is used.
        P pack = P::load(operands.sources[0], index);
        P next = operands.source_count > 1 ? P::load(operands.sources[1], index) : pack;
        A results[P::N];
#pragma unroll
        for (int lane = 0; lane < P::N; lane++) results[lane] = A(pack.lanes[lane]);
        for (u32 source = 1; source < operands.source_count; source++) {
            pack = next;
            if (source + 1 < operands.source_count) next = P::load(operands.sources[source + 1], index);
#pragma unroll
            for (int lane = 0; lane < P::N; lane++) results[lane] = combine(results[lane], A(pack.lanes[lane]));
        }
#pragma unroll
        for (int lane = 0; lane < P::N; lane++) pack.lanes[lane] = Element(finish(results[lane]));
        pack.store(operands.target, index);
    }
}

template <class A, class Combine, class Finish>
__device__ __forceinline__ void fold(const Operands& operands, Combine combine, Finish finish) {
    constexpr int N = Pack<uint4>::N;
    u64 words = operands.is_aligned ? operands.count / N : 0;
    fold_words<uint4, A>(operands, 0, words, combine, finish);
    fold_words<Element, A>(operands, words * N, operands.count, combine, finish);
}

// `combined` is an expression in `a` and `b`, and `finished` one in `a`.
#define REDUCTION(name, A, combined, finished)                                                             \
    extern "C" __global__ void __launch_bounds__(THREADS) reduce_##name(const __grid_constant__ Operands operands) { \
        fold<A>(operands, [](A a, A b) -> A { return combined; }, [&](A a) -> A { return finished; });     \
    }

#ifdef INTEGER
typedef WRAPPING Wrapping;
typedef WIDE Wide;
REDUCTION(sum, Value, Wrapping(a) + Wrapping(b), a)
REDUCTION(product, Value, Wrapping(a) * Wrapping(b), a)
REDUCTION(average, Wide, u128(a) + u128(b), a / Wide(operands.source_count))
REDUCTION(bit_and, Value, a & b, a)
REDUCTION(bit_or, Value, a | b, a)
REDUCTION(bit_xor, Value, a ^ b, a)
REDUCTION(logical_and, Value, a && b, a != 0)
REDUCTION(logical_or, Value, a || b, a != 0)
REDUCTION(logical_xor, Value, !a != !b, a != 0)
#else
REDUCTION(sum, Value, a + b, a)
REDUCTION(product, Value, a * b, a)
REDUCTION(average, Value, a + b, a / operands.source_count)
#endif
#ifndef COMPLEX
REDUCTION(min, Value, b < a || b != b ? b : a, a)
REDUCTION(max, Value, b > a || b != b ? b : a, a)
#endif

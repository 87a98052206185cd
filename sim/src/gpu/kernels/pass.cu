// A pass. Each block takes a tile into registers, runs the program's steps on it and writes it back. Gates that mix
// amplitudes need their positions among the register digits; the digits are dealt anew through shared memory.

// A byte offset for each amplitude of a tile.
struct Map {
    // Where `data` has a word for each lane, and then one for each warp.
    u32 threads;
    u32 registers[REGISTER_BITS];
};

struct Step {
    u32 kind;
    // Where the amplitudes are in shared memory, and where their entries are in a table.
    Map place, entry;
    // The step concerns the threads whose number meets this, and a set of registers or of register digits.
    u32 thread_mask, thread_value, registers;
    // It concerns the other registers where these digits and the selector's `counted` have an odd number of 1s.
    u32 counted_threads;
    // Its first pair of numbers or, for a probe, its pair of sums.
    u32 number;
    // The offset in shared memory from an amplitude of the image to its partner in the state.
    u32 partner;
};

// What a step takes from the positions outside the tile.
struct Selector {
    u64 mask, value, counted;
    // The values at these positions pick a part of the table, each `stride` bytes long, from `start` on.
    u64 keys;
    u32 start, stride;
};

struct Program {
    Amplitude numbers[NUMBER_BYTES / sizeof(Amplitude)];
    Spread load, store;
    // The thread digit that tells the image from the state, if there is an image.
    u32 image_threads;
    // Where `data` has a selector for each step, and where in shared memory their results go.
    u32 selectors, selected;
    u32 step_count, sum_count, zero[3];
    Step steps[MAX_STEPS];
};

static_assert(sizeof(Selector) == SELECTOR_BYTES && sizeof(Program) == PROGRAM_BYTES, "the host has other layouts");

constexpr u32 SKIPPED = 0xffffffff;

// The offset of the tile's part of the table, or the parity of its counted positions, unless the tile is skipped.
INLINE u32 select(const Selector &selector, u64 index) {
    u32 offset = selector.start + (__popcll(index & selector.counted) & 1), stride = selector.stride;
    for (u64 keys = selector.keys; keys != 0; keys &= keys - 1, stride *= 2) offset += index & keys & -keys ? stride : 0;
    return (index & selector.mask) == selector.value ? offset : SKIPPED;
}

INLINE u32 chosen_registers(const Step &step, u32 selected) {
    return (__popc(threadIdx.x & step.counted_threads) + selected) & 1 ? ~step.registers : step.registers;
}

INLINE u32 own_offset(const Map &map, const unsigned char *__restrict__ data) {
    const u32 *words = (const u32 *)(data + map.threads);
    return words[threadIdx.x & 31] ^ words[32 + (threadIdx.x >> 5)];
}

INLINE u32 offset_of(const Map &map, int r) { return combine<REGISTER_BITS>(map.registers, r); }

// [[1, -tan], [tan, 1]]
template <int DIGIT> INLINE void rotate(Amplitude (&a)[REGISTERS], real tan) {
    FOR_REGISTERS(r) {
        if (r >> DIGIT & 1) continue;
        Amplitude zero = a[r], one = a[r | 1 << DIGIT];
        a[r] = {zero.re - tan * one.re, zero.im - tan * one.im};
        a[r | 1 << DIGIT] = {one.re + tan * zero.re, one.im + tan * zero.im};
    }
}

// A 4x4 matrix whose index has the digit LOW as its bit 0. Each entry a + ib is given as a, -a - b and b - a, so that a
// complex product takes three real ones.
template <int LOW, int HIGH> INLINE void dense(Amplitude (&a)[REGISTERS], const Amplitude *pairs, u32 zero) {
    FOR_REGISTERS(r) {
        if (r & (1 << LOW | 1 << HIGH)) continue;
        // In f64 the whole matrix does not fit in registers. Hiding that it is the same one stops the compiler trying.
        if (sizeof(real) == 8 && r > 0) pairs += zero;
        const int members[4] = {r, r | 1 << LOW, r | 1 << HIGH, r | 1 << LOW | 1 << HIGH};
        const Amplitude inputs[4] = {a[members[0]], a[members[1]], a[members[2]], a[members[3]]};
        _Pragma("unroll") for (int row = 0; row < 4; row++) {
            real numbers[12], both = 0;
            _Pragma("unroll") for (int pair = 0; pair < 6; pair++) {
                Amplitude two = pairs[6 * row + pair];
                numbers[2 * pair] = two.re, numbers[2 * pair + 1] = two.im;
            }
            _Pragma("unroll") for (int column = 0; column < 4; column++) {
                both += numbers[3 * column] * (inputs[column].re + inputs[column].im);
            }
            Amplitude sum = {both, both};
            _Pragma("unroll") for (int column = 0; column < 4; column++) {
                sum.re += numbers[3 * column + 1] * inputs[column].im;
                sum.im += numbers[3 * column + 2] * inputs[column].re;
            }
            a[members[row]] = sum;
        }
    }
}

INLINE void run_step(Amplitude (&a)[REGISTERS], const Program &program, const Step &step, u32 number,
                     const unsigned char *__restrict__ data, double *sums) {
    const u32 *selected = (const u32 *)(shared + program.selected) + number;
    const Amplitude *numbers = program.numbers + step.number;
    switch (step.kind) {
    case ROTATE:
        // Two rotations leave each number in the register that it came from, where one would need moves.
        if (step.registers & 3) rotate<0>(a, numbers[0].re), rotate<1>(a, numbers[0].im);
        if (step.registers & 12) rotate<2>(a, numbers[1].re), rotate<3>(a, numbers[1].im);
        break;
    case DENSE:
        switch (step.registers) {
        case 3: dense<0, 1>(a, numbers, program.zero[0]); break;
        case 5: dense<0, 2>(a, numbers, program.zero[0]); break;
        case 9: dense<0, 3>(a, numbers, program.zero[0]); break;
        case 6: dense<1, 2>(a, numbers, program.zero[0]); break;
        case 10: dense<1, 3>(a, numbers, program.zero[0]); break;
        case 12: dense<2, 3>(a, numbers, program.zero[0]); break;
        }
        break;
    case TABLE: {
        u32 own = *selected + own_offset(step.entry, data);
        FOR_REGISTERS(r) a[r] = times(a[r], *(const Amplitude *)(data + own + offset_of(step.entry, r)));
        break;
    }
    case PHASE: {
        bool meets = *selected != SKIPPED & (threadIdx.x & step.thread_mask) == step.thread_value;
        if (__any_sync(ALL_LANES, meets)) {
            Amplitude factor = meets ? numbers[0] : Amplitude{1, 0};
            u32 registers = chosen_registers(step, *selected);
            FOR_REGISTERS(r) if (registers >> r & 1) a[r] = times(a[r], factor);
        }
        break;
    }
    case BARRIER:
        __syncthreads();
        break;
    case SPILL: {
        u32 own = own_offset(step.place, data);
        FOR_REGISTERS(r) in_shared(own ^ offset_of(step.place, r)) = a[r];
        __syncthreads();
        break;
    }
    case FILL: {
        u32 own = own_offset(step.place, data);
        FOR_REGISTERS(r) a[r] = in_shared(own ^ offset_of(step.place, r));
        break;
    }
    // The table has the offset from each place to the amplitude that moves there.
    case FILL_MOVED: {
        u32 own = own_offset(step.place, data), own_entry = *selected + own_offset(step.entry, data);
        FOR_REGISTERS(r) {
            u32 move = *(const u16 *)(data + own_entry + offset_of(step.entry, r));
            a[r] = in_shared(own ^ offset_of(step.place, r) ^ move);
        }
        break;
    }
    // Adds conj(image) times its partner, which was spilled.
    case PROBE: {
        bool meets = *selected != SKIPPED & (threadIdx.x & step.thread_mask) == step.thread_value;
        if (__any_sync(ALL_LANES, meets)) {
            u32 partner = own_offset(step.place, data) ^ step.partner, lane = threadIdx.x & 31;
            u32 registers = chosen_registers(step, *selected);
            Amplitude sum = {0, 0};
            FOR_REGISTERS(r) {
                if (registers >> r & 1) sum = add_product(sum, conjugate(a[r]), in_shared(partner ^ offset_of(step.place, r)));
            }
            sum = meets ? sum : Amplitude{0, 0};
            // Even lanes collect the real parts, and odd lanes the imaginary ones.
            double part = lane & 1 ? sum.im : sum.re;
            part = warp_sum(part + __shfl_xor_sync(ALL_LANES, lane & 1 ? sum.re : sum.im, 1), 2);
            // No other thread adds here. The atomic form spares the wait for the old value.
            double *own = sums + warp_in_grid() * program.sum_count + 2 * step.number + lane;
            if (lane < 2) atomicAdd(own, part);
        }
        break;
    }
    }
}

// The tiles start at the subsets of `outer`. `common` has the bits that all their indices share: those of the slab,
// which `near` leaves out, and those of the slice.
extern "C" __global__ void __launch_bounds__(PASS_THREADS, 2)
pass(const __grid_constant__ Program program, const unsigned char *__restrict__ data, Amplitude *state,
     Amplitude *image, double *sums, u64 outer, u64 common, u64 near) {
    u64 tiles = 1ull << __popcll(outer);
    for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        u64 index = common | deposit(tile, outer);
        Amplitude a[REGISTERS];
        gather(a, threadIdx.x & program.image_threads ? image : state, index & near, program.load);
        for (u32 number = threadIdx.x; number < program.step_count; number += blockDim.x) {
            ((u32 *)(shared + program.selected))[number] = select(((const Selector *)(data + program.selectors))[number], index);
        }
        __syncthreads();
        for (u32 number = 0; number < program.step_count; number++) {
            run_step(a, program, program.steps[number], number, data, sums);
        }
        // A thread may write where another has read, and the next tile reuses the shared memory.
        __syncthreads();
        scatter(a, threadIdx.x & program.image_threads ? image : state, index & near, program.store);
    }
}

// A pass. Each block takes a tile into registers, runs the program's instructions on it and writes it back. Gates that
// mix amplitudes need their positions among the register digits. To change which positions those are, the tile is
// *spilled* to shared memory, and the registers are *filled* from there in another order.

constexpr u32 SKIPPED = 0xffffffff;

// The offset of the tile's part of the table, or the parity of its counted positions, unless the tile is skipped.
INLINE u32 select(const Selector &selector, u64 index) {
    u32 offset = selector.start + (__popcll(index & selector.counted) & 1), stride = selector.stride;
    for (u64 keys = selector.keys; keys != 0; keys &= keys - 1, stride *= 2) offset += index & keys & -keys ? stride : 0;
    return (index & selector.mask) == selector.value ? offset : SKIPPED;
}

INLINE u32 chosen_registers(const Instruction &instruction, u32 selected) {
    bool is_odd = (__popc(threadIdx.x & instruction.counted_threads) + selected) & 1;
    return is_odd ? ~instruction.registers : instruction.registers;
}

INLINE u32 own_offset(const OffsetMap &map, const unsigned char *__restrict__ data) {
    const u32 *words = (const u32 *)(data + map.threads);
    return words[threadIdx.x & 31] ^ words[32 + (threadIdx.x >> 5)];
}

INLINE u32 offset_of(const OffsetMap &map, int r) { return combine<REGISTER_BITS>(map.registers, r); }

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

INLINE void execute(Amplitude (&a)[REGISTERS], const Program &program, const Instruction &instruction, u32 number,
                    const unsigned char *__restrict__ data, double *sums) {
    const u32 *selected = (const u32 *)(shared + program.selected) + number;
    const Amplitude *numbers = program.numbers + instruction.number;
    switch (instruction.kind) {
    case Kind::Rotate:
        // Two rotations leave each number in the register that it came from, where one would need moves.
        if (instruction.registers & 3) rotate<0>(a, numbers[0].re), rotate<1>(a, numbers[0].im);
        if (instruction.registers & 12) rotate<2>(a, numbers[1].re), rotate<3>(a, numbers[1].im);
        break;
    case Kind::Dense:
        switch (instruction.registers) {
        case 3: dense<0, 1>(a, numbers, program.zero[0]); break;
        case 5: dense<0, 2>(a, numbers, program.zero[0]); break;
        case 9: dense<0, 3>(a, numbers, program.zero[0]); break;
        case 6: dense<1, 2>(a, numbers, program.zero[0]); break;
        case 10: dense<1, 3>(a, numbers, program.zero[0]); break;
        case 12: dense<2, 3>(a, numbers, program.zero[0]); break;
        }
        break;
    case Kind::Table: {
        u32 own = *selected + own_offset(instruction.entry, data);
        FOR_REGISTERS(r) a[r] = times(a[r], *(const Amplitude *)(data + own + offset_of(instruction.entry, r)));
        break;
    }
    case Kind::Phase: {
        bool meets = *selected != SKIPPED & (threadIdx.x & instruction.thread_mask) == instruction.thread_value;
        if (__any_sync(ALL_LANES, meets)) {
            Amplitude factor = meets ? numbers[0] : Amplitude{1, 0};
            u32 registers = chosen_registers(instruction, *selected);
            FOR_REGISTERS(r) if (registers >> r & 1) a[r] = times(a[r], factor);
        }
        break;
    }
    case Kind::Barrier:
        __syncthreads();
        break;
    case Kind::Spill: {
        u32 own = own_offset(instruction.place, data);
        FOR_REGISTERS(r) in_shared(own ^ offset_of(instruction.place, r)) = a[r];
        __syncthreads();
        break;
    }
    case Kind::Fill: {
        u32 own = own_offset(instruction.place, data);
        FOR_REGISTERS(r) a[r] = in_shared(own ^ offset_of(instruction.place, r));
        break;
    }
    // The table has the offset from each place to the amplitude that moves there.
    case Kind::FillMoved: {
        u32 own = own_offset(instruction.place, data), own_entry = *selected + own_offset(instruction.entry, data);
        FOR_REGISTERS(r) {
            u32 move = *(const u16 *)(data + own_entry + offset_of(instruction.entry, r));
            a[r] = in_shared(own ^ offset_of(instruction.place, r) ^ move);
        }
        break;
    }
    // Sums conj(adjoint) times its partner in the state, which was spilled.
    case Kind::Probe: {
        bool meets = *selected != SKIPPED & (threadIdx.x & instruction.thread_mask) == instruction.thread_value;
        if (__any_sync(ALL_LANES, meets)) {
            u32 partner = own_offset(instruction.place, data) ^ instruction.partner, lane = threadIdx.x & 31;
            u32 registers = chosen_registers(instruction, *selected);
            Amplitude sum = {0, 0};
            FOR_REGISTERS(r) {
                u32 place = partner ^ offset_of(instruction.place, r);
                if (registers >> r & 1) sum = add_product(sum, conjugate(a[r]), in_shared(place));
            }
            sum = meets ? sum : Amplitude{0, 0};
            // Even lanes collect the real parts, and odd lanes the imaginary ones.
            double part = lane & 1 ? sum.im : sum.re;
            part = warp_sum(part + __shfl_xor_sync(ALL_LANES, lane & 1 ? sum.re : sum.im, 1), 2);
            // No other thread adds here. The atomic form spares the wait for the old value.
            double *own = sums + warp_in_grid() * program.sum_count + 2 * instruction.number + lane;
            if (lane < 2) atomicAdd(own, part);
        }
        break;
    }
    }
}

// The tiles start at the subsets of `outer`. `common` has the bits that all their indices share: those of the slab,
// which are outside the mask `local`, and those of the slice.
extern "C" __global__ void __launch_bounds__(PASS_THREADS, 2)
pass(const __grid_constant__ Program program, const unsigned char *__restrict__ data, Amplitude *state,
     Amplitude *adjoint, double *sums, u64 outer, u64 common, u64 local) {
    u64 tiles = 1ull << __popcll(outer);
    for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        u64 index = common | deposit(tile, outer);
        Amplitude a[REGISTERS];
        gather(a, threadIdx.x & program.adjoint_threads ? adjoint : state, index & local, program.load);
        for (u32 number = threadIdx.x; number < program.instruction_count; number += blockDim.x) {
            const Selector &selector = ((const Selector *)(data + program.selectors))[number];
            ((u32 *)(shared + program.selected))[number] = select(selector, index);
        }
        __syncthreads();
        for (u32 number = 0; number < program.instruction_count; number++) {
            execute(a, program, program.instructions[number], number, data, sums);
        }
        // A thread may write where another has read, and the next tile reuses the shared memory.
        __syncthreads();
        scatter(a, threadIdx.x & program.adjoint_threads ? adjoint : state, index & local, program.store);
    }
}

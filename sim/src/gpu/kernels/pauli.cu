// Pauli strings. A tile holds the partner of each of its amplitudes under every string of a scan, so one reading of
// the memory serves them all. Here the thread digits are the lowest, and shared memory is in the order of the digits.

INLINE u32 own_place(int r) { return (r * BLOCK_THREADS + threadIdx.x) * sizeof(Amplitude); }

INLINE void spill_partners(const Amplitude (&partners)[REGISTERS]) {
    __syncthreads();
    FOR_REGISTERS(r) in_shared(own_place(r)) = partners[r];
    __syncthreads();
}

INLINE bool is_negated(const Term &term, u64 index) {
    return (__popcll(index & term.signs) + __popc(threadIdx.x & term.thread_signs)) & 1;
}

// Adds each term's sum of conj(partner) times amplitude to the warp's row of `sums`. All indices have the bits
// `common`.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 2)
sum_terms(const __grid_constant__ Scan scan, const Amplitude *amplitudes, const Amplitude *partners, double *sums,
          u64 common) {
    u64 tiles = 1ull << __popcll(scan.outer);
    for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        u64 first = deposit(tile, scan.outer);
        Amplitude a[REGISTERS];
        gather(a, partners, deposit(tile, scan.partner_outer), scan.partner_masks);
        spill_partners(a);
        if (amplitudes != partners) gather(a, amplitudes, first, scan.masks);
        real products[REGISTERS];
        for (u32 number = 0; number < scan.term_count; number++) {
            const Term &term = scan.terms[number];
            const Term &previous = scan.terms[number - (number > 0)];
            if (number == 0 || term.partner != previous.partner || term.imaginary != previous.imaginary) {
                FOR_REGISTERS(r) {
                    Amplitude pair = times(conjugate(in_shared(own_place(r) ^ term.partner)), a[r]);
                    products[r] = term.imaginary ? pair.im : pair.re;
                }
            }
            // One digit at a time, so that each step takes one multiply-add.
            real folded[REGISTERS];
            FOR_REGISTERS(r) folded[r] = products[r];
            _Pragma("unroll") for (int digit = REGISTER_BITS - 1; digit >= 0; digit--) {
                real sign = term.register_signs >> digit & 1 ? -1 : 1;
                FOR_REGISTERS(r) if (r < 1 << digit) folded[r] += sign * folded[r | 1 << digit];
            }
            double sum = warp_sum(is_negated(term, common | first) ? -folded[0] : folded[0], 1);
            if ((threadIdx.x & 31) == 0) atomicAdd(sums + warp_in_grid() * scan.term_count + number, sum);
        }
    }
}

// Adds the terms, times the partners, to `product`.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 2)
apply_terms(const __grid_constant__ Scan scan, Amplitude *product, const Amplitude *partners, u64 common) {
    u64 tiles = 1ull << __popcll(scan.outer);
    for (u64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        u64 first = deposit(tile, scan.outer);
        Amplitude a[REGISTERS];
        gather(a, partners, deposit(tile, scan.partner_outer), scan.partner_masks);
        spill_partners(a);
        gather(a, product, first, scan.masks);
        for (u32 number = 0; number < scan.term_count; number++) {
            const Term &term = scan.terms[number];
            real coefficient = is_negated(term, common | first) ? -term.coefficient : term.coefficient;
            real re = term.imaginary ? 0 : coefficient, im = term.imaginary ? coefficient : 0;
            FOR_REGISTERS(r) {
                Amplitude factor = __popc(r & term.register_signs) & 1 ? Amplitude{-re, -im} : Amplitude{re, im};
                a[r] = add_product(a[r], factor, in_shared(own_place(r) ^ term.partner));
            }
        }
        scatter(a, product, first, scan.masks);
    }
}

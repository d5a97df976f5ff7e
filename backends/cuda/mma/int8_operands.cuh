// How the tensor-core products take quantized weights. `f16_operands.cuh` defines the same names for floats.
//
// The unit is a run of 32 weights, here one group. Each has scales of its own, so the integers are scaled as they
// come out of the tensor core, and those float instructions are what limits the speed.
#include "../kernels/packed.cuh"
#include "fragments.cuh"

constexpr int GROUPS_PER_RUN = 1;
using Staged = Group;  // a run of weights, in shared memory
using Operand = Rounded;  // a run of activations

// Subtracts the zero point from each code, once for all tokens. Adding 128 first keeps borrows out of the next byte.
INLINE Staged stage(const Packed& packed, int run) {
    Group w = packed.unpack(run);
    auto less_zero = [&](int k) { return (w.codes[k] + each_byte(128 - Format::ZERO)) ^ each_byte(128); };
    if (Format::ZERO) w.codes = codes_of(less_zero);
    return w;
}

// A lane's share of a run of 16 rows. Its numbers are for the two rows that the lane has of C.
struct Rows {
    FragmentA codes;
    float scale[2][Format::PARTS];
    float offset[2][Format::PARTS];
};

// The same for 8 tokens.
struct Tokens {
    FragmentB codes;
    float scale[2];
    float total[2][Format::PARTS];
};

INLINE Rows load_rows(const Staged* w) {
    Rows rows = {load_a(w[lane() % 16].codes.words)};
#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
        for (int part = 0; part < Format::PARTS; part++) {
            rows.scale[i][part] = w[row_of(2 * i)].scale[part];
            rows.offset[i][part] = w[row_of(2 * i)].offset[part];
        }
    return rows;
}

// `token(n)` points to the run of token n.
template <class Token>
INLINE Tokens load_tokens(Token token) {
    Tokens tokens = {load_b(token(lane() / 4)->codes)};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const Rounded* x = token(column_of(i));
        tokens.scale[i] = x->scale;
#pragma unroll
        for (int part = 0; part < Format::PARTS; part++)
            tokens.total[i][part] = Format::PARTS == 1 ? x->total : x->halves[part];
    }
    return tokens;
}

INLINE void multiply_add(float* sums, const Rows& w, const Tokens& x) {
    // A small integer added to the bits of 1.5 * 2^23 gives the float of their sum. Starting from those bits
    // spares a conversion, which runs at a quarter of the rate, and the scaling takes them off again exactly.
    constexpr float BASE = 12582912;
#pragma unroll
    for (int part = 0; part < Format::PARTS; part++) {
        int base = __float_as_uint(BASE), whole[4] = {base, base, base, base};
        if constexpr (Format::PARTS == 1) mma_int8(whole, w.codes, x.codes);
        else mma_int8_half(whole, w.codes, x.codes, part);
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float scale = x.scale[c % 2];
            sums[c] += w.scale[c / 2][part] * fmaf(__uint_as_float(whole[c]), scale, -BASE * scale);
            if (Format::HAS_OFFSET) sums[c] += w.offset[c / 2][part] * x.total[c % 2][part];
        }
    }
}

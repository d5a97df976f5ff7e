// How the tensor-core products take F16, BF16 and F8 weights. `int8_operands.cuh` explains the names.
//
// Activations are not rounded to float16 but split in two (`halves.cuh`). That doubles the tensor cores' work, which
// limits the speed, and gives the result of a float32 product.
#include "../kernels/packed.cuh"
#include "fragments.cuh"
#include "halves.cuh"

constexpr int GROUPS_PER_RUN = 4;
using Operand = Split;

struct Staged {
    uint4 halves[GROUPS_PER_RUN];
    float scale;
};

template <class Other>
constexpr bool NEEDS_SCALE = true;
template <>
constexpr bool NEEDS_SCALE<F16> = false;

// Turing has no bfloat16 mma. Once scaled, float16 holds every such weight down to 2^-31 of its run's largest.
INLINE Staged stage(const Packed& packed, int run) {
    Staged w;
    if (!NEEDS_SCALE<Format>) {
#pragma unroll
        for (int g = 0; g < GROUPS_PER_RUN; g++) memcpy(&w.halves[g], &packed.blocks[g], sizeof(uint4));
        w.scale = 1;
        return w;
    }
    float peak = 0;
#pragma unroll
    for (int g = 0; g < GROUPS_PER_RUN; g++) peak = largest_magnitude(packed.unpack(g), peak);
    HalfRange range(peak);
#pragma unroll
    for (int g = 0; g < GROUPS_PER_RUN; g++) w.halves[g] = to_halves(packed.unpack(g), range.inverse);
    w.scale = range.scale;
    return w;
}

struct Rows {
    FragmentA halves[2];
    float scale[2];
};

struct Tokens {
    FragmentB high[2];
    FragmentB low[2];
    float scale[2];
};

INLINE Rows load_rows(const Staged* w) {
    const u32* words = (const u32*)w[lane() % 16].halves;
    return {{load_a(words), load_a(words + 8)}, {w[row_of(0)].scale, w[row_of(2)].scale}};
}

template <class Token>
INLINE Tokens load_tokens(Token token) {
    const Split* x = token(lane() / 4);
    return {
        {load_b(x->high), load_b(x->high + 8)},
        {load_b(x->low), load_b(x->low + 8)},
        {token(column_of(0))->scale, token(column_of(1))->scale},
    };
}

// Each run starts from zero, so the tensor core's truncation does not build up along a row.
INLINE void multiply_add(float* sums, const Rows& w, const Tokens& x) {
    float run[4] = {};
#pragma unroll
    for (int k = 0; k < 2; k++) mma_f16(run, w.halves[k], x.low[k]);
#pragma unroll
    for (int k = 0; k < 2; k++) mma_f16(run, w.halves[k], x.high[k]);
#pragma unroll
    for (int c = 0; c < 4; c++) {
        if (NEEDS_SCALE<Format>) run[c] *= w.scale[c / 2];
        sums[c] += run[c] * x.scale[c % 2];
    }
}

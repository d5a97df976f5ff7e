// What the product loops share. FORMAT names a struct from `formats/`.
#include "../formats/layout.cuh"
#include "routing.cuh"

using Format = FORMAT;
using Weights = Format::Weights;  // a Group, or Floats
using Input = Format::Input;  // as many activations: Rounded, or Floats

static_assert(sizeof(Format) == PANEL * BLOCK_BYTES, "the struct must have the fields of its Format");

struct Product {
    const Format* weights;  // [experts, panels, blocks]
    const Input* x;  // [rows / rows_per_input, n_groups]
    const float* bias;  // [experts, n_out], or null
    const float* residual;  // added to the result, or null
    const float* routing;  // for experts in `matvec`: [T, 2, top_k]
    const int* tiles;  // for experts in `matmul`: what `group_by_expert` made
    float* out;  // [rows, n_out]. A row is a token, or one token's choice of one expert
    // An epilogue of `matvec` for one token: RMSNorm of `out`, or a GLU, for which `out` is [gate, up].
    const float* norm_weight;
    const Format* up_weights;  // `weights` are then the gate's
    u32* counters;  // for `last_to_arrive`: one for a norm, and one for each 32 outputs of a GLU
    float* epilogue_out;
    Rounded* epilogue_rounded;
    float eps;
    int gate_function;
    int n_tiles;  // of TILE_TOKENS rows, in `matmul`
    int n_rows;
    int n_out;
    int n_groups;
    int n_experts;
    int top_k;
    int rows_per_input;
};

INLINE const Format* panel_of(const Product& args, int expert, int panel, bool up = false) {
    size_t blocks_per_row = ceil_div(args.n_groups, CHUNK) * CHUNK / Format::GROUPS;
    const Format* matrices = up ? args.up_weights : args.weights;
    return matrices + ((size_t)expert * ceil_div(args.n_out, PANEL) + panel) * blocks_per_row;
}

// Group `index` of a chunk. In a block of two chunks, `half` is chunk % 2. A row of small blocks may end in
// padding, whose weights are zeros.
INLINE Weights weights_at(const Format* panel, int row, u32 chunk, u32 half, u32 index) {
    constexpr int GROUPS = Format::GROUPS;
    static_assert(GROUPS <= 2 * CHUNK, "no block is larger");
    if constexpr (GROUPS > CHUNK) return panel[chunk / 2].unpack(row, CHUNK * half + index);
    else return (panel + CHUNK / GROUPS * chunk)[index / GROUPS].unpack(row, index % GROUPS);
}

INLINE Input input_at(const Product& args, const Input* x, int chunk, int index) {
    int group = CHUNK * chunk + index;
    return x[Format::GROUPS < CHUNK ? min(group, args.n_groups - 1) : group];
}

INLINE const Input* input_row(const Product& args, int row) {
    return args.x + (size_t)(row / args.rows_per_input) * args.n_groups;
}

// sum + w . x, without tensor cores.
INLINE float multiply_add(const Floats& w, const Floats& x, float sum) { return dot(w, x, sum); }

INLINE float multiply_add(const Group& w, const Rounded& x, float sum) {
    constexpr int WORDS = 8 / Format::PARTS;
#pragma unroll
    for (int part = 0; part < Format::PARTS; part++) {
        int whole = 0;
#pragma unroll
        for (int k = WORDS * part; k < WORDS * (part + 1); k++)
            whole = __dp4a((int)w.codes[k], (int)x.codes[k], whole);
        float total = Format::PARTS == 1 ? x.total : x.halves[part], product = x.scale * whole;
        if (Format::ZERO) product -= Format::ZERO * total;
        sum += w.scale[part] * product;
        if (Format::HAS_OFFSET) sum += w.offset[part] * total;
    }
    return sum;
}

INLINE void finish(const Product& args, int expert, int row, int column, float sum) {
    size_t at = (size_t)row * args.n_out + column;
    if (args.bias) sum += args.bias[expert * args.n_out + column];
    args.out[at] = args.residual ? sum + args.residual[at] : sum;
}

// A tile of a product with many tokens: TILE_TOKENS rows of the result, all of one expert.
struct TokenTile {
    const int* listed;  // by `group_by_expert`; if null, the rows are consecutive
    int first;
    int n_rows;

    INLINE TokenTile(const Product& args, int tile)
        : listed(args.tiles ? args.tiles + tile * TILE_WORDS : nullptr), first(TILE_TOKENS * tile), n_rows(args.n_rows) {}

    // Both give -1 for what a tile does not use.
    INLINE int expert() const { return listed ? listed[0] : 0; }
    INLINE int row(int token) const { return listed ? listed[1 + token] : first + token < n_rows ? first + token : -1; }
};

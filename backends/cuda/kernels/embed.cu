// Token embedding, from the same panels that products read, so a tied table is on the GPU once.
// Counterpart: ggml-cuda's getrows.cu.
#include "../formats/layout.cuh"

using Format = FORMAT;

struct Embedding {
    const Format* table;  // [panels, blocks]
    const int* tokens;
    float* out;  // [T, width]
    int n_tokens;
    int width;
    int n_groups;  // in a row
    int blocks_per_row;  // with padding
};

INLINE void write_group(float* row, int group, int width, const Floats& w) { save(row, 8 * group, width, w); }

INLINE void write_group(float* row, int group, int width, const Group& w) {
#pragma unroll
    for (int first = 0; first < 32; first += 8) {
        int part = first * Format::PARTS / 32;
        Floats x;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int code = (signed char)(w.codes[(first + i) / 4] >> 8 * (i % 4));
            x.at[i] = w.scale[part] * (code - Format::ZERO) + (Format::HAS_OFFSET ? w.offset[part] : 0);
        }
        save(row, 32 * group + first, width, x);
    }
}

// A thread owns one group of one token's row.
KERNEL(embed, Embedding, 128) {
    int i = block * blockDim.x + threadIdx.x, t = i / args.n_groups, group = i % args.n_groups;
    if (t >= args.n_tokens) return;
    int token = args.tokens[t];
    const Format* panel = args.table + (size_t)(token / PANEL) * args.blocks_per_row;
    Format::Weights w = panel[group / Format::GROUPS].unpack(token % PANEL, group % Format::GROUPS);
    write_group(args.out + (size_t)t * args.width, group, args.width, w);
}

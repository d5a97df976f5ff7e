// Products with many tokens, as in prefill (GEMM). Counterpart: ggml-cuda's mmq.cu.
//
// A block owns TILE_OUT rows of the matrix and TILE_TOKENS tokens. It unpacks a few groups of each row to int8
// in shared memory, once for all its tokens. Each of its 8 warps then multiplies 32 rows by 32 tokens, in
// fragments of 16 x 8. Every 32 weights have scales of their own, so each fragment's integers are scaled as
// they come out of the tensor core, and those float instructions are what limits the speed.
#include "product.cuh"
#include "routing.cuh"

constexpr int THREADS = 256;
constexpr int STEP = ARCH >= 80 ? CHUNK : CHUNK / 2;  // groups at a time; a T4 has room for two such blocks
static_assert(TILE_OUT == 128 && TILE_TOKENS == 64, "8 warps of 32 x 32");

// The four values that a lane has of a fragment are those of `ptx.cuh`, on every path.
INLINE int row_of(int c) { return lane() / 4 + 8 * (c / 2); }
INLINE int token_of(int c) { return 2 * (lane() % 4) + c % 2; }

// Adds the integer products of 16 rows and 8 tokens, over WORDS words of their codes from `first` on.
template <int WORDS>
INLINE void add_products(int* whole, const Group* w, const Rounded* x, int first) {
#if ARCH >= 75
    const Codes &upper = w[lane() / 4].codes, &lower = w[lane() / 4 + 8].codes;
    const u32* b = x[lane() / 4].codes;
    int k = first + lane() % 4;
#if ARCH >= 80
    if constexpr (WORDS == 8) mma_m16n8k32(whole, upper[k], lower[k], upper[k + 4], lower[k + 4], b[k], b[k + 4]);
    else mma_m16n8k16(whole, upper[k], lower[k], b[k]);
#else
#pragma unroll
    for (int step = 0; step < WORDS; step += 4) {
        mma_m8n8k16(whole, upper[k + step], b[k + step]);
        mma_m8n8k16(whole + 2, lower[k + step], b[k + step]);
    }
#endif
#else  // no int8 tensor cores
#pragma unroll
    for (int c = 0; c < 4; c++)
#pragma unroll
        for (int k = first; k < first + WORDS; k++)
            whole[c] = __dp4a((int)w[row_of(c)].codes[k], (int)x[token_of(c)].codes[k], whole[c]);
#endif
}

INLINE void multiply_add(float* sums, const Group* w, const Rounded* x) {
    // A small integer added to the bits of 1.5 * 2^23 gives the float of their sum. Starting from those bits
    // spares a conversion, which runs at a quarter of the rate, and the scaling takes them off again exactly.
    constexpr float BASE = 12582912;
#pragma unroll
    for (int part = 0; part < Format::PARTS; part++) {
        int base = __float_as_uint(BASE), whole[4] = {base, base, base, base};
        add_products<8 / Format::PARTS>(whole, w, x, 4 * part);
#pragma unroll
        for (int c = 0; c < 4; c++) {
            const Group& row = w[row_of(c)];
            const Rounded& token = x[token_of(c)];
            sums[c] += row.scale[part] * fmaf(__uint_as_float(whole[c]), token.scale, -BASE * token.scale);
            if (Format::HAS_OFFSET)
                sums[c] += row.offset[part] * (Format::PARTS == 1 ? token.total : token.halves[part]);
        }
    }
}

INLINE void multiply_add(float* sums, const Floats* w, const Floats* x) {
#pragma unroll
    for (int c = 0; c < 4; c++) sums[c] = dot(w[row_of(c)], x[token_of(c)], sums[c]);
}

// Subtracts the zero point from each code, once for all tokens. Adding 128 first keeps borrows out of the next byte.
INLINE Group centred(Group w) {
    auto less_zero = [&](int k) { return (w.codes[k] + each_byte(128 - Format::ZERO)) ^ each_byte(128); };
    if (Format::ZERO) w.codes = codes_of(less_zero);
    return w;
}

INLINE Floats centred(const Floats& w) { return w; }

KERNEL(matmul, Product, THREADS, 2) {
    // Against bank conflicts: structs of 48 bytes spread a fragment over all 32 banks, and + 2 does so for writing `x`.
    __shared__ Weights w[STEP][TILE_OUT];
    __shared__ Input x[STEP][TILE_TOKENS + 2];

    // Neighbouring blocks run together and share their weights, which then leave memory once, not once a tile.
    int tile = block % args.n_tiles, top = block / args.n_tiles * TILE_OUT;
    const int* listed = args.tiles ? args.tiles + tile * TILE_WORDS : nullptr;
    int expert = listed ? listed[0] : 0;
    if (expert < 0) return;
    auto out_row = [&](int token) {  // or -1, if the tile is not full
        int next = TILE_TOKENS * tile + token;
        return listed ? listed[1 + token] : next < args.n_rows ? next : -1;
    };

    // What this thread brings in, and what its warp multiplies.
    int w_row = threadIdx.x % TILE_OUT, w_first = threadIdx.x / TILE_OUT * (STEP / 2);
    int x_token = threadIdx.x / STEP % TILE_TOKENS, x_group = threadIdx.x % STEP;
    int matrix_row = min(top + w_row, args.n_out - 1);
    const Format* panel = panel_of(args, expert, matrix_row / PANEL);
    const Input* input = input_row(args, max(out_row(x_token), 0));
    int warp_row = threadIdx.x / WARP % 4 * 32, warp_token = threadIdx.x / WARP / 4 * 32;
    bool has_work = top + warp_row < args.n_out && out_row(warp_token) >= 0;

    float sums[2][4][4] = {};
#pragma unroll 1
    for (u32 group = 0; group < args.n_groups; group += STEP) {
        u32 chunk = group / CHUNK;
#pragma unroll
        for (int i = 0; i < STEP / 2; i++) {
            u32 index = group % CHUNK + w_first + i;
            w[w_first + i][w_row] = centred(weights_at(panel, matrix_row % PANEL, chunk, chunk % 2, index));
        }
        if (threadIdx.x < STEP * TILE_TOKENS)
            x[x_group][x_token] = input_at(args, input, chunk, group % CHUNK + x_group);
        __syncthreads();
#pragma unroll 1
        for (int g = 0; has_work && g < STEP; g++)
#pragma unroll
            for (int j = 0; j < 4; j++)
#pragma unroll
                for (int i = 0; i < 2; i++)
                    multiply_add(sums[i][j], &w[g][warp_row + 16 * i], &x[g][warp_token + 8 * j]);
        __syncthreads();
    }

    // The sums leave through shared memory, so that a warp writes 32 neighbours and the code stays short.
    static_assert(sizeof(w) >= 8 * 8 * 32 * sizeof(float), "room for 8 tokens of each warp");
    float(*staged)[32] = (float(*)[32])w + 8 * (threadIdx.x / WARP);
#pragma unroll
    for (int j = 0; has_work && j < 4; j++) {
#pragma unroll
        for (int c = 0; c < 8; c++) staged[token_of(c % 4)][16 * (c / 4) + row_of(c % 4)] = sums[c / 4][j][c % 4];
        __syncwarp();
#pragma unroll 1
        for (int token = 0; token < 8; token++) {
            int row = out_row(warp_token + 8 * j + token), column = top + warp_row + lane();
            if (row >= 0 && column < args.n_out) finish(args, expert, row, column, staged[token][lane()]);
        }
        __syncwarp();
    }
}

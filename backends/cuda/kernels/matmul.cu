// Products with many tokens, as in prefill (GEMM), without tensor cores: the plain kernel behind `mma/many_tokens.cu`.
//
// A block owns TILE_OUT rows of the matrix and TILE_TOKENS tokens. It unpacks a few groups of each row into shared
// memory, once for all its tokens. Each of its 8 warps then multiplies 32 rows by 32 tokens, and each lane 4 by 8.
#include "product.cuh"

constexpr int THREADS = 256;
constexpr int STEP = CHUNK / 2;  // groups at a time
static_assert(TILE_OUT == 128 && TILE_TOKENS == 64, "8 warps of 32 x 32");

KERNEL(matmul, Product, THREADS, 2) {
    // Against bank conflicts: structs of 48 bytes spread 8 rows over all 32 banks, and + 2 does so for writing `x`.
    __shared__ Weights w[STEP][TILE_OUT];
    __shared__ Input x[STEP][TILE_TOKENS + 2];

    // Neighbouring blocks run together and share their weights, which then leave memory once, not once a tile.
    TokenTile tile(args, block % args.n_tiles);
    int top = block / args.n_tiles * TILE_OUT, expert = tile.expert();
    if (expert < 0) return;

    // What this thread brings in, and what it multiplies: every 8th row and every 4th token from its first.
    int w_row = threadIdx.x % TILE_OUT, w_group = threadIdx.x / TILE_OUT;
    int x_token = threadIdx.x / STEP % TILE_TOKENS, x_group = threadIdx.x % STEP;
    int matrix_row = min(top + w_row, args.n_out - 1);
    const Format* panel = panel_of(args, expert, matrix_row / PANEL);
    const Input* input = input_row(args, max(tile.row(x_token), 0));
    int first_row = threadIdx.x / WARP % 4 * 32 + lane() % 8, first_token = threadIdx.x / WARP / 4 * 32 + lane() / 8;
    bool has_work = top + first_row < args.n_out && tile.row(first_token) >= 0;

    float sums[8][4] = {};
#pragma unroll 1
    for (u32 group = 0; group < args.n_groups; group += STEP) {
        u32 chunk = group / CHUNK;
        w[w_group][w_row] = weights_at(panel, matrix_row % PANEL, chunk, chunk % 2, group % CHUNK + w_group);
        if (threadIdx.x < STEP * TILE_TOKENS)
            x[x_group][x_token] = input_at(args, input, chunk, group % CHUNK + x_group);
        __syncthreads();
#pragma unroll 1
        for (int g = 0; has_work && g < STEP; g++)
#pragma unroll
            for (int j = 0; j < 8; j++)
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[j][i] = multiply_add(w[g][first_row + 8 * i], x[g][first_token + 4 * j], sums[j][i]);
        __syncthreads();
    }

#pragma unroll
    for (int j = 0; j < 8; j++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = tile.row(first_token + 4 * j), column = top + first_row + 8 * i;
            if (row >= 0 && column < args.n_out) finish(args, expert, row, column, sums[j][i]);
        }
}

// Products with many tokens, as in prefill (GEMM). One of the `*_operands.cuh` comes first.
// Counterpart: ggml-cuda's mmq.cu.
//
// A block owns TILE_OUT rows of the matrix, one for each thread, and TILE_TOKENS tokens. At each step a warp unpacks
// its own 32 rows into shared memory, and multiplies them by all the tokens. Both operands are double-buffered:
// meanwhile the next weights travel to registers, still packed, and the next activations to a second buffer.
constexpr int RUNS = SPAN / GROUPS_PER_RUN;  // in a span
constexpr int STEP = RUNS > 1 ? 2 : 1;  // runs at a time; a T4 has room for two such blocks
constexpr int COLUMNS = TILE_TOKENS / 8;  // of fragments

using Sums = float[COLUMNS][2][4];  // fragments of 8 tokens by 16 rows

// A thread's part in copying a step's activations. Neighbouring threads take neighbouring pieces of 16 bytes.
struct TokenCopies {
    static constexpr int PER_RUN = sizeof(Operand) / 16, PER_TOKEN = STEP * PER_RUN;
    static constexpr int TOTAL = TILE_TOKENS * PER_TOKEN, COUNT = (TOTAL + TILE_OUT - 1) / TILE_OUT;
    using Buffer = Operand[STEP][TILE_TOKENS];

    const Operand* inputs[COUNT];
    Copy copies[COUNT];
    int n_runs;

    INLINE TokenCopies(const Product& args, const TokenTile& tile, int n_runs) : n_runs(n_runs) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int row = max(tile.row(piece(i) / PER_TOKEN % TILE_TOKENS), 0);
            inputs[i] = (const Operand*)args.x + (size_t)(row / args.rows_per_input) * n_runs;
        }
    }

    static INLINE u32 piece(int i) { return TILE_OUT * i + threadIdx.x % TILE_OUT; }

    static INLINE uint4* place(Buffer& x, int i) {
        return (uint4*)&x[piece(i) / PER_RUN % STEP][piece(i) / PER_TOKEN] + piece(i) % PER_RUN;
    }

    INLINE void start(Buffer& x, int first_run) {
#pragma unroll
        for (int i = 0; i < COUNT && piece(i) < TOTAL; i++) {
            int run = min(first_run + int(piece(i) / PER_RUN % STEP), n_runs - 1);  // padding weights are zeros
            copies[i].start(place(x, i), (const uint4*)(inputs[i] + run) + piece(i) % PER_RUN);
        }
    }

    INLINE void finish(Buffer& x) {
#pragma unroll
        for (int i = 0; i < COUNT && piece(i) < TOTAL; i++) copies[i].finish(place(x, i));
    }
};

// A run of 32 rows by the first `n_tokens`, which is 0, half a tile or all of it.
INLINE void add_run(Sums& sums, const Staged* w, const Operand* x, int n_tokens) {
    Rows rows[2] = {load_rows(w), load_rows(w + 16)};
#pragma unroll
    for (int j = 0; j < COLUMNS; j++) {
        if (j % (COLUMNS / 2) == 0 && 8 * j >= n_tokens) return;
        Tokens tokens = load_tokens([&](int n) { return x + 8 * j + n; });
#pragma unroll
        for (int i = 0; i < 2; i++) multiply_add(sums[j][i], rows[i], tokens);
    }
}

// Calls visit(sum, row, column) for each of a lane's sums. It is not a generic lambda, which NVRTC 12 refuses.
template <class Visit>
INLINE void for_each_sum(Sums& sums, const int (&rows)[COLUMNS][2], int top, Visit visit) {
#pragma unroll
    for (int n = 0; n < 8 * COLUMNS; n++) {
        int j = n / 8, i = n / 4 % 2, c = n % 4;
        visit(sums[j][i][c], rows[j][c % 2], top + 16 * i + row_of(c));
    }
}

// As `finish`, for a warp's 32 outputs from `top` on. Loads are clamped and not skipped, and come before any store:
// behind a branch or a store, each would wait for the one before it.
INLINE void finish_tile(const Product& args, const TokenTile& tile, int top, Sums& sums) {
    int rows[COLUMNS][2];
#pragma unroll
    for (int n = 0; n < 2 * COLUMNS; n++) rows[n / 2][n % 2] = tile.row(8 * (n / 2) + column_of(n));
    auto at = [&](int row, int column) { return (size_t)max(row, 0) * args.n_out + min(column, args.n_out - 1); };
    if (args.bias)
        for_each_sum(sums, rows, top, [&](float& sum, int, int column) { sum += args.bias[at(tile.expert(), column)]; });
    if (args.residual)
        for_each_sum(sums, rows, top, [&](float& sum, int row, int column) { sum += args.residual[at(row, column)]; });
    for_each_sum(sums, rows, top, [&](float sum, int row, int column) {
        if (row >= 0 && column < args.n_out) args.out[at(row, column)] = sum;
    });
}

KERNEL(many_tokens, Product, TILE_OUT, 2) {
    __shared__ Staged w[STEP][TILE_OUT];
    __shared__ TokenCopies::Buffer x[2];

    // Neighbouring blocks run together and share their weights, which then leave memory once, not once a tile.
    TokenTile tile(args, block % args.n_tiles);
    int top = block / args.n_tiles * TILE_OUT, expert = tile.expert();
    if (expert < 0) return;
    int warp_row = threadIdx.x / WARP * WARP, matrix_row = min(top + warp_row + lane(), args.n_out - 1);
    const Format* panel = panel_of(args, expert, matrix_row / PANEL);
    int n_runs = ceil_div(args.n_groups, GROUPS_PER_RUN), n_spans = ceil_div(n_runs, RUNS);
    int n_tokens = top + warp_row >= args.n_out ? 0 : tile.row(TILE_TOKENS / 2) < 0 ? TILE_TOKENS / 2 : TILE_TOKENS;

    Packed packed;
    TokenCopies copies(args, tile, n_runs);
    packed.fetch(panel, matrix_row % PANEL, 0);
    copies.start(x[0], 0);
    copies.finish(x[0]);

    Sums sums = {};
    int now = 0;  // which buffer of `x`
#pragma unroll 1
    for (int span = 0; span < n_spans; span++) {
#pragma unroll
        for (int first = 0; first < RUNS; first += STEP, now ^= 1) {
            bool ends_span = first + STEP == RUNS, is_last = ends_span && span + 1 == n_spans;
            wait_for_copies();  // this step's activations
            __syncthreads();  // they are whole, and nobody reads the last step's any more
            if (!is_last) copies.start(x[now ^ 1], RUNS * span + first + STEP);
#pragma unroll
            for (int r = 0; r < STEP; r++) w[r][threadIdx.x] = stage(packed, first + r);
            if (ends_span && !is_last) packed.fetch(panel, matrix_row % PANEL, span + 1);
            __syncwarp();
#pragma unroll 1
            for (int r = 0; r < STEP; r++) add_run(sums, &w[r][warp_row], x[now][r], n_tokens);
            if (!is_last) copies.finish(x[now ^ 1]);
        }
    }
    finish_tile(args, tile, top + warp_row, sums);
}

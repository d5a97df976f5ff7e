// Products with up to TOKENS tokens, 8 or 16, as in speculation and batched decode. A `*_operands.cuh` comes first.
//
// Memory limits these, as it does `matvec.cu`. A block owns 32 rows, one for each lane, and its warps take the spans
// along them in turn. A warp unpacks a run of its rows into shared memory, from where it reads them back as fragments.
// The activations are few, and come straight from the cache.
constexpr int WARPS = 8;
constexpr int RUNS = SPAN / GROUPS_PER_RUN;  // in a span
static_assert(AHEAD * RUNS % 2 == 0, "runs take turns at the two buffers");

using Sums = float[TOKENS / 8][2][4];  // fragments of 8 tokens by 16 rows

// The warp's 32 rows by all tokens, from run `first` on. `turn` counts the runs that went through `w` before.
INLINE void add_span(
    Sums& sums, const Product& args, const Packed& packed, int first, int n_runs, Staged (*w)[WARP], int turn) {
    auto run_of = [&](int token) {
        u32 index = min(token, args.n_rows - 1) * n_runs + first;
        return (const Operand*)args.x + index;
    };
#pragma unroll
    for (int r = 0; r < RUNS; r++, turn++) {
        // Only small blocks are padded. For the others, the branch keeps early loads from spilling registers.
        if (first + r == n_runs) return;
        Tokens tokens[TOKENS / 8];
#pragma unroll
        for (int j = 0; j < TOKENS / 8; j++) tokens[j] = load_tokens([&](int n) { return run_of(8 * j + n) + r; });
        w[turn % 2][lane()] = stage(packed, r);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            Rows rows = load_rows(w[turn % 2] + 16 * i);
#pragma unroll
            for (int j = 0; j < TOKENS / 8; j++) multiply_add(sums[j][i], rows, tokens[j]);
        }
    }
}

KERNEL(few_tokens, Product, WARPS * WARP, 2) {
    __shared__ union {
        Staged w[WARPS][2][WARP];  // while a slow lane reads one run, a fast one may write the next
        float sums[WARPS][TOKENS][WARP + 4];  // + 4 against bank conflicts
    } shared;
    int warp = threadIdx.x / WARP, top = WARP * block, matrix_row = min(top + lane(), args.n_out - 1);
    const Format* panel = panel_of(args, 0, matrix_row / PANEL);
    int n_runs = ceil_div(args.n_groups, GROUPS_PER_RUN), n_spans = ceil_div(n_runs, RUNS);

    Sums sums = {};
#pragma unroll 1
    for (int first = warp; first < n_spans; first += AHEAD * WARPS) {
        Packed packed[AHEAD];
#pragma unroll
        for (int i = 0, span = first; i < AHEAD; i++, span += WARPS)
            if (span < n_spans) packed[i].fetch(panel, matrix_row % PANEL, span);
#pragma unroll
        for (int i = 0, span = first; i < AHEAD && span < n_spans; i++, span += WARPS)
            add_span(sums, args, packed[i], RUNS * span, n_runs, shared.w[warp], RUNS * i);
    }

    __syncthreads();  // the sums take the place of the weights
#pragma unroll
    for (int n = 0; n < TOKENS; n++) {
        int j = n / 8, i = n / 4 % 2, c = n % 4;
        shared.sums[warp][8 * j + column_of(c)][16 * i + row_of(c)] = sums[j][i][c];
    }
    __syncthreads();
    for (int token = warp; token < args.n_rows && top + lane() < args.n_out; token += WARPS) {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < WARPS; from++) sum += shared.sums[from][token][lane()];
        finish(args, 0, token, top + lane(), sum);
    }
}

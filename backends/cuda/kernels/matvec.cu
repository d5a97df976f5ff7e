// Products with a few tokens, as in decode (GEMV). Counterpart: ggml-cuda's mmvq.cu.
//
// Memory limits these, so the aim is to have many wide loads in flight. A block owns one panel and TOKENS
// tokens. A thread owns one of the panel's rows and every 16th chunk along it: half a warp reads 256 adjacent
// bytes at a time and shares its activations, and no sum crosses lanes before the end. With one token, a thread
// fetches AHEAD chunks before it unpacks any. Several tokens come here only where `mma/few_tokens.cu` cannot run.
#include "handoff.cuh"
#include "norm.cuh"
#include "packed.cuh"

constexpr int THREADS = 256;
constexpr int SLICES = THREADS / PANEL;
// On a multiprocessor. Three leave a thread 80 registers, which is enough only if it fetches little.
#ifdef TABLE  // whose look-ups need more
constexpr int BLOCKS_AT_ONCE = 2;
#else
constexpr int BLOCKS_AT_ONCE = TOKENS == 1 && SPAN == CHUNK && AHEAD * sizeof(Packed) <= 80 * PANEL ? 3 : 2;
#endif

// A row times one token, over every 16th chunk. Each of those starts at group FIRST of its span.
template <int FIRST>
INLINE float slice_product(const Product& args, const Format* panel, int row, const Input* x, int slice) {
    int n_chunks = ceil_div(args.n_groups, CHUNK);
    float sum = 0;
#pragma unroll 1
    for (int first = slice; first < n_chunks; first += AHEAD * SLICES) {
        Packed packed[AHEAD];
#pragma unroll
        for (int i = 0, chunk = first; i < AHEAD; i++, chunk += SLICES)
            if (chunk < n_chunks) packed[i].fetch(panel, row, chunk / (SPAN / CHUNK));
#pragma unroll
        for (int i = 0, chunk = first; i < AHEAD && chunk < n_chunks; i++, chunk += SLICES)
#pragma unroll
            for (int g = 0; g < CHUNK; g++)
                sum = multiply_add(packed[i].unpack(FIRST + g), input_at(args, x, chunk, g), sum);
    }
    return sum;
}

// Only the first warp has written outputs, but a norm needs the whole block.
static INLINE void norm_epilogue(const Product& args) {
    __shared__ bool is_last;
    if (threadIdx.x < WARP) {
        bool last = last_to_arrive(args.counters, ceil_div(args.n_out, PANEL));
        if (lane() == 0) is_last = last;
    }
    __syncthreads();
    if (!is_last) return;
    Norm norm = {args.out, args.norm_weight, nullptr, nullptr, args.epilogue_out, args.epilogue_rounded};
    norm.width = args.n_out;
    norm.eps = args.eps;
    normalize_row(norm, 0);
}

// Four neighbouring blocks hold the gate and the up projection of 32 outputs, which are quantized together.
INLINE void glu_epilogue(const Product& args, int group) {
    if (threadIdx.x >= WARP || !last_to_arrive(args.counters + group, 2 * 32 / PANEL) || lane() >= 4) return;
    int start = 32 * group + 8 * lane();
    Floats gate = load(args.out, start, args.n_out), up = load(args.out + args.n_out, start, args.n_out);
    emit(args.epilogue_out, args.epilogue_rounded, 0, start, args.n_out, apply(args.gate_function, gate, up));
}

KERNEL(matvec, Product, THREADS, BLOCKS_AT_ONCE) {
    __shared__ float partial[THREADS / WARP][TOKENS][PANEL];
    bool glu = TOKENS == 1 && args.up_weights;  // the gate and up are then two rows with the same input
    int passes = ceil_div(args.n_rows, TOKENS);  // neighbours share a panel, so it leaves memory only once
    int panel = block / passes, first = block % passes * TOKENS, row = threadIdx.x % PANEL;
    int expert = args.routing ? chosen_expert(args.routing, first, args.top_k, args.n_experts) : 0;

    const Format* weights = panel_of(args, expert, panel, glu && first);
    const Input* x[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) x[t] = input_row(args, min(first + t, args.n_rows - 1));

    // A warp's two slices are both even or both odd, so that they take the same half of a block of 256.
    int warp = threadIdx.x / WARP, slice = warp / 2 * 4 + warp % 2 + lane() / PANEL * 2;
    float sums[TOKENS] = {};
    if constexpr (TOKENS > 1) {  // four tokens' activations leave no registers for more than a group
#pragma unroll 1
        for (int chunk = slice; CHUNK * chunk < args.n_groups; chunk += SLICES)
#pragma unroll 1
            for (int i = 0; i < CHUNK; i++) {
                Weights w = weights_at(weights, row, chunk, chunk % 2, i);
#pragma unroll
                for (int t = 0; t < TOKENS; t++) sums[t] = multiply_add(w, input_at(args, x[t], chunk, i), sums[t]);
            }
    } else if (SPAN > CHUNK && warp % 2) {
        sums[0] = slice_product<SPAN - CHUNK>(args, weights, row, x[0], slice);
    } else {
        sums[0] = slice_product<0>(args, weights, row, x[0], slice);
    }

#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float sum = lane_sum<PANEL, WARP>(sums[t]);
        if (lane() < PANEL) partial[warp][t][row] = sum;
    }
    __syncthreads();
    int t = threadIdx.x / PANEL, column = PANEL * panel + row;
    if (t < TOKENS && first + t < args.n_rows && column < args.n_out) {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < THREADS / WARP; from++) sum += partial[from][t][row];
        finish(args, expert, first + t, column, sum);
    }
    if (glu) glu_epilogue(args, PANEL * panel / 32);
    if (TOKENS == 1 && args.norm_weight) norm_epilogue(args);
}

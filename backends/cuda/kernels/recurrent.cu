// Gated DeltaNet and Mamba-2. A span may overwrite the state that it starts from, so one thread does all the
// reading and writing of a piece of state. Counterparts: ggml-cuda's ssm-conv.cu, gated_delta_net.cu and ssm-scan.cu.
#include "functions.cuh"
#include "teams.cuh"

struct Span {
    int first;
    int stop;  // equal to `first` for padding
    int slot;  // the state that it starts from, or -1 for zeros
};

struct Convolution {
    const float* x;  // [T, channels]
    const float* kernel;  // [TAPS, channels]
    const Span* spans;
    const int* span_of;  // [T]
    const int* state_out;  // [T]: the slot for the state after each token, or -1
    float* history;  // [slot, TAPS - 1, channels]
    float* out;
    int size;
    int channels;
    int function;  // applied to the result
};

// A thread owns one channel of one token. The thread of a span's first token does all that need the history.
KERNEL(convolve, Convolution, 256) {
    int i = block * blockDim.x + threadIdx.x, token = i / args.channels, channel = i % args.channels;
    if (i >= args.size) return;
    Span span = args.spans[args.span_of[token]];
    int early = min(span.first + max(TAPS - 1, 1), span.stop);
    if (token >= span.stop || (token != span.first && token < early)) return;

    float window[TAPS];
    auto at = [&](size_t row) { return row * args.channels + channel; };
    auto compute = [&](int t) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < TAPS; j++) sum += args.kernel[at(j)] * window[j];
        args.out[at(t)] = apply(args.function, sum, 0);
    };
    auto load_window = [&](int t) {
#pragma unroll
        for (int j = 0; j < TAPS; j++) window[j] = args.x[at(t + 1 - TAPS + j)];
    };

    if (token >= early) {
        load_window(token);
        return compute(token);
    }
#pragma unroll
    for (int j = 1; j < TAPS; j++) window[j] = span.slot < 0 ? 0 : args.history[at(span.slot * (TAPS - 1) + j - 1)];
    for (int t = span.first; t < span.stop; t++) {
        int slot = args.state_out[t];
        if (t < early) {
#pragma unroll
            for (int j = 0; j < TAPS; j++) window[j] = j + 1 < TAPS ? window[(j + 1) % TAPS] : args.x[at(t)];
            compute(t);
        }
        if (slot < 0) continue;
        if (t >= early) load_window(t);
#pragma unroll
        for (int j = 1; j < TAPS; j++) args.history[at(slot * (TAPS - 1) + j - 1)] = window[j];
    }
}

struct Delta {
    const float* q;  // [T, Hk, Dh]
    const float* k;
    const float* v;  // [T, Hv, Dh]
    const float* alpha;  // [T, Hv]
    const float* beta;
    const float* rates;  // [Hv]
    const Span* spans;
    const int* state_out;
    float* memory;  // [slot, Hv, value, key]: transposed, so that a column of S is a row here
    float* out;
    int n_spans;  // with padding
    int spans_at_once;
    int n_heads;
    int n_key_heads;
    // q, k and v may be columns of wider rows. These say where they start, and how far apart their rows are.
    int q_first;
    int k_first;
    int v_first;
    int q_stride;
    int k_stride;
    int v_stride;
    float eps;
};

// The columns of S do not affect each other. A team keeps COLUMNS of them in registers for a whole span.
KERNEL(delta_rule, Delta, WARPS * WARP, 1) {
    constexpr int WARPS_PER_HEAD = (HEAD_DIM + COLUMNS * TEAMS - 1) / (COLUMNS * TEAMS);
    int warp = warp_number(block), head = warp / WARPS_PER_HEAD % args.n_heads;
    int first_column = (warp % WARPS_PER_HEAD * TEAMS + team()) * COLUMNS;
    int first_span = warp / WARPS_PER_HEAD / args.n_heads;
    if (first_span >= args.spans_at_once) return;

    auto column = [&](int c) { return min(first_column + c, HEAD_DIM - 1); };
    auto memory = [&](size_t slot, int c) {
        return args.memory + ((slot * args.n_heads + head) * HEAD_DIM + column(c)) * HEAD_DIM;
    };
    struct Token {
        Floats q, k;
        float v[COLUMNS], alpha, beta;
        int state_out;
    };
    auto fetch = [&](size_t t) {
        size_t mine = t * args.n_heads + head, shared = head % args.n_key_heads * HEAD_DIM;
        const float* q = args.q + t * args.q_stride + args.q_first + shared;
        const float* k = args.k + t * args.k_stride + args.k_first + shared;
        const float* v = args.v + t * args.v_stride + args.v_first + head * HEAD_DIM;
        Token token = {load(q, first_dim(), HEAD_DIM), load(k, first_dim(), HEAD_DIM)};
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) token.v[c] = v[column(c)];
        token.alpha = args.alpha[mine], token.beta = args.beta[mine], token.state_out = args.state_out[t];
        return token;
    };

    float rate = args.rates[head];
    for (int number = first_span; number < args.n_spans; number += args.spans_at_once) {
        Span span = args.spans[number];
        if (span.first == span.stop) return;
        Floats S[COLUMNS] = {};
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            if (span.slot >= 0 && first_column + c < HEAD_DIM) S[c] = load(memory(span.slot, c), first_dim(), HEAD_DIM);

        Token next = fetch(span.first);
#pragma unroll 1
        for (int t = span.first; t < span.stop; t++) {
            Token token = next;
            next = fetch(min(t + 1, span.stop - 1));  // it arrives while this one is worked on
            Floats q = times(token.q, rsqrtf((team_dot(token.q, token.q) + args.eps) * HEAD_DIM));
            Floats k = times(token.k, rsqrtf(team_dot(token.k, token.k) + args.eps));
            float decay = expf(rate * softplus(token.alpha)), step = sigmoid(token.beta), y[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                S[c] = times(S[c], decay);
                add_times(S[c], k, step * (token.v[c] - team_dot(k, S[c])));
                y[c] = team_dot(q, S[c]);
            }
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                if (first_column + c >= HEAD_DIM) continue;
                if (first_dim() == 0) args.out[((size_t)t * args.n_heads + head) * HEAD_DIM + column(c)] = y[c];
                if (token.state_out >= 0) save(memory(token.state_out, c), first_dim(), HEAD_DIM, S[c]);
            }
        }
    }
}

struct Scan {
    const float* x;  // [T, H, width]
    const float* B;  // [T, G, HEAD_DIM]
    const float* C;
    const float* dt;  // [T, H]
    const float* rates;  // [H]
    const float* skip;
    const Span* spans;
    const int* state_out;
    float* memory;  // [slot, H, width, HEAD_DIM], transposed as above
    float* out;
    int n_spans;  // with padding
    int spans_at_once;
    int n_heads;
    int n_groups;
    int width;
};

// As in the delta rule, a team keeps COLUMNS of S in registers for a whole span. HEAD_DIM is the state size.
KERNEL(selective_scan, Scan, WARPS * WARP, 1) {
    int warps_per_head = (args.width + COLUMNS * TEAMS - 1) / (COLUMNS * TEAMS);
    int warp = warp_number(block), head = warp / warps_per_head % args.n_heads;
    int first_column = (warp % warps_per_head * TEAMS + team()) * COLUMNS;
    int first_span = warp / warps_per_head / args.n_heads;
    if (first_span >= args.spans_at_once) return;

    // Where a column is among those of all tokens, or of all slots.
    auto column = [&](size_t row, int c) {
        return (row * args.n_heads + head) * args.width + min(first_column + c, args.width - 1);
    };
    auto memory = [&](int slot, int c) { return args.memory + column(slot, c) * HEAD_DIM; };
    int group = head / (args.n_heads / args.n_groups);
    float rate = args.rates[head], skip = args.skip[head];
    for (int number = first_span; number < args.n_spans; number += args.spans_at_once) {
        Span span = args.spans[number];
        if (span.first == span.stop) return;
        Floats S[COLUMNS] = {};
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            if (span.slot >= 0 && first_column + c < args.width) S[c] = load(memory(span.slot, c), first_dim(), HEAD_DIM);

#pragma unroll 1
        for (int t = span.first; t < span.stop; t++) {
            size_t shared = ((size_t)t * args.n_groups + group) * HEAD_DIM;
            Floats B = load(args.B + shared, first_dim(), HEAD_DIM), C = load(args.C + shared, first_dim(), HEAD_DIM);
            float step = softplus(args.dt[(size_t)t * args.n_heads + head]), decay = expf(rate * step), y[COLUMNS];
            int slot = args.state_out[t];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                float x = args.x[column(t, c)];
                Floats decayed = times(S[c], decay);
                add_times(decayed, B, step * x);
                S[c] = decayed;
                y[c] = team_dot(C, S[c]) + skip * x;
            }
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                if (first_column + c >= args.width) continue;
                if (first_dim() == 0) args.out[column(t, c)] = y[c];
                if (slot >= 0) save(memory(slot, c), first_dim(), HEAD_DIM, S[c]);
            }
        }
    }
}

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

// A team's share of a head's matrix S [HEAD_DIM, width]. Its columns do not affect each other, so the team keeps
// COLUMNS of them in registers for a whole span. `Args` is `Delta` or `Scan`.
template <class Args>
struct Columns {
    const Args& args;
    int width, head, first, first_span;

    INLINE Columns(const Args& args, int block, int width) : args(args), width(width) {
        int warp = warp_number(block), warps_per_head = ceil_div(width, COLUMNS * TEAMS);
        head = warp / warps_per_head % args.n_heads;
        first = (warp % warps_per_head * TEAMS + team()) * COLUMNS;
        first_span = warp / warps_per_head / args.n_heads;
    }

    INLINE int column(int c) const { return min(first + c, width - 1); }

    // Where a column is among those of all tokens, or of all slots.
    INLINE size_t place(size_t row, int c) const { return (row * args.n_heads + head) * width + column(c); }

    // Calls run(span, S) for each of this warp's spans, with the state that it starts from.
    template <class Run>
    INLINE void for_each_span(Run run) const {
        if (first_span >= args.spans_at_once) return;
        for (int number = first_span; number < args.n_spans; number += args.spans_at_once) {
            Span span = args.spans[number];
            if (span.first == span.stop) return;
            Floats S[COLUMNS] = {};
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                if (span.slot >= 0 && first + c < width)
                    S[c] = load(args.memory + place(span.slot, c) * HEAD_DIM, first_dim(), HEAD_DIM);
            run(span, S);
        }
    }

    // Token t's outputs, and the state after it unless `slot` is -1.
    INLINE void write(int t, const float* y, int slot, const Floats* S) const {
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            if (first + c >= width) continue;
            if (first_dim() == 0) args.out[place(t, c)] = y[c];
            if (slot >= 0) save(args.memory + place(slot, c) * HEAD_DIM, first_dim(), HEAD_DIM, S[c]);
        }
    }
};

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

KERNEL(delta_rule, Delta, WARPS * WARP, 1) {
    Columns<Delta> mine(args, block, HEAD_DIM);
    int head = mine.head;
    struct Token {
        Floats q, k;
        float v[COLUMNS], alpha, beta;
        int state_out;
    };
    auto fetch = [&](size_t t) {
        size_t gate = t * args.n_heads + head, shared = head % args.n_key_heads * HEAD_DIM;
        const float* q = args.q + t * args.q_stride + args.q_first + shared;
        const float* k = args.k + t * args.k_stride + args.k_first + shared;
        const float* v = args.v + t * args.v_stride + args.v_first + head * HEAD_DIM;
        Token token = {load(q, first_dim(), HEAD_DIM), load(k, first_dim(), HEAD_DIM)};
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) token.v[c] = v[mine.column(c)];
        token.alpha = args.alpha[gate], token.beta = args.beta[gate], token.state_out = args.state_out[t];
        return token;
    };

    float rate = args.rates[head];
    mine.for_each_span([&](Span span, Floats* S) {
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
            mine.write(t, y, token.state_out, S);
        }
    });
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

// HEAD_DIM is the state size.
KERNEL(selective_scan, Scan, WARPS * WARP, 1) {
    Columns<Scan> mine(args, block, args.width);
    int head = mine.head, group = head / (args.n_heads / args.n_groups);
    float rate = args.rates[head], skip = args.skip[head];
    mine.for_each_span([&](Span span, Floats* S) {
#pragma unroll 1
        for (int t = span.first; t < span.stop; t++) {
            size_t shared = ((size_t)t * args.n_groups + group) * HEAD_DIM;
            Floats B = load(args.B + shared, first_dim(), HEAD_DIM), C = load(args.C + shared, first_dim(), HEAD_DIM);
            float step = softplus(args.dt[(size_t)t * args.n_heads + head]), decay = expf(rate * step), y[COLUMNS];
            int slot = args.state_out[t];
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                float x = args.x[mine.place(t, c)];
                Floats decayed = times(S[c], decay);
                add_times(decayed, B, step * x);
                S[c] = decayed;
                y[c] = team_dot(C, S[c]) + skip * x;
            }
            mine.write(t, y, slot, S);
        }
    });
}

// The ops that treat each token alone. A thread owns eight values, or one where rows are rearranged.
// In decode these take about as long as an empty launch does, so `fusion.py` fuses what it can.
#include "norm.cuh"

struct Pointwise {
    const float* x;
    const float* y;  // if null, `constant` stands in
    float* out;
    Rounded* rounded;
    int width;  // of the whole tensor, taken as one row
    int function;
    float constant;
};

KERNEL(pointwise, Pointwise, 256) {
    int start = 8 * (block * blockDim.x + threadIdx.x);
    Floats x = load(args.x, start, args.width), y = args.y ? load(args.y, start, args.width) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = apply(args.function, x.at[i], args.y ? y.at[i] : args.constant);
    emit(args.out, args.rounded, 0, start, args.width, x);
}

struct RowScaling {
    const float* x;
    const float* factors;  // one for each row of the result
    float* out;
    int size;
    int width;
    int repeats;  // rows of the result for each row of x
};

KERNEL(scale_rows, RowScaling, 256) {
    int i = block * blockDim.x + threadIdx.x, row = i / args.width;
    if (i < args.size) args.out[i] = args.x[row / args.repeats * args.width + i % args.width] * args.factors[row];
}

struct Clamp {
    const float* x;
    float* out;
    int size;
    float low;
    float high;
};

KERNEL(clamp, Clamp, 256) {
    int i = block * blockDim.x + threadIdx.x;
    if (i < args.size) args.out[i] = clip(args.x[i], args.low, args.high);
}

struct Affine {
    const float* x;
    const float* weight;  // [width], or null
    const float* bias;  // the same
    float* out;
    int size;
    int width;
};

KERNEL(affine, Affine, 256) {
    int i = block * blockDim.x + threadIdx.x, channel = i % args.width;
    if (i >= args.size) return;
    args.out[i] = args.x[i] * (args.weight ? args.weight[channel] : 1) + (args.bias ? args.bias[channel] : 0);
}

// A block owns a row.
KERNEL(normalize, Norm, 1024) { normalize_row(args, block); }

struct Rotation {
    const float* x;
    const float* cos_sin;  // [T, 2, pairs]: cosines, then sines
    float* out;
    int size;
    int n_heads;
    int head_dim;
    int pairs;
    int neox;
};

KERNEL(rope, Rotation, 256) {
    int i = block * blockDim.x + threadIdx.x, d = i % args.head_dim, token = i / args.head_dim / args.n_heads;
    if (i >= args.size) return;
    float x = args.x[i];
    if (d < 2 * args.pairs) {
        bool second = args.neox ? d >= args.pairs : d % 2;
        int pair = args.neox ? d % args.pairs : d / 2, distance = args.neox ? args.pairs : 1;
        const float* cosine = args.cos_sin + token * 2 * args.pairs + pair;
        x = x * cosine[0] + (second ? args.x[i - distance] : -args.x[i + distance]) * cosine[args.pairs];
    }
    args.out[i] = x;
}

struct Concat {
    const float* a;
    const float* b;
    float* out;
    int size;
    int width_a;
    int width_b;
    int sharing;  // the rows of b that share one row of a
};

KERNEL(concat, Concat, 256) {
    int i = block * blockDim.x + threadIdx.x, width = args.width_a + args.width_b, column = i % width;
    if (i >= args.size) return;
    size_t row = i / width;
    args.out[i] = column < args.width_a ? args.a[row / args.sharing * args.width_a + column]
                                        : args.b[row * args.width_b + column - args.width_a];
}

struct Gather {
    const float* x;
    const int* rows;  // if null, every row in order
    float* out;
    int size;
    int width_in;
    int width_out;  // columns that x lacks become zeros
    int first_column;
};

KERNEL(gather, Gather, 256) {
    int i = block * blockDim.x + threadIdx.x;
    if (i >= args.size) return;
    int row = args.rows ? args.rows[i / args.width_out] : i / args.width_out;
    int column = args.first_column + i % args.width_out;
    args.out[i] = column < args.width_in ? args.x[(size_t)row * args.width_in + column] : 0;
}

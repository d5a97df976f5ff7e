// The ops that treat each token alone. A thread owns eight values, or one where rows are rearranged.
// In decode these take about as long as an empty launch does, so `fusion.py` fuses what it can.
#include "functions.cuh"
#include "values.cuh"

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

static INLINE float block_sum(float x) {
    __shared__ float sums[WARP];
    x = lane_sum(x);
    if (lane() == 0) sums[threadIdx.x / WARP] = x;
    __syncthreads();
    x = lane_sum(lane() < blockDim.x / WARP ? sums[lane()] : 0.0f);
    __syncthreads();  // the next call writes `sums` again
    return x;
}

struct Norm {
    const float* x;
    const float* weight;
    const float* bias;  // if given, this is LayerNorm; if not, RMSNorm
    float* out;
    Rounded* rounded;
    int width;
    float eps;
};

// A block owns a row.
KERNEL(normalize, Norm, 1024) {
    const float* row = args.x + (size_t)block * args.width;
    int first = 8 * threadIdx.x, step = 8 * blockDim.x;
    float mean = 0, squares = 0;
    if (args.bias) {
        for (int i = threadIdx.x; i < args.width; i += blockDim.x) mean += row[i];
        mean = block_sum(mean) / args.width;
    }
    for (int start = first; start < args.width; start += step) {
        Floats x = load(row, start, args.width);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (start + i < args.width) squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
    float factor = 1 / sqrtf(block_sum(squares) / args.width + args.eps);
    for (int start = first; start < args.width; start += step) {
        Floats x = load(row, start, args.width), weight = load(args.weight, start, args.width);
        Floats bias = args.bias ? load(args.bias, start, args.width) : Floats{};
#pragma unroll
        for (int i = 0; i < 8; i++) x.at[i] = (x.at[i] - mean) * factor * weight.at[i] + bias.at[i];
        emit(args.out, args.rounded, block, start, args.width, x);
    }
}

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

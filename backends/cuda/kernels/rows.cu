// The ops that treat each token alone. A thread owns eight values, or one where rows are rearranged.
// When decoding, these take about as long as an empty launch does, so the tape fuses what it can.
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
    Floats x = load(job.x, start, job.width), y = job.y ? load(job.y, start, job.width) : Floats{};
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = apply(job.function, x.at[i], job.y ? y.at[i] : job.constant);
    emit(job.out, job.rounded, 0, start, job.width, x);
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
    const float* bias;  // if given, this is a layer norm; if not, an RMS norm
    float* out;
    Rounded* rounded;
    int width;
    float eps;
};

// A block owns a row.
KERNEL(normalize, Norm, 1024) {
    const float* row = job.x + (size_t)block * job.width;
    int first = 8 * threadIdx.x, step = 8 * blockDim.x;
    float mean = 0, squares = 0;
    if (job.bias) {
        for (int i = threadIdx.x; i < job.width; i += blockDim.x) mean += row[i];
        mean = block_sum(mean) / job.width;
    }
    for (int start = first; start < job.width; start += step) {
        Floats x = load(row, start, job.width);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (start + i < job.width) squares += (x.at[i] - mean) * (x.at[i] - mean);
    }
    float factor = 1 / sqrtf(block_sum(squares) / job.width + job.eps);
    for (int start = first; start < job.width; start += step) {
        Floats x = load(row, start, job.width), weight = load(job.weight, start, job.width);
        Floats bias = job.bias ? load(job.bias, start, job.width) : Floats{};
#pragma unroll
        for (int i = 0; i < 8; i++) x.at[i] = (x.at[i] - mean) * factor * weight.at[i] + bias.at[i];
        emit(job.out, job.rounded, block, start, job.width, x);
    }
}

struct Rotation {
    const float* x;
    const float* turns;  // [T, 2, pairs]: cosines, then sines
    float* out;
    int size;
    int n_heads;
    int head_dim;
    int pairs;
    int neox;
};

KERNEL(rope, Rotation, 256) {
    int i = block * blockDim.x + threadIdx.x, d = i % job.head_dim, token = i / job.head_dim / job.n_heads;
    if (i >= job.size) return;
    float x = job.x[i];
    if (d < 2 * job.pairs) {
        bool second = job.neox ? d >= job.pairs : d % 2;
        int pair = job.neox ? d % job.pairs : d / 2, distance = job.neox ? job.pairs : 1;
        const float* turn = job.turns + token * 2 * job.pairs + pair;
        x = x * turn[0] + (second ? job.x[i - distance] : -job.x[i + distance]) * turn[job.pairs];
    }
    job.out[i] = x;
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
    if (i >= job.size) return;
    int row = job.rows ? job.rows[i / job.width_out] : i / job.width_out;
    int column = job.first_column + i % job.width_out;
    job.out[i] = column < job.width_in ? job.x[(size_t)row * job.width_in + column] : 0;
}

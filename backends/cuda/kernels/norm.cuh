// RMSNorm and LayerNorm, for the kernel in `rows.cu` and for the epilogue of `matvec.cu`.
#include "functions.cuh"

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
    const float* gate;  // if given, a fused GLU: the result is gate_function(gate, norm)
    float* out;
    Rounded* rounded;
    int width;
    int gate_function;
    float eps;
};

// A whole block calls it.
static INLINE void normalize_row(const Norm& args, size_t number) {
    const float* row = args.x + number * args.width;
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
        if (args.gate) x = apply(args.gate_function, load(args.gate + number * args.width, start, args.width), x);
        emit(args.out, args.rounded, number, start, args.width, x);
    }
}

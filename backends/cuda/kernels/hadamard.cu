// The Walsh-Hadamard transform. A block of threads owns one block of values, and keeps it in shared memory.
#include "common.cuh"

struct Hadamard {
    const float* x;  // [rows, width]
    const int* order;
    const float* signs;
    float* out;
    int width;
    int block_size;
    float scale;
};

KERNEL(hadamard, Hadamard, 256) {
    __shared__ float values[MAX_HADAMARD];
    int start = block * args.block_size, column = start % args.width;
    const float* row = args.x + (start - column);
    for (int i = threadIdx.x; i < args.block_size; i += blockDim.x)
        values[i] = row[args.order[column + i]] * args.signs[column + i] * args.scale;
    for (int distance = 1;; distance *= 2) {
        __syncthreads();
        if (distance == args.block_size) break;
        for (int pair = threadIdx.x; pair < args.block_size / 2; pair += blockDim.x) {
            int i = 2 * pair - pair % distance;
            float first = values[i], second = values[i + distance];
            values[i] = first + second;
            values[i + distance] = first - second;
        }
    }
    for (int i = threadIdx.x; i < args.block_size; i += blockDim.x) args.out[start + i] = values[i];
}

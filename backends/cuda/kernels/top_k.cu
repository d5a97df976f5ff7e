// The k largest of each row of logits, so that a few hundred bytes are downloaded in place of a megabyte.
//
// A block owns a part of a row, in registers. It finds its kth largest value a bit at a time (radix select), and
// writes those that reach it, in their order. The parts' results are the rows of another launch, until one is left.
#include "values.cuh"

struct TopK {
    const float* x;  // [rows, width]
    const int* ids;  // the same; if null, a value's id is its column
    float* out;  // [rows, parts, k]
    int* out_ids;
    int width;
    int parts;
    int part_width;  // a multiple of 8, up to EACH * blockDim.x. Every part has k values or more
    int k;
};

// Ordered as the floats are, and above 0. What is not finite comes first, so that the host sees it.
INLINE u32 key_of(float x) {
    u32 bits = __float_as_uint(x);
    return (bits & 0x7F800000) == 0x7F800000 ? 0xFFFFFFFF : bits >> 31 ? ~bits : bits | 0x80000000;
}

// The sum over the block's threads. No two calls in a row may have the same `of_warps`.
INLINE int block_sum(int x, int* of_warps) {
    x = lane_sum(x);
    if (lane() == 0) of_warps[threadIdx.x / WARP] = x;
    __syncthreads();
    return lane_sum(lane() < blockDim.x / WARP ? of_warps[lane()] : 0);
}

// The sum over the threads before this one (exclusive scan). `block_sum` must have filled `of_warps` from x.
INLINE int sum_before(int x, const int* of_warps) {
    int before = lane_sum(lane() < threadIdx.x / WARP ? of_warps[lane()] : 0);
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) {
        int other = __shfl_xor_sync(ALL_LANES, x, bit);
        if (lane() & bit) before += other;
        x += other;
    }
    return before;
}

KERNEL(top_k, TopK, THREADS) {
    __shared__ int of_warps[2][THREADS / WARP];
    size_t row = (size_t)(block / args.parts) * args.width;
    int start = block % args.parts * args.part_width, stop = min(start + args.part_width, args.width);
    int first = start + EACH * threadIdx.x;
    u32 keys[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i += 8) {
        Floats x = load(args.x + row, first + i, args.width);
#pragma unroll
        for (int j = 0; j < 8; j++) keys[i + j] = first + i + j < stop ? key_of(x.at[j]) : 0;
    }

    u32 kth = 0;
#pragma unroll 1
    for (int bit = 31; bit >= 0; bit--) {
        u32 trial = kth | 1u << bit;
        int n_reaching = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) n_reaching += keys[i] >= trial;
        if (block_sum(n_reaching, of_warps[bit % 2]) >= args.k) kth = trial;
    }

    // Of the values that tie with the kth, the first few fill what room is left. One word holds both counts.
    int counts = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) counts += (keys[i] > kth) << 16 | keys[i] == kth;
    int room_for_ties = args.k - (block_sum(counts, of_warps[1]) >> 16), before = sum_before(counts, of_warps[1]);
    int ties = before & 0xFFFF;
    size_t at = (size_t)block * args.k + (before >> 16) + min(ties, room_for_ties);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (keys[i] > kth || (keys[i] == kth && ties++ < room_for_ties)) {
            args.out[at] = args.x[row + first + i];
            args.out_ids[at++] = args.ids ? args.ids[row + first + i] : first + i;
        }
}

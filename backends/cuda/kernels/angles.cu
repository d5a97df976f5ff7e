// RoPE's cosines and sines, which would take the host a millisecond for a prompt.
//
// A float cannot hold the angle at a far position. So angles are fractions of a turn in 64 bits, where whole turns
// drop out by overflow, and only what is left becomes a float.
#include "common.cuh"

using u64 = unsigned long long;

struct Angles {
    const int* positions;  // [T, n_axes]
    const u64* steps;  // [pairs]: the angle for each position
    const int* axes;  // [pairs]: the axis that it follows
    float* out;  // [T, 2, pairs]
    int size;
    int pairs;
    int n_axes;
    float magnitude;
};

// A thread owns one value. A sine is the cosine of a quarter turn less.
KERNEL(cos_sin, Angles, 256) {
    int i = block * blockDim.x + threadIdx.x, pair = i % args.pairs, token = i / args.pairs / 2;
    if (i >= args.size) return;
    u64 is_sine = i / args.pairs % 2;
    u64 angle = args.positions[token * args.n_axes + args.axes[pair]] * args.steps[pair] - (is_sine << 62);
    args.out[i] = args.magnitude * cospif(int(angle >> 32) * 0x1p-31f);
}

// Only reads, as fast as memory allows: the limit for decode.
#include "common.cuh"

struct Sweep {
    const uint4* data;  // all zeros
    int* out;
    int loads;  // by each thread
};

KERNEL(sweep, Sweep, 256) {
    const uint4* mine = args.data + (size_t)block * args.loads * blockDim.x + threadIdx.x;
    u32 seen = 0;
#pragma unroll 8
    for (int i = 0; i < args.loads; i++) {
        uint4 words = load_16_bytes(mine + i * blockDim.x);
        seen |= words.x | words.y | words.z | words.w;
    }
    if (seen) *args.out = seen;  // never, but the compiler cannot know
}

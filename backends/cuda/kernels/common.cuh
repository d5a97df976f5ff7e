// What every kernel is made with. No CUDA header is included, so NVRTC alone can compile all of this.
#include "ptx.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;

#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;

// A launch costs microseconds, so up to MAX_MERGED independent ones, such as Q, K and V, are merged into one.
template <class Args>
struct Merged {
    int ends[MAX_MERGED];  // launch i has the blocks from ends[i - 1] up to ends[i]
    Args args[MAX_MERGED];
};

#if ARCH >= 70
#define IN_PLACE __grid_constant__  // promises that taking the argument's address needs no copy of it
#else
#define IN_PLACE
#endif

// Opens a kernel. Its body sees `args`, and `block`, which counts from zero in each merged launch. `compiler.py`
// reads the struct, so that Python fills in the fields by name; a pointer that is not const is an output.
#define KERNEL(name, Args, ...)                                                                        \
    static INLINE void name##_block(const Args& args, int block);                                      \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const IN_PLACE Merged<Args> all) {  \
        int i = 0;                                                                                     \
        for (int j = 0; j + 1 < MAX_MERGED; j++) i += (int)blockIdx.x >= all.ends[j];                  \
        name##_block(all.args[i], blockIdx.x - (i ? all.ends[i - 1] : 0));                             \
    }                                                                                                  \
    static INLINE void name##_block(const Args& args, int block)

INLINE int lane() { return threadIdx.x % WARP; }

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float minus_infinity() { return __uint_as_float(0xFF800000); }

// Unlike fminf and fmaxf, this keeps NaN, which must reach the logits to be reported.
INLINE float clip(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// The sum over the lanes whose numbers differ only in the bits from FROM up to TO, given to each of them.
template <int FROM = 1, int TO = WARP, class Number>
INLINE Number lane_sum(Number x, u32 lanes = ALL_LANES) {
#pragma unroll
    for (int bit = FROM; bit < TO; bit *= 2) x += __shfl_xor_sync(lanes, x, bit);
    return x;
}

template <int FROM = 1, int TO = WARP, class Number>
INLINE Number lane_max(Number x, u32 lanes = ALL_LANES) {
#pragma unroll
    for (int bit = FROM; bit < TO; bit *= 2) x = max(x, __shfl_xor_sync(lanes, x, bit));
    return x;
}

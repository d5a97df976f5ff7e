// What every kernel is made with. No CUDA header is included, so NVRTC alone can compile all of this.
#include "ptx.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;

#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFF;

// A launch costs microseconds, so one launch does up to MAX_JOBS independent jobs, such as Q, K and V.
template <class Job>
struct Jobs {
    int ends[MAX_JOBS];  // job i has the blocks from ends[i - 1] up to ends[i]
    Job jobs[MAX_JOBS];
};

#if ARCH >= 70
#define IN_PLACE __grid_constant__  // promises that taking the argument's address needs no copy of it
#else
#define IN_PLACE
#endif

// Opens a kernel. Its body sees its `job`, and `block`, which counts from zero in each job. `compiler.py` reads
// the job's struct, so that Python fills in the fields by name; a pointer that is not const is an output.
#define KERNEL(name, Job, ...)                                                                       \
    static INLINE void name##_block(const Job& job, int block);                                      \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const IN_PLACE Jobs<Job> all) {   \
        int i = 0;                                                                                   \
        for (int j = 0; j + 1 < MAX_JOBS; j++) i += (int)blockIdx.x >= all.ends[j];                  \
        name##_block(all.jobs[i], blockIdx.x - (i ? all.ends[i - 1] : 0));                           \
    }                                                                                                \
    static INLINE void name##_block(const Job& job, int block)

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

// As much of CUDA C as our kernels use, for g++, with a twin of each function of ptx.cuh.
#include "fibers.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ __attribute__((section("shared"), aligned(16))) static

using size_t = decltype(sizeof 0);

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern "C" {
float expf(float), log1pf(float), erff(float), tanhf(float), sqrtf(float), roundf(float), rintf(float);
float exp2f(float), fabsf(float), fmaxf(float, float), fmaf(float, float, float);
double cos(double);
}

#define memcpy __builtin_memcpy

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float cospif(float x) { return cos(3.14159265358979323846 * x); }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : x < -0x1p31f ? 1 << 31 : int(x); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int atomicAdd(int* at, int amount) { return (*at += amount) - amount; }
inline unsigned atomicInc(unsigned* at, unsigned most) {
    unsigned old = *at;
    *at = old >= most ? 0 : old + 1;
    return old;
}
inline void __threadfence() {}

inline int __dp4a(int a, int b, int sum) {
    auto product = [=](int shift) { return (signed char)(a >> shift) * (signed char)(b >> shift); };
    return sum + product(0) + product(8) + product(16) + product(24);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    if (picks & 0x8888) __builtin_trap();  // the manual ignores these bits, but the instruction does not
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

inline void __syncthreads() { meet_block(); }
inline void __syncwarp() { meet_lanes(~0u, nullptr, nullptr); }

__attribute__((noinline)) inline unsigned shuffle_bits(unsigned lanes, unsigned bits, int flip) {
    struct Offer {
        unsigned given, taken, from;
    } mine = {bits, 0, (threadIdx.x ^ flip) % 32};
    if (!(lanes >> mine.from & 1)) __builtin_trap();
    meet_lanes(lanes, &mine, [](unsigned lanes, void** all) {
        Offer** offers = (Offer**)all;
        for (int lane = 0; lane < 32; lane++)
            if (lanes >> lane & 1) offers[lane]->taken = offers[offers[lane]->from]->given;
    });
    return mine.taken;
}

template <class Number>
Number __shfl_xor_sync(unsigned lanes, Number x, int flip) {
    return __builtin_bit_cast(Number, shuffle_bits(lanes, __builtin_bit_cast(unsigned, x), flip));
}

extern "C" long clock();
inline unsigned long long nanoseconds() { return 1000ull * clock(); }
inline uint4 load_16_bytes(const void* at) {
    if (is_shared(at)) __builtin_trap();
    return *(const uint4*)at;
}
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
inline unsigned to_half_pair(float low, float high) { return to_half(low) | unsigned(to_half(high)) << 16; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline void cp_async_16_bytes(void* to, const void* from) { start_copy(to, from); }
inline void cp_async_wait_all() { finish_copies(); }

// The twins of ldmatrix and of the float16 mma follow the layouts that NVIDIA's CUTLASS gives in cute/atom, and not the
// words of ptx.cuh. There, a value's index in its matrix is a sum of strides times the digits of its lane and number.

struct MatrixRow {
    unsigned short values[8];
    unsigned short taken[8];
};

// SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T, in units of 16 bits.
template <bool TRANSPOSED>
__attribute__((no_sanitize("alignment", "bounds"), optimize("O3"))) void deal_matrices(unsigned, void** all) {
    for (int lane = 0; lane < 32; lane++)
        for (int v = 0; v < 8; v++) {
            int index = 64 * (v / 2) + (TRANSPOSED ? 16 * (lane % 4) + lane / 4 + 8 * (v % 2) : 2 * lane + v % 2);
            ((MatrixRow*)all[lane])->taken[v] = ((MatrixRow*)all[index / 8])->values[index % 8];
        }
}

// A lane reads its row before it meets the others, since the instruction orders no memory between lanes.
template <bool TRANSPOSED>
__attribute__((noinline)) void ldmatrix(unsigned* words, const void* row) {
    if (!is_shared(row) || (size_t)row % 16) __builtin_trap();
    MatrixRow mine;
    memcpy(mine.values, row, 16);
    meet_lanes(~0u, &mine, deal_matrices<TRANSPOSED>);
    memcpy(words, mine.taken, 16);
}

inline void ldmatrix_x4(unsigned* words, const void* row) { ldmatrix<false>(words, row); }
inline void ldmatrix_x4_trans(unsigned* words, const void* row) { ldmatrix<true>(words, row); }

struct HalfFragments {
    float* c;
    unsigned a[4], b[2];
};

// SM75_16x8x8_F32F16F16F32_TN and SM80_16x8x16_F32F16F16F32_TN. Sums are cut towards zero, as on the hardware.
template <int K>
__attribute__((no_sanitize("alignment", "bounds", "shift"), optimize("O3"))) void multiply_halves(unsigned, void** all) {
    double A[16 * K], B[8 * K], C[16 * 8] = {};  // A[m + 16k], B[n + 8k] and C[m + 16n]
    auto value = [](const unsigned* words, int v) { return from_half(words[v / 2] >> 16 * (v % 2)); };
    for (int lane = 0; lane < 32; lane++) {
        const HalfFragments& mine = *(HalfFragments*)all[lane];
        for (int v = 0; v < K / 2; v++)
            A[32 * (lane % 4) + lane / 4 + 16 * (v % 2) + 8 * (v / 2 % 2) + 128 * (v / 4)] = value(mine.a, v);
        for (int v = 0; v < K / 4; v++) B[16 * (lane % 4) + lane / 4 + 8 * (v % 2) + 64 * (v / 2)] = value(mine.b, v);
    }
    for (int n = 0; n < 8; n++)
        for (int k = 0; k < K; k++)
            for (int m = 0; m < 16; m++) C[m + 16 * n] += A[m + 16 * k] * B[n + 8 * k];
    for (int lane = 0; lane < 32; lane++)
        for (int v = 0; v < 4; v++) {
            float& c = ((HalfFragments*)all[lane])->c[v];
            double sum = c + C[32 * (lane % 4) + lane / 4 + 16 * (v % 2) + 8 * (v / 2)];
            c = __builtin_bit_cast(double, __builtin_bit_cast(unsigned long long, sum) >> 29 << 29);
        }
}

template <int K>
void mma_halves(HalfFragments mine) {
    meet_lanes(~0u, &mine, multiply_halves<K>);
}

inline void mma_f16_m16n8k8(float* c, unsigned a0, unsigned a1, unsigned b0) { mma_halves<8>({c, {a0, a1}, {b0}}); }
inline void mma_f16_m16n8k16(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    mma_halves<16>({c, {a0, a1, a2, a3}, {b0, b1}});
}

// mma.sync for .s8, from "Matrix Fragments for mma.m8n8k16", "m16n8k16" and "m16n8k32" in the PTX manual. It numbers
// a lane's bytes a_i and b_i and its sums c_i, with groupID = lane >> 2 and threadID_in_group = lane % 4.
struct Fragments {
    int* c;
    unsigned a[4], b[2];
};

template <int M, int K>
__attribute__((no_sanitize("alignment", "bounds"), optimize("O3"))) void multiply_fragments(unsigned, void** all) {
    signed char A[M][K], B[8][K];  // B is held by column
    for (int lane = 0; lane < 32; lane++) {
        const Fragments& mine = *(Fragments*)all[lane];
        int groupID = lane >> 2, threadID_in_group = lane % 4;
        for (int i = 0; i < M * K / 32; i++) {
            int row = i < 4 || (8 <= i && i < 12) ? groupID : groupID + 8;
            int column = threadID_in_group * 4 + (i & 3) + (i >= 8 ? 16 : 0);
            A[row][column] = mine.a[i / 4] >> 8 * (i % 4);
        }
        for (int i = 0; i < K * 8 / 32; i++) {
            int row = threadID_in_group * 4 + (i & 3) + (i >= 4 ? 16 : 0), column = groupID;
            B[column][row] = mine.b[i / 4] >> 8 * (i % 4);
        }
    }
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < M * 8 / 32; i++) {
            int row = i < 2 ? lane >> 2 : (lane >> 2) + 8, column = lane % 4 * 2 + (i & 1), sum = 0;
            for (int k = 0; k < K; k++) sum += A[row][k] * B[column][k];
            ((Fragments*)all[lane])->c[i] += sum;
        }
}

template <int M, int K>
void mma(Fragments mine) {
    meet_lanes(~0u, &mine, multiply_fragments<M, K>);
}

inline void mma_m8n8k16(int* c, unsigned a0, unsigned b0) { mma<8, 16>({c, {a0}, {b0}}); }
inline void mma_m16n8k16(int* c, unsigned a0, unsigned a1, unsigned b0) { mma<16, 16>({c, {a0, a1}, {b0}}); }
inline void mma_m16n8k32(int* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    mma<16, 32>({c, {a0, a1, a2, a3}, {b0, b1}});
}

// What the driver knows about a kernel.
struct Entry {
    void (*run)(const void*);
    size_t argument_bytes, max_threads;
    char *shared, *shared_stop;
};

template <class Argument>
Argument argument_of(void (*)(Argument));

__attribute__((section("shared"), used)) static char section_exists;
extern "C" __attribute__((visibility("hidden"))) char __start_shared[], __stop_shared[];

#define EXPORT(name, max_threads)                                                    \
    extern "C" const Entry name##_entry = {                                          \
        [](const void* args) { name(*(const decltype(argument_of(name))*)args); },   \
        sizeof(argument_of(name)), max_threads, __start_shared, __stop_shared};

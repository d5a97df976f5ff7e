// What the tensor-core kernels share, with the differences between Turing (sm_75) and later cards hidden.
//
// A warp computes C += A B for fragments that are spread over its lanes, as `ptx.cuh` lays out. C is 16 x 8.
// A has 16 rows and B has 8 columns, each of 32 bytes: 32 int8 values, or 16 float16.
#include "../kernels/values.cuh"

struct FragmentA {
    u32 words[4];
};

struct FragmentB {
    u32 words[2];
};

// Where a lane's four values of C lie.
INLINE int row_of(int c) { return lane() / 4 + 8 * (c / 2); }
INLINE int column_of(int c) { return 2 * (lane() % 4) + c % 2; }

// From shared memory. A lane gives the start of row lane % 16. Rows that lie an odd multiple of 16 bytes apart
// are free of bank conflicts.
INLINE FragmentA load_a(const u32* row) {
    FragmentA a;
    ldmatrix_x4(a.words, row + 4 * (lane() / 16));
    return a;
}

// From any memory. A lane gives the start of column lane / 4.
INLINE FragmentB load_b(const u32* column) { return {{column[lane() % 4], column[lane() % 4 + 4]}}; }

// For the first 16 bytes of the rows and columns, or the second.
INLINE void mma_int8_half(int* c, const FragmentA& a, const FragmentB& b, int half) {
#if ARCH >= 80
    mma_m16n8k16(c, a.words[2 * half], a.words[2 * half + 1], b.words[half]);
#else
    mma_m8n8k16(c, a.words[2 * half], b.words[half]);
    mma_m8n8k16(c + 2, a.words[2 * half + 1], b.words[half]);
#endif
}

INLINE void mma_int8(int* c, const FragmentA& a, const FragmentB& b) {
#if ARCH >= 80
    mma_m16n8k32(c, a.words[0], a.words[1], a.words[2], a.words[3], b.words[0], b.words[1]);
#else
    mma_int8_half(c, a, b, 0);
    mma_int8_half(c, a, b, 1);
#endif
}

INLINE void mma_f16(float* c, const FragmentA& a, const FragmentB& b) {
#if ARCH >= 80
    mma_f16_m16n8k16(c, a.words[0], a.words[1], a.words[2], a.words[3], b.words[0], b.words[1]);
#else
    mma_f16_m16n8k8(c, a.words[0], a.words[1], b.words[0]);
    mma_f16_m16n8k8(c, a.words[2], a.words[3], b.words[1]);
#endif
}

// 16 bytes on their way to shared memory while the thread computes. They may be read after `start`, `finish`,
// `wait_for_copies` and a barrier. Turing has no asynchronous copy, so there they wait in registers.
struct Copy {
#if ARCH >= 80
    INLINE void start(void* to, const void* from) { cp_async_16_bytes(to, from); }
    INLINE void finish(void*) {}
#else
    uint4 held;
    INLINE void start(void*, const void* from) { held = load_16_bytes(from); }
    INLINE void finish(void* to) { *(uint4*)to = held; }
#endif
};

INLINE void wait_for_copies() {
#if ARCH >= 80
    cp_async_wait_all();
#endif
}

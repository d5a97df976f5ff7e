// All of our inline PTX. The emulator in the tests has a twin of each function, in plain C.
#ifdef __CUDACC__

__device__ __forceinline__ float from_half(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

__device__ __forceinline__ unsigned short to_half(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

__device__ __forceinline__ unsigned long long nanoseconds() {  // the same clock on every multiprocessor
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// A wide load of what never changes. Written in C, it is often split into a load for each word.
__device__ __forceinline__ uint4 load_16_bytes(const void* at) {
    uint4 v;
    asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at));
    return v;
}

// C += A B on the tensor cores, for int8 A [m, k] and B [k, n], which a whole warp holds between its lanes.
// With g = lane / 4 and t = lane % 4, a lane has, four bytes to a register:
//   a0  A[g, 4t..]     a1  A[g + 8, 4t..]     a2  A[g, 16 + 4t..]     a3  A[g + 8, 16 + 4t..]
//   b0  B[4t.., g]     b1  B[16 + 4t.., g]
//   c   C[g, 2t], C[g, 2t + 1], C[g + 8, 2t], C[g + 8, 2t + 1]

__device__ __forceinline__ void mma_m8n8k16(int* c, unsigned a0, unsigned b0) {  // sm_75 and later
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c[0]), "+r"(c[1])
                 : "r"(a0), "r"(b0));
}

__device__ __forceinline__ void mma_m16n8k16(int* c, unsigned a0, unsigned a1, unsigned b0) {  // sm_80
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b0));
}

__device__ __forceinline__ void mma_m16n8k32(  // sm_80
    int* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

#endif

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

__device__ __forceinline__ unsigned to_half_pair(float low, float high) {
    unsigned pair;
#if ARCH >= 80
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(to_half(low)), "h"(to_half(high)));
#endif
    return pair;
}

// 2^x in one instruction. Subnormal results become zero.
__device__ __forceinline__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// A wide load of what never changes. Written in C, it is often split into a load for each word.
__device__ __forceinline__ uint4 load_16_bytes(const void* at) {
    uint4 v;
    asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at));
    return v;
}

__device__ __forceinline__ unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Starts a copy from global to shared memory that passes through no register. sm_80 and later.
__device__ __forceinline__ void cp_async_16_bytes(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(shared_address(to)), "l"(from) : "memory");
}

// Waits for this thread's copies. Other threads may read them only after a barrier.
__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r gives the address of row r of matrix i.
// With g = lane / 4 and t = lane % 4, a lane's word i is M_i[g, 2t..], or M_i[2t.., g] if transposed. sm_75.
__device__ __forceinline__ void ldmatrix_x4(unsigned* words, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_trans(unsigned* words, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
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

// The same for float16 A and B, two values to a register, and float32 C. The sums are truncated, not rounded.
//   a0  A[g, 2t..]     a1  A[g + 8, 2t..]     a2  A[g, 8 + 2t..]     a3  A[g + 8, 8 + 2t..]
//   b0  B[2t.., g]     b1  B[8 + 2t.., g]

__device__ __forceinline__ void mma_f16_m16n8k8(float* c, unsigned a0, unsigned a1, unsigned b0) {  // sm_75
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(b0));
}

__device__ __forceinline__ void mma_f16_m16n8k16(  // sm_80
    float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

#endif

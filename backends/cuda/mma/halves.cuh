// Floats as float16, for the tensor cores. A power of two makes up for float16's small range, and a second
// float16, the rounding error of the first, for its 11 bits.
#include "../kernels/values.cuh"

// 32 activations, as products with float weights read them: scale * (high + low), which keeps 22 bits.
struct alignas(16) Split {
    u32 high[16];  // pairs of float16
    u32 low[16];
    float scale;
};

// x = scale * y, where the largest y lies between 2^14 and 2^15. It is finite even if x is not.
struct HalfRange {
    float scale;
    float inverse;

    INLINE HalfRange(float peak) {
        int exponent = max(int(__float_as_uint(peak) >> 23), 15) - 14;  // with float32's bias of 127
        scale = __uint_as_float(exponent << 23);
        inverse = __uint_as_float((2 * 127 - exponent) << 23);
    }
};

INLINE float largest_magnitude(const Floats& x, float peak) {
#pragma unroll
    for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(x.at[i]));
    return peak;
}

INLINE uint4 to_halves(const Floats& x, float factor = 1) {
    auto pair = [&](int i) { return to_half_pair(x.at[i] * factor, x.at[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

// What `to_halves` loses.
INLINE uint4 to_low_halves(Floats x, float factor) {
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = x.at[i] * factor - from_half(to_half(x.at[i] * factor));
    return to_halves(x);
}

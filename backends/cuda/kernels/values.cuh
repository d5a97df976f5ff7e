// Activations, in the two forms that kernels hand each other: floats by eights, and int8 by groups of 32.
#include "common.cuh"

struct alignas(16) Floats {
    float at[8];
};

// 32 activations that share a scale, as products with quantized weights read them. Counterpart: block_q8_1.
struct alignas(16) Rounded {
    u32 codes[8];  // int8
    float scale;
    float total;  // scale * the sum of the codes: all that a weight's offset needs
    float halves[2];  // the same for each 16
};

// Values `start` to `start + 7` of a row, with zeros beyond its width.
INLINE Floats load(const float* row, int start, int width) {
    if (width % 8 == 0) return start < width ? *(const Floats*)(row + start) : Floats{};
    Floats x;
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = start + i < width ? row[start + i] : 0;
    return x;
}

INLINE void save(float* row, int start, int width, const Floats& x) {
    if (width % 8 == 0) {
        if (start < width) *(Floats*)(row + start) = x;
        return;
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (start + i < width) row[start + i] = x.at[i];
}

INLINE float dot(const Floats& a, const Floats& b, float sum = 0) {
#pragma unroll
    for (int i = 0; i < 8; i++) sum += a.at[i] * b.at[i];
    return sum;
}

// Four neighbouring lanes hold a group of 32.
INLINE u32 quad() { return 0xFu << (lane() & ~3); }

// The group's largest magnitude. Comparing bits rather than floats lets NaN win.
INLINE float group_peak(const Floats& x) {
    u32 peak = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) peak = max(peak, __float_as_uint(x.at[i]) & 0x7FFFFFFF);
    return __uint_as_float(lane_max<1, 4>(peak, quad()));
}

INLINE float reciprocal(float scale) { return fabsf(scale) >= 1.17549435e-38f ? 1 / scale : 0; }

INLINE void round_to_int8(Rounded& group, const Floats& x) {
    // With two bits of the scale cleared, 1.5 * scale is exact, which `mma/int8_operands.cuh` relies on.
    float scale = __uint_as_float(__float_as_uint(group_peak(x) / 127) & ~3u), inverse = reciprocal(scale);
    u32 words[2] = {};
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int code = __float2int_rn(x.at[i] * inverse);
        words[i / 4] |= u32(code & 0xFF) << 8 * (i % 4);
        sum += code;
    }
    int part = lane() % 4, half = lane_sum<1, 2>(sum, quad()), total = lane_sum<2, 4>(half, quad());
    group.codes[2 * part] = words[0];
    group.codes[2 * part + 1] = words[1];
    if (part % 2 == 0) group.halves[part / 2] = scale * half;
    if (part == 0) group.scale = scale, group.total = scale * total;
}

// Write part of a row of a result in whichever forms are wanted. Rounding needs a width that 32 divides.
INLINE void emit(float* out, Rounded* rounded, size_t row, int start, int width, const Floats& x) {
    if (out) save(out + row * width, start, width, x);
    if (rounded && start < width) round_to_int8(rounded[(row * width + start) / 32], x);
}

// Q2_K to Q6_K: each scale is a small integer times the block's `d`.
#include "layout.cuh"

struct Q2_K : Quantized<256, 0, 2, true> {
    Bytes<16> scales;
    Bytes<64> qs;
    Half d, dmin;

    INLINE Group unpack(int row, u32 g) const {
        auto scale = [&](u32 i) { return d[row] * (scales.byte(row, i) & 15); };
        auto offset = [&](u32 i) { return -dmin[row] * (scales.byte(row, i) >> 4); };
        return {in_runs<2, 32>(qs, row, g), {scale(2 * g), scale(2 * g + 1)}, {offset(2 * g), offset(2 * g + 1)}};
    }
};

struct Q3_K : Quantized<256, 4, 2> {
    Bytes<32> hmask;
    Bytes<64> qs;
    Bytes<12> scales;
    Half d;

    INLINE Group unpack(int row, u32 g) const {
        auto scale = [&](u32 i) {
            int low = scales.bits(row, 8 * (i % 8) + 4 * (i / 8), 4);
            int high = scales.bits(row, 64 + 8 * (i % 4) + 2 * (i / 4), 2);
            return d[row] * ((low | high << 4) - 32);
        };
        return {in_runs<2, 32>(qs, row, g) | in_runs<1, 32, 2>(hmask, row, g), {scale(2 * g), scale(2 * g + 1)}};
    }
};

// Q4_K's and Q5_K's 6-bit numbers: group g's s if `which` is 0, and its m if it is 1.
INLINE int six_bits(const Bytes<12>& scales, int row, u32 g, int which) {
    u32 own = scales.word(row, which), shared = scales.word(row, 2);
    u32 four = g < 4 ? plane<6>(own, 0) : plane<2, 4>(own, 3) | plane<4>(shared, which);
    return four >> 8 * (g % 4) & 63;
}

struct Q4_K : Quantized<256, 0, 1, true> {
    Half d, dmin;
    Bytes<12> scales;
    Bytes<128> qs;

    INLINE Group unpack(int row, u32 g) const {
        int s = six_bits(scales, row, g, 0), m = six_bits(scales, row, g, 1);
        return {in_runs<4, 32>(qs, row, g), {d[row] * s}, {-dmin[row] * m}};
    }
};

struct Q5_K : Quantized<256, 0, 1, true> {
    Half d, dmin;
    Bytes<12> scales;
    Bytes<32> qh;
    Bytes<128> qs;

    INLINE Group unpack(int row, u32 g) const {
        int s = six_bits(scales, row, g, 0), m = six_bits(scales, row, g, 1);
        return {in_runs<4, 32>(qs, row, g) | in_runs<1, 32, 4>(qh, row, g), {d[row] * s}, {-dmin[row] * m}};
    }
};

struct Q6_K : Quantized<256, 32, 2> {
    Bytes<128> ql;
    Bytes<64> qh;
    Bytes<16> scales;
    Half d;

    INLINE Group unpack(int row, u32 g) const {
        auto scale = [&](u32 i) { return d[row] * (signed char)scales.byte(row, i); };
        return {in_runs<4, 64>(ql, row, g) | in_runs<2, 32, 4>(qh, row, g), {scale(2 * g), scale(2 * g + 1)}};
    }
};

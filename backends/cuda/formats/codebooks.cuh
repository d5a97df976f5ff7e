// IQ1, IQ2 and IQ3: codes are looked up in the format's grid, which is small enough to stay in the L1 cache.
#include "layout.cuh"

__device__ const struct alignas(8) {
    u32 words[TABLE_WORDS];  // int8
} GRID = {{TABLE}};

// Word k of a group whose runs have 8 weights.
INLINE u32 run_of_8(u32 index, int k) { return GRID.words[2 * index + k % 2]; }

// Negate the bytes whose bit is set: bits 0 to 3 for an even word k, and 4 to 7 for an odd one.
INLINE u32 with_signs(u32 magnitudes, u32 sign_byte, int k) {
    u32 ones = (sign_byte >> 4 * (k % 2) & 15) * 0x00204081 & each_byte(1);  // copies 7 bits apart
    return (magnitudes ^ ones * 0xFF) + ones;  // no magnitude is zero, so nothing carries
}

// Add the eighth sign: the one that makes the number of minus signs even.
INLINE u32 with_parity(u32 bits) { return (bits & 127) | (__popc(bits & 127) & 1) << 7; }

INLINE int odd(int s) { return 2 * s + 1; }

struct IQ2_XXS : Quantized<256> {
    Half d;
    Bytes<64> qs;

    INLINE Group unpack(int row, u32 g) const {
        u32 indices = qs.word(row, 2 * g), signs_and_s = qs.word(row, 2 * g + 1);
        Codes codes = codes_of([&](int k) {
            u32 signs = with_parity(signs_and_s >> 7 * (k / 2));
            return with_signs(run_of_8(indices >> 8 * (k / 2) & 255, k), signs, k);
        });
        return {codes, {d[row] / 8 * odd(signs_and_s >> 28)}};
    }
};

struct IQ2_XS : Quantized<256, 0, 2> {
    Half d;
    Bytes<64> qs;
    Bytes<8> scales;

    INLINE Group unpack(int row, u32 g) const {
        Codes codes = codes_of([&](int k) {
            u32 run = qs.bits(row, 64 * g + 16 * (k / 2), 16);
            return with_signs(run_of_8(run & 511, k), with_parity(run >> 9), k);
        });
        int two_s = scales.byte(row, g);
        return {codes, {d[row] / 8 * odd(two_s & 15), d[row] / 8 * odd(two_s >> 4)}};
    }
};

struct IQ2_S : Quantized<256, 0, 2> {
    Half d;
    Bytes<64> qs;
    Bytes<8> qh, scales;

    INLINE Group unpack(int row, u32 g) const {
        Codes codes = codes_of([&](int k) {
            u32 run = 4 * g + k / 2, index = qs.byte(row, run) | qh.bits(row, 2 * run, 2) << 8;
            return with_signs(run_of_8(index, k), qs.byte(row, 32 + run), k);
        });
        int two_s = scales.byte(row, g);
        return {codes, {d[row] / 8 * odd(two_s & 15), d[row] / 8 * odd(two_s >> 4)}};
    }
};

struct IQ3_XXS : Quantized<256> {
    Half d;
    Bytes<96> qs;

    INLINE Group unpack(int row, u32 g) const {
        u32 signs_and_s = qs.word(row, 16 + g);
        Codes codes = codes_of([&](int k) {
            return with_signs(GRID.words[qs.byte(row, 8 * g + k)], with_parity(signs_and_s >> 7 * (k / 2)), k);
        });
        return {codes, {d[row] / 4 * odd(signs_and_s >> 28)}};
    }
};

struct IQ3_S : Quantized<256> {
    Half d;
    Bytes<64> qs;
    Bytes<8> qh;
    Bytes<32> signs;
    Bytes<4> scales;

    INLINE Group unpack(int row, u32 g) const {
        Codes codes = codes_of([&](int k) {
            u32 index = qs.byte(row, 8 * g + k) | qh.bits(row, 8 * g + k, 1) << 8;
            return with_signs(GRID.words[index], signs.byte(row, 4 * g + k / 2), k);
        });
        return {codes, {d[row] * odd(scales.bits(row, 4 * g, 4))}};
    }
};

// IQ1's -1, 0 and 1, shifted by 1/8 either way, are whole eighths. These codes count them from -9.
INLINE u32 eighths(u32 values, bool downwards) {
    u32 ranks = ((values & each_byte(3)) + each_byte(1)) & each_byte(3);
    return ranks << 3 | (downwards ? 0 : each_byte(2));
}

struct IQ1_S : Quantized<256, 9> {
    Half d;
    Bytes<32> qs;
    Bytes<16> qh;

    INLINE Group unpack(int row, u32 g) const {
        u32 high = qh.bits(row, 16 * g, 16);
        Codes codes = codes_of([&](int k) {
            u32 index = qs.byte(row, 4 * g + k / 2) | (high >> 3 * (k / 2) & 7) << 8;
            return eighths(run_of_8(index, k), high >> 15);
        });
        return {codes, {d[row] / 8 * odd(high >> 12 & 7)}};
    }
};

struct IQ1_M : Quantized<256, 9, 2> {
    Bytes<32> qs;
    Bytes<16> qh;
    Bytes<8> scales;

    INLINE Group unpack(int row, u32 g) const {
        auto quarter = [&](int i) { return scales.bits(row, 16 * i + 12, 4) << 4 * i; };
        float d = from_half(quarter(0) | quarter(1) | quarter(2) | quarter(3));
        Codes codes = codes_of([&](int k) {
            u32 run = 4 * g + k / 2, high = qh.bits(row, 4 * run, 4);
            return eighths(run_of_8(qs.byte(row, run) | (high & 7) << 8, k), high >> 3);
        });
        int two_s = scales.bits(row, 16 * (g / 2) + 6 * (g % 2), 6);
        return {codes, {d / 8 * odd(two_s & 7), d / 8 * odd(two_s >> 3)}};
    }
};

// Q1_0, the Q2_0 family, TQ2_0 and TQ1_0: one scale for the whole block.
#include "layout.cuh"

struct Q1_0 : Quantized<128, 1> {
    Half d;
    Bytes<16> qs;

    INLINE Group unpack(int row, u32 g) const {
        return {in_order<1, 1>(qs, row, g), {d[row]}};
    }
};

template <int BLOCK_SIZE>
struct TwoBits : Quantized<BLOCK_SIZE, 1> {
    Half d;
    Bytes<BLOCK_SIZE / 4> qs;

    INLINE Group unpack(int row, u32 g) const {
        return {in_order<2>(qs, row, g), {d[row]}};
    }
};

using Q2_0 = TwoBits<64>;
using Q2_0_G128 = TwoBits<128>;
using PQ2_0 = TwoBits<128>;

struct TQ2_0 : Quantized<256, 1> {
    Bytes<64> qs;
    Half d;

    INLINE Group unpack(int row, u32 g) const {
        return {in_runs<2, 32>(qs, row, g), {d[row]}};
    }
};

// One base-3 digit of each byte's fraction. Bytes take turns, so that each has 16 bits to overflow into.
INLINE u32 trits(u32 word, u32 digit) {
    u32 power_of_three = 0x511B090301ull >> 8 * digit & 0xFF;
    auto tripled = [&](u32 bytes) { return ((bytes & 0x00FF00FF) * power_of_three & 0x00FF00FF) * 3; };
    return (tripled(word) >> 8 & 0x00030003) | (tripled(word >> 8) & 0x03000300);
}

struct TQ1_0 : Quantized<256, 1> {
    Bytes<48> qs;
    Bytes<4> qh;
    Half d;

    INLINE Group unpack(int row, u32 g) const {
        Piece first = qs.piece(row, g < 5 ? 0 : 2), second = qs.piece(row, g < 5 ? 1 : 2);
        Codes codes = codes_of([&](int k) {
            if (g == 7 && k >= 4) return trits(qh.word(row, 0), k - 4);
            return trits(k < 4 ? first[k] : second[k - 4], g < 5 ? g : 2 * (g - 5) + k / 4);
        });
        return {codes, {d[row]}};
    }
};

// IQ4_NL, IQ4_XS, MXFP4 and NVFP4: byte permutes turn each 4-bit code into its value. TABLE has the 16 values.
#include "layout.cuh"

// The values of the four codes in the low 16 bits. A permute picks from 8 bytes, so bit 3 picks between two.
INLINE u32 look_up_four(u32 codes) {
    constexpr u32 values[4] = {TABLE};
    u32 low = __byte_perm(values[0], values[1], codes & 0x7777);
    u32 high = __byte_perm(values[2], values[3], codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// The values of the low halves of a word's bytes, or of the high halves.
INLINE u32 look_up(u32 word, bool high) {
    return __byte_perm(look_up_four(word), look_up_four(word >> 16), high ? 0x7531 : 0x6420);
}

INLINE Codes look_up_nibbles(Piece qs) {
    return codes_of([&](int k) { return look_up(qs[k % 4], k / 4); });
}

struct IQ4_NL : Quantized<32> {
    Half d;
    Bytes<16> qs;

    INLINE Group unpack(int row, u32) const {
        return {look_up_nibbles(qs.piece(row, 0)), {d[row]}};
    }
};

struct IQ4_XS : Quantized<256> {
    Half d;
    u16 scales_h[PANEL];
    Bytes<4> scales_l;
    Bytes<128> qs;

    INLINE Group unpack(int row, u32 g) const {
        int s = scales_l.bits(row, 4 * g, 4) | (scales_h[row] >> 2 * g & 3) << 4;
        return {look_up_nibbles(qs.piece(row, g)), {d[row] * (s - 32)}};
    }
};

struct MXFP4 : Quantized<32> {
    u8 e[PANEL];
    Bytes<16> qs;

    INLINE Group unpack(int row, u32) const {
        u32 exponent = e[row], power_of_two = exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23;
        return {look_up_nibbles(qs.piece(row, 0)), {__uint_as_float(power_of_two)}};
    }
};

struct NVFP4 : Quantized<64, 0, 2> {
    Bytes<4> d;
    Bytes<32> qs;

    INLINE Group unpack(int row, u32 g) const {
        Piece words = qs.piece(row, g);
        Codes codes = codes_of([&](int k) { return look_up(words[k / 4 * 2 + k % 2], k / 2 % 2); });
        auto scale = [&](int byte) { return byte == 0x7F ? 0 : 128 * from_half((byte & 0x7F) << 7); };  // as F8_E4M3
        return {codes, {scale(d.byte(row, 2 * g)), scale(d.byte(row, 2 * g + 1))}};
    }
};

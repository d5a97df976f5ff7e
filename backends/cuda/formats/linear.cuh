// Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1: a block is one group.
#include "layout.cuh"

// The low halves of the bytes, then the high halves.
INLINE Codes nibbles(Piece qs) {
    return codes_of([&](int k) { return plane<4>(qs[k % 4], k / 4); });
}

struct Q8_0 : Quantized<32> {
    Half d;
    Bytes<32> qs;

    INLINE Group unpack(int row, u32) const {
        return {whole_bytes(qs, row, 0), {d[row]}};
    }
};

struct Q4_0 : Quantized<32, 8> {
    Half d;
    Bytes<16> qs;

    INLINE Group unpack(int row, u32) const {
        return {nibbles(qs.piece(row, 0)), {d[row]}};
    }
};

struct Q4_1 : Quantized<32, 0, 1, true> {
    Half d, m;
    Bytes<16> qs;

    INLINE Group unpack(int row, u32) const {
        return {nibbles(qs.piece(row, 0)), {d[row]}, {m[row]}};
    }
};

struct Q5_0 : Quantized<32, 16> {
    Half d;
    Bytes<4> qh;
    Bytes<16> qs;

    INLINE Group unpack(int row, u32) const {
        return {nibbles(qs.piece(row, 0)) | in_order<1, 4>(qh, row, 0), {d[row]}};
    }
};

struct Q5_1 : Quantized<32, 0, 1, true> {
    Half d, m;
    Bytes<4> qh;
    Bytes<16> qs;

    INLINE Group unpack(int row, u32) const {
        return {nibbles(qs.piece(row, 0)) | in_order<1, 4>(qh, row, 0), {d[row]}, {m[row]}};
    }
};

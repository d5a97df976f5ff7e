// Float formats: widen each weight to float32.
#include "layout.cuh"

template <class Weight>
INLINE Floats floats_of(Weight weight) {
    Floats w;
#pragma unroll
    for (int i = 0; i < 8; i++) w.at[i] = weight(i);
    return w;
}

struct F32 : Unquantized {
    Bytes<32> values;

    INLINE Floats unpack(int row, u32) const {
        Codes words = whole_bytes(values, row, 0);
        return floats_of([&](int i) { return __uint_as_float(words[i]); });
    }
};

struct F16 : Unquantized {
    Bytes<16> values;

    INLINE Floats unpack(int row, u32) const {
        Piece pairs = values.piece(row, 0);
        return floats_of([&](int i) { return from_half(pairs[i / 2] >> 16 * (i % 2)); });
    }
};

struct BF16 : Unquantized {
    Bytes<16> values;

    INLINE Floats unpack(int row, u32) const {
        Piece pairs = values.piece(row, 0);
        return floats_of([&](int i) { return __uint_as_float(pairs[i / 2] >> 16 * (i % 2) << 16); });
    }
};

struct F8_E4M3 : Unquantized {
    Bytes<8> values;

    // Shifted into place, the bits spell a float16 that is 256 times too small, subnormals included.
    INLINE Floats unpack(int row, u32) const {
        return floats_of([&](int i) {
            int byte = values.byte(row, i), magnitude = byte & 0x7F;
            return 256 * from_half(magnitude == 0x7F ? 0x7E00 : (byte & 0x80) << 8 | magnitude << 7);
        });
    }
};

// Panels: the one arrangement of weights that the products read.
//
// A panel is PANEL rows of a matrix, still packed, with their blocks interleaved. Each field of a block is cut
// into pieces of up to 16 bytes, and the rows' pieces lie side by side, so that neighbouring threads can each load
// a piece of their own row from adjacent addresses. A format is a struct with the fields that `refllm.quant` gives
// it, and a routine `unpack(row, g)` for group g of a row's block. `weights.py` makes the panels.
#include "../kernels/values.cuh"

// 32 int8 values.
struct Codes {
    u32 words[8];

    INLINE u32 operator[](int k) const { return words[k]; }
};

// 32 consecutive weights: weight = scale * (code - ZERO) + offset. If PARTS is 2, each 16 have their own numbers.
struct alignas(16) Group {
    Codes codes;
    float scale[2];
    float offset[2];
};

template <int BLOCK_SIZE, int ZERO_ = 0, int PARTS_ = 1, bool HAS_OFFSET_ = false>
struct Quantized {
    using Weights = Group;
    using Input = Rounded;
    static constexpr int GROUPS = BLOCK_SIZE / 32, ZERO = ZERO_, PARTS = PARTS_;
    static constexpr bool HAS_OFFSET = HAS_OFFSET_;
};

// Float formats have no blocks. Eight weights serve as a block, and as its only group.
struct Unquantized : Quantized<32> {
    using Weights = Floats;
    using Input = Floats;
};

struct Half {
    u16 bits[PANEL];

    INLINE float operator[](int row) const { return from_half(bits[row]); }
};

struct Piece {
    uint4 words;

    INLINE u32 operator[](u32 i) const { return i & 2 ? (i & 1 ? words.w : words.z) : (i & 1 ? words.y : words.x); }
};

template <int SIZE>
struct alignas(16) Bytes {
    static constexpr int WORDS = SIZE % 16 == 0 ? 4 : SIZE % 8 == 0 ? 2 : 1;  // in a piece
    u32 pieces[SIZE / 4 / WORDS][PANEL][WORDS];

    INLINE u32 word(int row, u32 i) const { return pieces[i / WORDS][row][i % WORDS]; }

    // Words 4i to 4i + 3 in one load. The bulk of a block should come this way.
    INLINE Piece piece(int row, u32 i) const {
        static_assert(WORDS == 4, "the field has smaller pieces");
        return {*(const uint4*)pieces[i][row]};
    }

    // An unsigned number that starts at this bit of the field, and lies within one word.
    INLINE int bits(int row, u32 start, int count) const {
        return word(row, start / 32) >> start % 32 & ((1 << count) - 1);
    }

    INLINE int byte(int row, u32 i) const { return bits(row, 8 * i, 8); }
};

INLINE u32 each_byte(u32 value) { return value * 0x01010101; }

// The `index`-th field of BITS bits from every byte, moved to start at bit TO.
template <int BITS, int TO = 0>
INLINE u32 plane(u32 word, int index) {
    int shift = BITS * index - TO;
    return (shift >= 0 ? word >> shift : word << -shift) & each_byte(((1 << BITS) - 1) << TO);
}

// The codes whose k-th word is word(k).
template <class Word>
INLINE Codes codes_of(Word word) {
    Codes codes;
#pragma unroll
    for (int k = 0; k < 8; k++) codes.words[k] = word(k);
    return codes;
}

INLINE Codes operator|(const Codes& a, const Codes& b) {
    return codes_of([&](int k) { return a[k] | b[k]; });
}

// The i-th 32 bytes of a field.
template <int SIZE>
INLINE Codes whole_bytes(const Bytes<SIZE>& field, int row, u32 i) {
    Piece first = field.piece(row, 2 * i), second = field.piece(row, 2 * i + 1);
    return codes_of([&](int k) { return k < 4 ? first[k] : second[k - 4]; });
}

// Group g's codes, from a field packed in runs as `refllm.quant.bits.unpack` explains.
template <int BITS, int RUN, int TO = 0, int SIZE>
INLINE Codes in_runs(const Bytes<SIZE>& field, int row, u32 g) {
    constexpr int GROUPS_PER_RUN = RUN / 32, PLANES = 8 / BITS;
    u32 run = g / GROUPS_PER_RUN;
    Codes bytes = whole_bytes(field, row, run / PLANES * GROUPS_PER_RUN + g % GROUPS_PER_RUN);
    return codes_of([&](int k) { return plane<BITS>(bytes[k], run % PLANES) << TO; });
}

// The same from a field that a file packs in order. At load its bits are dealt out so that each word is a run of 4.
template <int BITS, int TO = 0, int SIZE>
INLINE Codes in_order(const Bytes<SIZE>& field, int row, u32 g) {
    constexpr int PLANES = 8 / BITS;
    Piece piece;
    if constexpr (SIZE == 4) piece.words.x = field.word(row, 0);
    else piece = field.piece(row, BITS * g / 4);
    return codes_of([&](int k) { return plane<BITS, TO>(piece[BITS * g % 4 + k / PLANES], k % PLANES); });
}

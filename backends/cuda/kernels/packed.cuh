// One row's weights in registers, still packed. Loading is then apart from unpacking, so a product can start
// loads long before it needs them, whatever the format. FIELD_BYTES lists the sizes of a block's fields.
#include "product.cuh"

constexpr int SPAN = Format::GROUPS > CHUNK ? Format::GROUPS : CHUNK;  // groups: whole blocks, and whole chunks

template <class Piece>
INLINE void fetch_piece(u8* to, const u8* from) {
    Piece piece = *(const Piece*)from;
    memcpy(to, &piece, sizeof piece);
}

template <>
INLINE void fetch_piece<uint4>(u8* to, const u8* from) {
    uint4 piece = load_16_bytes(from);
    memcpy(to, &piece, sizeof piece);
}

// Copies one row's pieces of each field (see `layout.cuh`) to the places of row 0.
template <int SIZE, int... LATER_SIZES>
INLINE void fetch_fields(u8* to, const u8* from, int row) {
    constexpr int PIECE = SIZE % 16 ? SIZE & -SIZE : 16;
#pragma unroll
    for (int at = 0; at < PANEL * SIZE; at += PANEL * PIECE) {
        const u8* piece = from + at + PIECE * row;
        if constexpr (PIECE == 16) fetch_piece<uint4>(to + at, piece);
        else if constexpr (PIECE == 8) fetch_piece<unsigned long long>(to + at, piece);
        else if constexpr (PIECE == 4) fetch_piece<u32>(to + at, piece);
        else if constexpr (PIECE == 2) fetch_piece<u16>(to + at, piece);
        else fetch_piece<u8>(to + at, piece);
    }
    if constexpr (sizeof...(LATER_SIZES) > 0) fetch_fields<LATER_SIZES...>(to + PANEL * SIZE, from + PANEL * SIZE, row);
}

// A span of a panel, of which only row 0 is ever set. The compiler drops the other rows, and any load that no
// group needs. `group` must be a constant, or all of this would leave the registers for local memory.
struct Packed {
    static constexpr int BLOCKS = SPAN / Format::GROUPS;
    Format blocks[BLOCKS];

    INLINE void fetch(const Format* panel, int row, u32 span) {
        const Format* first = panel + BLOCKS * span;
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) fetch_fields<FIELD_BYTES>((u8*)&blocks[i], (const u8*)&first[i], row);
    }

    INLINE Weights unpack(int group) const { return blocks[group / Format::GROUPS].unpack(0, group % Format::GROUPS); }
};

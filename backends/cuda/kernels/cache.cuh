// The KV cache's types, with the bytes that `backends/cache.py` defines. A lane reads or writes its eight values of
// one head's row; the four lanes of a block of 32 write together. HEAD_DIM sets the size of a team.
#include "teams.cuh"

constexpr int PART = 8 * TEAM;  // the values that a team holds at once

// A lane's share of a head: eight values of each part. Only heads wider than their team have several parts.
template <int WIDTH>
struct Head {
    static constexpr int PARTS = (WIDTH + PART - 1) / PART;
    Floats parts[PARTS];
};

using Key = Head<KEY_DIM>;
using Value = Head<VALUE_DIM>;

INLINE int first_dim(int part) { return part * PART + first_dim(); }

template <int WIDTH>
INLINE Head<WIDTH> times(Head<WIDTH> x, float factor) {
#pragma unroll
    for (int p = 0; p < x.PARTS; p++) x.parts[p] = times(x.parts[p], factor);
    return x;
}

INLINE void add_times(Value& sum, const Value& x, float factor) {
#pragma unroll
    for (int p = 0; p < Value::PARTS; p++) add_times(sum.parts[p], x.parts[p], factor);
}

INLINE float team_dot(const Key& a, const Key& b) {
    float sum = 0;
#pragma unroll
    for (int p = 0; p < Key::PARTS; p++) sum = dot(a.parts[p], b.parts[p], sum);
    return lane_sum<1, TEAM>(sum);
}

// Load part of a key or a query, and apply RoPE if `pairs` is not 0. It must then be a multiple of 8.
INLINE Floats load_rotated(const float* head, int d, const float* cos_sin, int pairs, bool neox) {
    Floats x = load(head, d, KEY_DIM), y;
    if (KEY_DIM % 8 || d >= 2 * pairs) return x;
    if (neox) {
        bool second = d >= pairs;
        Floats other = *(const Floats*)(head + (second ? d - pairs : d + pairs));
        cos_sin += second ? d - pairs : d;
        Floats cos = *(const Floats*)cos_sin, sin = *(const Floats*)(cos_sin + pairs);
#pragma unroll
        for (int i = 0; i < 8; i++) y.at[i] = x.at[i] * cos.at[i] + (second ? other.at[i] : -other.at[i]) * sin.at[i];
    } else {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            float cos = cos_sin[(d + i) / 2], sin = cos_sin[pairs + (d + i) / 2];
            y.at[i] = x.at[i] * cos - x.at[i + 1] * sin;
            y.at[i + 1] = x.at[i] * sin + x.at[i + 1] * cos;
        }
    }
    return y;
}

INLINE Key load_key(const float* head, const float* cos_sin, int pairs, bool neox) {
    Key x;
#pragma unroll
    for (int p = 0; p < Key::PARTS; p++) x.parts[p] = load_rotated(head, first_dim(p), cos_sin, pairs, neox);
    return x;
}

// Sylvester's Hadamard rotation of each run of SIZE values, in log2(SIZE) rounds of sums and differences.
template <int SIZE, int WIDTH>
INLINE Head<WIDTH> rotated(Head<WIDTH> x) {
#pragma unroll
    for (int bit = 1; bit < SIZE; bit *= 2) {
        Head<WIDTH> before = x;
#pragma unroll
        for (int p = 0; p < x.PARTS; p++) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float mine = before.parts[p].at[i];
                float other = bit < 8      ? before.parts[p].at[(i ^ bit) % 8]
                              : bit < PART ? __shfl_xor_sync(ALL_LANES, mine, bit / 8)
                                           : before.parts[(p ^ bit / PART) % x.PARTS].at[i];
                x.parts[p].at[i] = (first_dim(p) + i) & bit ? other - mine : other + mine;
            }
        }
    }
    return SIZE == 1 ? x : times(x, 1 / sqrtf(SIZE));
}

INLINE Floats within_half(Floats x) {
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = clip(x.at[i], -65504, 65504);
    return x;
}

template <int WIDTH>
struct RowF32 {
    static constexpr bool QUANTIZED = false;
    float values[WIDTH];

    INLINE Floats read(int start) const { return load(values, start, WIDTH); }
    INLINE void write(int start, const Floats& x) { save(values, start, WIDTH, x); }
};

template <int WIDTH>
struct RowF16 {
    static constexpr bool QUANTIZED = false;
    u16 values[WIDTH];

    INLINE Floats read(int start) const {
        Floats x;
        if (WIDTH % 8 == 0) {
            uint4 wide = *(const uint4*)(values + start);
            u32 words[4] = {wide.x, wide.y, wide.z, wide.w};
#pragma unroll
            for (int i = 0; i < 8; i++) x.at[i] = from_half(words[i / 2] >> 16 * (i % 2));
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++) x.at[i] = start + i < WIDTH ? from_half(values[start + i]) : 0;
        }
        return x;
    }

    INLINE void write(int start, Floats x) {
        x = within_half(x);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (start + i < WIDTH) values[start + i] = to_half(x.at[i]);
    }
};

template <int WIDTH>
struct RowQ8_0 {
    static constexpr bool QUANTIZED = true;
    struct {
        u16 d, qs[16];
    } blocks[(WIDTH + 31) / 32];

    INLINE float scale(int start) const { return from_half(blocks[start / 32].d); }
    INLINE Floats read(int start) const { return times(codes(start), scale(start)); }

    INLINE Floats codes(int start) const {
        const auto& block = blocks[start / 32];
        Floats x;
#pragma unroll
        for (int i = 0; i < 8; i++) x.at[i] = (signed char)(block.qs[start % 32 / 2 + i / 2] >> 8 * (i % 2));
        return x;
    }

    INLINE void write(int start, Floats x) {
        auto& block = blocks[start / 32];
        x = within_half(x);
        float d = group_peak(x) / 127, inverse = reciprocal(d);
        auto code = [&](int i) { return __float2int_rn(roundf(x.at[i] * inverse)) & 0xFF; };
#pragma unroll
        for (int i = 0; i < 8; i += 2) block.qs[(start % 32 + i) / 2] = code(i) | code(i + 1) << 8;
        if (start % 32 == 0) block.d = to_half(d);
    }
};

template <int WIDTH>
struct RowQ4_0 {
    static constexpr bool QUANTIZED = true;
    struct {
        u16 d, qs[8];  // values 0 to 15 in the low halves of the bytes, 16 to 31 in the high halves
    } blocks[(WIDTH + 31) / 32];

    INLINE float scale(int start) const { return from_half(blocks[start / 32].d); }
    INLINE Floats read(int start) const { return times(codes(start), scale(start)); }

    INLINE Floats codes(int start) const {
        const auto& block = blocks[start / 32];
        Floats x;
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.at[i] = (block.qs[start % 16 / 2 + i / 2] >> (start % 32 / 16 * 4 + 8 * (i % 2)) & 15) - 8;
        return x;
    }

    INLINE void write(int start, Floats x) {
        auto& block = blocks[start / 32];
        x = within_half(x);
        // The first value of the largest magnitude becomes -8. Its sign travels in the lowest bit of its rank.
        float peak = group_peak(x);
        int rank = 0;
#pragma unroll
        for (int i = 7; i >= 0; i--)
            if (fabsf(x.at[i]) == peak) rank = 2 * (32 - start % 32 - i) + (x.at[i] < 0);
        float d = lane_max<1, 4>(rank, quad()) % 2 ? peak / 8 : peak / -8, inverse = reciprocal(d);
        auto code = [&](int i) { return min(__float2int_rz(x.at[i] * inverse + 8.5f), 15) & 15; };
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            int low = code(i) | code(i + 1) << 8, high = __shfl_xor_sync(quad(), low, 2);
            if (start % 32 < 16) block.qs[(start % 32 + i) / 2] = low | high << 4;
        }
        if (start % 32 == 0) block.d = to_half(d);
    }
};

using KeyRow = KEY_ROW<KEY_DIM>;
using ValueRow = VALUE_ROW<VALUE_DIM>;

// The WIDTH values of a row from column `first` on, with zeros beyond them.
template <int WIDTH, class Row>
INLINE Head<WIDTH> read_head(const Row& row, int first = 0) {
    Head<WIDTH> x = {};
#pragma unroll
    for (int p = 0; p < x.PARTS; p++)
        if (first_dim(p) < WIDTH) x.parts[p] = row.read(first + first_dim(p));
    return x;
}

template <int WIDTH, class Row>
INLINE void write_head(Row& row, const Head<WIDTH>& x) {
#pragma unroll
    for (int p = 0; p < x.PARTS; p++)
        if (first_dim(p) < WIDTH) row.write(first_dim(p), x.parts[p]);
}

// Paged flash attention on the tensor cores, for prompts (FlashAttention-2). Counterpart: ggml-cuda's fattn-mma-f16.cuh.
//
// A block owns the queries of a few tokens for HEADS heads that share a KV head, and takes their keys a tile at a time.
// A warp owns 16 queries, and keeps them and their sums in registers. For wide heads, SHARES warps own the same queries,
// and each has a share of the columns. The values arrive while the scores are computed, and the next keys while the
// values are summed. Shared memory limits the speed, as each warp reads every tile.
#include "cache_tiles.cuh"

// Four lanes have a row of a fragment, so they are a team, which holds a head in parts of 32.
static_assert(TEAM == 4, "HEAD_DIM must be 32");

constexpr int RUN = VALUE_ROTATION > PART ? VALUE_ROTATION : PART;  // no share may cut a rotation
constexpr int OWN_KEY_PARTS = (Key::PARTS + SHARES - 1) / SHARES;
constexpr int OWN_VALUES = (VALUE_DIM + SHARES * RUN - 1) / (SHARES * RUN) * RUN;

// Against bank conflicts, keys lie an odd multiple of 64 bytes apart, and values an odd multiple of 16.
constexpr int KEY_STRIDE = PART * (Key::PARTS | 1), VALUE_STRIDE = SHARES * OWN_VALUES + 8;
// Tiles that pass through registers are smaller. So a T4 has room for two blocks, with heads up to 256.
constexpr int TILE_BYTES = ARCH >= 80 && !KeyRow::QUANTIZED && !ValueRow::QUANTIZED ? 38 << 10 : 24 << 10;
constexpr int KEYS_THAT_FIT = TILE_BYTES / (2 * (KEY_STRIDE + VALUE_STRIDE));
constexpr int KEYS = KEYS_THAT_FIT >= 64 ? 64 : KEYS_THAT_FIT >= 32 ? 32 : 16;
static_assert(PAGE_SIZE % KEYS == 0, "a tile lies in one page");

constexpr float LOG2_E = 1.442695041f;  // scores are in powers of 2
constexpr float HEADROOM = 7;  // the largest weight is 2^7 and not 1, so that float16 keeps smaller ones

// A lane has two queries, r = 0 and 1. Of each fragment c[4], c[2r] and c[2r + 1] belong to query r.
using Scores = float[KEYS / 8][4];
using Sums = float[OWN_VALUES / 8][4];

struct Queries {
    // A lane's eight neighbouring values are not where a fragment expects them. But the keys are read in the same
    // order, and a dot product does not mind.
    uint4 high[2][OWN_KEY_PARTS];
    uint4 low[2][OWN_KEY_PARTS];  // only for quantized keys, which keeps their scores as precise as float32
    float scale[2];

    INLINE void set(int r, const Key& query, int share) {
        float peak = 0;
#pragma unroll
        for (int p = 0; p < Key::PARTS; p++) peak = largest_magnitude(query.parts[p], peak);
        HalfRange range(lane_max<1, TEAM>(peak));
        scale[r] = range.scale;
#pragma unroll
        for (int p = 0; p < Key::PARTS; p++) {
            if (p >= OWN_KEY_PARTS && p / OWN_KEY_PARTS != share) continue;  // share 0 is the default
            high[r][p % OWN_KEY_PARTS] = to_halves(query.parts[p], range.inverse);
            low[r][p % OWN_KEY_PARTS] = to_low_halves(query.parts[p], range.inverse);
        }
    }
};

// 16 queries by 8 keys, over a part of 32 columns.
INLINE void add_part(float* c, uint4 upper, uint4 lower, uint4 key) {
    mma_f16(c, {{upper.x, lower.x, upper.y, lower.y}}, {{key.x, key.y}});
    mma_f16(c, {{upper.z, lower.z, upper.w, lower.w}}, {{key.z, key.w}});
}

INLINE void add_scores(Scores& scores, const Queries& q, const u16 (*keys)[KEY_STRIDE], const float* scales, int share) {
#pragma unroll
    for (int p = 0; p < OWN_KEY_PARTS; p++) {
        int part = OWN_KEY_PARTS * share + p;
        if (Key::PARTS % SHARES && part >= Key::PARTS) return;
#pragma unroll
        for (int j = 0; j < KEYS / 8; j++) {
            uint4 key = *(const uint4*)&keys[8 * j + team()][first_dim(part)];
            if constexpr (KeyRow::QUANTIZED) {
                float unscaled[4] = {};
                add_part(unscaled, q.low[0][p], q.low[1][p], key);
                add_part(unscaled, q.high[0][p], q.high[1][p], key);
#pragma unroll
                for (int c = 0; c < 4; c++) scores[j][c] += unscaled[c] * scales[part * KEYS + 8 * j + column_of(c)];
            } else {
                add_part(scores[j], q.high[0][p], q.high[1][p], key);
            }
        }
    }
}

// One step of query r's online softmax: its scores become weights. `total` is only this lane's part of it.
INLINE void weigh(Scores& scores, Sums& sums, Softmax& softmax, int r) {
    float peak = minus_infinity();
#pragma unroll
    for (int j = 0; j < KEYS / 8; j++) peak = fmaxf(peak, fmaxf(scores[j][2 * r], scores[j][2 * r + 1]));
    peak = fmaxf(softmax.peak, lane_max<1, TEAM>(peak) - HEADROOM);
    float rescale = fast_exp2(softmax.peak - peak);
    softmax = {peak, softmax.total * rescale};
#pragma unroll
    for (int c = 2 * r; c < 2 * r + 2; c++) {
#pragma unroll
        for (int n = 0; n < OWN_VALUES / 8; n++) sums[n][c] *= rescale;
#pragma unroll
        for (int j = 0; j < KEYS / 8; j++) {
            scores[j][c] = fast_exp2(scores[j][c] - peak);
            softmax.total += scores[j][c];
        }
    }
}

// Query r's products with the tile at `start` become scores, or minus infinity for keys that it does not see.
INLINE void scale_and_mask(Scores& scores, int r, float scale, float cap, KeyRange range, int start) {
#pragma unroll
    for (int n = 0; n < KEYS / 4; n++) {
        float& score = scores[n / 2][2 * r + n % 2];
        score = CAPPED ? LOG2_E * cap * tanhf(score * (scale / cap)) : score * (LOG2_E * scale);
    }
    if (start >= range.first && start + KEYS <= range.stop) return;
#pragma unroll
    for (int n = 0; n < KEYS / 4; n++) {
        int key = start + 8 * (n / 2) + column_of(n);
        if (key < range.first || key >= range.stop) scores[n / 2][2 * r + n % 2] = minus_infinity();
    }
}

INLINE void add_values(Sums& sums, const Scores& weights, const u16 (*values)[VALUE_STRIDE], int share) {
#pragma unroll
    for (int j = 0; j < KEYS / 8; j += 2) {
        FragmentA a;  // two fragments of C, side by side, have the layout of one of A
#pragma unroll
        for (int i = 0; i < 4; i++)
            a.words[i] = to_half_pair(weights[j + i / 2][2 * (i % 2)], weights[j + i / 2][2 * (i % 2) + 1]);
#pragma unroll
        for (int n = 0; n < OWN_VALUES / 8; n += 2) {
            u32 b[4];
            ldmatrix_x4_trans(b, &values[8 * j + lane() % 16][OWN_VALUES * share + 8 * (n + lane() / 16)]);
            mma_f16(sums[n], a, {{b[0], b[1]}});
            mma_f16(sums[n + 1], a, {{b[2], b[3]}});
        }
    }
}

// Of 32 sums, lane t has pair t of each eight, and needs all of eight t: a 4 x 4 transposition, in two swaps.
INLINE Head<OWN_VALUES> as_head(const Sums& sums, int r) {
    Head<OWN_VALUES> head;
#pragma unroll
    for (int p = 0; p < head.PARTS; p++) {
        float* x = head.parts[p].at;
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = sums[4 * p + i / 2][2 * r + i % 2];
#pragma unroll
        for (int bit = 1; bit < TEAM; bit *= 2)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (i & 2 * bit) continue;
                bool upper = lane() & bit;
                float taken = __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + 2 * bit], bit);
                x[i] = upper ? taken : x[i];
                x[i + 2 * bit] = upper ? x[i + 2 * bit] : taken;
            }
    }
    return head;
}

KERNEL(prompt_attention, Attend, THREADS, 2) {
    alignas(16) __shared__ u16 keys[KEYS][KEY_STRIDE];
    alignas(16) __shared__ u16 values[KEYS][VALUE_STRIDE];
    __shared__ float key_scales[Key::PARTS * KEYS];
    __shared__ float partial_scores[WARPS][KEYS / 2][WARP];  // dropped by the compiler if there is one share

    int head_sets = args.n_heads / HEADS, first_head = block % head_sets * HEADS;
    Tile tile = args.tiles[block / head_sets];
    if (!tile.n_tokens) return;
    KeyRange earliest = args.ranges[tile.first_token], latest = args.ranges[tile.first_token + tile.n_tokens - 1];
    int kv_head = first_head / (args.n_heads / args.n_kv_heads);
    BlockKeys seen = {args.page_table + earliest.base, earliest.first, latest.stop, args.n_kv_heads, kv_head};
    int first_start = seen.first / KEYS * KEYS;

    TileCopies<KeyRow, KEYS, 0, KEY_DIM, PART * Key::PARTS> key_copies;
    // Each column of the values has its own sum, so those beyond VALUE_DIM may hold anything.
#if LATENT
    TileCopies<KeyRow, KEYS, KEY_DIM - VALUE_DIM, VALUE_DIM, (VALUE_DIM + 7) / 8 * 8> value_copies;
    const KeyRow* value_rows = args.keys;
#else
    TileCopies<ValueRow, KEYS, 0, VALUE_DIM, (VALUE_DIM + 7) / 8 * 8> value_copies;
    const ValueRow* value_rows = args.values;
#endif
    key_copies.start(keys, args.keys, seen, first_start, key_scales);
    key_copies.finish(keys);

    // Rows beyond the tile's queries repeat its last.
    int warp = threadIdx.x / WARP, share = warp % SHARES, first_query = warp / SHARES * 16;
    int n_queries = tile.n_tokens * HEADS;
    bool has_work = first_query < n_queries;
    auto query_of = [&](int r) { return min(first_query + row_of(2 * r), n_queries - 1); };
    auto token_of = [&](int r) { return tile.first_token + query_of(r) / HEADS; };
    auto head_of = [&](int r) { return (size_t)token_of(r) * args.n_heads + first_head + query_of(r) % HEADS; };

    Queries q;
    KeyRange ranges[2];
    Softmax softmax[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float* cos_sin = args.cos_sin + token_of(r) * 2 * args.pairs;
        q.set(r, rotated<KEY_ROTATION>(load_key(args.x + head_of(r) * KEY_DIM, cos_sin, args.pairs, args.neox)), share);
        ranges[r] = args.ranges[token_of(r)];
        float sink = args.sinks ? LOG2_E * args.sinks[first_head + query_of(r) % HEADS] : minus_infinity();
        float peak = fmaxf(sink - HEADROOM, NO_SCORE);
        softmax[r] = {peak, fast_exp2(sink - peak) / TEAM};
    }

    Sums sums = {};
#pragma unroll 1
    for (int start = first_start; start < seen.stop; start += KEYS) {
        bool is_last = start + KEYS >= seen.stop;
        wait_for_copies();  // the keys
        __syncthreads();  // they are whole, and nobody reads the last values any more
        value_copies.start(values, value_rows, seen, start);
        Scores scores = {};
        if (has_work) add_scores(scores, q, keys, key_scales, share);
#pragma unroll
        for (int n = 0; SHARES > 1 && n < KEYS / 2; n++) partial_scores[warp][n][lane()] = scores[n / 4][n % 4];
        value_copies.finish(values);

        wait_for_copies();  // the values
        __syncthreads();  // they and the partial scores are whole, and nobody reads the keys any more
        if (!is_last) key_copies.start(keys, args.keys, seen, start + KEYS, key_scales);
        if (has_work) {
#pragma unroll
            for (int n = 0; SHARES > 1 && n < KEYS / 2; n++) {
                scores[n / 4][n % 4] = partial_scores[warp - share][n][lane()];
#pragma unroll
                for (int other = 1; other < SHARES; other++)
                    scores[n / 4][n % 4] += partial_scores[warp - share + other][n][lane()];
            }
#pragma unroll
            for (int r = 0; r < 2; r++) {
                scale_and_mask(scores, r, args.scale * q.scale[r], args.cap, ranges[r], start);
                weigh(scores, sums, softmax[r], r);
            }
            add_values(sums, scores, values, share);
        }
        if (!is_last) key_copies.finish(keys);
    }

#pragma unroll
    for (int r = 0; has_work && r < 2; r++) {
        float total = value_copies.FACTOR * lane_sum<1, TEAM>(softmax[r].total);
        auto result = rotated<VALUE_ROTATION>(times(as_head(sums, r), 1 / total));  // the rotation is its own inverse
#pragma unroll
        for (int p = 0; p < result.PARTS; p++)
            if (first_query + row_of(2 * r) < n_queries)
                emit(args.out, args.rounded, head_of(r), OWN_VALUES * share + first_dim(p), VALUE_DIM, result.parts[p]);
    }
}

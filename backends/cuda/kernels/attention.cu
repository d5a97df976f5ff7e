// Attention over the paged cache, with no matrix of scores. Counterpart: ggml-cuda's fattn-vec.cuh.
//
// A warp owns a few queries that share a KV head (TOKENS tokens x HEADS heads) and a run of their keys. Its teams
// take the keys in turn, and keep a running softmax: the peak score so far, the total weight, and the weighted sum
// of values. When decoding there are too few queries to fill the GPU, so their keys are split between warps, and
// `merge` joins the parts. Memory limits decoding, and float arithmetic limits prompts.
#include "cache.cuh"

constexpr int QUERIES = TOKENS * HEADS;
constexpr int KEYS_AT_ONCE = 2;  // per team, to have more loads in flight
constexpr int FEWEST_KEYS = 16;  // in a split
constexpr float NO_SCORE = -1e38f;  // its weight is zero, but it is finite so that differences are not NaN

INLINE int keys_per_split(int n_keys, int n_splits) { return max(ceil_div(n_keys, n_splits), FEWEST_KEYS); }

struct Tile {
    int first_token;
    int n_tokens;  // at most TOKENS, all of one sequence; 0 for padding
    int pages;  // where that sequence starts in the page table
};

struct KeyRange {
    int first;
    int stop;
};

// A softmax in progress.
struct Weight {
    float peak;
    float total;
};

struct Attend {
    const float* x;  // the queries, [T, H, Dh]
    const float* turns;  // with `pairs` and `neox`: a rope still to be applied to them
    const KeyRow* keys;
    const ValueRow* values;
    const Tile* tiles;
    const KeyRange* ranges;  // [T]
    const int* page_table;
    Floats* sums;  // [T, H, splits, TEAM]
    Weight* weights;  // [T, H, splits]
    int n_tiles;
    int n_heads;
    int n_kv_heads;
    int n_splits;  // 1 unless TOKENS is 1
    int pairs;
    int neox;
    float scale;
};

KERNEL(attend, Attend, WARPS * WARP, 1) {
    int warp = warp_number(block), head_sets = job.n_heads / HEADS;
    int first_head = warp / job.n_tiles % head_sets * HEADS, split = warp / job.n_tiles / head_sets;
    int kv_head = first_head / (job.n_heads / job.n_kv_heads);
    Tile tile = job.tiles[warp % job.n_tiles];
    if (split >= job.n_splits || !tile.n_tokens) return;

    auto token_of = [&](int query) { return tile.first_token + min(query / HEADS, tile.n_tokens - 1); };
    auto head_of = [&](int query) { return (size_t)token_of(query) * job.n_heads + first_head + query % HEADS; };
    KeyRange ranges[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) ranges[t] = job.ranges[token_of(t * HEADS)];
    int share = keys_per_split(ranges[TOKENS - 1].stop - ranges[0].first, job.n_splits);
    int first = ranges[0].first + split * share, stop = min(first + share, ranges[TOKENS - 1].stop);
    if (first >= stop) return;

    Floats q[QUERIES], sums[QUERIES] = {};
    Weight weights[QUERIES];
#pragma unroll
    for (int n = 0; n < QUERIES; n++) {
        const float* turns = job.turns + token_of(n) * 2 * job.pairs;
        Floats query = load_head(job.x + head_of(n) * HEAD_DIM, turns, job.pairs, job.neox);
        q[n] = times(rotated<KEY_ROTATION>(query), job.scale);
        weights[n] = {NO_SCORE, 0};
    }

#pragma unroll 1
    for (int start = first; start < stop; start += KEYS_AT_ONCE * TEAMS) {
        Floats k[KEYS_AT_ONCE] = {}, v[KEYS_AT_ONCE] = {};
        int mine = start + KEYS_AT_ONCE * team();
#pragma unroll
        for (int j = 0; j < KEYS_AT_ONCE; j++) {
            u32 key = min(mine + j, stop - 1);  // slots beyond the last key may hold anything
            size_t slot = job.page_table[tile.pages + key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE;
            if (first_dim() < HEAD_DIM) {
                k[j] = job.keys[slot * job.n_kv_heads + kv_head].read(first_dim());
                v[j] = job.values[slot * job.n_kv_heads + kv_head].read(first_dim());
            }
        }
#pragma unroll
        for (int n = 0; n < QUERIES; n++) {
            KeyRange range = ranges[n / HEADS];
            float scores[KEYS_AT_ONCE], peak = weights[n].peak;
#pragma unroll
            for (int j = 0; j < KEYS_AT_ONCE; j++) {
                float score = team_dot(q[n], k[j]);
                bool visible = mine + j >= range.first && mine + j < min(range.stop, stop);
                scores[j] = visible ? score : minus_infinity();
                peak = fmaxf(peak, scores[j]);
            }
            float fade = __expf(weights[n].peak - peak);
            weights[n] = {peak, weights[n].total * fade};
            sums[n] = times(sums[n], fade);
#pragma unroll
            for (int j = 0; j < KEYS_AT_ONCE; j++) {
                float weight = __expf(scores[j] - peak);
                weights[n].total += weight;
                add_times(sums[n], v[j], weight);
            }
        }
    }

#pragma unroll
    for (int n = 0; n < QUERIES; n++) {  // join the teams
        float peak = lane_max<TEAM>(weights[n].peak), fade = __expf(weights[n].peak - peak);
        Weight weight = {peak, lane_sum<TEAM>(weights[n].total * fade)};
#pragma unroll
        for (int i = 0; i < 8; i++) sums[n].at[i] = lane_sum<TEAM>(sums[n].at[i] * fade);
        size_t part = head_of(n) * job.n_splits + split;
        if (team() == 0 && n / HEADS < tile.n_tokens) {
            job.sums[part * TEAM + lane()] = sums[n];
            if (lane() == 0) job.weights[part] = weight;
        }
    }
}

struct Merge {
    const Floats* sums;
    const Weight* weights;
    const KeyRange* ranges;
    const float* sinks;  // [H], or null
    float* out;
    Rounded* rounded;
    int n_tokens;
    int n_heads;
    int n_splits;
    int width;  // HEAD_DIM
};

// A warp owns one head of one token, and its teams take the splits in turn.
KERNEL(merge, Merge, WARPS * WARP, 1) {
    int head = warp_number(block), token = head / job.n_heads;
    if (token >= job.n_tokens) return;
    int n_keys = job.ranges[token].stop - job.ranges[token].first;
    int used = ceil_div(n_keys, keys_per_split(n_keys, job.n_splits));
    const Weight* weights = job.weights + (size_t)head * job.n_splits;
    const Floats* sums = job.sums + (size_t)head * job.n_splits * TEAM + lane() % TEAM;

    float sink = job.sinks ? job.sinks[head % job.n_heads] : minus_infinity(), peak = fmaxf(sink, NO_SCORE);
    for (int split = lane(); split < used; split += WARP) peak = fmaxf(peak, weights[split].peak);
    peak = lane_max(peak);

    Floats sum = {};
    float total = 0;
#pragma unroll 4
    for (int split = team(); split < used; split += TEAMS) {
        float fade = __expf(weights[split].peak - peak);
        total += weights[split].total * fade;
        add_times(sum, sums[split * TEAM], fade);
    }
    total = lane_sum<TEAM>(total) + __expf(sink - peak);
#pragma unroll
    for (int i = 0; i < 8; i++) sum.at[i] = lane_sum<TEAM>(sum.at[i]);
    sum = rotated<VALUE_ROTATION>(times(sum, 1 / total));  // the rotation is its own inverse
    if (team() == 0) emit(job.out, job.rounded, head, first_dim(), HEAD_DIM, sum);
}

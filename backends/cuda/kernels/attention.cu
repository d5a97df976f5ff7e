// Paged flash attention, with no matrix of scores. Counterpart: ggml-cuda's fattn-vec.cuh.
//
// A warp owns a few queries that share a KV head (TOKENS tokens x HEADS heads) and a run of their keys. Its teams
// (`teams.cuh`) take the keys in turn, each with an online softmax: the largest score so far, the total weight, and
// the weighted sum of values. Decode has too few queries to fill the GPU, so their keys are split between warps
// (split-KV), and the last to finish merges the parts. Memory bandwidth limits decode. Prompts come here
// only where `mma/prompt_attention.cu` cannot run, and arithmetic limits them.
#include "attend.cuh"
#include "handoff.cuh"

constexpr int QUERIES = TOKENS * HEADS;
constexpr int KEYS_AT_ONCE = HEAD_DIM <= PART ? 2 : 1;  // per team: more loads in flight, if registers allow
constexpr int FEWEST_KEYS = 16;  // in a split

INLINE int keys_per_split(int n_keys, int n_splits) { return max(ceil_div(n_keys, n_splits), FEWEST_KEYS); }

INLINE Value sum_over_teams(Value x) {
#pragma unroll
    for (int p = 0; p < Value::PARTS; p++) {
#pragma unroll
        for (int i = 0; i < 8; i++) x.parts[p].at[i] = lane_sum<TEAM>(x.parts[p].at[i]);
    }
    return x;
}

// A warp joins the `used` splits of one head of one token. Its teams take them in turn.
INLINE void merge(const Attend& args, size_t head, int used) {
    const Softmax* weights = args.weights + head * args.n_splits;
    const Value* sums = args.sums + head * args.n_splits * TEAM + lane() % TEAM;

    float sink = args.sinks ? args.sinks[head % args.n_heads] : minus_infinity(), peak = fmaxf(sink, NO_SCORE);
    for (int split = lane(); split < used; split += WARP) peak = fmaxf(peak, weights[split].peak);
    peak = lane_max(peak);

    Value sum = {};
    float total = 0;
#pragma unroll 4
    for (int split = team(); split < used; split += TEAMS) {
        float rescale = __expf(weights[split].peak - peak);
        total += weights[split].total * rescale;
        add_times(sum, sums[split * TEAM], rescale);
    }
    total = lane_sum<TEAM>(total) + __expf(sink - peak);
    sum = rotated<VALUE_ROTATION>(times(sum_over_teams(sum), 1 / total));  // the rotation is its own inverse
#pragma unroll
    for (int p = 0; p < Value::PARTS; p++)
        if (team() == 0) emit(args.out, args.rounded, head, first_dim(p), VALUE_DIM, sum.parts[p]);
}

KERNEL(attend, Attend, WARPS * WARP, 1) {
    int warp = warp_number(block), head_sets = args.n_heads / HEADS;
    int first_head = warp / args.n_tiles % head_sets * HEADS, split = warp / args.n_tiles / head_sets;
    int kv_head = first_head / (args.n_heads / args.n_kv_heads);
    Tile tile = args.tiles[warp % args.n_tiles];
    if (split >= args.n_splits || !tile.n_tokens) return;

    auto token_of = [&](int query) { return tile.first_token + min(query / HEADS, tile.n_tokens - 1); };
    auto head_of = [&](int query) { return (size_t)token_of(query) * args.n_heads + first_head + query % HEADS; };
    KeyRange ranges[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) ranges[t] = args.ranges[token_of(t * HEADS)];
    int per_split = keys_per_split(ranges[TOKENS - 1].stop - ranges[0].first, args.n_splits);
    int first = ranges[0].first + split * per_split, stop = min(first + per_split, ranges[TOKENS - 1].stop);
    if (first >= stop) return;

    Key q[QUERIES];
    Value sums[QUERIES] = {};
    Softmax weights[QUERIES];
#pragma unroll
    for (int n = 0; n < QUERIES; n++) {
        const float* cos_sin = args.cos_sin + token_of(n) * 2 * args.pairs;
        Key query = load_key(args.x + head_of(n) * KEY_DIM, cos_sin, args.pairs, args.neox);
        q[n] = times(rotated<KEY_ROTATION>(query), args.scale);
        weights[n] = {NO_SCORE, 0};
    }

#pragma unroll 1
    for (int start = first; start < stop; start += KEYS_AT_ONCE * TEAMS) {
        Key k[KEYS_AT_ONCE];
        Value v[KEYS_AT_ONCE];
        int mine = start + KEYS_AT_ONCE * team();
#pragma unroll
        for (int j = 0; j < KEYS_AT_ONCE; j++) {
            u32 key = min(mine + j, stop - 1);  // slots beyond the last key may hold anything
            size_t slot = args.page_table[ranges[0].base + int(key / PAGE_SIZE)] * PAGE_SIZE + key % PAGE_SIZE;
            size_t row = slot * args.n_kv_heads + kv_head;
            k[j] = read_head<KEY_DIM>(args.keys[row]);
            v[j] = LATENT ? read_head<VALUE_DIM>(args.keys[row], KEY_DIM - VALUE_DIM)
                          : read_head<VALUE_DIM>(args.values[row]);
        }
#pragma unroll
        for (int n = 0; n < QUERIES; n++) {
            KeyRange range = ranges[n / HEADS];
            float scores[KEYS_AT_ONCE], peak = weights[n].peak;
#pragma unroll
            for (int j = 0; j < KEYS_AT_ONCE; j++) {
                float score = team_dot(q[n], k[j]);
                if (args.cap) score = args.cap * tanhf(score / args.cap);
                bool visible = mine + j >= range.first && mine + j < min(range.stop, stop);
                scores[j] = visible ? score : minus_infinity();
                peak = fmaxf(peak, scores[j]);
            }
            float rescale = __expf(weights[n].peak - peak);
            weights[n] = {peak, weights[n].total * rescale};
            sums[n] = times(sums[n], rescale);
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
        float peak = lane_max<TEAM>(weights[n].peak), rescale = __expf(weights[n].peak - peak);
        Softmax weight = {peak, lane_sum<TEAM>(weights[n].total * rescale)};
        sums[n] = sum_over_teams(times(sums[n], rescale));
        size_t part = head_of(n) * args.n_splits + split;
        if (team() == 0 && n / HEADS < tile.n_tokens) {
            args.sums[part * TEAM + lane()] = sums[n];
            if (lane() == 0) args.weights[part] = weight;
        }
    }

    int used = ceil_div(ranges[TOKENS - 1].stop - ranges[0].first, per_split);
    if (!last_to_arrive(args.counters + warp % (args.n_tiles * head_sets), used)) return;
#pragma unroll 1
    for (int n = 0; n < tile.n_tokens * HEADS; n++) merge(args, head_of(n), used);
}

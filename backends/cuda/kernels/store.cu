// Keys and values on their way into the cache: turned, rotated and rounded.
#include "cache.cuh"

struct Store {
    const float* x;  // the keys, [T, Hkv, Dh]
    const float* turns;  // with `pairs` and `neox`: a rope still to be applied to them
    const float* v;
    const int* slots;  // [T]; -1 for padding
    KeyRow* keys;  // [slot, Hkv]
    ValueRow* values;
    int n_tokens;
    int n_kv_heads;
    int pairs;
    int neox;
};

// A warp owns one head of one token.
KERNEL(store, Store, WARPS * WARP, 1) {
    int head = warp_number(block), token = head / job.n_kv_heads;
    if (token >= job.n_tokens || job.slots[token] < 0) return;
    size_t from = (size_t)head * HEAD_DIM, to = (size_t)job.slots[token] * job.n_kv_heads + head % job.n_kv_heads;
    const float* turns = job.turns + token * 2 * job.pairs;
    Floats k = rotated<KEY_ROTATION>(load_head(job.x + from, turns, job.pairs, job.neox));
    Floats v = rotated<VALUE_ROTATION>(load(job.v + from, first_dim(), HEAD_DIM));
    if (team() == 0 && first_dim() < HEAD_DIM) {
        job.keys[to].write(first_dim(), k);
        job.values[to].write(first_dim(), v);
    }
}

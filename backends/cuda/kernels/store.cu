// Write the KV cache: RoPE if it is fused, the Hadamard rotation, and quantization.
#include "cache.cuh"

struct Store {
    const float* x;  // the keys, [T, Hkv, Dh]
    const float* cos_sin;  // with `pairs` and `neox`: a fused RoPE
    const float* v;  // null for a latent cache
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
    int head = warp_number(block), token = head / args.n_kv_heads;
    if (token >= args.n_tokens || args.slots[token] < 0) return;
    size_t to = (size_t)args.slots[token] * args.n_kv_heads + head % args.n_kv_heads;
    const float* cos_sin = args.cos_sin + token * 2 * args.pairs;
    Key k = rotated<KEY_ROTATION>(load_key(args.x + (size_t)head * KEY_DIM, cos_sin, args.pairs, args.neox));
    if (team() == 0) write_head(args.keys[to], k);
    if (!args.v) return;
    Value v;
#pragma unroll
    for (int p = 0; p < Value::PARTS; p++) v.parts[p] = load(args.v + (size_t)head * VALUE_DIM, first_dim(p), VALUE_DIM);
    v = rotated<VALUE_ROTATION>(v);
    if (team() == 0) write_head(args.values[to], v);
}

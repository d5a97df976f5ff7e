// Write the KV cache: RoPE if it is fused, the Hadamard rotation, and quantization.
#include "cache.cuh"

struct Store {
    const float* x;  // the keys, [T, Hkv, Dh]
    const float* cos_sin;  // with `pairs` and `neox`: a fused RoPE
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
    int head = warp_number(block), token = head / args.n_kv_heads;
    if (token >= args.n_tokens || args.slots[token] < 0) return;
    size_t from = (size_t)head * HEAD_DIM, to = (size_t)args.slots[token] * args.n_kv_heads + head % args.n_kv_heads;
    const float* cos_sin = args.cos_sin + token * 2 * args.pairs;
    Floats k = rotated<KEY_ROTATION>(load_head(args.x + from, cos_sin, args.pairs, args.neox));
    Floats v = rotated<VALUE_ROTATION>(load(args.v + from, first_dim(), HEAD_DIM));
    if (team() == 0 && first_dim() < HEAD_DIM) {
        args.keys[to].write(first_dim(), k);
        args.values[to].write(first_dim(), v);
    }
}

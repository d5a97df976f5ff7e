// What the two attention kernels share.
#include "cache.cuh"

constexpr float NO_SCORE = -1e38f;  // its weight is zero, but it is finite so that differences are not NaN

struct Tile {
    int first_token;
    int n_tokens;  // at most TOKENS, all of one sequence; 0 for padding
};

struct KeyRange {
    int first;
    int stop;
    int base;  // key i is in page_table[base + i / PAGE_SIZE]
};

// The state of an online softmax.
struct Softmax {
    float peak;
    float total;
};

struct Attend {
    const float* x;  // the queries, [T, H, Dh]
    const float* cos_sin;  // with `pairs` and `neox`: a fused RoPE
    const KeyRow* keys;
    const ValueRow* values;  // unused if LATENT
    const Tile* tiles;
    const KeyRange* ranges;  // [T]
    const int* page_table;
    const float* sinks;  // [H], or null
    // The next three, `n_tiles` and `n_splits` serve only `attention.cu`.
    Value* sums;  // [T, H, splits, TEAM]
    Softmax* weights;  // [T, H, splits]
    u32* counters;  // for `last_to_arrive`, one for each tile and set of heads; unused with one split
    float* out;
    Rounded* rounded;
    int width;  // VALUE_DIM
    int n_tiles;
    int n_heads;
    int n_kv_heads;
    int n_splits;  // 1 unless TOKENS is 1
    int pairs;
    int neox;
    float scale;
    float cap;  // softcapping of the scores, unless 0
};

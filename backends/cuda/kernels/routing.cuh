// How products find their experts. A choice is one of a token's top_k experts, numbered token by token.
#include "common.cuh"

// `group_by_expert` describes each tile of a product by its expert and then TILE_TOKENS choices, or -1.
constexpr int TILE_WORDS = 1 + TILE_TOKENS;

// Clamped, so that no routing can send a kernel outside the weights.
INLINE int chosen_expert(const float* routing, int choice, int top_k, int n_experts) {
    return min(max(__float2int_rn(routing[choice / top_k * 2 * top_k + choice % top_k]), 0), n_experts - 1);
}

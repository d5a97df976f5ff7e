// A team is the lanes that hold one head of HEAD_DIM values, eight each. A warp has one or more teams.
// A head wider than a warp comes in parts: see `cache.cuh`.
#include "values.cuh"

constexpr int TEAM = HEAD_DIM <= 32 ? 4 : HEAD_DIM <= 64 ? 8 : HEAD_DIM <= 128 ? 16 : 32;
constexpr int TEAMS = WARP / TEAM;
constexpr int WARPS = 4;  // in a block

INLINE int team() { return lane() / TEAM; }

// The first of this lane's dimensions. A lane beyond the head holds zeros.
INLINE int first_dim() { return 8 * (lane() % TEAM); }

INLINE int warp_number(int block) { return WARPS * block + threadIdx.x / WARP; }

INLINE float team_dot(const Floats& a, const Floats& b) { return lane_sum<1, TEAM>(dot(a, b)); }

INLINE Floats times(Floats x, float factor) {
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] *= factor;
    return x;
}

INLINE void add_times(Floats& sum, const Floats& x, float factor) {
#pragma unroll
    for (int i = 0; i < 8; i++) sum.at[i] += factor * x.at[i];
}

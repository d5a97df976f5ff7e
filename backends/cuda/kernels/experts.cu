// Routing, done on the device so that a step with experts never waits for the host.
#include "routing.cuh"
#include "values.cuh"

struct Route {
    const float* scores;  // [T, E]
    float* out;  // [T, 2, top_k]
    int n_experts;
    int top_k;
};

// Whether expert a goes before expert b. NaN goes last, so that every expert has a rank of its own.
INLINE bool before(float score_a, int a, float score_b, int b) {
    bool a_is_nan = score_a != score_a, b_is_nan = score_b != score_b;
    if (a_is_nan != b_is_nan) return b_is_nan;
    return score_a > score_b || (!(score_a < score_b) && a < b);
}

// A block owns a token, and a thread finds an expert's rank by counting the better ones.
KERNEL(route, Route, 256) {
    const float* scores = job.scores + (size_t)block * job.n_experts;
    float *experts = job.out + block * 2 * job.top_k, *weights = experts + job.top_k;
    bool saw_nan = false;
    for (int expert = threadIdx.x; expert < job.n_experts; expert += blockDim.x) {
        float score = scores[expert];
        int rank = 0;
        for (int other = 0; other < job.n_experts; other++) {
            rank += before(scores[other], other, score, expert);
            saw_nan |= scores[other] != scores[other];
        }
        if (rank < job.top_k) experts[rank] = expert, weights[rank] = score;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        float peak = saw_nan ? __uint_as_float(0x7FC00000) : weights[0], total = 0;
        for (int i = 0; i < job.top_k; i++) total += expf(weights[i] - peak);
        for (int i = 0; i < job.top_k; i++) weights[i] = expf(weights[i] - peak) / total;
    }
}

struct Grouping {
    const float* routing;
    int* tiles;  // [n_tiles, TILE_WORDS]
    int n_tiles;
    int n_choices;
    int n_experts;
    int top_k;
};

// A counting sort in one block. The order within an expert varies from run to run, but no result depends on it.
KERNEL(group_by_expert, Grouping, 1024) {
    __shared__ int next[MAX_EXPERTS];  // first how often each is chosen, then where its next choice goes
    for (int i = threadIdx.x; i < job.n_experts; i += blockDim.x) next[i] = 0;
    for (int i = threadIdx.x; i < job.n_tiles * TILE_WORDS; i += blockDim.x) job.tiles[i] = -1;
    __syncthreads();
    for (int choice = threadIdx.x; choice < job.n_choices; choice += blockDim.x)
        atomicAdd(&next[chosen_expert(job.routing, choice, job.top_k, job.n_experts)], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int expert = 0, tile = 0; expert < job.n_experts; expert++) {
            int stop = tile + ceil_div(next[expert], TILE_TOKENS);
            next[expert] = tile * TILE_TOKENS;
            for (; tile < stop; tile++) job.tiles[tile * TILE_WORDS] = expert;
        }
    }
    __syncthreads();
    for (int choice = threadIdx.x; choice < job.n_choices; choice += blockDim.x) {
        int place = atomicAdd(&next[chosen_expert(job.routing, choice, job.top_k, job.n_experts)], 1);
        job.tiles[place / TILE_TOKENS * TILE_WORDS + 1 + place % TILE_TOKENS] = choice;
    }
}

struct Mix {
    const float* y;  // [T, top_k, width]
    const float* routing;
    const float* residual;  // added to the result, or null
    float* out;
    int size;
    int width;
    int top_k;
};

KERNEL(mix, Mix, 256) {
    int i = block * blockDim.x + threadIdx.x, token = i / job.width;
    if (i >= job.size) return;
    const float* weights = job.routing + (2 * token + 1) * job.top_k;
    const float* y = job.y + (size_t)token * job.top_k * job.width + i % job.width;
    float sum = 0;
    for (int choice = 0; choice < job.top_k; choice++) sum += weights[choice] * y[choice * job.width];
    job.out[i] = job.residual ? sum + job.residual[i] : sum;
}

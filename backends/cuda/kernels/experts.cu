// The MoE router, done on the device so that a step with experts never waits for the host.
#include "functions.cuh"
#include "routing.cuh"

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
    const float* scores = args.scores + (size_t)block * args.n_experts;
    float *experts = args.out + block * 2 * args.top_k, *weights = experts + args.top_k;
    bool saw_nan = false;
    for (int expert = threadIdx.x; expert < args.n_experts; expert += blockDim.x) {
        float score = scores[expert];
        int rank = 0;
        for (int other = 0; other < args.n_experts; other++) {
            rank += before(scores[other], other, score, expert);
            saw_nan |= scores[other] != scores[other];
        }
        if (rank < args.top_k) experts[rank] = expert, weights[rank] = score;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        float peak = saw_nan ? __uint_as_float(0x7FC00000) : weights[0], total = 0;
        for (int i = 0; i < args.top_k; i++) total += expf(weights[i] - peak);
        for (int i = 0; i < args.top_k; i++) weights[i] = expf(weights[i] - peak) / total;
    }
}

struct RouteBy {
    const float* scores;  // [T, E]
    const float* bias;  // [E], or null
    float* out;  // [T, 2, top_k]
    int n_experts;
    int top_k;
    int sigmoid;
    int normalize;
    int n_groups;
    int n_groups_used;
    float scale;
    float min_sum;
};

INLINE int rank_among(const float* priorities, int count, int mine) {
    int rank = 0;
    for (int other = 0; other < count; other++) rank += before(priorities[other], other, priorities[mine], mine);
    return rank;
}

// A block owns a token. Every thread takes the softmax's sums for itself, which saves two barriers.
KERNEL(route_by, RouteBy, 256) {
    __shared__ float priorities[MAX_EXPERTS], groups[MAX_EXPERTS / 2];
    const float* scores = args.scores + (size_t)block * args.n_experts;
    float *experts = args.out + block * 2 * args.top_k, *weights = experts + args.top_k;
    float peak = minus_infinity(), sum = 0, factor = args.scale;
    for (int i = 0; i < args.n_experts; i++) {
        peak = fmaxf(peak, scores[i]);
        if (scores[i] != scores[i]) factor = scores[i];  // chosen or not, NaN must reach the logits
    }
    for (int i = 0; i < args.n_experts && !args.sigmoid; i++) sum += expf(scores[i] - peak);
    auto probability = [&](int i) { return args.sigmoid ? sigmoid(scores[i]) : expf(scores[i] - peak) / sum; };

    for (int i = threadIdx.x; i < args.n_experts; i += blockDim.x)
        priorities[i] = args.bias ? probability(i) + args.bias[i] : args.n_groups > 1 ? probability(i) : scores[i];
    __syncthreads();
    if (args.n_groups > 1) {
        int size = args.n_experts / args.n_groups;
        for (int group = threadIdx.x; group < args.n_groups; group += blockDim.x) {
            float best = minus_infinity(), second = best;
            for (int i = group * size; i < (group + 1) * size; i++) {
                second = priorities[i] > best ? best : fmaxf(second, priorities[i]);
                best = fmaxf(best, priorities[i]);
            }
            groups[group] = best + second;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < args.n_experts; i += blockDim.x)
            if (rank_among(groups, args.n_groups, i / size) >= args.n_groups_used) priorities[i] = minus_infinity();
        __syncthreads();
    }

    for (int i = threadIdx.x; i < args.n_experts; i += blockDim.x) {
        int rank = rank_among(priorities, args.n_experts, i);
        if (rank < args.top_k) experts[rank] = i, weights[rank] = probability(i);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        float total = 0;
        for (int i = 0; i < args.top_k; i++) total += weights[i];
        if (args.normalize) factor /= fmaxf(total, args.min_sum);
        for (int i = 0; i < args.top_k; i++) weights[i] *= factor;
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
    for (int i = threadIdx.x; i < args.n_experts; i += blockDim.x) next[i] = 0;
    for (int i = threadIdx.x; i < args.n_tiles * TILE_WORDS; i += blockDim.x) args.tiles[i] = -1;
    __syncthreads();
    for (int choice = threadIdx.x; choice < args.n_choices; choice += blockDim.x)
        atomicAdd(&next[chosen_expert(args.routing, choice, args.top_k, args.n_experts)], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int expert = 0, tile = 0; expert < args.n_experts; expert++) {
            int stop = tile + ceil_div(next[expert], TILE_TOKENS);
            next[expert] = tile * TILE_TOKENS;
            for (; tile < stop; tile++) args.tiles[tile * TILE_WORDS] = expert;
        }
    }
    __syncthreads();
    for (int choice = threadIdx.x; choice < args.n_choices; choice += blockDim.x) {
        int place = atomicAdd(&next[chosen_expert(args.routing, choice, args.top_k, args.n_experts)], 1);
        args.tiles[place / TILE_TOKENS * TILE_WORDS + 1 + place % TILE_TOKENS] = choice;
    }
}

struct ExpertScaling {
    const float* y;  // [T, top_k, width]
    const float* routing;
    const float* scales;  // [E]
    float* out;
    int size;
    int width;
    int top_k;
    int n_experts;
};

KERNEL(scale_experts, ExpertScaling, 256) {
    int i = block * blockDim.x + threadIdx.x;
    if (i >= args.size) return;
    args.out[i] = args.y[i] * args.scales[chosen_expert(args.routing, i / args.width, args.top_k, args.n_experts)];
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
    int i = block * blockDim.x + threadIdx.x, token = i / args.width;
    if (i >= args.size) return;
    const float* weights = args.routing + (2 * token + 1) * args.top_k;
    const float* y = args.y + (size_t)token * args.top_k * args.width + i % args.width;
    float sum = 0;
    for (int choice = 0; choice < args.top_k; choice++) sum += weights[choice] * y[choice * args.width];
    args.out[i] = args.residual ? sum + args.residual[i] : sum;
}

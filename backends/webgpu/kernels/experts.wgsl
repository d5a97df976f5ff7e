// The MoE router and what surrounds the experts' products, so that a step never waits for the host.
struct Args {
    first_workgroup: u32,
    size: u32,  // of `out`
    width: u32,
    n_experts: u32,
    top_k: u32,
    n_choices: u32,
    has_per_expert: u32,
    // The rest is `backends.router.Router`.
    sigmoid: u32,
    normalize: u32,
    scale: f32,
    n_groups: u32,
    n_groups_used: u32,
    min_weight_sum: f32,
}

@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage> routing: array<f32>;
@group(0) @binding(3) var<storage> per_expert: array<f32>;  // the router's bias, or the experts' scales
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

const GROUPS = MAX_EXPERTS;  // where the groups' priorities start
var<workgroup> priorities: array<f32, GROUPS + MAX_EXPERTS / 2>;  // never NaN, so that all have ranks of their own
var<workgroup> weights: array<f32, MAX_EXPERTS>;

// How many of `count` priorities go before this one. The lower number wins a tie.
fn rank_of(mine: u32, first: u32, count: u32) -> u32 {
    var rank = 0u;
    for (var other = first; other < first + count; other++) {
        let tie = priorities[other] == priorities[mine];
        rank += u32(priorities[other] > priorities[mine] || (tie && other < mine));
    }
    return rank;
}

// Group-limited routing: a group counts for as much as its two best experts together.
fn keep_best_groups(thread: u32) {
    let size = args.n_experts / args.n_groups;
    for (var group = thread; group < args.n_groups; group += THREADS) {
        var best = vec2f(LOWEST);
        for (var i = group * size; i < (group + 1) * size; i++) {
            best = vec2f(max(best.x, priorities[i]), max(best.y, min(best.x, priorities[i])));
        }
        priorities[GROUPS + group] = best.x + best.y;
    }
    workgroupBarrier();
    for (var i = thread; i < args.n_experts; i += THREADS) {
        if rank_of(GROUPS + i / size, GROUPS, args.n_groups) >= args.n_groups_used { priorities[i] = LOWEST; }
    }
    workgroupBarrier();
}

// `softmax` has the largest score and the sum of the exponentials.
fn probability(score: f32, softmax: vec2f) -> f32 {
    return select(exp(score - softmax.x) / softmax.y, sigmoid(score), args.sigmoid != 0);
}

// A workgroup owns a token. Every thread takes the softmax's sums for itself, which saves two reductions.
@compute @workgroup_size(THREADS)
fn route(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let scores = workgroup_number(id) * args.n_experts;
    let experts = workgroup_number(id) * 2 * args.top_k;
    var softmax = vec2f(LOWEST, 0);
    var factor = args.scale;
    for (var i = scores; i < scores + args.n_experts; i++) {
        softmax.x = max(softmax.x, x[i]);
        if is_nan(x[i]) { factor = x[i]; }  // chosen or not, NaN must reach the logits
    }
    for (var i = scores; i < scores + args.n_experts; i++) { softmax.y += exp(x[i] - softmax.x); }

    for (var i = thread; i < args.n_experts; i += THREADS) {
        var priority = x[scores + i];
        if args.has_per_expert != 0 || args.n_groups > 1 { priority = probability(priority, softmax); }
        if args.has_per_expert != 0 { priority += per_expert[i]; }
        priorities[i] = select(priority, LOWEST, is_nan(priority));
    }
    workgroupBarrier();
    if args.n_groups > 1 { keep_best_groups(thread); }

    for (var i = thread; i < args.n_experts; i += THREADS) {
        let rank = rank_of(i, 0, args.n_experts);
        weights[rank] = probability(x[scores + i], softmax);
        if rank < args.top_k { out[experts + rank] = f32(i); }
    }
    workgroupBarrier();
    var total = 0.0;
    for (var rank = 0u; rank < args.top_k; rank++) { total += weights[rank]; }
    if args.normalize != 0 { factor /= max(total, args.min_weight_sum); }
    for (var rank = thread; rank < args.top_k; rank += THREADS) { out[experts + args.top_k + rank] = weights[rank] * factor; }
}

var<workgroup> next: array<atomic<u32>, MAX_EXPERTS>;  // how often each is chosen, then where its next choice goes

// A counting sort by one workgroup. Each tile in `out` is an expert and then its choices, padded with -1.
@compute @workgroup_size(THREADS)
fn group_by_expert(@builtin(local_invocation_index) thread: u32) {
    for (var i = thread; i < args.n_experts; i += THREADS) { atomicStore(&next[i], 0u); }
    for (var i = thread; i < args.size; i += THREADS) { out[i] = -1; }
    workgroupBarrier();
    for (var choice = thread; choice < args.n_choices; choice += THREADS) { atomicAdd(&next[chosen_expert(choice)], 1u); }
    workgroupBarrier();
    if thread == 0 {
        var place = 0u;
        for (var expert = 0u; expert < args.n_experts; expert++) {
            place += TILE * ceil_div(atomicExchange(&next[expert], place), TILE);
        }
    }
    workgroupBarrier();
    storageBarrier();
    for (var choice = thread; choice < args.n_choices; choice += THREADS) {
        let place = atomicAdd(&next[chosen_expert(choice)], 1u);
        let tile = place / TILE * (1 + TILE);
        out[tile + 1 + place % TILE] = f32(choice);
        if place % TILE == 0 { out[tile] = f32(chosen_expert(choice)); }
    }
}

@compute @workgroup_size(THREADS)
fn scale_experts(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i < args.size { out[i] = x[i] * per_expert[chosen_expert(i / args.width)]; }
}

@compute @workgroup_size(THREADS)
fn mix_experts(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i >= args.size { return; }
    let first = i / args.width * args.top_k;
    var sum = 0.0;
    for (var choice = first; choice < first + args.top_k; choice++) {
        sum += routing[routing_index(choice) + args.top_k] * x[choice * args.width + i % args.width];
    }
    out[i] = sum;
}

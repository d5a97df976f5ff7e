// The ops that treat each token alone. Unless a comment says otherwise, a thread owns one value of `out`.
struct Args {
    first_workgroup: u32,
    size: u32,  // of `out`
    width: u32,  // of its last axis
    width_in: u32,  // of the last axis of x, where that differs
    first_column: u32,
    repeats: u32,  // how many rows of `out` share a row of x
    function: u32,
    factor: f32,
    low: f32,
    high: f32,
    eps: f32,
    pairs: u32,
    neox: u32,
    n_heads: u32,
    block_size: u32,
    has_weight: u32,
    has_bias: u32,
    has_indices: u32,
}

@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage> y: array<f32>;
@group(0) @binding(3) var<storage> weight: array<f32>;
@group(0) @binding(4) var<storage> bias: array<f32>;
@group(0) @binding(5) var<storage> cos_sin: array<f32>;
@group(0) @binding(6) var<storage> indices: array<u32>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn pointwise(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i < args.size { out[i] = apply(args.function, x[i], y[i]); }
}

@compute @workgroup_size(THREADS)
fn scale(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i < args.size { out[i] = x[i] * args.factor; }
}

@compute @workgroup_size(THREADS)
fn clip_values(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i < args.size { out[i] = clip(x[i], args.low, args.high); }
}

// y has one factor for each row.
@compute @workgroup_size(THREADS)
fn scale_rows(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    let row = i / args.width;
    if i < args.size { out[i] = x[row / args.repeats * args.width + i % args.width] * y[row]; }
}

fn weighted(value: f32, column: u32) -> f32 {
    var result = value;
    if args.has_weight != 0 { result *= weight[column]; }
    if args.has_bias != 0 { result += bias[column]; }
    return result;
}

@compute @workgroup_size(THREADS)
fn affine(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i < args.size { out[i] = weighted(x[i], i % args.width); }
}

@compute @workgroup_size(THREADS)
fn rope(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    let head = i / args.width;
    if i < args.size { out[i] = with_rope(head * args.width, i % args.width, head / args.n_heads); }
}

// Some columns of x, or the rows that `indices` lists. Columns that x lacks are zero.
@compute @workgroup_size(THREADS)
fn gather(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i >= args.size { return; }
    var row = i / args.width;
    if args.has_indices != 0 { row = indices[row]; }
    let column = args.first_column + i % args.width;
    if column < args.width_in { out[i] = x[row * args.width_in + column]; } else { out[i] = 0; }
}

@compute @workgroup_size(THREADS)
fn concat(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i >= args.size { return; }
    let row = i / args.width;
    let column = i % args.width;
    if column < args.width_in {
        out[i] = x[row / args.repeats * args.width_in + column];
    } else {
        out[i] = y[row * (args.width - args.width_in) + column - args.width_in];
    }
}

var<workgroup> parts: array<f32, THREADS>;

// The sum of a value from each thread, by a tree reduction.
fn workgroup_sum(thread: u32, value: f32) -> f32 {
    parts[thread] = value;
    for (var stride = THREADS / 2; stride > 0; stride /= 2) {
        workgroupBarrier();
        if thread < stride { parts[thread] += parts[thread + stride]; }
    }
    return workgroupUniformLoad(&parts[0]);
}

// RMSNorm, or LayerNorm if there is a bias. A workgroup owns a row.
@compute @workgroup_size(THREADS)
fn normalize_rows(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = workgroup_number(id) * args.width;
    var mean = 0.0;
    if args.has_bias != 0 {
        for (var i = thread; i < args.width; i += THREADS) { mean += x[start + i]; }
        mean = workgroup_sum(thread, mean) / f32(args.width);
    }
    var squares = 0.0;
    for (var i = thread; i < args.width; i += THREADS) {
        let deviation = x[start + i] - mean;
        squares += deviation * deviation;
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(args.width) + args.eps);
    for (var i = thread; i < args.width; i += THREADS) { out[start + i] = weighted((x[start + i] - mean) * factor, i); }
}

// A workgroup owns a block, and transforms it in `out`, as it may not fit in workgroup memory.
// `indices` is the permutation, and `weight` the signs.
@compute @workgroup_size(THREADS)
fn hadamard(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = workgroup_number(id) * args.block_size;
    let row_start = start - start % args.width;
    for (var i = start + thread; i < start + args.block_size; i += THREADS) {
        out[i] = x[row_start + indices[i - row_start]] * weight[i - row_start] * args.factor;
    }
    for (var distance = 1u; distance < args.block_size; distance *= 2) {
        storageBarrier();
        for (var pair = thread; pair < args.block_size / 2; pair += THREADS) {
            let i = start + 2 * pair - pair % distance;
            let a = out[i];
            let b = out[i + distance];
            out[i] = a + b;
            out[i + distance] = a - b;
        }
    }
}

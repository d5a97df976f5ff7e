// What `matvec` and `matmul` share: all but their loops.
//
// Both multiply each input by two sides. These are two runs of one matrix's rows, or the same rows of a pair of
// matrices, such as gate and up. The host defines `first_side` and `second_side`, which call the format's routine.
struct Args {
    first_workgroup: u32,
    n_rows: u32,  // of `out`: tokens, or choices of experts
    n_out: u32,
    n_in: u32,  // a multiple of 32
    first_output: u32,  // of the shard of the matrix that is bound
    n_outputs: u32,
    paired: u32,
    function: u32,  // of the GLU that joins a pair's products, or 0 if they stay apart
    has_norm: u32,
    eps: f32,
    has_bias_or_residual: u32,
    is_residual: u32,
    has_routing: u32,
    n_experts: u32,
    top_k: u32,
    rows_per_input: u32,  // k, if a token's experts share their input
}

// Eight are all that WebGPU promises, so a bias and a residual share one.
@group(0) @binding(1) var<storage> weights: array<vec4u>;
@group(0) @binding(2) var<storage> second_weights: array<vec4u>;
@group(0) @binding(3) var<storage> x: array<mat4x4f>;
@group(0) @binding(4) var<storage> norm: array<mat4x4f>;
@group(0) @binding(5) var<storage> bias_or_residual: array<f32>;
@group(0) @binding(6) var<storage> routing: array<f32>;  // for `matmul`, the tiles of `group_by_expert`
@group(0) @binding(7) var<storage, read_write> out: array<f32>;
@group(0) @binding(8) var<storage, read_write> second_out: array<f32>;

// The workgroup's number counts through the outputs first, and then through the batch.
struct Work {
    outputs: vec2u,  // where each side starts, in the shard
    batch_part: u32,
}

fn work_of(id: vec3u, side: u32) -> Work {
    let step = select(2 * side, side, args.paired != 0);
    let n_steps = ceil_div(args.n_outputs, step);
    let first = workgroup_number(id) % n_steps * step;
    return Work(vec2u(first, first + step - side), workgroup_number(id) / n_steps);
}

// Each expert starts a new panel. Outputs beyond the last one repeat it, and are not written.
fn weight_row(expert: u32, output: u32) -> u32 {
    return expert * ceil_div(args.n_outputs, PANEL) * PANEL + min(output, args.n_outputs - 1);
}

fn dot16(a: mat4x4f, b: mat4x4f) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]) + dot(a[2], b[2]) + dot(a[3], b[3]); }

// The i-th 16 inputs of a row. A fused RMSNorm applies its weights here, and divides the products in `finish`.
fn inputs(row: u32, i: u32, squares: ptr<function, f32>) -> mat4x4f {
    let values = x[row / args.rows_per_input * (args.n_in / 16) + i];
    if args.has_norm == 0 { return values; }
    *squares += dot16(values, values);
    let gains = norm[i];
    return mat4x4f(values[0] * gains[0], values[1] * gains[1], values[2] * gains[2], values[3] * gains[3]);
}

// Write the products of both sides.
fn finish(row: u32, expert: u32, outputs: vec2u, sums: vec2f, squares: f32) {
    var products = sums;
    if args.has_norm != 0 { products *= inverseSqrt(squares / f32(args.n_in) + args.eps); }
    if args.function != 0 { products.x = apply(args.function, products.x, products.y); }
    write_product(row, expert, outputs.x, products.x);
    if args.paired == 0 {
        write_product(row, expert, outputs.y, products.y);
    } else if args.function == 0 && outputs.y < args.n_outputs {
        second_out[row * args.n_out + args.first_output + outputs.y] = products.y;
    }
}

fn write_product(row: u32, expert: u32, output: u32, product: f32) {
    if output >= args.n_outputs { return; }
    let column = args.first_output + output;
    var value = product;
    if args.has_bias_or_residual != 0 {
        value += bias_or_residual[select(expert, row, args.is_residual != 0) * args.n_out + column];
    }
    out[row * args.n_out + column] = value;
}

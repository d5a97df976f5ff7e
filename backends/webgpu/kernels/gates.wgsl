// For each token and head, the numbers that steer `scan`. It has no bindings to spare for them.
struct Args { first_workgroup: u32, size: u32, n_heads: u32, has_beta: u32 }

@group(0) @binding(1) var<storage> time_steps: array<f32>;  // the delta rule's alpha, or Mamba-2's dt
@group(0) @binding(2) var<storage> rates: array<f32>;
@group(0) @binding(3) var<storage> beta: array<f32>;  // only for the delta rule
@group(0) @binding(4) var<storage> skip: array<f32>;  // only for Mamba-2
@group(0) @binding(5) var<storage, read_write> out: array<vec4f>;  // decay, step, skip

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1 - small * (0.5 - small / 3));  // `log` is coarse near 1
    return clip(x, 0, 3e38) + select(log(1 + small), series, small < 0.03);
}

@compute @workgroup_size(THREADS)
fn gates(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i >= args.size { return; }
    let time_step = softplus(time_steps[i]);
    let decay = exp(rates[i % args.n_heads] * time_step);
    if args.has_beta != 0 {
        out[i] = vec4f(decay, sigmoid(beta[i]), 0, 0);
    } else {
        out[i] = vec4f(decay, time_step, skip[i % args.n_heads], 0);
    }
}

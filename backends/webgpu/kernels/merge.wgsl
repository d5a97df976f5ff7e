// Join the parts of split attention: a softmax over the logarithms of their weights. A thread owns one value of `out`.
struct Args { first_workgroup: u32, size: u32, width: u32, n_parts: u32 }

@group(0) @binding(1) var<storage> parts: array<f32>;  // [T, H, n_parts, width + 1]
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn merge(@builtin(global_invocation_id) id: vec3u) {
    let i = thread_number(id);
    if i >= args.size { return; }
    let stride = args.width + 1;
    let first = i / args.width * args.n_parts * stride;
    let stop = first + args.n_parts * stride;
    var peak = LOWEST;
    for (var part = first; part < stop; part += stride) { peak = max(peak, parts[part + args.width]); }
    var sum = 0.0;
    var total = 0.0;
    for (var part = first; part < stop; part += stride) {
        let weight = exp(parts[part + args.width] - peak);
        sum += weight * parts[part + i % args.width];
        total += weight;
    }
    out[i] = sum / total;
}

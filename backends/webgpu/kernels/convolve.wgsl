// The causal convolution. A thread owns a channel of a span, and keeps its last inputs in registers.
struct Args { first_workgroup: u32, channels: u32, n_spans: u32 }
struct Span { first: u32, stop: u32, slot: i32 }  // see `StateSlots`

@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(2) var<storage> taps: array<f32>;  // [TAPS, channels]
@group(0) @binding(3) var<storage> spans: array<Span>;
@group(0) @binding(4) var<storage> state_out: array<i32>;
@group(0) @binding(5) var<storage, read_write> history: array<f32>;  // [slot, TAPS - 1, channels]
@group(0) @binding(6) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn convolve(@builtin(global_invocation_id) id: vec3u) {
    let channel = thread_number(id) % args.channels;
    if thread_number(id) / args.channels >= args.n_spans { return; }
    let span = spans[thread_number(id) / args.channels];
    if span.first == span.stop { return; }
    var window: array<f32, TAPS>;
    for (var k = 1u; k < TAPS && span.slot >= 0; k++) {
        window[k] = history[(u32(span.slot) * (TAPS - 1) + k - 1) * args.channels + channel];
    }
    for (var token = span.first; token < span.stop; token++) {
        for (var k = 1u; k < TAPS; k++) { window[k - 1] = window[k]; }
        window[TAPS - 1] = x[token * args.channels + channel];
        var sum = 0.0;
        for (var k = 0u; k < TAPS; k++) { sum += taps[k * args.channels + channel] * window[k]; }
        out[token * args.channels + channel] = sum;
        for (var k = 1u; k < TAPS && state_out[token] >= 0; k++) {
            history[(u32(state_out[token]) * (TAPS - 1) + k - 1) * args.channels + channel] = window[k];
        }
    }
}

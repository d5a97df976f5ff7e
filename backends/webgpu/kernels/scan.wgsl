// Gated DeltaNet if DELTA is set, and else Mamba-2, with B as its key, C as its query and x as its value.
//
// A workgroup owns COLUMNS columns of a head's state, and keeps them in registers through a span. SLICES threads
// divide each column.
struct Args {
    first_workgroup: u32,
    n_spans: u32,
    spans_at_once: u32,  // in a batch with more, each workgroup takes several
    n_heads: u32,
    n_key_heads: u32,
    first_head: u32,  // of the shard of the state that is bound
    n_shard_heads: u32,
    width: u32,  // of a value
    eps: f32,
}

struct Span { first: u32, stop: u32, slot: i32 }  // see `StateSlots`

@group(0) @binding(1) var<storage> q: array<f32>;
@group(0) @binding(2) var<storage> k: array<f32>;
@group(0) @binding(3) var<storage> v: array<f32>;
@group(0) @binding(4) var<storage> gates: array<vec4f>;  // decay, step, skip
@group(0) @binding(5) var<storage> spans: array<Span>;
@group(0) @binding(6) var<storage> state_out: array<i32>;
@group(0) @binding(7) var<storage, read_write> memory: array<f32>;  // [slot, head, KEY_DIM, width]
@group(0) @binding(8) var<storage, read_write> out: array<f32>;

const SLICES = 8u;
const ROWS = (KEY_DIM + SLICES - 1) / SLICES;

var<workgroup> parts: array<array<array<vec3f, COLUMNS>, SLICES>, 2>;

// The sum over a column's threads. Calls take turns at the two halves of `parts`, so one barrier is enough.
fn column_sum(turn: u32, thread: u32, value: vec3f) -> vec3f {
    parts[turn][thread / COLUMNS][thread % COLUMNS] = value;
    workgroupBarrier();
    var sum = vec3f();
    for (var slice = 0u; slice < SLICES; slice++) { sum += parts[turn][slice][thread % COLUMNS]; }
    return sum;
}

fn state_index(slot: i32, head: u32, row: u32, column: u32) -> u32 {
    return ((u32(slot) * args.n_shard_heads + head - args.first_head) * KEY_DIM + row) * args.width + column;
}

fn scan_span(span: Span, head: u32, own_column: u32, thread: u32) {
    let column = min(own_column, args.width - 1);  // threads beyond the last column repeat it, and write nothing
    let first_row = thread / COLUMNS * ROWS;
    let key_head = select(head / (args.n_heads / args.n_key_heads), head % args.n_key_heads, DELTA);
    var S: array<f32, ROWS>;
    for (var r = 0u; r < ROWS; r++) {
        if span.slot >= 0 && first_row + r < KEY_DIM { S[r] = memory[state_index(span.slot, head, first_row + r, column)]; }
    }
    var token = span.first;
    for (; token < span.stop; token++) {
        let gate = gates[token * args.n_heads + head];
        let at = (token * args.n_heads + head) * args.width + column;
        let start = (token * args.n_key_heads + key_head) * KEY_DIM + first_row;
        var key_query: array<vec2f, ROWS>;
        var dots = vec3f();  // k.k, q.q and k.S
        for (var r = 0u; r < ROWS; r++) {
            key_query[r] = vec2f();
            if first_row + r < KEY_DIM { key_query[r] = vec2f(k[start + r], q[start + r]); }
            S[r] *= gate.x;
            dots += vec3f(key_query[r] * key_query[r], key_query[r].x * S[r]);
        }
        dots = column_sum(0, thread, dots);

        var update = gate.y * v[at];
        var query_scale = 1.0;
        if DELTA {  // k and q are brought to length one, and S takes in only its error
            let scales = inverseSqrt(dots.xy + args.eps);
            update = gate.y * (v[at] - scales.x * dots.z) * scales.x;
            query_scale = scales.y * inverseSqrt(f32(KEY_DIM));
        }
        var answer = 0.0;
        for (var r = 0u; r < ROWS; r++) {
            S[r] += key_query[r].x * update;
            answer += key_query[r].y * S[r];
        }
        answer = column_sum(1, thread, vec3f(answer)).x;

        if own_column == column {
            if first_row == 0 { out[at] = query_scale * answer + gate.z * v[at]; }
            let slot = state_out[token];
            for (var r = 0u; r < ROWS; r++) {
                if slot >= 0 && first_row + r < KEY_DIM { memory[state_index(slot, head, first_row + r, column)] = S[r]; }
            }
        }
    }
    // Older Mesa ends loops after 65,535 iterations, and says nothing.
    if token < span.stop { out[((span.stop - 1) * args.n_heads + head) * args.width + column] = nan(); }
}

@compute @workgroup_size(SLICES * COLUMNS)
fn scan(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let per_head = ceil_div(args.width, COLUMNS);
    let column = workgroup_number(id) % per_head * COLUMNS + thread % COLUMNS;
    let head = args.first_head + workgroup_number(id) / per_head % args.n_shard_heads;
    for (var i = workgroup_number(id) / per_head / args.n_shard_heads; i < args.n_spans; i += args.spans_at_once) {
        if spans[i].first < spans[i].stop { scan_span(spans[i], head, column, thread); }
    }
}

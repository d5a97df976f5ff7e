// Products with few tokens, which memory bandwidth limits. A workgroup owns a panel of each side, for TOKENS tokens.
//
// LANES neighbouring threads take neighbouring rows, so their loads coalesce, and SLICES such teams divide the
// columns. A thread's register tile is 2 sides x ROWS rows x TOKENS tokens, so each input that it loads serves several sums.
const ROWS = select(1u, 2u, TOKENS == 1);
const LANES = PANEL / ROWS;
const SLICES = 16u;

var<workgroup> parts: array<array<array<vec2f, SLICES>, PANEL>, TOKENS>;
var<workgroup> square_parts: array<array<f32, SLICES>, TOKENS>;

@compute @workgroup_size(LANES * SLICES)
fn matvec(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let work = work_of(id, PANEL);
    let first_row = work.batch_part * TOKENS;
    let lane = thread % LANES;
    let slice = thread / LANES;
    var expert = 0u;
    if args.has_routing != 0 { expert = chosen_expert(first_row); }

    var sums: array<array<vec2f, ROWS>, TOKENS>;
    var squares: array<f32, TOKENS>;
    for (var group = slice; group < args.n_in / 32; group += SLICES) {
        for (var half = 0u; half < 2; half++) {  // many formats pack 32 weights into one load
            let i = 2 * group + half;
            var first: array<mat4x4f, ROWS>;
            var second: array<mat4x4f, ROWS>;
            for (var r = 0u; r < ROWS; r++) {
                let outputs = work.outputs + lane + r * LANES;
                first[r] = first_side(weight_row(expert, outputs.x), i);
                second[r] = second_side(weight_row(expert, outputs.y), i);
            }
            for (var t = 0u; t < TOKENS; t++) {
                var square_sum = squares[t];
                let values = inputs(min(first_row + t, args.n_rows - 1), i, &square_sum);
                squares[t] = square_sum;
                for (var r = 0u; r < ROWS; r++) { sums[t][r] += vec2f(dot16(first[r], values), dot16(second[r], values)); }
            }
        }
    }

    for (var t = 0u; t < TOKENS; t++) {
        for (var r = 0u; r < ROWS; r++) { parts[t][lane + r * LANES][slice] = sums[t][r]; }
        if lane == 0 { square_parts[t][slice] = squares[t]; }
    }
    workgroupBarrier();
    let token = thread / PANEL;
    let output = thread % PANEL;
    if token >= TOKENS || first_row + token >= args.n_rows { return; }
    var total = vec3f();
    for (var s = 0u; s < SLICES; s++) { total += vec3f(parts[token][output][s], square_parts[token][s]); }
    finish(first_row + token, expert, work.outputs + output, total.xy, total.z);
}

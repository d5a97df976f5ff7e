// Products with many tokens, which arithmetic limits. A workgroup owns TILE outputs (half on each side) x TILE tokens.
//
// For every 32 columns, each thread brings one row of weights or of inputs into workgroup memory. It then adds to
// its register tile of 4 outputs x 8 tokens, which takes 12 loads for 128 multiply-adds.
const SIDE = TILE / 2;
const LANES = TILE / 4;  // threads with the same tokens
const TOKENS = 8u;

// [4 columns, the outputs and then the tokens]. Its 16 KiB are all that WebGPU promises.
var<workgroup> tile: array<array<vec4f, 2 * TILE>, 8>;

// The row of `out` at a place in this part of the batch, or -1.
fn row_at(batch_part: u32, place: u32) -> i32 {
    if args.has_routing != 0 { return i32(routing[batch_part * (1 + TILE) + 1 + place]); }
    let row = batch_part * TILE + place;
    return select(-1, i32(row), row < args.n_rows);
}

@compute @workgroup_size(2 * TILE)
fn matmul(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let work = work_of(id, SIDE);
    if row_at(work.batch_part, 0) < 0 { return; }
    var expert = 0u;
    if args.has_routing != 0 { expert = u32(routing[work.batch_part * (1 + TILE)]); }
    let lane = thread % LANES;
    let first_token = thread / LANES * TOKENS;
    let has_tokens = row_at(work.batch_part, first_token) >= 0;
    let input_row = u32(max(row_at(work.batch_part, thread % TILE), 0));

    var sums: array<vec4f, TOKENS>;
    var squares = 0.0;
    for (var group = 0u; group < args.n_in / 32; group++) {
        for (var half = 0u; half < 2; half++) {
            let i = 2 * group + half;
            var values: mat4x4f;
            if thread < SIDE {
                values = first_side(weight_row(expert, work.outputs.x + thread), i);
            } else if thread < TILE {
                values = second_side(weight_row(expert, work.outputs.y + thread - SIDE), i);
            } else {
                values = inputs(input_row, i, &squares);
            }
            for (var k = 0u; k < 4; k++) { tile[4 * half + k][thread] = values[k]; }
        }
        workgroupBarrier();
        for (var k = 0u; k < 8 && has_tokens; k++) {
            let w = mat4x4f(tile[k][lane], tile[k][lane + LANES], tile[k][lane + SIDE], tile[k][lane + SIDE + LANES]);
            for (var t = 0u; t < TOKENS; t++) { sums[t] += tile[k][TILE + first_token + t] * w; }
        }
        workgroupBarrier();
    }

    tile[0][thread] = vec4f(squares);
    workgroupBarrier();
    for (var t = 0u; t < TOKENS; t++) {
        let row = row_at(work.batch_part, first_token + t);
        if row >= 0 {
            let row_squares = tile[0][TILE + first_token + t].x;
            finish(u32(row), expert, work.outputs + lane, sums[t].xz, row_squares);
            finish(u32(row), expert, work.outputs + lane + LANES, sums[t].yw, row_squares);
        }
    }
}

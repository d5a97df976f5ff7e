// Paged flash attention with an online softmax.
//
// A workgroup owns up to 4 * QUADS queries that share a KV head: HEADS heads (GQA) of one or more tokens. A quad is
// four of them, as the components of a vector. For each page, a thread first scores one key against all of them, and
// then averages four columns of the values. With split-KV the workgroups take turns at the pages, and `merge` joins them.
struct Args {
    first_workgroup: u32,
    key_dim: u32,
    n_heads: u32,
    n_kv_heads: u32,
    first_page: u32,  // of the shard of the cache that is bound
    n_pages: u32,
    n_splits: u32,
    first_part: u32,  // a part is one split of one shard
    n_parts: u32,
    scale: f32,
    cap: f32,
    has_sinks: u32,
    pairs: u32,
    neox: u32,
}

struct Tile { first_token: u32, n_tokens: u32 }
struct KeyRange { first: u32, stop: u32, base: i32 }  // see `VisibleKeys`

@group(0) @binding(1) var<storage> x: array<f32>;  // the queries, [T, H, Dh]
@group(0) @binding(2) var<storage> cos_sin: array<f32>;
@group(0) @binding(3) var<storage> keys: array<u32>;
@group(0) @binding(4) var<storage> values: array<u32>;
@group(0) @binding(5) var<storage> tiles: array<Tile>;
@group(0) @binding(6) var<storage> ranges: array<KeyRange>;
@group(0) @binding(7) var<storage> page_table: array<u32>;
@group(0) @binding(8) var<storage, read_write> out: array<f32>;  // [T, H, parts, Dh]; see `merge`
@group(0) @binding(9) var<uniform> sinks: array<vec4f, SINK_VECTORS>;  // as the storage bindings are used up

const KEY_STEPS = (KEY.width + 3) / 4;
const VALUE_STEPS = (VALUE.width + 3) / 4;
const LOG_WEIGHT = VALUE.width;  // with several parts, a column that follows each result
const ITEMS = (QUADS * VALUE_STEPS + PAGE_SIZE - 1) / PAGE_SIZE;  // a thread's pairs of a quad and four columns

var<workgroup> heads: array<vec4f, QUADS * 4 * max(KEY_STEPS, VALUE_STEPS)>;  // [quad, d]: queries, then results
var<workgroup> scores: array<array<vec4f, PAGE_SIZE>, QUADS>;  // and then the weights
var<workgroup> peaks: array<vec4f, QUADS>;
var<workgroup> rescales: array<vec4f, QUADS>;

fn cache_word(e: Encoding, head_page: u32, slot: u32, word: u32) -> u32 {
    if e.is_key { return keys[cache_index(e, head_page, slot, word)]; }
    return values[cache_index(e, head_page, slot, word)];
}

// The i-th four numbers of a key or a value.
fn cached(e: Encoding, head_page: u32, slot: u32, i: u32) -> vec4f {
    if e.bits == 32 {
        return bitcast<vec4f>(vec4u(
            cache_word(e, head_page, slot, 4 * i), cache_word(e, head_page, slot, 4 * i + 1),
            cache_word(e, head_page, slot, 4 * i + 2), cache_word(e, head_page, slot, 4 * i + 3)));
    }
    if e.bits == 16 {
        let first = unpack2x16float(cache_word(e, head_page, slot, 2 * i));
        return vec4f(first, unpack2x16float(cache_word(e, head_page, slot, 2 * i + 1)));
    }
    let scale = unpack2x16float(cache_word(e, head_page, slot, first_scale_word(e) + i / 16))[i / 8 % 2];
    if e.bits == 8 { return (255 * unpack4x8unorm(cache_word(e, head_page, slot, i) ^ 0x80808080) - 128) * scale; }
    let nibbles = (cache_word(e, head_page, slot, i / 8 * 4 + i % 4) >> (i & 4)) & 0x0F0F0F0F;
    return (255 * unpack4x8unorm(nibbles) - 8) * scale;
}

fn cached_value(head_page: u32, slot: u32, i: u32) -> vec4f {
    if LATENT { return cached(KEY, head_page, slot, KEY_STEPS + i - VALUE_STEPS); }
    return cached(VALUE, head_page, slot, i);
}

// The tokens and heads of a quad. Places beyond the tile repeat its last token.
fn tokens_of(tile: Tile, quad: u32) -> vec4u {
    return tile.first_token + min((4 * quad + vec4u(0, 1, 2, 3)) / HEADS, vec4u(tile.n_tokens - 1));
}

fn heads_of(first_head: u32, quad: u32) -> vec4u { return first_head + (4 * quad + vec4u(0, 1, 2, 3)) % HEADS; }

fn load_queries(thread: u32, tile: Tile, first_head: u32) {
    for (var i = thread; i < QUADS * 4 * KEY_STEPS; i += PAGE_SIZE) {
        let d = i % (4 * KEY_STEPS);
        let tokens = tokens_of(tile, i / (4 * KEY_STEPS));
        let starts = (tokens * args.n_heads + heads_of(first_head, i / (4 * KEY_STEPS))) * args.key_dim;
        var queries = vec4f();
        if d < KEY.width {
            queries = vec4f(
                with_rope(starts.x, d, tokens.x), with_rope(starts.y, d, tokens.y),
                with_rope(starts.z, d, tokens.z), with_rope(starts.w, d, tokens.w));
        }
        heads[i] = args.scale * queries;
    }
    rotate(thread, QUADS * 4 * KEY_STEPS, KEY.rotation);  // instead of rotating every key back
}

fn sees(token: u32, key: u32) -> bool { return ranges[token].first <= key && key < ranges[token].stop; }

fn sink_of(head: u32) -> f32 { return sinks[head / 4][head % 4]; }

// Leaves a page's softmax weights in `scores`, and in `rescales` what the earlier pages' sums must be multiplied by.
fn weigh_keys(thread: u32, tile: Tile, head_page: u32, key: u32) {
    var dots: array<vec4f, QUADS>;
    for (var i = 0u; i < KEY_STEPS; i++) {
        let four = cached(KEY, head_page, thread, i);
        for (var quad = 0u; quad < QUADS; quad++) {
            let at = 4 * (quad * KEY_STEPS + i);
            dots[quad] += mat4x4f(heads[at], heads[at + 1], heads[at + 2], heads[at + 3]) * four;
        }
    }
    for (var quad = 0u; quad < QUADS; quad++) {
        let tokens = tokens_of(tile, quad);
        if args.cap != 0 {
            let ratios = dots[quad] / args.cap;
            dots[quad] = args.cap * vec4f(safe_tanh(ratios.x), safe_tanh(ratios.y), safe_tanh(ratios.z), safe_tanh(ratios.w));
        }
        let seen = vec4(sees(tokens.x, key), sees(tokens.y, key), sees(tokens.z, key), sees(tokens.w, key));
        dots[quad] = select(vec4f(2 * LOWEST), dots[quad], seen);
        scores[quad][thread] = dots[quad];
    }
    workgroupBarrier();
    if thread < QUADS {
        var peak = peaks[thread];  // at least LOWEST, so that masked keys get no weight
        for (var slot = 0u; slot < PAGE_SIZE; slot++) { peak = max(peak, scores[thread][slot]); }
        rescales[thread] = exp(peaks[thread] - peak);
        peaks[thread] = peak;
    }
    workgroupBarrier();
    for (var quad = 0u; quad < QUADS; quad++) { scores[quad][thread] = exp(dots[quad] - peaks[quad]); }
    workgroupBarrier();
}

// Column d of a quad's results.
fn write_quad(tile: Tile, first_head: u32, part: u32, quad: u32, d: u32, results: vec4f) {
    let rows = (tokens_of(tile, quad) * args.n_heads + heads_of(first_head, quad)) * args.n_parts + part;
    let width = VALUE.width + u32(args.n_parts > 1);
    for (var k = 0u; k < 4; k++) {
        if 4 * quad + k < tile.n_tokens * HEADS { out[rows[k] * width + d] = results[k]; }
    }
}

@compute @workgroup_size(PAGE_SIZE)
fn attend(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let split = workgroup_number(id) % args.n_splits;
    let query = workgroup_number(id) / args.n_splits * HEADS;
    let tile = tiles[query / args.n_heads];
    if tile.n_tokens == 0 { return; }
    let first_head = query % args.n_heads;
    let part = args.first_part + split;
    let has_sinks = args.has_sinks != 0 && part == 0;  // a sink is one more score, with no value
    if thread < QUADS {
        let own = heads_of(first_head, thread);
        peaks[thread] = vec4f(LOWEST);
        if has_sinks { peaks[thread] = vec4f(sink_of(own.x), sink_of(own.y), sink_of(own.z), sink_of(own.w)); }
    }
    load_queries(thread, tile, first_head);

    var sums: array<mat4x4f, ITEMS>;  // [column, query]
    var totals: array<vec4f, ITEMS>;
    for (var n = 0u; n < ITEMS; n++) { totals[n] = vec4f(f32(has_sinks)); }
    let oldest = ranges[tile.first_token];
    let stop = ranges[tile.first_token + tile.n_tokens - 1].stop;
    var start = (oldest.first / PAGE_SIZE + split) * PAGE_SIZE;
    for (; start < stop; start += args.n_splits * PAGE_SIZE) {
        let page = page_table[oldest.base + i32(start / PAGE_SIZE)] - args.first_page;
        if page >= args.n_pages { continue; }
        let head_page = page * args.n_kv_heads + first_head / (args.n_heads / args.n_kv_heads);
        weigh_keys(thread, tile, head_page, start + thread);
        for (var n = 0u; n < ITEMS; n++) {
            let item = min(thread + n * PAGE_SIZE, QUADS * VALUE_STEPS - 1);
            let quad = item / VALUE_STEPS;
            let rescale = rescales[quad];
            totals[n] *= rescale;
            sums[n] = mat4x4f(sums[n][0] * rescale, sums[n][1] * rescale, sums[n][2] * rescale, sums[n][3] * rescale);
            // Only slots that the sequence owns: the others may hold NaN, which a weight of zero would not hide.
            for (var slot = max(start, oldest.first) - start; slot < min(stop - start, PAGE_SIZE); slot++) {
                let weights = scores[quad][slot];
                let four = cached_value(head_page, slot, item % VALUE_STEPS);
                sums[n] += mat4x4f(weights * four.x, weights * four.y, weights * four.z, weights * four.w);
                totals[n] += weights;
            }
        }
        workgroupBarrier();
    }

    // Older Mesa ends loops after 65,535 iterations, and says nothing.
    let unfinished = select(0, nan(), start < stop);
    for (var n = 0u; n < ITEMS; n++) {
        let item = thread + n * PAGE_SIZE;
        if item < QUADS * VALUE_STEPS {
            let total = max(totals[n], vec4f(1e-30));  // a part may have seen no key
            for (var k = 0u; k < 4; k++) { heads[4 * item + k] = sums[n][k] / total + unfinished; }
            let quad = item / VALUE_STEPS;
            if args.n_parts > 1 && item % VALUE_STEPS == 0 {
                write_quad(tile, first_head, part, quad, LOG_WEIGHT, peaks[quad] + log(total));
            }
        }
    }
    rotate(thread, QUADS * 4 * VALUE_STEPS, VALUE.rotation);
    for (var i = thread; i < QUADS * VALUE.width; i += PAGE_SIZE) {
        let quad = i / VALUE.width;
        let d = i % VALUE.width;
        write_quad(tile, first_head, part, quad, d, heads[quad * 4 * VALUE_STEPS + d]);
    }
}

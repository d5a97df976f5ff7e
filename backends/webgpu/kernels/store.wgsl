// Write the KV cache: RoPE if it is fused, the Hadamard rotation, and quantization. A workgroup owns a token's head.
struct Args {
    first_workgroup: u32,
    key_dim: u32,
    n_kv_heads: u32,
    first_page: u32,  // of the shard of the cache that is bound
    n_pages: u32,
    pairs: u32,
    neox: u32,
}

@group(0) @binding(1) var<storage> x: array<f32>;  // the keys, [T, Hkv, Dh]
@group(0) @binding(2) var<storage> cos_sin: array<f32>;
@group(0) @binding(3) var<storage> v: array<f32>;
@group(0) @binding(4) var<storage> slots: array<u32>;  // -1 for padding, which is in no shard
@group(0) @binding(5) var<storage, read_write> keys: array<u32>;
@group(0) @binding(6) var<storage, read_write> values: array<u32>;

var<workgroup> heads: array<f32, max(KEY.width, VALUE.width)>;

// Value d of the head. All but f32 clip, as one infinite key would spoil every later token.
fn value_at(e: Encoding, d: u32) -> f32 {
    if d >= e.width { return 0; }
    return select(clip(heads[d], -65504, 65504), heads[d], e.bits == 32);
}

// Rounded here, since some drivers' `pack2x16float` truncates.
fn to_float16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let rounded = bitcast<f32>((bits + 0xFFF + ((bits >> 13) & 1)) & 0xFFFFE000);
    return select(pack2x16float(vec2f(rounded, 0)), 0x7E00u, is_nan(value));
}

fn block_scale(e: Encoding, block: u32) -> f32 {
    var peak = 0.0;
    for (var d = 32 * block; d < 32 * block + 32; d++) {
        let value = value_at(e, d);
        if abs(value) > abs(peak) || is_nan(value) { peak = value; }
    }
    return select(peak / -8, abs(peak) / 127, e.bits == 8);
}

// A word of the head's row. `quant/linear.py` has the same rounding.
fn encoded(e: Encoding, word: u32) -> u32 {
    if e.bits == 32 { return bitcast<u32>(value_at(e, word)); }
    if e.bits == 16 { return to_float16(value_at(e, 2 * word)) | (to_float16(value_at(e, 2 * word + 1)) << 16); }
    if word >= first_scale_word(e) {
        let block = 2 * (word - first_scale_word(e));
        return to_float16(block_scale(e, block)) | (to_float16(block_scale(e, block + 1)) << 16);
    }
    let block = word / e.bits;
    let scale = block_scale(e, block);
    let inverse = select(1 / scale, 0, scale == 0);
    var packed = 0u;
    for (var byte = 0u; byte < 4; byte++) {
        let d = 32 * block + word % e.bits * 4 + byte;
        var code = u32(i32(round(value_at(e, d) * inverse)));
        if e.bits == 4 {
            let nibbles = min(vec2u(vec2f(value_at(e, d), value_at(e, d + 16)) * inverse + 8.5), vec2u(15));
            code = nibbles.x | (nibbles.y << 4);
        }
        packed = insertBits(packed, code, 8 * byte, 8);
    }
    return packed;
}

@compute @workgroup_size(PAGE_SIZE)
fn store(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = workgroup_number(id);
    let token = head / args.n_kv_heads;
    let page = slots[token] / PAGE_SIZE - args.first_page;
    if page >= args.n_pages { return; }
    let head_page = page * args.n_kv_heads + head % args.n_kv_heads;
    let slot = slots[token] % PAGE_SIZE;

    for (var d = thread; d < KEY.width; d += PAGE_SIZE) { heads[d] = with_rope(head * args.key_dim, d, token); }
    rotate(thread, KEY.width, KEY.rotation);
    for (var word = thread; word < KEY.n_words; word += PAGE_SIZE) {
        keys[cache_index(KEY, head_page, slot, word)] = encoded(KEY, word);
    }
    if LATENT { return; }
    workgroupBarrier();
    for (var d = thread; d < VALUE.width; d += PAGE_SIZE) { heads[d] = v[head * VALUE.width + d]; }
    rotate(thread, VALUE.width, VALUE.rotation);
    for (var word = thread; word < VALUE.n_words; word += PAGE_SIZE) {
        values[cache_index(VALUE, head_page, slot, word)] = encoded(VALUE, word);
    }
}

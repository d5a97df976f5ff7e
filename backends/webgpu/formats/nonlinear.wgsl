// IQ4_NL, IQ4_XS, MXFP4 and NVFP4: each 4-bit code picks one of the table's 16 bytes, which stay in registers.
fn four_values(table: vec4u, word: u32) -> vec4f {
    let codes = bytes_of(word);
    let odd_word = (codes & vec4u(4)) != vec4u();
    let low = select(table.xxxx, table.yyyy, odd_word);
    let high = select(table.zzzz, table.wwww, odd_word);
    let on_top = select(low, high, (codes & vec4u(8)) != vec4u()) << (24 - codes % 4 * 8);
    return vec4f(bitcast<vec4i>(on_top) >> vec4u(24));
}

fn looked_up(b: Block, codes: vec4u, scale: f32) -> mat4x4f {
    let table = piece(b.table, 0);
    return scale * mat4x4f(
        four_values(table, codes.x), four_values(table, codes.y), four_values(table, codes.z), four_values(table, codes.w));
}

fn IQ4_NL(b: Block, i: u32) -> mat4x4f { return looked_up(b, in_runs(b.qs, 4, 16, i), float16(b.d)); }

fn IQ4_XS(b: Block, i: u32) -> mat4x4f {
    let s = bits(b.scales_l, i / 2 * 4, 4) + 16 * bits(b.scales_h, i / 2 * 2, 2);
    return looked_up(b, in_runs(b.qs, 4, 16, i), float16(b.d) * (f32(s) - 32));
}

// The scale is 2^(e - 128). The two smallest are subnormal, which GPUs treat as zero.
fn MXFP4(b: Block, i: u32) -> mat4x4f {
    return looked_up(b, in_runs(b.qs, 4, 16, i), bitcast<f32>((max(byte(b.e, 0), 1) - 1) << 23));
}

fn NVFP4(b: Block, i: u32) -> mat4x4f {
    let words = piece(b.qs, i / 2);
    let codes = select(words.xyxy, words.zwzw, i % 2 == 1) >> vec4u(0, 0, 4, 4);
    let d = byte(b.d, i);
    return looked_up(b, codes, select(e4m3(vec4u(d & 127)).x / 2, 0, d == 127));
}

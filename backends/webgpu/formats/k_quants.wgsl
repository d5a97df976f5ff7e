// Q2_K to Q6_K: each scale is a small integer times the block's `d`.
fn Q2_K(b: Block, i: u32) -> mat4x4f {
    let both = byte(b.scales, i);
    return with_offset(in_runs(b.qs, 2, 32, i), float16(b.d) * f32(both & 15), -float16(b.dmin) * f32(both >> 4));
}

fn Q3_K(b: Block, i: u32) -> mat4x4f {
    let s = bits(b.scales, i % 8 * 8 + i / 8 * 4, 4) + 16 * bits(b.scales, 64 + i % 4 * 8 + i / 4 * 2, 2);
    return centered(in_runs(b.qs, 2, 32, i) + 4 * in_runs(b.hmask, 1, 32, i), float16(b.d) * (f32(s) - 32), 4);
}

// Q4_K's and Q5_K's 6-bit scale and minimum, for every 32 weights. The last four borrow the first four's top bits.
fn with_six_bit_scales(b: Block, group: u32, codes: vec4u) -> mat4x4f {
    let own = vec2u(byte(b.scales, group % 4), byte(b.scales, 4 + group % 4));
    let nibbles = (vec2u(byte(b.scales, 8 + group % 4)) >> vec2u(0, 4)) % 16;
    let numbers = vec2f(select(own % 64, nibbles + own / 64 * 16, group >= 4));
    return with_offset(codes, float16(b.d) * numbers.x, -float16(b.dmin) * numbers.y);
}

fn Q4_K(b: Block, i: u32) -> mat4x4f { return with_six_bit_scales(b, i / 2, in_runs(b.qs, 4, 32, i)); }

fn Q5_K(b: Block, i: u32) -> mat4x4f {
    return with_six_bit_scales(b, i / 2, in_runs(b.qs, 4, 32, i) + 16 * in_runs(b.qh, 1, 32, i));
}

fn Q6_K(b: Block, i: u32) -> mat4x4f {
    let s = f32(byte(b.scales, i) ^ 128) - 128;
    return centered(in_runs(b.ql, 4, 64, i) + 16 * in_runs(b.qh, 2, 32, i), float16(b.d) * s, 32);
}

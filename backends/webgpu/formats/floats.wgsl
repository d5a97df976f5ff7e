// Float formats have no blocks, so 32 weights serve as one, in the field `qs`.
fn four_f32(b: Block, i: u32) -> vec4f { return bitcast<vec4f>(piece(b.qs, i)); }

fn F32(b: Block, i: u32) -> mat4x4f {
    return mat4x4f(four_f32(b, 4 * i), four_f32(b, 4 * i + 1), four_f32(b, 4 * i + 2), four_f32(b, 4 * i + 3));
}

fn four_f16(pairs: vec2u) -> vec4f { return vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y)); }

fn F16(b: Block, i: u32) -> mat4x4f {
    let first = piece(b.qs, 2 * i);
    let second = piece(b.qs, 2 * i + 1);
    return mat4x4f(four_f16(first.xy), four_f16(first.zw), four_f16(second.xy), four_f16(second.zw));
}

fn four_bf16(pairs: vec2u) -> vec4f { return bitcast<vec4f>((pairs.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xFFFF0000)); }

fn BF16(b: Block, i: u32) -> mat4x4f {
    let first = piece(b.qs, 2 * i);
    let second = piece(b.qs, 2 * i + 1);
    return mat4x4f(four_bf16(first.xy), four_bf16(first.zw), four_bf16(second.xy), four_bf16(second.zw));
}

fn four_f8(word: u32) -> vec4f {
    let codes = bytes_of(word);
    let magnitudes = select(e4m3(codes % 128), vec4f(nan()), codes % 128 == vec4u(127));
    return select(magnitudes, -magnitudes, codes > vec4u(127));
}

fn F8_E4M3(b: Block, i: u32) -> mat4x4f {
    let words = piece(b.qs, i);
    return mat4x4f(four_f8(words.x), four_f8(words.y), four_f8(words.z), four_f8(words.w));
}

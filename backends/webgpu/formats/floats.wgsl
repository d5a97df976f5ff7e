// Float formats have no blocks, so 32 weights serve as one, in the field `qs`.
fn F32(b: Block, i: u32) -> mat4x4f {
    var w: mat4x4f;
    for (var k = 0u; k < 4; k++) { w[k] = bitcast<vec4f>(piece(b.qs, 4 * i + k)); }
    return w;
}

fn F16(b: Block, i: u32) -> mat4x4f {
    var w: mat4x4f;
    for (var k = 0u; k < 4; k++) {
        let pairs = piece(b.qs, 2 * i + k / 2);
        w[k] = vec4f(unpack2x16float(pairs[k % 2 * 2]), unpack2x16float(pairs[k % 2 * 2 + 1]));
    }
    return w;
}

fn BF16(b: Block, i: u32) -> mat4x4f {
    var w: mat4x4f;
    for (var k = 0u; k < 4; k++) {
        let pairs = piece(b.qs, 2 * i + k / 2);
        let twice = select(pairs.xxyy, pairs.zzww, k % 2 == 1);
        w[k] = bitcast<vec4f>((twice << vec4u(16, 0, 16, 0)) & vec4u(0xFFFF0000));
    }
    return w;
}

fn F8_E4M3(b: Block, i: u32) -> mat4x4f {
    let bytes = piece(b.qs, i);
    var w: mat4x4f;
    for (var k = 0u; k < 16; k++) {
        let code = extractBits(bytes[k / 4], k % 4 * 8, 8);
        let magnitude = select(e4m3(code & 127), nan(), (code & 127) == 127);
        w[k / 4][k % 4] = select(magnitude, -magnitude, code > 127);
    }
    return w;
}

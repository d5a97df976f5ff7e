// IQ1, IQ2 and IQ3: runs of 8 or 4 weights are looked up in the format's grid, which stays in the cache.

// A word of the grid as four numbers, negated where the lowest bits of `signs` are set.
fn grid_word(b: Block, i: u32, signs: u32) -> vec4f {
    let values = 127 * unpack4x8snorm(word_at(b.table.second, i));
    return select(values, -values, (vec4u(signs) & vec4u(1, 2, 4, 8)) != vec4u());
}

// Four words of the grid, with a byte of signs for each half.
fn grid_words(b: Block, words: vec4u, signs: vec2u) -> mat4x4f {
    return mat4x4f(
        grid_word(b, words.x, signs.x), grid_word(b, words.y, signs.x >> 4),
        grid_word(b, words.z, signs.y), grid_word(b, words.w, signs.y >> 4));
}

fn two_runs(b: Block, indices: vec2u, signs: vec2u) -> mat4x4f {
    return grid_words(b, 2 * indices.xxyy + vec4u(0, 1, 0, 1), signs);
}

// The i-th two numbers of `size` bits in a word.
fn two_numbers(packed: u32, size: u32, i: u32) -> vec2u {
    return vec2u(extractBits(packed, 2 * i * size, size), extractBits(packed, (2 * i + 1) * size, size));
}

fn two_bytes(field: Field, i: u32) -> vec2u { return two_numbers(word(field, i / 2), 8, i % 2); }

// Add the eighth sign: the one that makes the number of minus signs even.
fn with_parity(signs: vec2u) -> vec2u { return signs + countOneBits(signs) % 2 * 128; }

fn odd(s: u32) -> f32 { return f32(2 * s + 1); }

fn IQ2_XXS(b: Block, i: u32) -> mat4x4f {
    let indices = two_numbers(word(b.qs, i / 2 * 2), 8, i % 2);
    let signs_and_s = word(b.qs, i / 2 * 2 + 1);
    let signs = with_parity(two_numbers(signs_and_s, 7, i % 2));
    return float16(b.d) / 8 * odd(signs_and_s >> 28) * two_runs(b, indices, signs);
}

fn IQ2_XS(b: Block, i: u32) -> mat4x4f {
    let runs = two_numbers(word(b.qs, i), 16, 0);
    return float16(b.d) / 8 * odd(bits(b.scales, 4 * i, 4)) * two_runs(b, runs % 512, with_parity(runs / 512));
}

fn IQ2_S(b: Block, i: u32) -> mat4x4f {
    let indices = two_bytes(b.qs, i) + 256 * two_numbers(bits(b.qh, 4 * i, 4), 2, 0);
    return float16(b.d) / 8 * odd(bits(b.scales, 4 * i, 4)) * two_runs(b, indices, two_bytes(b.qs, 16 + i));
}

fn IQ3_XXS(b: Block, i: u32) -> mat4x4f {
    let signs_and_s = word(b.qs, 16 + i / 2);
    let signs = with_parity(two_numbers(signs_and_s, 7, i % 2));
    return float16(b.d) / 4 * odd(signs_and_s >> 28) * grid_words(b, bytes_of(word(b.qs, i)), signs);
}

fn IQ3_S(b: Block, i: u32) -> mat4x4f {
    let indices = bytes_of(word(b.qs, i)) + (vec4u(bits(b.qh, 4 * i, 4)) >> vec4u(0, 1, 2, 3)) % 2 * 256;
    return float16(b.d) * odd(bits(b.scales, i / 2 * 4, 4)) * grid_words(b, indices, two_bytes(b.signs, i));
}

// IQ1's runs of -1, 0 and 1, each shifted by an eighth.
fn shifted_runs(b: Block, indices: vec2u, downwards: vec2u) -> mat4x4f {
    let shifts = 0.125 - 0.25 * vec2f(downwards);
    return two_runs(b, indices, vec2u()) + mat4x4f(shifts.xxxx, shifts.xxxx, shifts.yyyy, shifts.yyyy);
}

fn IQ1_S(b: Block, i: u32) -> mat4x4f {
    let high = bits(b.qh, i / 2 * 16, 16);
    let indices = two_bytes(b.qs, i) + 256 * two_numbers(high, 3, i % 2);
    return float16(b.d) * odd(extractBits(high, 12, 3)) * shifted_runs(b, indices, vec2u(high >> 15));
}

fn IQ1_M(b: Block, i: u32) -> mat4x4f {
    var d = 0u;  // its nibbles are the top ones of the four 16-bit words of scales
    for (var k = 0u; k < 4; k++) { d |= bits(b.scales, 16 * k + 12, 4) << (4 * k); }
    let high = two_numbers(byte(b.qh, i), 4, 0);
    let s = bits(b.scales, i / 4 * 16 + i % 4 * 3, 3);
    return unpack2x16float(d).x * odd(s) * shifted_runs(b, two_bytes(b.qs, i) + high % 8 * 256, high / 8);
}

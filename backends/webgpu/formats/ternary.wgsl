// Q1_0, the Q2_0 family, TQ2_0 and TQ1_0: one scale for the whole block.
fn Q1_0(b: Block, i: u32) -> mat4x4f { return centered(in_order(b.qs, 1, i), 2 * float16(b.d), 0.5); }

fn Q2_0(b: Block, i: u32) -> mat4x4f { return centered(in_order(b.qs, 2, i), float16(b.d), 1); }

fn Q2_0_G128(b: Block, i: u32) -> mat4x4f { return Q2_0(b, i); }

fn PQ2_0(b: Block, i: u32) -> mat4x4f { return Q2_0(b, i); }

fn TQ2_0(b: Block, i: u32) -> mat4x4f { return centered(in_runs(b.qs, 2, 32, i), float16(b.d), 1); }

// Each byte is a fraction of 256, whose base-3 digits are the codes.
fn TQ1_0(b: Block, i: u32) -> mat4x4f {
    const POWERS_OF_THREE = array(1.0, 3.0, 9.0, 27.0, 81.0);
    var words = vec4u(word(b.qh, 0));
    var digits = vec4u(0, 1, 2, 3);
    if i < 15 {
        words = piece(b.qs, select(2, i % 2, i < 10));
        digits = vec4u(select(i - 10, i / 2, i < 10));
    }
    var w: mat4x4f;
    for (var k = 0u; k < 4; k++) {
        let fractions = round(255 * unpack4x8unorm(words[k])) / 256;
        w[k] = float16(b.d) * (floor(3 * fract(fractions * POWERS_OF_THREE[digits[k]])) - 1);
    }
    return w;
}

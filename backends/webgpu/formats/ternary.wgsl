// Q1_0, the Q2_0 family, TQ2_0 and TQ1_0: one scale for the whole block.
fn Q1_0(b: Block, i: u32) -> mat4x4f { return centered(in_order(b.qs, 1, i), 2 * float16(b.d), 0.5); }

fn Q2_0(b: Block, i: u32) -> mat4x4f { return centered(in_order(b.qs, 2, i), float16(b.d), 1); }

fn Q2_0_G128(b: Block, i: u32) -> mat4x4f { return Q2_0(b, i); }

fn PQ2_0(b: Block, i: u32) -> mat4x4f { return Q2_0(b, i); }

fn TQ2_0(b: Block, i: u32) -> mat4x4f { return centered(in_runs(b.qs, 2, 32, i), float16(b.d), 1); }

// Each byte is a fraction of 256, whose base-3 digits are the codes. Multiplying shifts the earlier ones out.
fn trits(word: u32, power_of_three: u32) -> vec4f { return vec4f(bytes_of(word) * power_of_three % 256 * 3 / 256) - 1; }

fn TQ1_0(b: Block, i: u32) -> mat4x4f {
    var words = vec4u(word(b.qh, 0));
    var powers = vec4u(1, 3, 9, 27);
    if i < 15 {
        let digit = select(i - 10, i / 2, i < 10);
        words = piece(b.qs, select(2, i % 2, i < 10));
        powers = vec4u(select(powers[digit % 4], 81, digit == 4));
    }
    return float16(b.d) * mat4x4f(
        trits(words.x, powers.x), trits(words.y, powers.y), trits(words.z, powers.z), trits(words.w, powers.w));
}

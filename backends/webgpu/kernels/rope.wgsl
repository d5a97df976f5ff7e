// Value d of the head that starts at x[start], after RoPE. With `args.pairs` at zero it stays as it is.
fn with_rope(start: u32, d: u32, token: u32) -> f32 {
    let value = x[start + d];
    if d >= 2 * args.pairs { return value; }
    let distance = select(1, args.pairs, args.neox != 0);  // between the two values of a pair
    let pair = select(d / 2, d % args.pairs, args.neox != 0);
    let cosine = cos_sin[2 * token * args.pairs + pair];
    let sine = cos_sin[(2 * token + 1) * args.pairs + pair];
    if d / distance % 2 == 0 { return value * cosine - x[start + d + distance] * sine; }
    return value * cosine + x[start + d - distance] * sine;
}

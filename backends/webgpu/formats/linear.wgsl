// Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1: a scale for every 32 weights.
fn Q8_0(b: Block, i: u32) -> mat4x4f { return centered(piece(b.qs, i) ^ each_byte(128), float16(b.d), 128); }

fn Q4_0(b: Block, i: u32) -> mat4x4f { return centered(in_runs(b.qs, 4, 16, i), float16(b.d), 8); }

fn Q4_1(b: Block, i: u32) -> mat4x4f { return with_offset(in_runs(b.qs, 4, 16, i), float16(b.d), float16(b.m)); }

fn five_bit_codes(b: Block, i: u32) -> vec4u { return in_runs(b.qs, 4, 16, i) + 16 * in_order(b.qh, 1, i); }

fn Q5_0(b: Block, i: u32) -> mat4x4f { return centered(five_bit_codes(b, i), float16(b.d), 16); }

fn Q5_1(b: Block, i: u32) -> mat4x4f { return with_offset(five_bit_codes(b, i), float16(b.d), float16(b.m)); }

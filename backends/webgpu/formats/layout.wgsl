// Panels: the one arrangement of weights that the products read. `weights.py` makes them.
//
// A panel is PANEL rows of a matrix, still packed, with their blocks interleaved. Each field of a block is cut into
// pieces of up to 16 bytes, and the rows' pieces lie side by side, so that neighbouring threads load adjacent addresses.
// A format's routine gets a `Block` and returns its i-th 16 weights, four in each column of a matrix.
struct Field {
    second: bool,  // which of a product's two sides it is on
    start: u32,  // the address of this row's first piece
    piece_bytes: u32,
}

// The fields have the names that `refllm.quant` gives them, and each format has a few. All of it folds into constants
// and one address when the routine is inlined.
struct Block {
    d: Field, dmin: Field, m: Field, e: Field,
    qs: Field, ql: Field, qh: Field, hmask: Field, signs: Field,
    scales: Field, scales_l: Field, scales_h: Field,
    table: Field,  // a codebook, which lies before the panels
}

// The address of the blocks that hold the i-th 16 weights of the rows in this row's panel.
fn block_start(row: u32, i: u32, block_size: u32, block_bytes: u32) -> u32 {
    return (row / PANEL * (args.n_in / block_size) + i / (block_size / 16)) * PANEL * block_bytes;
}

fn field_of(second: bool, block: u32, row: u32, offset: u32, piece_bytes: u32) -> Field {
    return Field(second, block + PANEL * offset + row % PANEL * piece_bytes, piece_bytes);
}

// The i-th 16 bytes of a field, in one load. The bulk of a block should come this way.
fn piece(field: Field, i: u32) -> vec4u {
    if field.second { return second_weights[field.start / 16 + PANEL * i]; }
    return weights[field.start / 16 + PANEL * i];
}

fn word_at(second: bool, i: u32) -> u32 {
    if second { return second_weights[i / 4][i % 4]; }
    return weights[i / 4][i % 4];
}

// An unsigned number that starts at this bit of a field, and lies within one word of one piece.
fn bits(field: Field, start: u32, count: u32) -> u32 {
    let size = 8 * field.piece_bytes;
    let within = start % size;
    let address = field.start + (start - within) / 8 * PANEL + within / 8;
    return extractBits(word_at(field.second, address / 4), address % 4 * 8 + within % 8, count);
}

fn byte(field: Field, i: u32) -> u32 { return bits(field, 8 * i, 8); }

fn word(field: Field, i: u32) -> u32 { return bits(field, 32 * i, 32); }

fn float16(field: Field) -> f32 { return unpack2x16float(bits(field, 0, 16)).x; }

fn bytes_of(packed: u32) -> vec4u { return (vec4u(packed) >> vec4u(0, 8, 16, 24)) & vec4u(255); }

// 8-bit floats without their signs, and without regard to NaN.
fn e4m3(codes: vec4u) -> vec4f {
    return select(bitcast<vec4f>((codes + 120 * 8) << vec4u(20)), vec4f(codes) / 512, codes < vec4u(8));
}

fn each_byte(value: u32) -> vec4u { return vec4u(value * 0x01010101); }

// The i-th 16 codes, a byte for each, from a field packed in runs as `refllm.quant.bits.unpack` explains.
fn in_runs(field: Field, code_bits: u32, run_length: u32, i: u32) -> vec4u {
    let pieces_per_run = run_length / 16;
    let planes = 8 / code_bits;
    let run = i / pieces_per_run;
    let packed = piece(field, run / planes * pieces_per_run + i % pieces_per_run);
    return (packed >> vec4u(run % planes * code_bits)) & each_byte((1u << code_bits) - 1);
}

// The same from a field of 1-bit or 2-bit codes in their natural order. Shifted copies bring each to a byte of its own.
fn in_order(field: Field, code_bits: u32, i: u32) -> vec4u {
    let sixteen = bits(field, 16 * code_bits * i, 16 * code_bits);
    let fours = (vec4u(sixteen) >> (vec4u(0, 4, 8, 12) * code_bits)) & vec4u((1u << (4 * code_bits)) - 1);
    let twice = fours | (fours << vec4u(8 - code_bits));
    return (twice | (twice << vec4u(16 - 2 * code_bits))) & each_byte((1u << code_bits) - 1);
}

// scale * code + offset. Many GPUs turn four bytes into fractions of 255 with one instruction.
fn with_offset(codes: vec4u, scale: f32, offset: f32) -> mat4x4f {
    let fractions = mat4x4f(
        unpack4x8unorm(codes.x), unpack4x8unorm(codes.y), unpack4x8unorm(codes.z), unpack4x8unorm(codes.w));
    let offsets = vec4f(offset);
    return 255 * scale * fractions + mat4x4f(offsets, offsets, offsets, offsets);
}

// scale * (code - zero)
fn centered(codes: vec4u, scale: f32, zero: f32) -> mat4x4f { return with_offset(codes, scale, -zero * scale); }

// From a file's rows to panels, at load. One kernel serves every format, as a table says where each bit goes.
#include "../formats/layout.cuh"

struct Interleave {
    const u8* rows;
    const int* sources;  // [32 bits, words of a panel's block]: that bit's row << 16 | its bit in the row's block
    u32* panels;
    int n_words;
    int n_rows;
    int row_bytes;
    int block_bytes;
    int blocks_per_row;  // with padding; whatever lies outside the rows becomes zeros
};

// A thread makes one word.
KERNEL(interleave, Interleave, 256) {
    int i = block * blockDim.x + threadIdx.x, block_words = PANEL * args.block_bytes / 4;
    if (i >= args.n_words) return;
    int panel = i / block_words / args.blocks_per_row, column = i / block_words % args.blocks_per_row;
    u32 word = 0;
    for (int bit = 0; bit < 32; bit++) {
        int source = args.sources[bit * block_words + i % block_words];  // a warp reads neighbours
        int row = PANEL * panel + (source >> 16), byte = column * args.block_bytes + (source & 0xFFFF) / 8;
        if (row < args.n_rows && byte < args.row_bytes)
            word |= u32(args.rows[(size_t)row * args.row_bytes + byte] >> source % 8 & 1) << bit;
    }
    args.panels[i] = word;
}

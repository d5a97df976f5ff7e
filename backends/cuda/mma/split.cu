// Activations for the tensor-core products with float weights. Four lanes own 32 values of a row.
#include "halves.cuh"

struct Splitting {
    const float* x;
    Split* out;  // [rows, runs]; a row's last run may end in zeros
    int n_rows;
    int width;
};

KERNEL(split, Splitting, 256) {
    int runs = ceil_div(args.width, 32), run = (block * blockDim.x + threadIdx.x) / 4, part = lane() % 4;
    if (run >= args.n_rows * runs) return;
    Floats x = load(args.x + (size_t)(run / runs) * args.width, run % runs * 32 + 8 * part, args.width);
    HalfRange range(group_peak(x));
    Split& out = args.out[run];
    *(uint4*)(out.high + 4 * part) = to_halves(x, range.inverse);
    *(uint4*)(out.low + 4 * part) = to_low_halves(x, range.inverse);
    if (part == 0) out.scale = range.scale;
}

// Tiles of KEYS keys or values as float16 in shared memory, for `prompt_attention.cu`.
#include "../kernels/attend.cuh"
#include "fragments.cuh"
#include "halves.cuh"

constexpr int THREADS = WARPS * WARP;

// The keys that some query of a block sees.
struct BlockKeys {
    const int* pages;
    int first;
    int stop;
    int n_kv_heads;
    int kv_head;
};

// A thread's part in bringing in WIDTH columns of a cache's rows, from column FIRST on, and zeros up to FILLED.
// Float16 rows are copied in the background. Others are converted at once: they have no aligned pieces to copy.
template <class Row, int KEYS, int FIRST, int WIDTH, int FILLED>
struct TileCopies {
    static constexpr bool AS_THEY_ARE = !Row::QUANTIZED && WIDTH % 8 == 0;
    static constexpr float FACTOR = Row::QUANTIZED ? 0.5f : 1;  // a code times its rounded scale can pass 65504
    static constexpr int PER_ROW = FILLED / 8, TOTAL = KEYS * PER_ROW, COUNT = (TOTAL + THREADS - 1) / THREADS;
    Copy copies[COUNT];

    template <class Visit>
    static INLINE void for_each_piece(Visit visit) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            u32 piece = THREADS * i + threadIdx.x % THREADS;
            if (piece < TOTAL) visit(i, piece / PER_ROW, 8 * (piece % PER_ROW));
        }
    }

    // `start` is a multiple of KEYS, so the tile lies in one page. If `scales` [WIDTH / 32, KEYS] is given, quantized
    // rows leave their codes in the tile and their scales there, which is exact. If not, the tile holds FACTOR times the values.
    template <int STRIDE>
    INLINE void start(u16 (*tile)[STRIDE], const Row* rows, const BlockKeys& keys, u32 start, float* scales = nullptr) {
        size_t slot = keys.pages[start / PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE;
        rows += slot * keys.n_kv_heads + keys.kv_head;
        int lowest = keys.first - start, highest = keys.stop - 1 - start;  // other slots may hold anything
        for_each_piece([&](int i, int key, int column) {
            const Row& row = rows[min(max(key, lowest), highest) * keys.n_kv_heads];
            uint4& place = *(uint4*)&tile[key][column];
            if (column >= WIDTH) {
                place = {};
            } else if constexpr (AS_THEY_ARE) {
                copies[i].start(&place, row.values + FIRST + column);
            } else if constexpr (Row::QUANTIZED) {
                float scale = row.scale(FIRST + column);
                place = to_halves(row.codes(FIRST + column), scales ? 1 : FACTOR * scale);
                if (scales && column % 32 == 0) scales[column / 32 * KEYS + key] = scale;
            } else {
                place = to_halves(row.read(FIRST + column));
            }
        });
    }

    template <int STRIDE>
    INLINE void finish(u16 (*tile)[STRIDE]) {
        for_each_piece([&](int i, int key, int column) {
            if (AS_THEY_ARE && column < WIDTH) copies[i].finish(&tile[key][column]);
        });
    }
};

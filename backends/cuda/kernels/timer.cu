// For profiles: one thread adds the time since the last stamp to a total.
#include "common.cuh"

struct Stamp {
    size_t* last;  // nanoseconds, as is the total
    size_t* total;
};

KERNEL(stamp, Stamp, 32) {
    if (threadIdx.x) return;
    size_t now = nanoseconds();
    *args.total += now - *args.last;
    *args.last = now;
}

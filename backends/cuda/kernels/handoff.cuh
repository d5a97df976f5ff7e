// Fusion across blocks: whoever finishes the last part of a result does the small step that needs all of it.
// Nobody waits, so blocks may run in any order. This is the "threadfence reduction" of CUDA's programming guide.
#include "common.cuh"

// A whole warp calls it after writing its part. It is true in the last of `n_parts` warps, which may then read all
// the parts. The counter must start at zero, and wraps back to zero for the next launch.
INLINE bool last_to_arrive(u32* counter, int n_parts) {
    __syncwarp();
    if (n_parts == 1) return true;
    u32 earlier = 0;
    if (lane() == 0) {
        __threadfence();  // release this warp's part
        earlier = atomicInc(counter, n_parts - 1);
        __threadfence();  // acquire the others'
    }
    __syncwarp();
    return lane_max(earlier) == n_parts - 1;
}

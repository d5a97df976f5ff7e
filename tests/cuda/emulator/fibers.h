// Between the kernels and the scheduler in fibers.cpp.
struct Index {
    unsigned x;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim;

// Wait for every thread of the block that is still running.
void meet_block();

// Wait for these lanes of the warp. The last to come calls `exchange` with what each brought, by lane.
void meet_lanes(unsigned lanes, void* brought, void (*exchange)(unsigned lanes, void** all));

// An asynchronous copy of 16 bytes. Its target is spoilt at once, and filled only when the thread waits.
void start_copy(void* to, const void* from);
void finish_copies();

bool is_shared(const void* at);
}

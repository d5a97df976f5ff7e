// Runs a kernel's blocks one after another, with a fiber for each thread.
//
// A thread runs until it must wait, and a warp until all of it waits for the block. That is the least friendly
// order that CUDA allows, so in one direction or the other a missing barrier reads what is not there yet.
#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "fibers.h"

enum Status { FINE, BAD_ADDRESS, TRAPPED, DEADLOCK };
enum State { READY, AT_LANES, AT_BLOCK, DONE };
constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_COPIES = 16;

struct PendingCopy {
    void* to;
    const void* from;
};

struct Fiber {
    jmp_buf place;
    bool made;
    State state;
    unsigned lanes;
    int n_copies;
};

Index threadIdx, blockIdx, blockDim;
static Fiber fibers[MAX_THREADS];
static void* brought_by[MAX_THREADS];
static unsigned waiting[MAX_THREADS / 32];
static PendingCopy copies[MAX_THREADS][MAX_COPIES];
static const char *shared_start, *shared_stop;
static jmp_buf scheduler;
static sigjmp_buf launch_site;
static void (*kernel)(const void*);
static const void* argument;

static void pause_as(State state) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state;
    if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

static void live() {
    for (;;) {
        kernel(argument);
        if (fibers[threadIdx.x].n_copies) __builtin_trap();  // they could land in the next block's memory
        pause_as(DONE);
    }
}

// ucontext makes a fiber. After that _longjmp switches to it, which needs no system call.
__attribute__((noinline)) static void resume(int thread) {
    static char* stacks = (char*)malloc(MAX_THREADS * STACK_BYTES);
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (fibers[thread].made) _longjmp(fibers[thread].place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, size_t(STACK_BYTES - thread % 64 * 320)};  // spread over the cache
    makecontext(&context, live, 0);
    fibers[thread].made = true;
    setcontext(&context);
}

void meet_block() { pause_as(AT_BLOCK); }

void meet_lanes(unsigned lanes, void* brought, void (*exchange)(unsigned, void**)) {
    int thread = threadIdx.x, first = thread & ~31;
    if (!(lanes >> thread % 32 & 1)) __builtin_trap();
    brought_by[thread] = brought;
    fibers[thread].lanes = lanes;
    waiting[thread / 32] |= 1u << thread % 32;
    if ((waiting[thread / 32] & lanes) == lanes) {
        for (int lane = 0; lane < 32; lane++)
            if (lanes >> lane & 1) {
                if (fibers[first + lane].lanes != lanes) __builtin_trap();
                fibers[first + lane].state = READY;
            }
        waiting[thread / 32] &= ~lanes;
        if (exchange) exchange(lanes, brought_by + first);
        return pause_as(READY);  // so that the lanes keep their order
    }
    pause_as(AT_LANES);
}

bool is_shared(const void* at) { return shared_start <= at && at < shared_stop; }

void start_copy(void* to, const void* from) {
    int& count = fibers[threadIdx.x].n_copies;
    if (count == MAX_COPIES || !is_shared(to) || is_shared(from) || ((size_t)to | (size_t)from) % 16) __builtin_trap();
    memset(to, 0xFF, 16);  // NaN
    copies[threadIdx.x][count++] = {to, from};
}

void finish_copies() {
    int& count = fibers[threadIdx.x].n_copies;
    for (int i = 0; i < count; i++) memcpy(copies[threadIdx.x][i].to, copies[threadIdx.x][i].from, 16);
    count = 0;
}

static Status run_block(int threads, bool backwards) {
    for (int thread = 0; thread < threads; thread++) fibers[thread].state = READY;
    for (bool more = true; more;) {
        for (int warp = 0; warp < threads; warp += 32)
            for (bool moved = true; moved;) {
                moved = false;
                for (int i = warp; i < warp + 32; i++) {
                    int thread = backwards ? threads - 1 - i : i;
                    if (fibers[thread].state == READY) resume(thread), moved = true;
                }
            }
        more = false;
        for (int thread = 0; thread < threads; thread++) {
            if (fibers[thread].state == AT_LANES) return DEADLOCK;
            if (fibers[thread].state == AT_BLOCK) fibers[thread].state = READY, more = true;
        }
    }
    return FINE;
}

static void on_signal(int number) { siglongjmp(launch_site, number == SIGSEGV ? BAD_ADDRESS : TRAPPED); }

extern "C" int launch(void (*entry)(const void*), const void* args, int blocks, int threads, bool backwards,
                      char* shared, size_t shared_bytes) {
    const int SIGNALS[] = {SIGSEGV, SIGILL, SIGTRAP, SIGFPE};
    struct sigaction ours = {}, theirs[4];
    ours.sa_handler = on_signal;
    for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &ours, &theirs[i]);
    kernel = entry, argument = args, blockDim.x = threads;
    shared_start = shared, shared_stop = shared + shared_bytes;
    volatile int status = sigsetjmp(launch_site, 1);
    for (int i = 0; i < blocks && status == FINE; i++) {
        memset(shared, 0xFF, shared_bytes);  // NaN
        blockIdx.x = backwards ? blocks - 1 - i : i;
        status = run_block(threads, backwards);
    }
    if (status != FINE) memset(fibers, 0, sizeof fibers), memset(waiting, 0, sizeof waiting);
    for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &theirs[i], nullptr);
    return status;
}

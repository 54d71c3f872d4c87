/* Runs a grid of CUDA thread blocks on one CPU thread.

   Each of a block's threads is a coroutine, which runs until it reaches a barrier or a shuffle. As on a GPU, all
   threads of the block, or of the warp, must then be at the same one. The order of blocks, warps and threads changes
   from block to block, so a kernel that lacks a barrier fails in one of them. */

#undef _FORTIFY_SOURCE /* It takes a jump to another stack for a fault. */
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { THREADS = 256, WARP = 32, SHARED_BYTES = 48 << 10, STACK_BYTES = 64 << 10 };
enum { FINE, DIVERGED, MISALIGNED };

/* What a kernel reads and writes, as words. `double.py` has the same order. */
struct thread {
    int64_t tid, ctaid, nctaid, bits, distance, misaligned;
    const int64_t *words;
    char *shared;
    void (*pause)(int64_t place);
    /* Where it waits: above 0 at a barrier, below 0 at a shuffle, and 0 once it has returned. */
    int64_t place;
    jmp_buf jump;
};

static struct thread threads[THREADS], *running;
static _Alignas(64) char stacks[THREADS][STACK_BYTES], shared[SHARED_BYTES];
static jmp_buf scheduler;
static void (*kernel)(struct thread *);
static int are_started;

static void pause_at(int64_t place) {
    running->place = place;
    if (!_setjmp(running->jump)) _longjmp(scheduler, 1);
}

static void resume(struct thread *thread) {
    running = thread;
    if (!_setjmp(scheduler)) _longjmp(thread->jump, 1);
}

static void serve(void) {
    for (;;) {
        pause_at(0);
        kernel(running);
    }
}

static void start(int number) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[number], .ss_size = STACK_BYTES};
    makecontext(&context, serve, 0);
    running = &threads[number];
    *running = (struct thread){.tid = number, .shared = shared, .pause = pause_at};
    if (!_setjmp(scheduler)) setcontext(&context);
}

static int are_together(const struct thread *first, int count) {
    for (int n = 1; n < count; n++)
        if (first[n].place != first->place) return 0;
    return 1;
}

/* Until its threads reach a barrier or return. */
static int run_warp(struct thread *warp, int backwards) {
    for (;;) {
        for (int lane = 0; lane < WARP; lane++) resume(&warp[backwards ? WARP - 1 - lane : lane]);
        if (!are_together(warp, WARP)) return DIVERGED;
        if (warp->place >= 0) return FINE;
        int64_t bits[WARP];
        for (int lane = 0; lane < WARP; lane++) bits[lane] = warp[lane].bits;
        for (int lane = 0; lane < WARP; lane++) warp[lane].bits = bits[lane ^ warp[lane].distance];
    }
}

static int run_block(int backwards) {
    do {
        for (int first = 0; first < THREADS; first += WARP)
            if (run_warp(&threads[backwards ? THREADS - WARP - first : first], backwards)) return DIVERGED;
        if (!are_together(threads, THREADS)) return DIVERGED;
    } while (threads->place);
    for (int n = 0; n < THREADS; n++)
        if (threads[n].misaligned) return MISALIGNED;
    return FINE;
}

int run_grid(void (*function)(struct thread *), int64_t blocks, const int64_t *words, int backwards) {
    for (int n = 0; n < THREADS && !are_started; n++) start(n);
    kernel = function;
    int fault = FINE;
    for (int64_t block = 0; block < blocks && !fault; block++) {
        memset(shared, 0xFF, SHARED_BYTES);
        for (int n = 0; n < THREADS; n++) {
            threads[n].ctaid = backwards ? blocks - 1 - block : block;
            threads[n].nctaid = blocks;
            threads[n].words = words;
        }
        fault = run_block((backwards + block) % 2);
    }
    are_started = !fault;
    return fault;
}

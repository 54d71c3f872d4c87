/* Computes a real matrix product for motune's LD_PRELOAD library, by cutting it into blocks for the generated kernels.
 * It also manages the kernels' working memory.
 *
 * A "level" is the precision of the product, and OWN_LEVEL is the type's own. At a lowered level, the kernel returns
 * "readings": estimates of the block's size and error. The guard compares them with the call's limits, and a block that
 * fails is computed again at OWN_LEVEL. */
#define _GNU_SOURCE
#include <assert.h>
#include <math.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/mman.h>

#include "routines.h"

/* The arguments of one kernel call. motune/backends/cpu/blas.py generates the functions below, and mirrors this layout.
 * `motune_slab` returns the inner dimension of a block, or 0 if the level has no kernels for the type. */
struct job {
    int64_t level, is_double, adds, a_is_transposed, b_is_transposed, is_narrow;
    void *a, *b, *c, *alpha;
    struct readings *readings;
    void *memory;
    int64_t capacity, threads;
    int64_t rows, columns, depth, a_pitch, b_pitch, c_pitch;
};
int motune_can_run(void);
const char *motune_level_name(int64_t level);
int64_t motune_slab(int64_t level, int64_t is_double);
int motune_product(const struct job *);

enum {
    /* A block of c has at most MAX_EXTENT rows and columns, and then needs at most ARENA_BYTES plus THREAD_BYTES for
     * each thread. Pages that no call touches cost nothing. */
    MAX_EXTENT = 4096,
    ARENA_BYTES = 48 << 20,
    THREAD_BYTES = 2 << 20,
    MAX_THREADS = 256,
    NARROW_COLUMNS = 128,
    /* The most workspaces that are kept between calls. */
    KEPT = 64,
    HEADER_BYTES = 4096,
};

/* The header of a mapping of `nbytes` bytes. The kernels' memory starts HEADER_BYTES into it. */
struct workspace {
    int64_t nbytes;
};

/* The workspaces that no call is using. They are exchanged atomically, so there is no lock that a fork could leave
 * held. */
static struct workspace *_Atomic idle[KEPT];

static int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }

static bool is_wide(enum type type) { return type == DOUBLE || type == COMPLEX_DOUBLE; }

bool can_run(void) { return motune_can_run(); }

const char *level_name(int level) { return motune_level_name(level); }

bool has_level(enum type type, int level) { return motune_slab(level, is_wide(type)) > 0; }

bool begin_call(struct call *call) {
    call->threads = call->threads < 1 ? 1 : least(call->threads, MAX_THREADS);
    int64_t nbytes = ARENA_BYTES + (int64_t)call->threads * THREAD_BYTES;
    for (int slot = 0; slot < KEPT; slot++) {
        struct workspace *kept = idle[slot] ? atomic_exchange(&idle[slot], NULL) : NULL;
        if (kept && kept->nbytes >= nbytes) return (call->workspace = kept);
        if (kept) munmap(kept, kept->nbytes);
    }
    void *memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
    madvise(memory, nbytes, MADV_HUGEPAGE);
    call->workspace = memory;
    call->workspace->nbytes = nbytes;
    return true;
}

void end_call(struct call *call) {
    for (int slot = 0; slot < KEPT; slot++) {
        struct workspace *none = NULL;
        if (atomic_compare_exchange_strong(&idle[slot], &none, call->workspace)) return;
    }
    munmap(call->workspace, call->workspace->nbytes);
}

/* c = alpha a b, or c += alpha a b. The rows of c are contiguous. */
struct product {
    enum type type;
    int64_t m, n, k;
    double alpha;
    bool adds;
    struct matrix a, b, c;
};

static int64_t itemsize(enum type type) { return type == DOUBLE ? sizeof(double) : sizeof(float); }

/* The submatrix of x whose top left entry is (row, column). */
static struct matrix from(struct matrix x, enum type type, int64_t row, int64_t column) {
    return (struct matrix){(char *)x.data + (row * x.down + column * x.across) * itemsize(type), x.down, x.across};
}

static struct matrix transposed(struct matrix x) { return (struct matrix){x.data, x.across, x.down}; }

static int64_t pitch(struct matrix x, enum type type) { return (x.across == 1 ? x.down : x.across) * itemsize(type); }

/* Runs the kernel on one block, and returns its readings, with size and error divided by the root of k. */
static struct readings run_block(struct call *call, int level, struct product p) {
    struct readings readings = {0};
    float single = p.alpha;
    struct job job = {
        level, p.type == DOUBLE, p.adds, p.a.across != 1, p.b.across != 1, p.n <= NARROW_COLUMNS,
        p.a.data, p.b.data, p.c.data, p.type == DOUBLE ? (void *)&p.alpha : &single, &readings,
        (char *)call->workspace + HEADER_BYTES, call->workspace->nbytes - HEADER_BYTES, call->threads,
        p.m, p.n, p.k, pitch(p.a, p.type), pitch(p.b, p.type), pitch(p.c, p.type),
    };
    int refused = motune_product(&job);
    assert(!refused);
    readings.size /= sqrt(p.k);
    readings.error /= sqrt(p.k);
    return readings;
}

/* Records a block's readings, and returns whether they are within the call's limits. A block with an infinity or a NaN
 * never passes, since a lowered level does not put those in the same entries as the BLAS would. */
static bool passes(struct call *call, struct readings x) {
    if (!isfinite(x.size + x.error)) return false;
    struct readings *seen = &call->seen;
    *seen = (struct readings){fmax(seen->size, x.size), fmax(seen->error, x.error), fmax(seen->relative, x.relative),
                              fmax(seen->residual, x.residual), seen->condition};
    const struct readings *most = call->limits;
    return !most || (x.size <= most->size && x.error <= most->error && x.relative <= most->relative &&
                     x.residual <= most->residual);
}

/* Returns the block size that splits an extent evenly into the fewest blocks of at most MAX_EXTENT. */
static int64_t even_part(int64_t extent) {
    int64_t parts = (extent + MAX_EXTENT - 1) / MAX_EXTENT;
    return (extent + parts - 1) / parts;
}

/* Computes a product block by block, and redoes at OWN_LEVEL each block that fails the guard. */
static void run_blocks(struct call *call, int level, struct product p) {
    int64_t rows = even_part(p.m), columns = even_part(p.n), depth = motune_slab(level, p.type == DOUBLE);
    for (int64_t i = 0; i < p.m; i += rows)
        for (int64_t j = 0; j < p.n; j += columns)
            for (int64_t k = 0; k < p.k; k += depth) {
                struct product block = {
                    p.type, least(rows, p.m - i), least(columns, p.n - j), least(depth, p.k - k), p.alpha,
                    p.adds || k > 0, from(p.a, p.type, i, k), from(p.b, p.type, k, j), from(p.c, p.type, i, j),
                };
                struct readings readings = run_block(call, level, block);
                if (level == OWN_LEVEL || passes(call, readings)) continue;
                /* The old c is not kept, so a block that was added to c is undone by subtracting the same product.
                 * Rounding at most doubles a value, so this loses no more accuracy than full precision does itself. */
                call->fired = true;
                struct product undoing = block;
                undoing.alpha = -block.alpha;
                if (block.adds) run_block(call, level, undoing);
                run_blocks(call, OWN_LEVEL, block);
            }
}

/* c = beta c. A beta of 0 clears c without reading it. */
static void scale(struct product p, double beta) {
    for (int64_t i = 0; i < p.m; i++) {
        double *doubles = from(p.c, p.type, i, 0).data;
        float *singles = (float *)doubles;
        if (p.type == DOUBLE)
            for (int64_t j = 0; j < p.n; j++) doubles[j] = beta ? doubles[j] * beta : 0;
        else
            for (int64_t j = 0; j < p.n; j++) singles[j] = beta ? singles[j] * (float)beta : 0;
    }
}

/* c = alpha a b + beta c. If the rows of c are not contiguous, the transposed product is computed instead. */
void multiply(struct call *call, int level, enum type type, int64_t m, int64_t n, int64_t k, double alpha,
              struct matrix a, struct matrix b, double beta, struct matrix c) {
    if (m == 0 || n == 0) return;
    struct product p = {type, m, n, k, alpha, beta != 0, a, b, c};
    if (c.across != 1)
        p = (struct product){type, n, m, k, alpha, beta != 0, transposed(b), transposed(a), transposed(c)};
    bool is_empty = k == 0 || alpha == 0;
    if (beta != 1 && (p.adds || is_empty)) scale(p, beta);
    if (!is_empty) run_blocks(call, level, p);
}

/* Declares the plain C loops that the LD_PRELOAD library's BLAS and LAPACK routines use for work that is too small, or
 * of the wrong shape, for a generated matrix-product kernel.
 *
 * They run at the type's own precision, on one thread. Each is written once, in a `loops_*.h`, and compiled for float
 * and for double into a `struct loops` table, so the algorithms above them need not know the type. */
#ifndef MOTUNE_LOOPS_H
#define MOTUNE_LOOPS_H

#include "routines.h"

enum {
#if defined __AVX512F__
    VECTOR_BYTES = 64,
#elif defined __AVX__
    VECTOR_BYTES = 32,
#else
    VECTOR_BYTES = 16,
#endif
    /* A tile is the block of accumulators that the inner loop keeps in registers. With its operands it fits in 16. A
     * strip is a packed, contiguous matrix that is as wide as a tile. */
    TILE_ROWS = 4,
    TILE_VECTORS = VECTOR_BYTES == 16 ? 2 : 3,
    STRIP_BYTES = TILE_VECTORS * VECTOR_BYTES,
    /* `solve` packs SOLVE_STRIPS strips at a time. `add_gram` packs GRAM_DEPTH rows of each, which stay in the L1
     * cache. */
    SOLVE_STRIPS = 4,
    GRAM_DEPTH = (24 << 10) / STRIP_BYTES,
    /* The bytes per matrix row of the random vectors that `growth` uses to estimate a condition number. */
    PROBE_BYTES = 32,
};

/* One triangle of a square matrix. The other is never read. With `is_unit`, the diagonal is all ones and is not
 * read. */
struct triangle {
    struct matrix entries;
    int64_t n;
    bool is_lower, is_unit;
};

struct complex_number {
    double re, im;
};

/* The loops for one real type. `load` reads one number of that type as a double. */
struct loops {
    int64_t itemsize;
    double (*load)(const void *);

    /* b = inverse(t) b. */
    void (*solve)(struct triangle t, int64_t columns, struct matrix b, void *scratch);
    /* c = alpha a a' + beta c, where a has k > 0 columns. */
    void (*add_gram)(struct triangle c, int64_t k, double alpha, struct matrix a, double beta, void *scratch);

    /* Unblocked factorisations, which return LAPACK's `info`. `cholesky` leaves a lower factor. `lu` and `swap_rows`
     * need contiguous columns. */
    int64_t (*cholesky)(int64_t n, struct matrix a);
    int64_t (*lu)(int64_t m, int64_t n, struct matrix a, int64_t *pivots);
    /* Swaps row i with row `pivots[i] - 1`, for each i below `count` in turn. */
    void (*swap_rows)(int64_t count, const int64_t *pivots, int64_t columns, struct matrix a);

    /* The sum of (x[i] / unit)^2. */
    double (*squares)(int64_t count, const void *x, double unit);
    /* Estimates how much the triangles' inverses magnify a vector. It solves with each triangle in turn, starting from
     * random vectors with entries of +size or -size, and returns the root mean square of the solutions. */
    double (*growth)(int count, const struct triangle *triangles, double size, void *scratch);

    /* Helpers for complex gemm: scale c in place, copy b, and expand each column x of a into x and i x. Entries and
     * strides count complex numbers. `to` is a real matrix with contiguous columns and no gaps. */
    void (*scale_complex)(int64_t m, int64_t n, struct complex_number factor, struct matrix c);
    void (*copy_complex)(int64_t m, int64_t n, struct matrix b, void *to);
    void (*expand_complex)(int64_t m, int64_t n, struct complex_number factor, struct matrix a, bool conjugates_a,
                           bool conjugates_b, void *to);
};

extern const struct loops single_loops, double_loops;

static inline const struct loops *loops_of(enum type type) {
    return type == SINGLE || type == COMPLEX_SINGLE ? &single_loops : &double_loops;
}

static inline int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }

static inline int64_t round_up(int64_t x, int64_t unit) { return (x + unit - 1) / unit * unit; }

static inline struct matrix transpose(struct matrix x) { return (struct matrix){x.data, x.across, x.down}; }

static inline struct triangle transpose_triangle(struct triangle t) {
    return (struct triangle){transpose(t.entries), t.n, !t.is_lower, t.is_unit};
}

/* Returns the scratch bytes that `solve` or `add_gram` needs for a triangle of n rows. They must be vector-aligned. */
static inline int64_t leaf_scratch(int64_t n, int64_t itemsize) {
    int64_t rows = round_up(n, TILE_ROWS);
    int64_t solve = rows * SOLVE_STRIPS * STRIP_BYTES + rows * (rows + TILE_ROWS) / 2 * itemsize;
    int64_t gram = round_up(n * itemsize, STRIP_BYTES) * GRAM_DEPTH;
    return solve > gram ? solve : gram;
}

#endif

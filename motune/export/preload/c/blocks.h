/* Declares the recursive building blocks of the LD_PRELOAD library's trsm, syrk and factorisations.
 *
 * Each halves its triangle until the plain loops of loops.h can take it, and passes the rectangle between the halves to
 * `multiply`. Those rectangles hold most of the work, and only they run at a lowered precision, the call's "level".
 * OWN_LEVEL is the type's own precision, and the "guard" is the run-time accuracy check that falls back to it. */
#ifndef MOTUNE_BLOCKS_H
#define MOTUNE_BLOCKS_H

#include "loops.h"

enum {
    /* The most rows of a triangle that the plain loops take. SMALL_LEAF applies where products are much faster than the
     * loops, because they are lowered or multi-threaded. */
    LEAF = 256,
    SMALL_LEAF = 128,
    /* With an extent below this, rounding the operands and guarding the result cost more than a level saves. */
    MIN_LOWERED_EXTENT = 64,
};

/* The state of one call of a routine on real matrices. */
struct work {
    struct call *call;
    enum type type;
    const struct loops *loops;
    /* The call's level, or OWN_LEVEL if the call is too small to lower or the guard has refused it. */
    int level;
    void *scratch;
};

/* Initialises the work, with scratch memory for triangles of up to n rows. Returns false if there is no memory. */
bool begin_work(struct work *, struct call *, enum type, bool is_worth_lowering, int64_t n);
void end_work(struct work *);

/* c = alpha a b + beta c, at the work's level if the product is large enough. */
void update(const struct work *, int64_t m, int64_t n, int64_t k, double alpha, struct matrix a, struct matrix b,
            double beta, struct matrix c);

/* b = inverse(t) b. */
void solve_triangle(const struct work *, struct triangle t, int64_t columns, struct matrix b);

/* c = alpha a a' + beta c, where a has k > 0 columns. */
void update_triangle(const struct work *, struct triangle c, int64_t k, double alpha, struct matrix a, double beta);

/* A column-major matrix with leading dimension `pitch`. */
static inline struct matrix by_columns(const void *data, int64_t pitch) {
    return (struct matrix){(void *)data, 1, pitch};
}

/* The submatrix of x whose top left entry is (row, column). */
static inline struct matrix corner(const struct work *w, struct matrix x, int64_t row, int64_t column) {
    return (struct matrix){(char *)x.data + (row * x.down + column * x.across) * w->loops->itemsize, x.down, x.across};
}

/* The size of the first of two halves, for n > 8. It is a whole number of tiles. */
static inline int64_t first_half(int64_t n) { return round_up(n / 2, 8); }

#endif

/* Recursive triangular solve and symmetric rank-k update, on which the LD_PRELOAD library's trsm, syrk and
 * factorisations are built.
 *
 * Each splits its triangle into two smaller triangles and a rectangle. The rectangle is a matrix product, which may run
 * at the call's lowered precision (its "level"). A small triangle, a "leaf", runs in plain loops at OWN_LEVEL, the
 * type's own precision. blocks.h documents the public functions. */
#include "blocks.h"

#include <stdlib.h>

enum { CACHE_LINE = 64 };

bool begin_work(struct work *w, struct call *call, enum type type, bool is_worth_lowering, int64_t n) {
    const struct loops *loops = loops_of(type);
    int64_t nbytes = leaf_scratch(smaller(n, LEAF), loops->itemsize) + n * PROBE_BYTES;
    void *scratch = aligned_alloc(CACHE_LINE, round_up(nbytes + 1, CACHE_LINE));
    *w = (struct work){call, type, loops, is_worth_lowering ? call->level : OWN_LEVEL, scratch};
    return scratch;
}

void end_work(struct work *w) { free(w->scratch); }

void update(const struct work *w, int64_t m, int64_t n, int64_t k, double alpha, struct matrix a, struct matrix b,
            double beta, struct matrix c) {
    int level = smaller(smaller(m, n), k) < MIN_LOWERED_EXTENT ? OWN_LEVEL : w->level;
    multiply(w->call, level, w->type, m, n, k, alpha, a, b, beta, c);
}

/* Whether a triangle is small enough to go to the plain loops without another split. */
static bool is_leaf(const struct work *w, struct triangle t) {
    return t.n <= (w->level == OWN_LEVEL && w->call->threads == 1 ? LEAF : SMALL_LEAF);
}

/* A triangle split into two smaller ones and a rectangle. The rectangle has the columns of `first` and the rows of
 * `second`, so `first` is the top of a lower triangle and the bottom of an upper one. */
struct halves {
    struct triangle first, second;
    int64_t first_row, second_row;
    struct matrix rectangle;
};

static struct halves halve(const struct work *w, struct triangle t) {
    int64_t half = first_half(t.n);
    struct triangle top = {t.entries, half, t.is_lower, t.is_unit};
    struct triangle bottom = {corner(w, t.entries, half, half), t.n - half, t.is_lower, t.is_unit};
    if (t.is_lower) return (struct halves){top, bottom, 0, half, corner(w, t.entries, half, 0)};
    return (struct halves){bottom, top, half, 0, corner(w, t.entries, 0, half)};
}

/* b = inverse(t) b. */
void solve_triangle(const struct work *w, struct triangle t, int64_t columns, struct matrix b) {
    if (t.n == 0 || columns == 0) return;
    if (is_leaf(w, t)) {
        w->loops->solve(t, columns, b, w->scratch);
        return;
    }
    struct halves h = halve(w, t);
    struct matrix first = corner(w, b, h.first_row, 0), second = corner(w, b, h.second_row, 0);
    solve_triangle(w, h.first, columns, first);
    update(w, h.second.n, columns, h.first.n, -1, h.rectangle, first, 1, second);
    solve_triangle(w, h.second, columns, second);
}

/* c = alpha a a' + beta c, on one triangle of c. */
void update_triangle(const struct work *w, struct triangle c, int64_t k, double alpha, struct matrix a, double beta) {
    if (is_leaf(w, c)) {
        w->loops->add_gram(c, k, alpha, a, beta, w->scratch);
        return;
    }
    struct halves h = halve(w, c);
    struct matrix first = corner(w, a, h.first_row, 0), second = corner(w, a, h.second_row, 0);
    update_triangle(w, h.first, k, alpha, first, beta);
    update(w, h.second.n, h.first.n, k, alpha, second, transpose(first), beta, h.rectangle);
    update_triangle(w, h.second, k, alpha, second, beta);
}

/* Implements LAPACK's potrf, getrf, posv and gesv for motune's LD_PRELOAD library, by recursive Cholesky and LU.
 *
 * The large matrix products inside run at the call's "level", a lowered precision. OWN_LEVEL is the type's own. A
 * lowered factorisation is guarded: if it fails, or its condition estimate is over the limit, it is redone at OWN_LEVEL
 * from a backup of the matrix. The `factor` functions that return an integer return LAPACK's `info`. */
#include <math.h>
#include <stdlib.h>

#include "condition.h"

enum {
    /* The recursion stops at this many columns, which are factorised one at a time. */
    PANEL = 16,
    /* A matrix up to this size is not lowered: too little of its work is in large products to pay for the guard. */
    MAX_UNLOWERED = 2 * SMALL_LEAF,
};

/* Overwrites the lower triangle of a with its Cholesky factor. */
static int64_t factor_cholesky(const struct work *w, int64_t n, struct matrix a) {
    if (n <= PANEL) return w->loops->cholesky(n, a);
    int64_t half = first_half(n), rest = n - half;
    struct matrix below = corner(w, a, half, 0), last = corner(w, a, half, half);
    int64_t info = factor_cholesky(w, half, a);
    if (info) return info;
    solve_triangle(w, (struct triangle){a, half, .is_lower = true}, rest, transpose(below));
    update_triangle(w, (struct triangle){last, rest, .is_lower = true}, half, -1, below, 1);
    info = factor_cholesky(w, rest, last);
    return info ? half + info : 0;
}

/* Overwrites a with its LU factors, with partial pivoting. A zero pivot does not stop it: the factors are completed,
 * and the first such column is returned, counted from 1. */
static int64_t factor_lu(const struct work *w, int64_t m, int64_t n, struct matrix a, int64_t *pivots) {
    if (m == 0 || n == 0) return 0;
    if (n <= PANEL && n <= m) return w->loops->lu(m, n, a, pivots);
    /* A wide matrix has all its pivots in its leading square. */
    int64_t half = n > m ? m : first_half(n), rest = n - half;
    struct matrix right = corner(w, a, 0, half), below = corner(w, a, half, 0), last = corner(w, a, half, half);

    int64_t info = factor_lu(w, m, half, a, pivots);
    w->loops->swap_rows(half, pivots, rest, right);
    solve_triangle(w, (struct triangle){a, half, .is_lower = true, .is_unit = true}, rest, right);
    if (half == m) return info;

    update(w, m - half, rest, half, -1, below, right, 1, last);
    int64_t later = factor_lu(w, m - half, rest, last, pivots + half);
    w->loops->swap_rows(rest, pivots + half, half, below);
    for (int64_t i = half; i < n; i++) pivots[i] += half;
    return info || !later ? info : half + later;
}

/* A matrix to factorise in place, and the triangles that its two factors will occupy. Only LU has pivots. */
struct factors {
    struct region matrix;
    struct triangle lower, upper;
    int64_t *pivots;
};

static int64_t factor(const struct work *w, const struct factors *f) {
    if (f->matrix.part == WHOLE) return factor_lu(w, f->matrix.m, f->matrix.n, f->matrix.entries, f->pivots);
    return factor_cholesky(w, f->lower.n, f->lower.entries);
}

/* Factorises at the work's level, and again at OWN_LEVEL if the guard rejects the result. Rounding at a lowered level
 * can make a good matrix fail, so a nonzero `info` only ever comes from OWN_LEVEL. */
static int64_t factor_guarded(struct work *w, const struct factors *f) {
    struct backup backup;
    /* Without a backup the guard could not redo the work, so nothing is lowered. */
    if (w->level != OWN_LEVEL && !back_up(w, f->matrix, &backup)) w->level = OWN_LEVEL;
    if (w->level == OWN_LEVEL) return factor(w, f);
    double condition = factor(w, f) ? INFINITY : factors_condition(w, &backup, f->lower, f->upper);
    bool is_accepted = accept_condition(w, condition);
    if (!is_accepted) restore(w, &backup);
    free(backup.copy);
    return is_accepted ? 0 : factor(w, f);
}

/* Factorises, and then solves for the `sides` columns of b, which may be none. Returns false if there is no memory. The
 * guard's check of the factors also covers the solves, and comes before them, so b needs no backup. */
static bool factor_and_solve(struct call *call, enum type type, const struct factors *f, int64_t sides, struct matrix b,
                             int64_t *info) {
    struct work w;
    if (!begin_work(&w, call, type, f->lower.n > MAX_UNLOWERED, f->lower.n)) return false;
    *info = factor_guarded(&w, f);
    if (*info == 0) {
        if (f->pivots) w.loops->swap_rows(f->lower.n, f->pivots, sides, b);
        solve_triangle(&w, f->lower, sides, b);
        solve_triangle(&w, f->upper, sides, b);
    }
    end_work(&w);
    return true;
}

static struct factors lu_factors(int64_t m, int64_t n, struct matrix a, int64_t *pivots) {
    struct triangle lower = {a, smaller(m, n), .is_lower = true, .is_unit = true}, upper = {a, .n = smaller(m, n)};
    return (struct factors){{a, m, n, WHOLE}, lower, upper, pivots};
}

bool run_posv(struct call *call, enum type type, char uplo, int64_t n, int64_t nrhs, void *a, int64_t lda, void *b,
              int64_t ldb, int64_t *info) {
    struct matrix stored = by_columns(a, lda);
    struct triangle lower = {uplo == 'L' ? stored : transpose(stored), n, .is_lower = true};
    struct factors f = {{stored, n, n, uplo == 'L' ? LOWER_HALF : UPPER_HALF}, lower, transpose_triangle(lower), NULL};
    return factor_and_solve(call, type, &f, nrhs, by_columns(b, ldb), info);
}

bool run_potrf(struct call *call, enum type type, char uplo, int64_t n, void *a, int64_t lda, int64_t *info) {
    return run_posv(call, type, uplo, n, 0, a, lda, NULL, 0, info);
}

bool run_gesv(struct call *call, enum type type, int64_t n, int64_t nrhs, void *a, int64_t lda, int64_t *pivots,
              void *b, int64_t ldb, int64_t *info) {
    struct factors f = lu_factors(n, n, by_columns(a, lda), pivots);
    return factor_and_solve(call, type, &f, nrhs, by_columns(b, ldb), info);
}

bool run_getrf(struct call *call, enum type type, int64_t m, int64_t n, void *a, int64_t lda, int64_t *pivots,
               int64_t *info) {
    struct factors f = lu_factors(m, n, by_columns(a, lda), pivots);
    return factor_and_solve(call, type, &f, 0, by_columns(NULL, 0), info);
}

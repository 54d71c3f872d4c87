/* Implements BLAS syrk and trsm for motune's LD_PRELOAD library, by reducing all their options to the recursive
 * `update_triangle` and `solve_triangle` of blocks.h.
 *
 * Large calls run at the call's "level", a lowered precision. A lowered trsm is guarded: if the triangle's condition
 * estimate is over the limit, it runs at OWN_LEVEL, the type's own precision, instead. */
#include "condition.h"

enum {
    /* The recursion reads each row of a several times, so syrk takes as many columns at once as stay in the cache. */
    SYRK_DEPTH = 512,
    /* trsm is only lowered from this many right-hand sides. With fewer, the guard adds more than a few percent. */
    MIN_LOWERED_SIDES = 128,
};

/* x = factor x. A factor of 0 reads nothing. */
static void scale(const struct work *w, int64_t m, int64_t n, double factor, struct matrix x) {
    update(w, m, n, 0, 0, x, x, factor, x);
}

bool run_syrk(struct call *call, enum type type, char uplo, char trans, int64_t n, int64_t k, double alpha,
              const void *a, int64_t lda, double beta, void *c, int64_t ldc) {
    struct work w;
    if (!begin_work(&w, call, type, k >= MIN_LOWERED_EXTENT, n)) return false;
    struct matrix rows = trans == 'N' ? by_columns(a, lda) : transpose(by_columns(a, lda));
    struct triangle half = {by_columns(c, ldc), n, uplo == 'L', false};
    if (alpha == 0 || k == 0)
        for (int64_t j = 0; j < n; j++)
            scale(&w, half.is_lower ? n - j : j + 1, 1, beta, corner(&w, half.entries, half.is_lower ? j : 0, j));
    else
        for (int64_t p = 0; p < k; p += SYRK_DEPTH)
            update_triangle(&w, half, smaller(SYRK_DEPTH, k - p), alpha, corner(&w, rows, 0, p), p ? 1 : beta);
    end_work(&w);
    return true;
}

bool run_trsm(struct call *call, enum type type, char side, char uplo, char transa, char diag, int64_t m, int64_t n,
              double alpha, const void *a, int64_t lda, void *b, int64_t ldb) {
    /* A solve from the right, x t = b, is computed as its transpose, t' x' = b'. */
    bool is_left = side == 'L';
    struct triangle t = {by_columns(a, lda), is_left ? m : n, uplo == 'L', diag == 'U'};
    if ((transa != 'N') == is_left) t = transpose_triangle(t);
    struct matrix sides = is_left ? by_columns(b, ldb) : transpose(by_columns(b, ldb));
    int64_t count = is_left ? n : m;

    struct work w;
    if (!begin_work(&w, call, type, t.n > SMALL_LEAF && count >= MIN_LOWERED_SIDES, t.n)) return false;
    scale(&w, t.n, count, alpha, sides);
    if (alpha != 0) {
        /* The condition estimate needs only the triangle, so it comes before the solve, and b needs no backup. */
        if (w.level != OWN_LEVEL) accept_condition(&w, triangle_condition(&w, t));
        solve_triangle(&w, t, count, sides);
    }
    end_work(&w);
    return true;
}

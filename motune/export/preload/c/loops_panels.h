/* Unblocked Cholesky and LU factorisations of a narrow panel: the base cases of the recursion in factor.c. Both work in
 * place, and return LAPACK's `info`. loops_real.h includes this file, with `real` defined as float or double. */

static int64_t cholesky(int64_t n, struct matrix a) {
    for (int64_t j = 0; j < n; j++) {
        /* A NaN fails this test too. */
        if (!(AT(a, j, j) > 0)) return j + 1;
        real root = AT(a, j, j) = sqrt(AT(a, j, j));
        for (int64_t i = j + 1; i < n; i++) AT(a, i, j) /= root;
        for (int64_t p = j + 1; p < n; p++) {
            real factor = AT(a, p, j);
            for (int64_t i = p; i < n; i++) AT(a, i, p) -= AT(a, i, j) * factor;
        }
    }
    return 0;
}

/* Swaps row i with row `pivots[i] - 1`, for each i below `count` in turn. The columns must be contiguous. */
static void swap_rows(int64_t count, const int64_t *pivots, int64_t columns, struct matrix a) {
    /* A few columns at a time, so that their cache misses overlap. */
    enum { GROUP = 4 };
    for (int64_t left = 0; left < columns; left += GROUP) {
        int64_t width = smaller(GROUP, columns - left);
        real *group = &AT(a, 0, left);
        for (int64_t i = 0; i < count; i++) {
            real *x = group + i, *y = group + pivots[i] - 1;
            for (int64_t j = 0; j < width; j++, x += a.across, y += a.across) {
                real kept = *x;
                *x = *y;
                *y = kept;
            }
        }
    }
}

/* Returns the index of the first entry of the largest magnitude. A NaN is chosen only if it comes first. */
static int64_t largest(int64_t count, const real *x) {
    enum { RUN = 4 * LANES };
    int64_t best = 0;
    real most = fabs(x[0]);
    for (int64_t start = 0; start < count; start += RUN) {
        /* Few runs hold a new largest entry, and this test for one is vectorised. */
        if (start + RUN <= count) {
            int larger = 0;
            _Pragma("GCC unroll 1") for (int i = 0; i < RUN; i++) larger |= fabs(x[start + i]) > most;
            if (!larger) continue;
        }
        for (int64_t i = start; i < smaller(start + RUN, count); i++)
            if (fabs(x[i]) > most) most = fabs(x[best = i]);
    }
    return best;
}

/* y -= a x, where a has contiguous columns, `pitch` apart. */
static void subtract_columns(int64_t m, int64_t n, const real *a, int64_t pitch, const real *x, real *y) {
    enum { SUMS = 4 };
    int64_t i = 0;
    for (; i + SUMS * LANES <= m; i += SUMS * LANES) {
        vector sums[SUMS];
        UNROLLED for (int v = 0; v < SUMS; v++) sums[v] = ((vector *)(y + i))[v];
        for (int64_t j = 0; j < n; j++)
            UNROLLED for (int v = 0; v < SUMS; v++) sums[v] -= ((const vector *)(a + i + j * pitch))[v] * x[j];
        UNROLLED for (int v = 0; v < SUMS; v++) ((vector *)(y + i))[v] = sums[v];
    }
    for (int64_t j = 0; j < n; j++)
        for (int64_t rest = i; rest < m; rest++) y[rest] -= a[rest + j * pitch] * x[j];
}

/* Left-looking LU with partial pivoting, for m >= n. Each column takes all its updates just before its pivot is chosen,
 * so it is written only twice. */
static int64_t lu(int64_t m, int64_t n, struct matrix a, int64_t *pivots) {
    int64_t info = 0;
    for (int64_t j = 0; j < n; j++) {
        real *column = &AT(a, 0, j);
        for (int64_t p = 0; p < j; p++)
            for (int64_t i = p + 1; i < j; i++) column[i] -= AT(a, i, p) * column[p];
        subtract_columns(m - j, j, &AT(a, j, 0), a.across, column, column + j);

        int64_t offset = largest(m - j, column + j) + 1;
        pivots[j] = j + offset;
        swap_rows(1, &offset, n, (struct matrix){&AT(a, j, 0), 1, a.across});

        real pivot = column[j], reciprocal = pivot ? 1 / pivot : 0;
        if (has_reciprocal(pivot))
            for (int64_t i = j + 1; i < m; i++) column[i] *= reciprocal;
        else if (pivot != 0)
            for (int64_t i = j + 1; i < m; i++) column[i] /= pivot;
        else if (!info)
            info = j + 1;
    }
    return info;
}

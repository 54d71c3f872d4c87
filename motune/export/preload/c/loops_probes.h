/* The loops with which condition.c estimates a condition number: a sum of squares, and triangular solves with a few
 * random vectors, the "probes". loops_real.h includes this file, with `real` defined as float or double. */

/* One row of the probes, with a SIMD lane for each random vector. */
typedef real probes __attribute__((vector_size(PROBE_BYTES)));

enum { PROBES = PROBE_BYTES / sizeof(real), PROBE_BAND = 8 };

/* Returns the sum of (entries[i] / unit)^2. */
static double squares(int64_t count, const void *entries, double unit) {
    enum { SUMS = 4 };
    const real *x = entries, scale = 1 / unit;
    vector sums[SUMS] = {0};
    int64_t i = 0;
    for (; i + SUMS * LANES <= count; i += SUMS * LANES)
        UNROLLED for (int v = 0; v < SUMS; v++) {
            vector scaled = ((const vector *)(x + i))[v] * scale;
            sums[v] += scaled * scaled;
        }
    vector sum = sums[0] + sums[1] + sums[2] + sums[3];
    for (; i + LANES <= count; i += LANES) {
        vector scaled = *(const vector *)(x + i) * scale;
        sum += scaled * scaled;
    }
    double total = 0;
    for (; i < count; i++) total += (x[i] * scale) * (x[i] * scale);
    for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    return total;
}

/* Forward substitution for rows `top` up to `end` of x. The terms of the columns before `first` are already
 * subtracted. */
static void divide_rows(struct triangle t, int64_t first, int64_t top, int64_t end, probes *x) {
    for (int64_t i = top; i < end; i++) {
        probes sum = x[i];
        for (int64_t j = first; j < i; j++) sum -= AT(t.entries, i, j) * x[j];
        x[i] = t.is_unit ? sum : sum / AT(t.entries, i, i);
    }
}

/* x = inverse(t) x, for a lower triangle. It goes by bands of rows or of columns, whichever are contiguous. */
static void divide_probes(struct triangle t, probes *restrict x) {
    bool by_rows = t.entries.across == 1 || t.entries.across == -1;
    int64_t top = 0;
    for (; top + PROBE_BAND <= t.n; top += PROBE_BAND) {
        probes band[PROBE_BAND];
        if (by_rows) {
            UNROLLED for (int i = 0; i < PROBE_BAND; i++) band[i] = x[top + i];
            for (int64_t j = 0; j < top; j++)
                UNROLLED for (int i = 0; i < PROBE_BAND; i++) band[i] -= AT(t.entries, top + i, j) * x[j];
            UNROLLED for (int i = 0; i < PROBE_BAND; i++) x[top + i] = band[i];
        }
        divide_rows(t, top, top, top + PROBE_BAND, x);
        if (!by_rows) {
            UNROLLED for (int j = 0; j < PROBE_BAND; j++) band[j] = x[top + j];
            for (int64_t i = top + PROBE_BAND; i < t.n; i++)
                UNROLLED for (int j = 0; j < PROBE_BAND; j++) x[i] -= AT(t.entries, i, top + j) * band[j];
        }
    }
    divide_rows(t, by_rows ? 0 : top, top, t.n, x);
}

static void reverse_probes(int64_t n, probes *x) {
    for (int64_t i = 0, j = n - 1; i < j; i++, j--) {
        probes kept = x[i];
        x[i] = x[j];
        x[j] = kept;
    }
}

/* Estimates how much the triangles' inverses magnify a vector. It solves with each triangle in turn, starting from
 * probes with entries of +size or -size, and returns the root mean square of the solutions. */
static double growth(int count, const struct triangle *triangles, double size, void *scratch) {
    int64_t n = triangles->n;
    probes *x = scratch;
    /* The signs are the top bits of a linear congruential generator. Its seed is fixed, so that estimates repeat. */
    const real signs[] = {size, -size};
    uint64_t state = 1;
    for (int64_t i = 0; i < n; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        for (int lane = 0; lane < PROBES; lane++) x[i][lane] = signs[state >> (63 - lane) & 1];
    }
    for (const struct triangle *t = triangles; t < triangles + count; t++) {
        if (!t->is_lower) reverse_probes(n, x);
        divide_probes(as_lower(*t), x);
        if (!t->is_lower) reverse_probes(n, x);
    }
    return sqrt(squares(n * PROBES, x, 1) / (n * PROBES));
}

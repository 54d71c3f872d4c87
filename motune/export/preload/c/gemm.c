/* Implements BLAS gemm, real and complex, for motune's LD_PRELOAD library. The work is done by `multiply`, at the
 * call's precision "level". OWN_LEVEL is the type's own precision.
 *
 * A complex product becomes one real product with twice the rows and twice the inner dimension (the "depth"). With real
 * and imaginary parts interleaved down each column, b and c already are the real matrices that it needs, and only a is
 * expanded: x (p + i q) = x p + (i x) q, so each column x of a is followed by i x. The terms are those of the usual
 * four real products, and so is the error. */
#include <stdlib.h>

#include "blocks.h"

enum {
    /* A product with m n k below this gains nothing from a lowered precision. */
    MIN_LOWERED_TERMS = 32 * 32 * 32,
    /* A complex product goes by blocks, so that its copies take at most 4 MiB of a and 8 MiB of b. */
    BLOCK_ROWS = 512,
    BLOCK_COLUMNS = 2048,
    BLOCK_DEPTH = 256,
};

struct operand {
    struct matrix entries;
    bool is_conjugated;
};

/* Views a column-major argument as op(x), for a `trans` of 'N', 'T' or 'C'. */
static struct operand operand(char trans, const void *data, int64_t pitch) {
    return (struct operand){trans == 'N' ? by_columns(data, pitch) : transpose(by_columns(data, pitch)), trans == 'C'};
}

static struct complex_number load_complex(const struct loops *loops, const char *x) {
    return (struct complex_number){loops->load(x), loops->load(x + loops->itemsize)};
}

/* The submatrix of a complex matrix whose top left entry is (row, column). */
static struct matrix complex_corner(const struct loops *loops, struct matrix x, int64_t row, int64_t column) {
    int64_t offset = (row * x.down + column * x.across) * 2 * loops->itemsize;
    return (struct matrix){(char *)x.data + offset, x.down, x.across};
}

/* Views a complex matrix with contiguous columns as a real one with twice the rows. */
static struct matrix as_real(struct matrix x) { return by_columns(x.data, 2 * x.across); }

/* c = alpha a b + beta c, where `part` is the type of the real parts. Returns false if there is no memory for the
 * copies. */
static bool multiply_complex(struct call *call, int level, enum type part, int64_t m, int64_t n, int64_t k,
                             struct complex_number alpha, struct operand a, struct operand b,
                             struct complex_number beta, struct matrix c) {
    const struct loops *loops = loops_of(part);
    if (alpha.re == 0 && alpha.im == 0) k = 0;
    bool copies_b = b.entries.down != 1;
    int64_t column_bytes = smaller(k, BLOCK_DEPTH) * 2 * loops->itemsize;
    int64_t a_bytes = 2 * smaller(m, BLOCK_ROWS) * column_bytes;
    char *copies = malloc(a_bytes + copies_b * smaller(n, BLOCK_COLUMNS) * column_bytes + 1);
    if (!copies) return false;

    /* `multiply` takes only real scalars. A complex beta is applied to c beforehand, and a complex alpha to a's
     * copy. */
    if (beta.im != 0) loops->scale_complex(m, n, beta, c);
    double real_alpha = alpha.im == 0 ? alpha.re : 1, real_beta = beta.im == 0 ? beta.re : 1;
    if (alpha.im == 0) alpha.re = 1;
    if (k == 0) multiply(call, level, part, 2 * m, n, 0, 0, c, c, real_beta, as_real(c));

    for (int64_t j = 0; j < n; j += BLOCK_COLUMNS)
        for (int64_t p = 0; p < k; p += BLOCK_DEPTH) {
            int64_t columns = smaller(BLOCK_COLUMNS, n - j), depth = smaller(BLOCK_DEPTH, k - p);
            struct matrix right = complex_corner(loops, b.entries, p, j);
            if (copies_b) {
                loops->copy_complex(depth, columns, right, copies + a_bytes);
                right = by_columns(copies + a_bytes, depth);
            }
            for (int64_t i = 0; i < m; i += BLOCK_ROWS) {
                int64_t rows = smaller(BLOCK_ROWS, m - i);
                struct matrix left = complex_corner(loops, a.entries, i, p);
                loops->expand_complex(rows, depth, alpha, left, a.is_conjugated, b.is_conjugated, copies);
                multiply(call, level, part, 2 * rows, columns, 2 * depth, real_alpha, by_columns(copies, 2 * rows),
                         as_real(right), p ? 1 : real_beta, as_real(complex_corner(loops, c, i, j)));
            }
        }
    free(copies);
    return true;
}

bool run_gemm(struct call *call, enum type type, char transa, char transb, int64_t m, int64_t n, int64_t k,
              const void *alpha, const void *a, int64_t lda, const void *b, int64_t ldb, const void *beta, void *c,
              int64_t ldc) {
    if (m == 0 || n == 0) return true;
    const struct loops *loops = loops_of(type);
    int level = (double)m * n * k < MIN_LOWERED_TERMS ? OWN_LEVEL : call->level;
    struct operand left = operand(transa, a, lda), right = operand(transb, b, ldb);
    if (type == COMPLEX_SINGLE || type == COMPLEX_DOUBLE)
        return multiply_complex(call, level, type == COMPLEX_SINGLE ? SINGLE : DOUBLE, m, n, k,
                                load_complex(loops, alpha), left, right, load_complex(loops, beta), by_columns(c, ldc));
    multiply(call, level, type, m, n, k, loops->load(alpha), left.entries, right.entries, loops->load(beta),
             by_columns(c, ldc));
    return true;
}

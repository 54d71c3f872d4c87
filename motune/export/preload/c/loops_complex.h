/* Scales and copies complex matrices, so that gemm.c can compute a complex product as one real product.
 *
 * Since x (p + i q) = x p + (i x) q, it is enough to expand each column x of a into x and i x, and to read b and c as
 * real matrices with interleaved parts. loops_real.h includes this file, with `real` defined as float or double. */

struct pair {
    real re, im;
};

#define PAIR_AT(x, i, j) (((struct pair *)(x).data)[(i) * (x).down + (j) * (x).across])

/* A copy handles this many rows at a time, so that it uses whole cache lines of a transposed matrix. */
enum { TRANSPOSED_ROWS = 8 };

static struct pair times(struct pair x, struct complex_number factor) {
    real re = factor.re, im = factor.im;
    return (struct pair){x.re * re - x.im * im, x.re * im + x.im * re};
}

static void scale_complex(int64_t m, int64_t n, struct complex_number factor, struct matrix c) {
    for (int64_t j = 0; j < n; j++)
        for (int64_t i = 0; i < m; i++) PAIR_AT(c, i, j) = times(PAIR_AT(c, i, j), factor);
}

/* Copies b to `to`, in column-major order with no gaps. */
static void copy_complex(int64_t m, int64_t n, struct matrix b, void *to) {
    for (int64_t top = 0; top < m; top += TRANSPOSED_ROWS)
        for (int64_t j = 0; j < n; j++)
            for (int64_t i = top; i < smaller(top + TRANSPOSED_ROWS, m); i++)
                ((struct pair *)to)[i + j * m] = PAIR_AT(b, i, j);
}

/* Writes two columns to `to` for each column x of `factor` times a: x, and then i x, or -i x if b is to be
 * conjugated. */
static void expand_complex(int64_t m, int64_t n, struct complex_number factor, struct matrix a, bool conjugates_a,
                           bool conjugates_b, void *to) {
    /* Skip a factor of 1, since multiplying by 1 + 0i would turn an infinity into a NaN. */
    bool scales = factor.re != 1 || factor.im != 0;
    real sign_a = conjugates_a ? -1 : 1, sign_b = conjugates_b ? -1 : 1;
    int64_t rows = a.down == 1 ? m : TRANSPOSED_ROWS;
    for (int64_t top = 0; top < m; top += rows)
        for (int64_t j = 0; j < n; j++) {
            struct pair *restrict plain = (struct pair *)to + 2 * j * m, *restrict turned = plain + m;
            for (int64_t i = top; i < smaller(top + rows, m); i++) {
                struct pair x = {PAIR_AT(a, i, j).re, sign_a * PAIR_AT(a, i, j).im};
                plain[i] = x = scales ? times(x, factor) : x;
                turned[i] = (struct pair){-sign_b * x.im, sign_b * x.re};
            }
        }
}

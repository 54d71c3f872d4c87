/* Register-tiled triangular solve (`solve`) and symmetric rank-k update (`add_gram`), for a triangle that fits in the
 * cache. They are the base cases of the recursion in blocks.c. loops_real.h includes this file, with `real` defined as
 * float or double.
 *
 * Both pack an operand into "strips", contiguous panels of STRIP columns, so that one inner loop serves every layout.
 * Both keep a "tile" of TILE_ROWS by STRIP accumulators in registers, as a gemm micro-kernel does. They skip the tiles
 * outside the triangle, which motune's generated product kernels cannot. */

enum { STRIP = TILE_VECTORS * LANES };

_Static_assert(STRIP % TILE_ROWS == 0, "add_gram takes a tile's rows from one strip");

typedef vector strip_row[TILE_VECTORS];

/* Copies x into strips of `height` rows each. Columns past the last are zero. */
static void pack(int64_t rows, int64_t columns, struct matrix x, int64_t height, strip_row *restrict strips) {
    int64_t whole = columns / STRIP;
    if (x.across == 1)
        for (int64_t i = 0; i < rows; i++)
            for (int64_t s = 0; s < whole; s++)
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    strips[s * height + i][v] = ((vector *)&AT(x, i, s * STRIP))[v];
    else
        for (int64_t j = 0; j < whole * STRIP; j += LANES) {
            strip_row *strip = strips + j / STRIP * height;
            for (int64_t i = 0; i < rows; i++) {
                vector gathered = {0};
                UNROLLED for (int lane = 0; lane < LANES; lane++) gathered[lane] = AT(x, i, j + lane);
                strip[i][j % STRIP / LANES] = gathered;
            }
        }
    if (columns == whole * STRIP) return;
    strip_row *last = memset(strips + whole * height, 0, rows * sizeof(strip_row));
    for (int64_t j = whole * STRIP; j < columns; j++)
        for (int64_t i = 0; i < rows; i++) ((real *)last[i])[j - whole * STRIP] = AT(x, i, j);
}

/* Copies the strips back into x: the inverse of `pack`. */
static void unpack(int64_t rows, int64_t columns, struct matrix x, int64_t height, strip_row *restrict strips) {
    int64_t copied = x.across == 1 ? columns / STRIP : 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t s = 0; s < copied; s++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                ((vector *)&AT(x, i, s * STRIP))[v] = strips[s * height + i][v];
    for (int64_t j = copied * STRIP; j < columns; j++) {
        const real *column = (real *)strips[j / STRIP * height] + j % STRIP;
        for (int64_t i = 0; i < rows; i++) AT(x, i, j) = column[i * STRIP];
    }
}

/* tile -= a b. Entry (i, p) of a is at `a[i + p * step]`. */
static inline __attribute__((always_inline)) void subtract_product(strip_row *tile, int64_t depth, const real *a,
                                                                   int64_t step, strip_row *b) {
    for (int64_t p = 0; p < depth; p++)
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) tile[i][v] -= a[i + p * step] * b[p][v];
}

/* Packs a lower triangle as bands of TILE_ROWS rows, column by column, each band as far as its diagonal. The last band
 * is padded with rows of the identity. If `inverts`, the diagonal holds reciprocals. */
static void pack_triangle(struct triangle t, bool inverts, real *restrict to) {
    for (int64_t top = 0; top < t.n; top += TILE_ROWS) {
        int64_t j = 0;
        if (top + TILE_ROWS <= t.n)
            for (; j < top; j++)
                UNROLLED for (int i = 0; i < TILE_ROWS; i++) *to++ = AT(t.entries, top + i, j);
        for (; j < top + TILE_ROWS; j++)
            for (int64_t i = top; i < top + TILE_ROWS; i++) {
                bool is_stored = i < t.n && j <= i - t.is_unit;
                real entry = is_stored ? AT(t.entries, i, j) : i == j;
                *to++ = i == j && inverts ? 1 / entry : entry;
            }
    }
}

/* Forward substitution, in place, on one strip of right-hand sides. `band` is the output of `pack_triangle`. */
static void solve_strip(int64_t height, const real *band, bool inverts, strip_row *x) {
    for (int64_t top = 0; top < height; top += TILE_ROWS) {
        strip_row tile[TILE_ROWS];
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) tile[i][v] = x[top + i][v];
        subtract_product(tile, top, band, TILE_ROWS, x);
        band += top * TILE_ROWS;
        UNROLLED for (int j = 0; j < TILE_ROWS; j++, band += TILE_ROWS)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                vector solved = x[top + j][v] = inverts ? tile[j][v] * band[j] : tile[j][v] / band[j];
                UNROLLED for (int i = j + 1; i < TILE_ROWS; i++) tile[i][v] -= band[i] * solved;
            }
    }
}

/* b = inverse(t) b. */
static void solve(struct triangle t, int64_t columns, struct matrix b, void *scratch) {
    if (!t.is_lower) b = (struct matrix){&AT(b, t.n - 1, 0), -b.down, b.across};
    t = as_lower(t);
    int64_t height = round_up(t.n, TILE_ROWS);
    strip_row *strips = scratch;
    real *bands = (real *)(strips + SOLVE_STRIPS * height);
    bool inverts = true;
    for (int64_t i = 0; i < t.n && !t.is_unit; i++) inverts &= has_reciprocal(AT(t.entries, i, i));
    pack_triangle(t, inverts, bands);
    for (int64_t j = 0; j < columns; j += SOLVE_STRIPS * STRIP) {
        struct matrix part = {&AT(b, 0, j), b.down, b.across};
        int64_t width = smaller(SOLVE_STRIPS * STRIP, columns - j);
        pack(t.n, width, part, height, strips);
        for (strip_row *strip = strips; strip < strips + (width + STRIP - 1) / STRIP * height; strip += height) {
            memset(strip + t.n, 0, (height - t.n) * sizeof(strip_row));
            solve_strip(height, bands, inverts, strip);
        }
        unpack(t.n, width, part, height, strips);
    }
}

/* c = alpha a a' + beta c, on the part of one tile that lies in the triangle. The strips hold a'. */
static void add_gram_tile(struct triangle c, int64_t top, int64_t left, int64_t depth, real alpha, strip_row *strips,
                          real beta) {
    strip_row negated[TILE_ROWS] = {0};
    const real *rows = (real *)strips[top / STRIP * depth] + top % STRIP;
    subtract_product(negated, depth, rows, STRIP, strips + left / STRIP * depth);
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        if (top + i >= c.n) break;
        real *to = &AT(c.entries, top + i, left);
        int64_t first = c.is_lower ? 0 : top + i - left, end = (c.is_lower ? top + i + 1 : c.n) - left;
        if (first <= 0 && end >= STRIP) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                vector old = {0};
                if (beta) old = ((vector *)to)[v];
                ((vector *)to)[v] = beta * old - alpha * negated[i][v];
            }
            continue;
        }
        strip_row row;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) row[v] = alpha * negated[i][v];
        for (int64_t j = first < 0 ? 0 : first; j < smaller(end, STRIP); j++)
            to[j] = (beta ? beta * to[j] : 0) - ((real *)row)[j];
    }
}

/* c = alpha a a' + beta c, on one triangle of c, where a has k > 0 columns. */
static void add_gram(struct triangle c, int64_t k, double alpha, struct matrix a, double beta, void *scratch) {
    /* The product is symmetric, so c can be transposed to make its rows contiguous. */
    if (c.entries.across != 1) c = transpose_triangle(c);
    for (int64_t p = 0; p < k; p += GRAM_DEPTH) {
        int64_t depth = smaller(GRAM_DEPTH, k - p);
        pack(depth, c.n, (struct matrix){&AT(a, 0, p), a.across, a.down}, depth, scratch);
        for (int64_t left = 0; left < c.n; left += STRIP) {
            int64_t first = c.is_lower ? left : 0, end = c.is_lower ? c.n : smaller(left + STRIP, c.n);
            for (int64_t top = first; top < end; top += TILE_ROWS)
                add_gram_tile(c, top, left, depth, alpha, scratch, p ? 1 : beta);
        }
    }
}

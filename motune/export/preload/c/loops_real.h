/* Defines `LOOPS`, the table of loops for the type `real`. The file that includes this one names both. */
#include <string.h>
#include <tgmath.h>

#include "loops.h"

/* It may be loaded from any array of reals, at any entry. */
typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

enum { LANES = VECTOR_BYTES / sizeof(real) };

#define AT(x, i, j) (((real *)(x).data)[(i) * (x).down + (j) * (x).across])

/* An array stays in registers only if every loop over it is unrolled. */
#define UNROLLED _Pragma("GCC unroll 16")

static double load(const void *x) { return *(const real *)x; }

/* Whether to multiply by 1 / x is as good as to divide by x. */
static bool has_reciprocal(real x) { return isnormal(x) && isnormal(1 / x); }

/* An upper triangle is a lower one with its rows and columns in reverse order. */
static struct triangle as_lower(struct triangle t) {
    if (t.is_lower) return t;
    struct matrix reversed = {&AT(t.entries, t.n - 1, t.n - 1), -t.entries.down, -t.entries.across};
    return (struct triangle){reversed, t.n, true, t.is_unit};
}

#include "loops_complex.h"
#include "loops_panels.h"
#include "loops_probes.h"
#include "loops_tiles.h"

const struct loops LOOPS = {
    .itemsize = sizeof(real),
    .load = load,
    .solve = solve,
    .add_gram = add_gram,
    .cholesky = cholesky,
    .lu = lu,
    .swap_rows = swap_rows,
    .squares = squares,
    .growth = growth,
    .scale_complex = scale_complex,
    .copy_complex = copy_complex,
    .expand_complex = expand_complex,
};

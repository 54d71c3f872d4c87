/* A C template for the LD_PRELOAD library's plain linear-algebra loops. It defines the shared helpers, includes the
 * loops, and collects them in a `struct loops` table. loops_single.c and loops_double.c each include it, after defining
 * the element type `real` and the table's name `LOOPS`. */
#include <string.h>
#include <tgmath.h>

#include "loops.h"

/* A SIMD vector that may be loaded from any array of reals, at any entry, with no further alignment. */
typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

enum { LANES = VECTOR_BYTES / sizeof(real) };

#define AT(x, i, j) (((real *)(x).data)[(i) * (x).down + (j) * (x).across])

/* An array stays in registers only if every loop over it is unrolled. */
#define UNROLLED _Pragma("GCC unroll 16")

static double load(const void *x) { return *(const real *)x; }

/* Whether multiplying by 1 / x can replace dividing by x: both must be normal numbers. */
static bool has_reciprocal(real x) { return isnormal(x) && isnormal(1 / x); }

/* Views any triangle as a lower one. An upper triangle gets its rows and columns in reverse order. */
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

/* Estimates condition numbers for the LD_PRELOAD library's accuracy guard, and backs up a matrix so that a rejected
 * low-precision factorisation can be redone at full precision.
 *
 * The estimate is the root mean square of a matrix's singular values, from its Frobenius norm, times that of their
 * reciprocals, from solving with a few random vectors. `accept_condition` compares it with the call's limit. */
#define _GNU_SOURCE
#include "condition.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

/* The contiguous entries of one column that lie in a region, which is a whole matrix or one triangle of it. */
struct run {
    char *data;
    int64_t count;
};

static struct run column_of(const struct work *w, struct region x, int64_t j) {
    int64_t first = x.part == LOWER_HALF ? j : 0, end = x.part == UPPER_HALF ? j + 1 : x.m;
    return (struct run){corner(w, x.entries, first, j).data, end - first};
}

/* Allocates memory, and asks for huge pages. Faulting in a large copy by small pages would take much of the time that
 * the lower precision saves. */
static void *allocate(int64_t nbytes) {
    char *memory = malloc(nbytes);
    int64_t skipped = -(uintptr_t)memory % HUGE_PAGE;
    if (memory && nbytes >= skipped + HUGE_PAGE)
        madvise(memory + skipped, (nbytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return memory;
}

bool back_up(const struct work *w, struct region x, struct backup *backup) {
    int64_t count = x.part == WHOLE ? x.m * x.n : x.n * (x.n + 1) / 2;
    char *to = allocate(count * w->loops->itemsize);
    *backup = (struct backup){x, to};
    for (int64_t j = 0; to && j < x.n; j++) {
        struct run column = column_of(w, x, j);
        to = mempcpy(to, column.data, column.count * w->loops->itemsize);
    }
    return to;
}

void restore(const struct work *w, const struct backup *backup) {
    const char *from = backup->copy;
    for (int64_t j = 0; j < backup->of.n; j++) {
        struct run column = column_of(w, backup->of, j);
        memcpy(column.data, from, column.count * w->loops->itemsize);
        from += column.count * w->loops->itemsize;
    }
}

/* Returns the magnitude of the first diagonal entry. Squares are summed in units of it, so that a matrix's overall
 * scale cannot make them overflow. */
static double first_pivot(const struct work *w, struct triangle t) {
    return t.is_unit ? 1 : fabs(w->loops->load(t.entries.data));
}

/* Estimates the condition of a triangular matrix. */
double triangle_condition(const struct work *w, struct triangle t) {
    struct triangle stored = t.entries.down == 1 ? t : transpose_triangle(t);
    double unit = first_pivot(w, t), squares = t.is_unit ? t.n : 0;
    for (int64_t j = 0; j < t.n; j++) {
        int64_t first = stored.is_lower ? j + t.is_unit : 0, end = stored.is_lower ? t.n : j + !t.is_unit;
        squares += w->loops->squares(end - first, corner(w, stored.entries, first, j).data, unit);
    }
    return sqrt(squares / t.n) * w->loops->growth(1, &t, unit, w->scratch);
}

/* Estimates the condition of a matrix from its backup and its two triangular factors. */
double factors_condition(const struct work *w, const struct backup *matrix, struct triangle lower,
                         struct triangle upper) {
    double unit = first_pivot(w, lower) * first_pivot(w, upper), squares = 0;
    const char *from = matrix->copy;
    for (int64_t j = 0; j < matrix->of.n; j++) {
        int64_t count = column_of(w, matrix->of, j).count;
        double column = w->loops->squares(count, from, unit);
        /* Only one triangle of a symmetric matrix is stored, so its entries count twice, except on the diagonal. */
        const char *diagonal = from + (matrix->of.part == UPPER_HALF ? j : 0) * w->loops->itemsize;
        squares += matrix->of.part == WHOLE ? column : 2 * column - w->loops->squares(1, diagonal, unit);
        from += count * w->loops->itemsize;
    }
    /* A rectangular matrix is treated as the square that holds its pivots, with entries of the same mean square. */
    double size = sqrt(squares / matrix->of.m / matrix->of.n * lower.n);
    return size * w->loops->growth(2, (struct triangle[]){lower, upper}, unit, w->scratch);
}

bool accept_condition(struct work *w, double condition) {
    struct call *call = w->call;
    if (isfinite(condition)) {
        call->seen.condition = fmax(call->seen.condition, condition);
        if (!call->limits || condition <= call->limits->condition) return true;
    }
    call->fired = true;
    w->level = OWN_LEVEL;
    return false;
}

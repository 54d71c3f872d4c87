/* Implements the "survey" of motune's LD_PRELOAD library: it tries every precision level on copies of a BLAS call's
 * operands, so that a single run of the program gives the times and errors at each call site.
 *
 * dispatch.c calls `begin_survey` before a call, `repeat_own_blas` once the program's own BLAS has run it, and then
 * `end_survey`, which tries the levels. The program goes on with its own BLAS's result, which is also the reference for
 * the errors. Pages are touched before the clock starts. A short call is timed twice, since the first run also pays for
 * the BLAS's buffers and threads. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "interposer.h"

/* A call that takes longer than this is timed only once. */
static const double LONG_SECONDS = 0.1;

/* The state of the survey of one call. */
struct survey {
    const struct request *request;
    /* `before` saves the written operands as they were before the call. `copy` is the request on a second set of
     * copies, on which the levels run. */
    struct operand before[OPERANDS];
    struct request copy;
    int64_t *pivots, info;
    double own_seconds;
    int repeats;
};

/* Returns the part of column j that belongs to the operand, and sets *bytes to its length. For a triangular operand
 * this leaves out the other triangle, which another thread may be using. */
static char *column(struct operand x, enum type type, int64_t j, int64_t *bytes) {
    int64_t first = x.uplo == 'L' ? j : 0, end = x.uplo == 'U' ? j + 1 : x.rows;
    *bytes = (end - first) * entry_bytes(type);
    return (char *)x.data + (j * x.pitch + first) * entry_bytes(type);
}

/* Copies the contents of the operands that the routine writes. */
static void copy_written(const struct operand to[OPERANDS], const struct operand from[OPERANDS], enum type type) {
    for (int i = 0; i < OPERANDS; i++)
        for (int64_t j = 0, bytes; from[i].is_written && j < from[i].columns; j++) {
            char *source = column(from[i], type, j, &bytes), *target = column(to[i], type, j, &bytes);
            memcpy(target, source, bytes);
        }
}

/* Sets `operands` to the request's, with new zeroed memory for each that is written. Returns false if memory runs
 * out. */
static bool allocate_written(struct operand operands[OPERANDS], const struct request *request) {
    bool has_memory = true;
    for (int i = 0; i < OPERANDS; i++) {
        struct operand *x = &operands[i];
        *x = request->operands[i];
        if (!x->is_written) continue;
        x->pitch = x->rows;
        has_memory &= (x->data = calloc(x->rows * x->columns + 1, entry_bytes(request->type))) != NULL;
    }
    return has_memory;
}

static void release(struct survey *survey) {
    for (int i = 0; i < OPERANDS; i++)
        if (survey->before[i].is_written) free(survey->before[i].data), free(survey->copy.operands[i].data);
    free(survey->pivots);
    free(survey);
}

/* Whether to survey a site's call with this number. The length of the run is unknown, so the surveyed calls grow
 * further apart: the 1st, 3rd, 9th and so on. */
static bool is_tried(uint64_t execution) {
    while (execution % 3 == 0) execution /= 3;
    return execution == 1;
}

struct survey *begin_survey(const struct request *request, uint64_t execution) {
    struct survey *survey = is_tried(execution) && request->operations ? malloc(sizeof *survey) : NULL;
    if (!survey) return NULL;
    *survey = (struct survey){.request = request, .copy = *request, .own_seconds = INFINITY};
    survey->pivots = calloc(pivot_count(request) + 1, sizeof(int64_t));
    if (!(allocate_written(survey->before, request) & allocate_written(survey->copy.operands, request)) ||
        !survey->pivots) {
        release(survey);
        return NULL;
    }
    copy_written(survey->before, request->operands, request->type);
    copy_written(request->operands, survey->before, request->type);
    return survey;
}

bool repeat_own_blas(struct survey *survey, double seconds) {
    survey->own_seconds = fmin(survey->own_seconds, seconds);
    if (++survey->repeats > 1 || seconds > LONG_SECONDS) return false;
    copy_written(survey->request->operands, survey->before, survey->request->type);
    return true;
}

/* Returns the real number at an index, where a complex entry counts as two. */
static double number(const void *data, enum type type, int64_t index) {
    return type == SINGLE || type == COMPLEX_SINGLE ? ((const float *)data)[index] : ((const double *)data)[index];
}

/* Returns |found - expected| / |expected| in the Frobenius norm, or infinity if their non-finite entries differ. Both
 * sums of squares are in units of the largest entry, so that they stay in range. */
static double relative_error(struct operand found, struct operand expected, enum type type) {
    int64_t size = type == SINGLE || type == COMPLEX_SINGLE ? 4 : 8, bytes;
    double unit = 0x1p-1000, errors = 0, squares = 0;
    for (int64_t j = 0; j < expected.columns; j++) {
        const char *ys = column(expected, type, j, &bytes);
        for (int64_t i = 0; i < bytes / size; i++) {
            double y = fabs(number(ys, type, i));
            if (y > unit && isfinite(y)) unit = y;
        }
    }
    for (int64_t j = 0; j < expected.columns; j++) {
        const char *xs = column(found, type, j, &bytes), *ys = column(expected, type, j, &bytes);
        for (int64_t i = 0; i < bytes / size; i++) {
            double x = number(xs, type, i) * (1 / unit), y = number(ys, type, i) * (1 / unit);
            if (isfinite(y)) errors += (x - y) * (x - y), squares += y * y;
            else if (x != y && !(isnan(x) && isnan(y))) return INFINITY;
        }
    }
    return errors == 0 ? 0 : isfinite(errors) ? sqrt(errors / squares) : INFINITY;
}

/* Sets y, which is zero, to P L U x for a fixed vector x of signs. */
static void apply_factors(struct operand lu, enum type type, const void *pivots, int integer_bytes, double *y) {
    int64_t steps = lu.rows < lu.columns ? lu.rows : lu.columns;
    for (int64_t j = 0; j < lu.columns; j++) {
        double sign = mix(0, j) & 1 ? 1 : -1;
        for (int64_t i = 0; i <= j && i < steps; i++) y[i] += sign * number(lu.data, type, j * lu.pitch + i);
    }
    for (int64_t j = steps - 1; j >= 0; j--)
        for (int64_t i = j + 1; i < lu.rows; i++) y[i] += y[j] * number(lu.data, type, j * lu.pitch + i);
    for (int64_t j = steps - 1; j >= 0; j--) {
        int64_t i = load_integer(pivots, j, integer_bytes) - 1;
        double swapped = y[i];
        y[i] = y[j], y[j] = swapped;
    }
}

/* Returns the error of an LU factorisation, by comparing P L U x for the two sets of factors. The factors themselves
 * cannot be compared, since a small error can change the pivots, and with them every entry. */
static double error_of_factors(const struct survey *survey, int integer_bytes) {
    const struct request *request = survey->request;
    double *found = calloc(2 * request->m, sizeof(double));
    if (!found) return INFINITY;
    double *expected = found + request->m;
    apply_factors(survey->copy.operands[A], request->type, survey->pivots, sizeof(int64_t), found);
    apply_factors(request->operands[A], request->type, request->pivots, integer_bytes, expected);
    double error = relative_error((struct operand){.data = found, .rows = request->m, .columns = 1},
                                  (struct operand){.data = expected, .rows = request->m, .columns = 1}, DOUBLE);
    free(found);
    return error;
}

/* Returns the relative error of a level's result against that of the program's own BLAS. The result is the last operand
 * that is written, which for a solve is the solution. */
static double error_of(const struct survey *survey, int integer_bytes) {
    const struct request *request = survey->request;
    int64_t info = request->info ? load_integer(request->info, 0, integer_bytes) : 0;
    if (info != survey->info) return INFINITY;
    if (request->routine == GETRF) return error_of_factors(survey, integer_bytes);
    /* The factor of a matrix that is not positive definite is unfinished, and of no use. */
    if (info) return 0;
    int last = C;
    while (!request->operands[last].is_written) last--;
    return relative_error(survey->copy.operands[last], request->operands[last], request->type);
}

/* Runs the call at one level, as often as the own BLAS ran, and adds its best time, error and readings to `trial`. */
static void try_level(struct survey *survey, struct trial *trial, int level, int threads, int integer_bytes) {
    struct call call = {0};
    double seconds = INFINITY;
    for (int repeat = 0; repeat < survey->repeats; repeat++) {
        copy_written(survey->copy.operands, survey->before, survey->copy.type);
        call = (struct call){.level = level, .threads = threads};
        double started = now();
        if (!compute(&call, &survey->copy, survey->pivots, &survey->info)) return;
        seconds = fmin(seconds, now() - started);
    }
    add_to(&trial->seconds, seconds);
    raise_to(&trial->error, error_of(survey, integer_bytes));
    raise_readings(trial->seen, call.seen);
    trial->executions++;
}

void end_survey(struct survey *survey, struct site *site, int threads, int integer_bytes) {
    for (int level = OWN_LEVEL + 1; level <= MAX_LEVELS && level_name(level); level++)
        if (has_level(survey->copy.type, level)) try_level(survey, &site->trials[level], level, threads, integer_bytes);
    add_to(&site->trials[OWN_LEVEL].seconds, survey->own_seconds);
    add_to(&site->surveyed_operations, survey->copy.operations);
    site->trials[OWN_LEVEL].executions++;
    release(survey);
}

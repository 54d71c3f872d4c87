/* Validates and runs a `struct request`: the arguments of one BLAS or LAPACK call that motune's LD_PRELOAD library has
 * intercepted.
 *
 * `complete` checks the arguments, and works out the operands' extents, which of them are read and written, and the
 * operation count. `compute` runs the request on motune's kernels, at the precision level in its `struct call`. */
#include <string.h>

#include "interposer.h"

enum access { READ = 1, WRITTEN = 2, UPDATED = READ | WRITTEN };

static int64_t least(int64_t x, int64_t y) { return x < y ? x : y; }

static bool is_one_of(char letter, const char *letters) { return letter && strchr(letters, letter); }

int64_t entry_bytes(enum type type) { return type == SINGLE ? 4 : type == COMPLEX_DOUBLE ? 16 : 8; }

/* Returns the number of pivots that the routine writes, which is 0 unless it is getrf or gesv. */
int64_t pivot_count(const struct request *r) { return r->pivots ? least(r->shape[0], r->n) : 0; }

static bool is_zero(const void *scalar, enum type type) {
    static const char zeros[16];
    return !memcmp(scalar, zeros, entry_bytes(type));
}

/* Fills in an operand, where `rows` and `columns` are its extents after `trans` is applied. Returns whether they,
 * `trans` and the leading dimension are valid. */
static bool operand(struct operand *x, enum access access, char uplo, char trans, int64_t rows, int64_t columns) {
    bool is_plain = trans == 'N';
    *x = (struct operand){
        x->data, x->pitch, is_plain ? rows : columns, is_plain ? columns : rows, uplo, access & READ, access & WRITTEN,
    };
    return is_one_of(trans, "NTC") && rows >= 0 && columns >= 0 && x->pitch >= 1 && x->pitch >= x->rows;
}

/* Sets the (m, n, k) of a product that bounds the request's work, and its operation count, times 4 for a complex
 * type. */
static void work(struct request *r, int64_t m, int64_t n, int64_t k, double operations) {
    r->shape[0] = m, r->shape[1] = n, r->shape[2] = k;
    r->operations = r->type == COMPLEX_SINGLE || r->type == COMPLEX_DOUBLE ? 4 * operations : operations;
}

bool complete(struct request *r) {
    struct operand *a = &r->operands[A], *b = &r->operands[B], *c = &r->operands[C];
    int64_t m = r->m, n = r->n, k = r->k;
    enum access sums = r->beta && is_zero(r->beta, r->type) ? WRITTEN : UPDATED;
    bool has_triangle = is_one_of(r->uplo, "UL");
    switch (r->routine) {
    case GEMM:
        work(r, m, n, k, 2.0 * m * n * k);
        return operand(a, READ, 0, r->transa, m, k) && operand(b, READ, 0, r->transb, k, n) &&
               operand(c, sums, 0, 'N', m, n);
    case SYRK:
        work(r, n, n, k, 1.0 * n * n * k);
        return has_triangle && operand(a, READ, 0, r->transa, n, k) && operand(c, sums, r->uplo, 'N', n, n);
    case TRSM:
        k = r->side == 'L' ? m : n;
        work(r, m, n, k, 1.0 * m * n * k);
        return has_triangle && is_one_of(r->side, "LR") && is_one_of(r->diag, "NU") &&
               operand(a, READ, r->uplo, r->transa, k, k) && operand(b, UPDATED, 0, 'N', m, n);
    case POTRF:
        work(r, n, n, n, 1.0 / 3 * n * n * n);
        return has_triangle && operand(a, UPDATED, r->uplo, 'N', n, n);
    case GETRF:
        k = least(m, n);
        work(r, m, n, k, 1.0 * m * n * k - 1.0 / 3 * k * k * k);
        return operand(a, UPDATED, 0, 'N', m, n);
    case POSV:
        work(r, n, n > k ? n : k, n, (n / 3.0 + 2.0 * k) * n * n);
        return has_triangle && operand(a, UPDATED, r->uplo, 'N', n, n) && operand(b, UPDATED, 0, 'N', n, k);
    case GESV:
        work(r, n, n > k ? n : k, n, (n / 1.5 + 2.0 * k) * n * n);
        return operand(a, UPDATED, 0, 'N', n, n) && operand(b, UPDATED, 0, 'N', n, k);
    }
    return false;
}

static double real(const void *scalar, enum type type) {
    return type == SINGLE ? *(const float *)scalar : *(const double *)scalar;
}

/* Calls our implementation of the request's routine. */
static bool run(struct call *call, const struct request *r, int64_t *pivots, int64_t *info) {
    struct operand a = r->operands[A], b = r->operands[B], c = r->operands[C];
    enum type type = r->type;
    switch (r->routine) {
    case GEMM:
        return run_gemm(call, type, r->transa, r->transb, r->m, r->n, r->k, r->alpha, a.data, a.pitch, b.data, b.pitch,
                        r->beta, c.data, c.pitch);
    case SYRK:
        return run_syrk(call, type, r->uplo, r->transa, r->n, r->k, real(r->alpha, type), a.data, a.pitch,
                        real(r->beta, type), c.data, c.pitch);
    case TRSM:
        return run_trsm(call, type, r->side, r->uplo, r->transa, r->diag, r->m, r->n, real(r->alpha, type), a.data,
                        a.pitch, b.data, b.pitch);
    case POTRF: return run_potrf(call, type, r->uplo, r->n, a.data, a.pitch, info);
    case GETRF: return run_getrf(call, type, r->m, r->n, a.data, a.pitch, pivots, info);
    case POSV: return run_posv(call, type, r->uplo, r->n, r->k, a.data, a.pitch, b.data, b.pitch, info);
    case GESV: return run_gesv(call, type, r->n, r->k, a.data, a.pitch, pivots, b.data, b.pitch, info);
    }
    return false;
}

/* Returns false, with the operands unchanged, if the level has no kernels for the type or there is no memory. */
bool compute(struct call *call, const struct request *request, int64_t *pivots, int64_t *info) {
    if (!has_level(request->type, call->level) || !begin_call(call)) return false;
    bool is_done = run(call, request, pivots, info);
    end_call(call);
    return is_done;
}

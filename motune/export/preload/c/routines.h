/* Declares the BLAS and LAPACK routines that motune's LD_PRELOAD library computes itself, on generated kernels.
 *
 * A "level" is the precision at which matrix products run, and a call is "lowered" if that is below its type's own. The
 * "guard" measures a lowered call, and "fires", redoing the work at the type's precision, if a limit is exceeded. */
#ifndef MOTUNE_ROUTINES_H
#define MOTUNE_ROUTINES_H

#include <stdbool.h>
#include <stdint.h>

enum type { SINGLE, DOUBLE, COMPLEX_SINGLE, COMPLEX_DOUBLE };

/* The guard's measurements, or the limits on them. `size` and `error` are the root mean squares of a product's entries
 * and of their errors, each divided by the root of the inner dimension. `relative` is their ratio, and `residual` the
 * same ratio without the result's two dominant components; motune/ir/readings.py defines these four. `condition`
 * estimates how much a factorisation or a solve amplifies errors. */
struct readings {
    double size, error, relative, residual, condition;
};

/* The level number of a type's own precision. Lowered levels are numbered from 1. */
#define OWN_LEVEL 0

/* Returns the name of a level that the library was built with, or NULL past the last. Level 0 is "own". */
const char *level_name(int level);

/* Whether this CPU has the instructions that the kernels and the routines were compiled for. */
bool can_run(void);

/* Whether the library has kernels at this level for this type. */
bool has_level(enum type, int level);

/* The state of one call that runs on our kernels. The caller sets the first three fields, and zeroes the rest. */
struct call {
    int level, threads;
    /* The guard's limits, or NULL for an unguarded call. */
    const struct readings *limits;
    /* The largest readings of a lowered call, and whether the guard fired. */
    struct readings seen;
    bool fired;
    struct workspace *workspace;
};

/* `begin_call` gives a call its workspace, or returns false, and `end_call` releases it. Any thread may call these at
 * any time, and so may a forked child. */
bool begin_call(struct call *);
void end_call(struct call *);

/* Entry (i, j) is at `data[i * down + j * across]`. One of the two strides is 1. */
struct matrix {
    void *data;
    int64_t down, across;
};

/* c = alpha a b + beta c, for SINGLE or DOUBLE, where a is m by k and b is k by n. Any extent may be 0. It reads no c
 * if beta is 0, and no a or b if alpha is. It runs at `level`, which is the call's or OWN_LEVEL. */
void multiply(struct call *, int level, enum type, int64_t m, int64_t n, int64_t k, double alpha, struct matrix a,
              struct matrix b, double beta, struct matrix c);

/* These follow Netlib's Fortran routines, with valid arguments and upper-case letters. Only gemm takes complex types.
 * One that returns false has left every array as it was, and the call goes to the program's own BLAS. */
bool run_gemm(struct call *, enum type, char transa, char transb, int64_t m, int64_t n, int64_t k, const void *alpha,
              const void *a, int64_t lda, const void *b, int64_t ldb, const void *beta, void *c, int64_t ldc);
bool run_syrk(struct call *, enum type, char uplo, char trans, int64_t n, int64_t k, double alpha, const void *a,
              int64_t lda, double beta, void *c, int64_t ldc);
bool run_trsm(struct call *, enum type, char side, char uplo, char transa, char diag, int64_t m, int64_t n,
              double alpha, const void *a, int64_t lda, void *b, int64_t ldb);
bool run_potrf(struct call *, enum type, char uplo, int64_t n, void *a, int64_t lda, int64_t *info);
bool run_getrf(struct call *, enum type, int64_t m, int64_t n, void *a, int64_t lda, int64_t *pivots, int64_t *info);
bool run_posv(struct call *, enum type, char uplo, int64_t n, int64_t nrhs, void *a, int64_t lda, void *b, int64_t ldb,
              int64_t *info);
bool run_gesv(struct call *, enum type, int64_t n, int64_t nrhs, void *a, int64_t lda, int64_t *pivots, void *b,
              int64_t ldb, int64_t *info);

#endif

/* A BLAS that computes nothing, and prints what it is asked. NAME tells its copies apart. */
#include <stdio.h>

void dgemm_(char *ta, char *tb, int *m, int *n, int *k, void *alpha, void *a, int *lda, void *b, int *ldb, void *beta,
            void *c, int *ldc, size_t first, size_t second) {
    printf("%s %d %zu %zu\n", NAME, *m, first, second);
    fflush(stdout);
}

#ifndef NO_DOT
double ddot_(int *n, double *x, int *incx, double *y, int *incy) { return *n > 0 ? *x * *y : 0; }
#endif

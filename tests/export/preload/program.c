/* Calls the BLAS in the way that its first argument names, at the size that its second gives, and prints checksums. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef INTEGER
#define INTEGER int
#endif
#define APART __attribute__((noinline))
#define REF(x) &(INTEGER){x}

void dgemm_(), dpotrf_(), dgetrf_(), dposv_(), dgesv_(), dtrsm_(), dsyrk_(), zgemm_();
void cblas_dgemm(int, int, int, INTEGER, INTEGER, INTEGER, double, double *, INTEGER, double *, INTEGER, double,
                 double *, INTEGER);

static INTEGER n = 96;
static double one = 1, zero = 0;

/* Positive definite, unless its diagonal is light. It is followed by as much again, for complex entries. */
static double *matrix(double diagonal) {
    double *x = calloc(2 * n * n, sizeof *x);
    unsigned state = 1;
    for (int i = 0; i < n; i++)
        for (int j = 0; j <= i; j++) x[i * n + j] = x[j * n + i] = rand_r(&state) / 2e9 - 0.5 + (i == j) * diagonal;
    return x;
}

static void show(double *x) {
    double squares = 0;
    for (int i = 0; i < n * n; i++) squares += x[i] * x[i] * (1 + i % 7);
    printf("%.17g\n", squares);
    fflush(stdout);
}

static APART double *product(double *a, double *b) {
    double *c = matrix(0);
    cblas_dgemm(101, 111, 112, n, n, n, 1, a, n, b, n, 0, c, n);
    return c;
}

static APART void chain(void) {
    double *first = product(matrix(0), matrix(1));
    show(product(first, matrix(2)));
    for (volatile int i = 0; i < 3; i++) show(product(matrix(3), matrix(4)));
}

/* The tiles interleave in memory. Only the third product reads what the first wrote. */
static APART void tiles(void) {
    double *a = matrix(0), *c = matrix(0), *d = matrix(0);
    INTEGER half = n / 2;
    dgemm_("N", "N", &half, &half, &half, &one, a, &n, a, &n, &zero, c, &n);
    dgemm_("N", "N", &half, &half, &half, &one, c + half, &n, a, &n, &zero, d, &n);
    dgemm_("N", "N", &half, &half, &half, &one, c + 1, &n, a, &n, &zero, d + half, &n);
    show(d);
}

static APART void routines(void) {
    INTEGER info = -1, *pivots = calloc(n + 1, sizeof *pivots);
    double *a, *b, unit[] = {1, 0.5};
    dgemm_("t", "n", &n, &n, &n, &one, matrix(0), &n, matrix(1), &n, &one, a = matrix(2), &n), show(a);
    zgemm_("C", "N", &n, &n, &n, unit, matrix(0), &n, matrix(1), &n, unit, a = matrix(2), &n), show(a);
    dsyrk_("L", "N", &n, &n, &one, matrix(0), &n, &one, a = matrix(1), &n), show(a);
    dtrsm_("R", "U", "N", "N", &n, &n, &one, matrix(n), &n, b = matrix(0), &n), show(b);
    dpotrf_("U", &n, a = matrix(n), &n, &info), show(a);
    dposv_("L", &n, &n, matrix(n), &n, b = matrix(0), &n, &info), show(b);
    dgesv_(&n, &n, matrix(n), &n, pivots, b = matrix(0), &n, &info), show(b);
    dgetrf_(&n, &n, a = matrix(0), &n, pivots, &info), show(a);
    for (int i = 0; i <= n; i++) printf("%ld\n", (long)pivots[i]);
    printf("%ld\n", (long)info);
    dpotrf_("L", &n, matrix(-1), &n, &info);
    printf("%ld\n", (long)info);
    show(product(matrix(0), matrix(1)));
}

static APART void *work(void *unused) {
    double *c = NULL;
    for (volatile int i = 0; i < 20; i++) free(c), c = product(matrix(0), matrix(1));
    show(c);
    return unused;
}

static APART void threads(void) {
    pthread_t all[4];
    for (int i = 0; i < 4; i++) pthread_create(&all[i], NULL, work, NULL);
    for (int i = 0; i < 4; i++) pthread_join(all[i], NULL);
}

static APART void openmp(void) {
#pragma omp parallel num_threads(3)
    work(NULL);
}

/* Each process works before the next fork, and none leaves by `exit`. */
static APART void forks(void) {
    for (volatile int generation = 0; generation < 3; generation++) {
        work(NULL);
        int status;
        if (fork()) _exit(wait(&status) < 0 || status);
    }
    execlp("true", "true", NULL);
}

int main(int count, char **words) {
    if (count > 2) n = atoi(words[2]);
    if (!strcmp(words[1], "chain")) chain();
    if (!strcmp(words[1], "tiles")) tiles();
    if (!strcmp(words[1], "routines")) routines();
    if (!strcmp(words[1], "threads")) threads();
    if (!strcmp(words[1], "openmp")) openmp();
    if (!strcmp(words[1], "forks")) forks();
    return 0;
}

/* Nine products with the data edges 1→2, 2→3, 1→3 and 4→5. Usage: micro9 SEED [MODE [N]]
 *
 * It prints a row of each result. The modes "crash", "hang" and "extra" misbehave if product 6 is less accurate than
 * float32, "unused" does not print that product, "scaled" has larger inputs, and "file" writes to out.csv. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void dgemm_(const char *, const char *, const int *, const int *, const int *, const double *, const double *,
            const int *, const double *, const int *, const double *, double *, const int *);

static int n = 256;
static double scale = 1;

static double *input(void) {
    double *x = malloc(sizeof *x * n * n);
    for (int i = 0; i < n * n; i++) x[i] = scale * (2 * drand48() - 1);
    return x;
}

static double *product(const double *a, const double *b) {
    double *c = malloc(sizeof *c * n * n), one = 1, zero = 0;
    dgemm_("N", "N", &n, &n, &n, &one, a, &n, b, &n, &zero, c, &n);
    return c;
}

static double error_of(const double *a, const double *b, const double *c) {
    double error = 0, size = 0;
    for (int i = 0; i < n; i++) {
        double exact = 0;
        for (int k = 0; k < n; k++) exact += a[i + k * n] * b[k];
        error += (c[i] - exact) * (c[i] - exact), size += exact * exact;
    }
    return sqrt(error / size);
}

int main(int argc, char **argv) {
    const char *mode = argc > 2 ? argv[2] : "";
    srand48(atoi(argv[1]));
    if (argc > 3) n = atoi(argv[3]);
    if (!strcmp(mode, "scaled")) scale = 100;
    double *x[14], *results[6];
    for (int i = 0; i < 14; i++) x[i] = input();

    double *first = product(x[0], x[1]);
    double *second = product(first, x[2]);
    results[0] = product(second, first);
    double *fourth = product(x[3], x[4]);
    results[1] = product(fourth, x[5]);
    results[2] = product(x[6], x[7]);
    results[3] = product(x[8], x[9]);
    results[4] = product(x[10], x[11]);
    results[5] = product(x[12], x[13]);

    if (error_of(x[6], x[7], results[2]) > 1e-5) {
        if (!strcmp(mode, "crash")) abort();
        if (!strcmp(mode, "hang")) pause();
        if (!strcmp(mode, "extra")) puts("1.5");
    }
    FILE *out = strcmp(mode, "file") ? stdout : fopen("out.csv", "w");
    fprintf(out, "row,third,fifth,sixth,seventh,eighth,ninth\n");
    for (int i = 0; i < n; i++) {
        fprintf(out, "%d", 1000000 + i);
        for (int r = 0; r < 6; r++) fprintf(out, ",%.12e", r == 2 && !strcmp(mode, "unused") ? 0 : results[r][i]);
        fprintf(out, "\n");
    }
    FILE *side = fopen("side.txt", "w");
    fprintf(side, "%.17g\n", results[0][0]);
    fprintf(stderr, "done\n");
    return !strcmp(mode, "fail") ? 7 : 0;
}

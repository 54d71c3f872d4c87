/* Prints the seconds of a million products of 8 by 8. */
#include <cblas.h>

#include "files.h"

int main(void) {
    static double a[64] = {1, 2, 3}, b[64] = {4, 5, 6}, c[64];
    double start = now();
    for (int iteration = 0; iteration < 1000000; iteration++)
        cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, 8, 8, 8, 1, a, 8, b, 8, 1, c, 8);
    printf("%f\n", now() - start);
}

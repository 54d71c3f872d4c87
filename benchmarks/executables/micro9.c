/* `micro9 inputs.npy n` computes workloads.micro9, and prints the seconds of its products. */
#include <cblas.h>

#include "files.h"

#define PRODUCT(c, a, b) cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, n, n, n, 1, a, n, b, n, 0, c, n)

int main(int count, char **words) {
    if (count != 3) return 2;
    int n = atoi(words[2]);
    float(*in)[n * n] = (void *)load(words[1], 14, n), (*out)[n * n] = (void *)matrices(9, n);
    float *first = out[6], *second = out[7], *fourth = out[8];
    double start = now();
    PRODUCT(first, in[0], in[1]);
    PRODUCT(second, first, in[2]);
    PRODUCT(out[0], second, first);
    PRODUCT(fourth, in[3], in[4]);
    PRODUCT(out[1], fourth, in[5]);
    PRODUCT(out[2], in[6], in[7]);
    PRODUCT(out[3], in[8], in[9]);
    PRODUCT(out[4], in[10], in[11]);
    PRODUCT(out[5], in[12], in[13]);
    printf("%f\n", now() - start);
    for (int number = 0; number < 6; number++) save(number, out[number], n);
}

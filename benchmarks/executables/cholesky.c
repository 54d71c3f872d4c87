/* `cholesky a.npy n tile` computes workloads.tiled_cholesky, and prints its seconds. The tile divides n. */
#include <cblas.h>

#include "files.h"

void spotrf_(const char *uplo, const int *n, float *a, const int *lda, int *info, size_t);

int main(int count, char **words) {
    if (count != 4) return 2;
    int n = atoi(words[2]), t = atoi(words[3]), info;
    float(*a)[n] = (void *)load(words[1], 1, n);
    double start = now();
    for (int k = 0; k < n; k += t) {
        spotrf_("U", &t, &a[k][k], &n, &info, 1);
        if (info) return 1;
        for (int i = k + t; i < n; i += t)
            cblas_strsm(CblasRowMajor, CblasRight, CblasLower, CblasTrans, CblasNonUnit, t, t, 1, &a[k][k], n,
                        &a[i][k], n);
        for (int i = k + t; i < n; i += t) {
            cblas_ssyrk(CblasRowMajor, CblasLower, CblasNoTrans, t, t, -1, &a[i][k], n, 1, &a[i][i], n);
            for (int j = k + t; j < i; j += t)
                cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, t, t, t, -1, &a[i][k], n, &a[j][k], n, 1,
                            &a[i][j], n);
        }
    }
    for (int i = 0; i + 1 < n; i++) memset(&a[i][i + 1], 0, (n - i - 1) * sizeof(float));
    printf("%f\n", now() - start);
    save(0, a[0], n);
}

/* What the C benchmarks share: square float matrices in .npy files, and a clock. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { HEADER_BYTES = 128 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static float *matrices(size_t count, size_t n) {
    float *data = aligned_alloc(64, count * n * n * sizeof(float));
    if (!data) exit(1);
    /* Not with zeros, which the compiler would leave to the first write. */
    return memset(data, 1, count * n * n * sizeof(float));
}

static float *load(const char *path, size_t count, size_t n) {
    FILE *file = fopen(path, "rb");
    float *data = matrices(count, n);
    if (!file || fseek(file, HEADER_BYTES, SEEK_SET) || fread(data, n * n * sizeof(float), count, file) != count)
        exit(1);
    fclose(file);
    return data;
}

static void save(int number, const float *data, size_t n) {
    char path[32], text[HEADER_BYTES];
    snprintf(path, sizeof path, "result%d.npy", number);
    snprintf(text, sizeof text, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu)}", n, n);
    FILE *file = fopen(path, "wb");
    if (!file) exit(1);
    fprintf(file, "\x93NUMPY\1%c%c%c%-*s\n", 0, HEADER_BYTES - 10, 0, HEADER_BYTES - 11, text);
    if (fwrite(data, sizeof(float), n * n, file) != n * n || fclose(file)) exit(1);
}

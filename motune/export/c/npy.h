/* Reads and writes NumPy's .npy files. A function that returns text returns NULL on success, or else the cause. */
#ifndef NPY_H
#define NPY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum { MAX_RANK = 64 };

struct type {
    /* As in NumPy: 'b', 'i', 'u', 'f' and so on. */
    char kind;
    int64_t itemsize;
    int rank;
    int64_t shape[MAX_RANK];
};

struct npy {
    FILE *file;
    struct type type;
    bool is_swapped, is_fortran;
};

bool same_type(const struct type *a, const struct type *b);
size_t type_bytes(const struct type *type);
/* As "float32 (3, 4)". */
void print_type(FILE *stream, const struct type *type);

/* Opens a file and reads its header. The shape is only a claim: compare it with a known type before reading. */
const char *npy_open(struct npy *npy, const char *path);
/* Reads the values in C order and this machine's byte order, and closes the file. */
const char *npy_read(struct npy *npy, void *values);
const char *npy_write(const char *path, const struct type *type, const void *values);

#endif

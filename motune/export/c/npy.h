/* Reads and writes NumPy's .npy files, for the executables that motune exports. A function that returns text returns
 * NULL on success, or else an error message. */
#ifndef NPY_H
#define NPY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum { MAX_RANK = 64 };

/* An array's dtype and shape. */
struct type {
    /* NumPy's `dtype.kind`: 'b', 'i', 'u', 'f' or 'c'. */
    char kind;
    int64_t itemsize;
    int rank;
    int64_t shape[MAX_RANK];
};

/* An open .npy file. The flags say whether it has the other byte order, and whether it is in Fortran order. */
struct npy {
    FILE *file;
    struct type type;
    bool is_swapped, is_fortran;
};

bool same_type(const struct type *a, const struct type *b);
size_t type_bytes(const struct type *type);
/* Prints a type, such as "float32 (3, 4)". */
void print_type(FILE *stream, const struct type *type);

/* Opens a file and reads its header. The shape is untrusted: compare it with a known type before reading the values. */
const char *npy_open(struct npy *npy, const char *path);
/* Reads the values in C order and this machine's byte order, and closes the file. */
const char *npy_read(struct npy *npy, void *values);
const char *npy_write(const char *path, const struct type *type, const void *values);

#endif

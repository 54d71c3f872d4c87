/* What the executable knows of its program. The generated signatures.c defines it. */
#ifndef SIGNATURES_H
#define SIGNATURES_H

#include "npy.h"

struct program_context;
int program_context_create(struct program_context **context, int threads);
const char *program_status_message(int status);
int64_t program_fallbacks(const struct program_context *context);
int64_t program_misses(const struct program_context *context);

struct parameter {
    enum { END, IN, INOUT, OUT } role;
    const char *name;
    struct type type;
};

struct signature {
    /* The inputs, then the results, then END. */
    const struct parameter *parameters;
    int (*run)(struct program_context *context, void **arrays);
};

/* The run function for any sizes. It has no parameters if the program has no named size. */
struct sized {
    /* Their shapes are for the caller to fill. */
    struct parameter *parameters;
    /* The names of the int arguments, and then NULL. */
    const char *const *integers;
    const char *usage;
    /* The shapes are the inputs' extents, the ints, and then the results' extents. */
    size_t shapes_bytes;
    int (*infer)(int64_t *shapes);
    int (*run)(struct program_context *context, const int64_t *shapes, void **arrays);
};

extern const struct sized sized;
/* The last one has no parameters. */
extern const struct signature signatures[];
extern const char program_name[], program_target[], program_notes[], default_threads[];

#endif

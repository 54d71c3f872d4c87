/* Declares what main.c, the driver of an exported executable, needs to know about the compiled program. motune
 * generates signatures.c, which defines the tables, and the program's object file, which defines the functions. */
#ifndef SIGNATURES_H
#define SIGNATURES_H

#include "npy.h"

/* The working memory of one call at a time. It also counts the calls that fell back to full precision, and the
 * "misses", which could not fall back and are probably over the error budget. */
struct program_context;
int program_context_create(struct program_context **context, int threads);
const char *program_status_message(int status);
int64_t program_fallbacks(const struct program_context *context);
int64_t program_misses(const struct program_context *context);

/* One array of a run function. The role END terminates a list of them. */
struct parameter {
    enum { END, IN, INOUT, OUT } role;
    const char *name;
    struct type type;
};

/* One list of fixed dtypes and shapes that the program was compiled for, and the function that runs it. */
struct signature {
    /* The inputs, then the results, then END. */
    const struct parameter *parameters;
    int (*run)(struct program_context *context, void **arrays);
};

/* The run function for shapes that are given at run time. `parameters` is NULL if the program has only fixed shapes. */
struct sized {
    /* The inputs, the results, then END. The dtypes and ranks are set, and the caller fills in the shapes. */
    struct parameter *parameters;
    /* The names of the int arguments, and then NULL. */
    const char *const *integers;
    const char *usage;
    /* The size of the `shapes` array, which holds the inputs' extents, the ints, and then the results' extents. `infer`
     * computes the results' extents from the rest. Both functions return 0 on success. */
    size_t shapes_bytes;
    int (*infer)(int64_t *shapes);
    int (*run)(struct program_context *context, const int64_t *shapes, void **arrays);
};

extern const struct sized sized;
/* The list ends with an entry whose `parameters` is NULL. */
extern const struct signature signatures[];
extern const char program_name[], program_target[], program_notes[], default_threads[];

#endif

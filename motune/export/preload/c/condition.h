/* The accuracy guard for a factorisation or a triangular solve that the LD_PRELOAD library runs at lowered precision.
 *
 * `multiply` bounds the error of each matrix product. Together those errors act as one relative error in the matrix,
 * which its inverse then amplifies. The guard estimates that amplification as a condition number: the root mean square
 * of the matrix's singular values times that of their reciprocals, which is 1 for any multiple of an orthogonal matrix.
 * The second factor is measured by solving with a few random vectors, which takes one pass over each triangle. */
#ifndef MOTUNE_CONDITION_H
#define MOTUNE_CONDITION_H

#include "blocks.h"

/* The entries that a factorisation overwrites. The columns are contiguous. */
struct region {
    struct matrix entries;
    int64_t m, n;
    enum { WHOLE, LOWER_HALF, UPPER_HALF } part;
};

/* A copy of a region, column after column with no gaps. */
struct backup {
    struct region of;
    void *copy;
};

/* `back_up` copies a region, or returns false if there is no memory. The caller frees `copy`. `restore` writes it
 * back. */
bool back_up(const struct work *, struct region, struct backup *);
void restore(const struct work *, const struct backup *);

/* These estimate the condition of a triangle, and that of a backed-up matrix whose two factors are given. */
double triangle_condition(const struct work *, struct triangle);
double factors_condition(const struct work *, const struct backup *, struct triangle lower, struct triangle upper);

/* Records an estimate, and returns whether it is acceptable. If it is over the call's limit or is not finite, this
 * marks the guard as fired and switches the work to OWN_LEVEL, the type's own precision. */
bool accept_condition(struct work *, double condition);

#endif

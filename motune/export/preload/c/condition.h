/* The guard on a lowered factorisation or solve.
 *
 * `multiply` bounds the error of each product. Together those act as one relative error in the matrix, which its
 * inverse then amplifies. The reading estimates by how much: it is the root mean square of the matrix's singular values
 * times that of their reciprocals, so it is 1 for any multiple of an orthogonal matrix. The second factor is the growth
 * of a few random vectors through the triangles, which takes one pass over each. */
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

/* Returns false if there is no memory for the copy. The caller frees `copy`. */
bool back_up(const struct work *, struct region, struct backup *);
void restore(const struct work *, const struct backup *);

/* How much a solve with a triangle amplifies errors, and one with the matrix whose two factors these are. */
double triangle_condition(const struct work *, struct triangle);
double factors_condition(const struct work *, const struct backup *, struct triangle lower, struct triangle upper);

/* Records a reading. If it is past the limit or is not finite, fires the guard and puts the work at OWN_LEVEL. */
bool accept_condition(struct work *, double condition);

#endif

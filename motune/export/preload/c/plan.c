/* Loads and searches the "plan" of motune's LD_PRELOAD library.
 *
 * The plan has a `choice` (a precision level and accuracy limits) for each "site", which is one BLAS routine called
 * from one call stack. It also lists the executables and libraries that it was tuned on, so that a rebuild is noticed.
 * An exported library has its plan built in. Any other reads the file that $MOTUNE_PLAN names. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "interposer.h"

/* The built-in plan, which ../building.py generates. It is empty except in an exported library. */
extern const long built_in_bytes;
extern const unsigned char built_in[];

static const struct plan EMPTY, *plan = &EMPTY;

/* Whether the counts in a plan's header agree with its size in bytes. */
static bool is_whole(const struct plan *x, size_t size) {
    if (size < sizeof *x || (uint64_t)x->choice_count > size || (uint64_t)x->module_count > size) return false;
    size_t choices = x->choice_count * sizeof(struct choice);
    return size == sizeof *x + choices + x->module_count * sizeof(struct planned_module);
}

/* Loads the plan, and returns whether it lowers the precision of any site. */
bool load_plan(void) {
    const char *path = secure_getenv("MOTUNE_PLAN");
    if (built_in_bytes) {
        plan = (const void *)built_in;
    } else if (path) {
        /* A missing file gets no warning: a child process may outlive its run, whose files are then deleted. */
        size_t size;
        const struct plan *mapped = map_file(path, false, &size);
        if (mapped && is_whole(mapped, size)) plan = mapped;
        else if (mapped) warn("%s is not a plan, so nothing is lowered; unset MOTUNE_PLAN", path);
    }
    for (int64_t i = 0; i < plan->choice_count; i++)
        if (plan->choices[i].level != OWN_LEVEL) return true;
    return false;
}

/* Returns the sum of the differences between two keys' size classes of m, n and k, or -1 if any differs by more than
 * 1. */
static int distance(const struct key *x, const struct key *y) {
    int sum = 0;
    for (int i = 0; i < 3; i++) {
        int64_t difference = llabs(x->classes[i] - y->classes[i]);
        if (difference > 1) return -1;
        sum += difference;
    }
    return sum;
}

/* Returns the choice with the key's stack hash and the nearest size classes, or NULL. The classes need not be equal,
 * since an input of slightly different size can fall into the next one. */
const struct choice *find_choice(const struct key *key) {
    const struct choice *x = plan->choices, *end = x + plan->choice_count, *nearest = NULL;
    for (const struct choice *above = end; x < above;) {
        const struct choice *middle = x + (above - x) / 2;
        if (middle->key.stack < key->stack) x = middle + 1;
        else above = middle;
    }
    for (; x < end && x->key.stack == key->stack; x++)
        if (distance(&x->key, key) >= 0 && (!nearest || distance(&x->key, key) < distance(&nearest->key, key)))
            nearest = x;
    return nearest;
}

/* Whether the plan has a module of this name, but none with this build's identity. It warns the first time. */
bool is_rebuilt(const struct module *module) {
    static atomic_flag is_reported;
    const struct planned_module *modules = (const void *)(plan->choices + plan->choice_count);
    bool has_namesake = false;
    for (int64_t i = 0; i < plan->module_count; i++) {
        if (modules[i].identity == identity_of(module)) return false;
        has_namesake |= !strncmp(modules[i].name, module->name, NAME_BYTES);
    }
    if (has_namesake && !atomic_flag_test_and_set(&is_reported))
        warn("%s has been rebuilt since it was tuned, so its calls go to its own BLAS at full precision; "
             "tune the command again",
             module->path);
    return has_namesake;
}

/* The plan: a choice for each site, and the modules that it was tuned on. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "interposer.h"

/* ../building.py generates these. Only an export has any bytes. */
extern const long built_in_bytes;
extern const unsigned char built_in[];

static const struct plan EMPTY, *plan = &EMPTY;

static bool is_whole(const struct plan *x, size_t size) {
    if (size < sizeof *x || (uint64_t)x->choice_count > size || (uint64_t)x->module_count > size) return false;
    size_t choices = x->choice_count * sizeof(struct choice);
    return size == sizeof *x + choices + x->module_count * sizeof(struct planned_module);
}

bool load_plan(void) {
    const char *path = secure_getenv("MOTUNE_PLAN");
    if (built_in_bytes) {
        plan = (const void *)built_in;
    } else if (path) {
        /* A child that outlives its run finds no file, and has no use for a message. */
        size_t size;
        const struct plan *mapped = map_file(path, false, &size);
        if (mapped && is_whole(mapped, size)) plan = mapped;
        else if (mapped) warn("%s is not a plan, so nothing is lowered; unset MOTUNE_PLAN", path);
    }
    for (int64_t i = 0; i < plan->choice_count; i++)
        if (plan->choices[i].level != OWN_LEVEL) return true;
    return false;
}

/* The sum of the differences between their classes, or -1 if any is more than 1. */
static int distance(const struct key *x, const struct key *y) {
    int sum = 0;
    for (int i = 0; i < 3; i++) {
        int64_t difference = llabs(x->classes[i] - y->classes[i]);
        if (difference > 1) return -1;
        sum += difference;
    }
    return sum;
}

/* An input of somewhat other size can fall into the next class of shapes, so the nearest class serves. */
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

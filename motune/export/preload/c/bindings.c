/* Finds the real BLAS routine that an intercepted call would have reached without motune's LD_PRELOAD library.
 *
 * The result is a `struct binding`, which also holds that BLAS's integer width and its function for the thread count.
 * The entry points call `find_binding`, which caches bindings for each exported symbol. A "module" is a loaded
 * executable or shared library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "interposer.h"

/* The functions with which the known BLAS libraries report their number of threads. */
static const char *const THREAD_COUNTERS[] = {
    "flexiblas_get_num_threads",      "openblas_get_num_threads",          "openblas_get_num_threads64_",
    "scipy_openblas_get_num_threads", "scipy_openblas_get_num_threads64_", "MKL_Get_Max_Threads",
    "bli_thread_get_num_threads",
};

/* Looks a symbol up in a module and its dependencies, and returns NULL if it is missing or our own. A module that has
 * it is kept open, since we keep the address. */
static void *find_from(const struct module *module, const char *name) {
    void *handle = module ? dlopen(*module->loaded_name ? module->loaded_name : NULL, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!handle) return NULL;
    void *symbol = dlsym(handle, name);
    if (symbol && module_at(symbol) != own_module()) return symbol;
    dlclose(handle);
    return NULL;
}

/* Finds a symbol outside the global scope: from the caller's module, or else from any loaded module. The second search
 * is needed because a tail call hides the module that depends on the BLAS. */
static void *find_private(const struct module *caller, const char *name) {
    void *symbol = find_from(caller, name);
    const struct module *module;
    for (int number = 0; !symbol && (module = module_number(number)); number++) symbol = find_from(module, name);
    return symbol;
}

/* Returns the width of a BLAS's integers: 4 or 8 bytes, or 0 if unknown. A plain name does not settle it, since
 * Debian's 64-bit libraries use those too. So this calls ddot with a length that is 1 as a 32-bit integer and negative
 * as a 64-bit one. Both are valid calls, and the second returns 0. */
static int integer_bytes(const struct entry *entry, const struct module *blas) {
    if (strstr(entry->suffix, "64")) return 8;
    char name[64];
    snprintf(name, sizeof name, "%sddot%s", entry->prefix, entry->suffix);
    void *dot = find_from(blas, name) ?: dlsym(RTLD_NEXT, name);
    if (!dot) return 0;
    typedef double by_value(int64_t, double *, int64_t, double *, int64_t);
    typedef double by_reference(int64_t *, double *, int64_t *, double *, int64_t *);
    int64_t length = 1 - ((int64_t)1 << 32), stride = 1;
    double x = 3, square = strstr(entry->prefix, "cblas") ? ((by_value *)dot)(length, &x, stride, &x, stride)
                                                          : ((by_reference *)dot)(&length, &x, &stride, &x, &stride);
    return square == 9 ? 4 : square == 0 ? 8 : 0;
}

static void report_unknown_width(const struct module *blas) {
    static atomic_flag is_reported;
    if (trace) trace->has_unknown_blas = true;
    if (!atomic_flag_test_and_set(&is_reported))
        warn("cannot tell whether the integers of %s have 32 or 64 bits, since it has no working ddot. Its calls run "
             "as they would without motune; link the program with a complete BLAS",
             blas ? blas->path : "the BLAS");
}

/* Builds the binding for a caller. Like the dynamic linker, it looks in the global scope, which serves all callers, and
 * then in the dependencies of the caller's module. It ends the process if no library has the routine. */
static struct binding resolve(const struct entry *entry, void *caller) {
    struct binding binding = {.length = UINTPTR_MAX, .routine = dlsym(RTLD_NEXT, entry->name)};
    if (!binding.routine) {
        const struct module *module = module_at(caller);
        binding.start = module ? module->start : (uintptr_t)caller;
        binding.length = module ? module->length : 1;
        binding.routine = find_private(module, entry->name);
    }
    if (!binding.routine) {
        warn("the program called %s, which none of its libraries has; link it with one that does", entry->name);
        _exit(127);
    }
    const struct module *blas = module_at(binding.routine);
    find_from(blas, entry->name); /* Keeps it open. */
    binding.integer_bytes = integer_bytes(entry, blas);
    if (!binding.integer_bytes) report_unknown_width(blas);
    for (int i = 0; i < COUNT(THREAD_COUNTERS) && !binding.count_threads; i++)
        binding.count_threads = find_from(blas, THREAD_COUNTERS[i]);
    dlerror(); /* The program must not find our failed look-ups there. */
    return binding;
}

const struct binding *find_binding(struct entry *entry, void *caller) {
    const struct binding *known = known_binding(entry, caller);
    if (known) return known;
    start();
    struct binding *binding = malloc(sizeof *binding);
    if (!binding) {
        warn("there is no memory left to call %s", entry->name);
        abort();
    }
    *binding = resolve(entry, caller);
    while (!atomic_compare_exchange_weak(&entry->bindings, &binding->next, binding)) continue;
    return binding;
}

/* Internal declarations of the interposer: the part of motune's LD_PRELOAD library that intercepts a program's BLAS
 * calls, and runs each on motune's kernels or forwards it to the program's own BLAS. docs/preload.md has an overview.
 *
 * A "site" is one routine called from one call stack. The "plan" gives each site a precision "level". The "trace" is a
 * shared file that records the run for motune, and a "survey" is a run that also tries every level on copies of the
 * operands. Files that include this header are compiled for the baseline CPU. Each section below names the file that
 * defines its functions. */
#ifndef MOTUNE_INTERPOSER_H
#define MOTUNE_INTERPOSER_H

#include <stdatomic.h>
#include <stddef.h>
#include <time.h>

#include "formats.h"
#include "routines.h"

#pragma GCC visibility push(hidden)

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Folds a word into a hash, with the finaliser of SplitMix64. Saved plans hold these hashes, so it must not change. */
static inline uint64_t mix(uint64_t hash, uint64_t word) {
    uint64_t x = (hash ^ word) + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* requests.c: one call's arguments, in the terms of the Fortran routine. */

enum routine { GEMM, SYRK, TRSM, POTRF, GETRF, POSV, GESV };

/* A column-major matrix with leading dimension `pitch`, or just one triangle of it if `uplo` is 'U' or 'L'. An entry
 * point sets the first two fields, and `complete` the rest. */
struct operand {
    void *data;
    int64_t pitch, rows, columns;
    char uplo;
    bool is_read, is_written;
};

enum { A, B, C, OPERANDS };

/* The arguments of one BLAS or LAPACK call. posv and gesv keep their number of right-hand sides in `k`. */
struct request {
    enum routine routine;
    enum type type;
    char side, uplo, transa, transb, diag;
    int64_t m, n, k;
    const void *alpha, *beta;
    struct operand operands[OPERANDS];
    /* These point to integers of the BLAS's own width, 32 or 64 bits. */
    void *pivots, *info;
    /* The (m, n, k) of a matrix product that bounds the call's work, and its count of floating-point operations. */
    int64_t shape[3];
    double operations;
};

/* Fills in the operands' extents, `shape` and `operations`. Returns whether the arguments are valid. */
bool complete(struct request *);
int64_t entry_bytes(enum type);
int64_t pivot_count(const struct request *);
/* Runs the request on our kernels, or returns false with the operands as they were. */
bool compute(struct call *, const struct request *, int64_t *pivots, int64_t *info);

/* bindings.c: the program's own BLAS. */

/* The real BLAS routine that callers in the address range [start, start + length) would reach without this library. */
struct binding {
    uintptr_t start, length;
    void *routine;
    const struct binding *next;
    /* The width of that BLAS's integers: 4 or 8 bytes, or 0 if it is unknown. */
    int integer_bytes;
    int (*count_threads)(void);
};

/* One exported symbol, with its list of bindings so far. The same BLAS's other routines have this prefix and suffix. */
struct entry {
    const char *name, *prefix, *suffix;
    const struct binding *_Atomic bindings;
};

/* Returns the cached binding for a caller, or NULL. */
static inline const struct binding *known_binding(struct entry *entry, void *caller) {
    const struct binding *binding = atomic_load_explicit(&entry->bindings, memory_order_acquire);
    while (binding && (uintptr_t)caller - binding->start >= binding->length) binding = binding->next;
    return binding;
}

/* Returns the binding for a caller, and resolves and caches it on first use. */
const struct binding *find_binding(struct entry *, void *caller);

static inline int64_t load_integer(const void *array, int64_t index, int bytes) {
    return bytes == 8 ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

/* modules.c: the loaded executable and libraries. */

struct module {
    uintptr_t base, start, length;
    /* The ELF program headers, and a cache for `identity_of`. */
    const void *headers;
    int header_count;
    _Atomic uint64_t identity;
    /* The dynamic linker's name for it, which is "" for the executable; its absolute path; and that path's file
     * name. */
    const char *loaded_name, *path, *name;
    struct module *next;
};

/* Returns the module that holds an address, or NULL if none does, as for code from a just-in-time compiler. */
const struct module *module_at(const void *address);
/* Returns the module at this position in load order, or NULL past the last. */
const struct module *module_number(int number);
const struct module *own_module(void);
/* Returns a hash that changes when the module is rebuilt. The module must still be loaded. */
uint64_t identity_of(const struct module *module);
uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t count);

static inline bool contains(const struct module *module, const void *address) {
    return (uintptr_t)address - module->start < module->length;
}

/* stacks.c and python.c: who made the call. */

/* The kind of code at which a stack walk stopped, beyond the outermost recorded frame. */
enum origin { FROM_NATIVE_CODE, FROM_OPENMP, FROM_PYTHON, FROM_UNKNOWN_CODE };

struct stack {
    uint64_t hash;
    enum origin origin;
    /* The frames, innermost first. Unused ones are 0. */
    struct frame frames[MAX_FRAMES];
};

void find_stack(struct stack *, void *caller);
bool is_python(const struct module *);
/* Folds this thread's innermost Python frames into the hash, and lists them in `text` unless that is NULL. Returns
 * false if no frame can be read. */
bool read_python_stack(uint64_t *hash, char text[TEXT_BYTES]);

/* plan.c */

/* Loads the built-in plan or the one in $MOTUNE_PLAN. Returns whether it lowers the precision of any site. */
bool load_plan(void);
/* Returns the plan's choice for a site, or NULL if the site is unknown. */
const struct choice *find_choice(const struct key *);
/* Whether the plan knows another build of this module, and not this one. */
bool is_rebuilt(const struct module *);

/* trace.c */

/* The mapped trace file, or NULL if the run is not traced. */
extern struct trace *trace;

void open_trace(void);
/* Maps the whole file, or returns NULL. */
void *map_file(const char *path, bool is_shared, size_t *size);
void trace_module(const struct module *, bool is_rebuilt);
/* Returns a site's slot in the trace, and claims one for a new site. Returns NULL if the trace is full. */
struct site *trace_site(const struct key *, const struct stack *);
void trace_work(struct site *, const struct request *);
/* Atomic updates: `add_to` adds a term, and the `raise` functions keep a maximum. */
void add_to(_Atomic double *sum, double term);
void raise_to(_Atomic double *most, double value);
void raise_readings(_Atomic double most[READINGS], struct readings);

/* Counts a call that is too small to lower. A locked addition would cost a tenth of a small product, so each thread
 * picks a counter by its stack address. Threads that pick the same one may lose counts. */
static inline void count_small_call(void) {
    if (!trace) return;
    _Atomic uint64_t *counter = trace->small_calls[((uintptr_t)__builtin_frame_address(0) >> 23) % COUNTERS];
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

/* relations.c */

void start_relations(void);
/* Records which sites wrote the memory that this call reads, and remembers the memory that it writes. */
void relate(struct site *, const struct request *);

/* survey.c */

/* Saves the operands that a call will overwrite. `execution` counts the site's calls from 1. Returns NULL if this call
 * is not one of those to try, or if there is no memory for the copies. */
struct survey *begin_survey(const struct request *, uint64_t execution);
/* Records the time of the program's own BLAS. Returns true, with the operands restored, if it should be timed again. */
bool repeat_own_blas(struct survey *, double seconds);
/* Tries every level on the saved operands, adds the results to the site, and frees the survey. */
void end_survey(struct survey *, struct site *, int threads, int integer_bytes);

/* dispatch.c: where each call goes. */

/* Calls whose m n k is below this go straight to the program's own BLAS. */
extern uint64_t small_volume;

/* The state of one intercepted call. */
struct execution {
    struct request request;
    const struct binding *blas;
    bool is_outermost;
    int threads;
    struct site *site;
    struct survey *survey;
    double started;
};

/* Reads the environment, once. */
void start(void);
/* Both return whether the entry point is to call the program's own BLAS next. `begin_execution` returns false if our
 * kernels have computed the call. `continue_execution` follows each call of that BLAS, and returns true to repeat
 * it. */
bool begin_execution(struct execution *, void *caller);
bool continue_execution(struct execution *);
void warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

#pragma GCC visibility pop

#endif

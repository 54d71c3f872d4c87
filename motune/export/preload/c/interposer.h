/* What the interposer's files offer each other. docs/preload.md tells how they work together. */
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

/* A column-major matrix, or just its triangle if `uplo` is 'U' or 'L'. An entry point sets the first two fields. */
struct operand {
    void *data;
    int64_t pitch, rows, columns;
    char uplo;
    bool is_read, is_written;
};

enum { A, B, C, OPERANDS };

/* A solve has its number of right-hand sides in `k`. */
struct request {
    enum routine routine;
    enum type type;
    char side, uplo, transa, transb, diag;
    int64_t m, n, k;
    const void *alpha, *beta;
    struct operand operands[OPERANDS];
    /* These two hold integers of the BLAS's width. */
    void *pivots, *info;
    /* A product that bounds the work, and the work itself. */
    int64_t shape[3];
    double operations;
};

/* Fills in what follows from the arguments, and returns whether they are valid. */
bool complete(struct request *);
int64_t entry_bytes(enum type);
int64_t pivot_count(const struct request *);
/* Runs the request on our kernels, or returns false with the operands as they were. */
bool compute(struct call *, const struct request *, int64_t *pivots, int64_t *info);

/* bindings.c: the program's own BLAS. */

/* The routine that callers in a range of addresses would have reached without us. */
struct binding {
    uintptr_t start, length;
    void *routine;
    const struct binding *next;
    /* 4 or 8, or 0 if that is unknown. */
    int integer_bytes;
    int (*count_threads)(void);
};

/* One exported name. The BLAS's other routines have the same prefix and suffix. */
struct entry {
    const char *name, *prefix, *suffix;
    const struct binding *_Atomic bindings;
};

static inline const struct binding *known_binding(struct entry *entry, void *caller) {
    const struct binding *binding = atomic_load_explicit(&entry->bindings, memory_order_acquire);
    while (binding && (uintptr_t)caller - binding->start >= binding->length) binding = binding->next;
    return binding;
}

const struct binding *find_binding(struct entry *, void *caller);

static inline int64_t load_integer(const void *array, int64_t index, int bytes) {
    return bytes == 8 ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

/* modules.c: the loaded executable and libraries. */

struct module {
    uintptr_t base, start, length;
    /* Its program headers, and its identity once that has been asked for. */
    const void *headers;
    int header_count;
    _Atomic uint64_t identity;
    /* What the dynamic linker calls it, which is "" for the executable; its absolute path; and the last part. */
    const char *loaded_name, *path, *name;
    struct module *next;
};

/* NULL for an address in no module, such as code from a just-in-time compiler. */
const struct module *module_at(const void *address);
/* The module that was loaded as this one in order, or NULL past the last. */
const struct module *module_number(int number);
const struct module *own_module(void);
/* It changes when the module is rebuilt. The module must still be loaded. */
uint64_t identity_of(const struct module *module);
uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t count);

static inline bool contains(const struct module *module, const void *address) {
    return (uintptr_t)address - module->start < module->length;
}

/* stacks.c and python.c: who made the call. */

/* What lies beyond a stack's last frame. */
enum origin { FROM_NATIVE_CODE, FROM_OPENMP, FROM_PYTHON, FROM_UNKNOWN_CODE };

struct stack {
    uint64_t hash;
    enum origin origin;
    /* Innermost first. Unused ones are 0. */
    struct frame frames[MAX_FRAMES];
};

void find_stack(struct stack *, void *caller);
bool is_python(const struct module *);
/* Folds this thread's innermost Python frames into the hash, and lists them in `text` unless that is NULL. It returns
 * false if there are none that it can read. */
bool read_python_stack(uint64_t *hash, char text[TEXT_BYTES]);

/* plan.c */

/* Returns whether the plan lowers any site. */
bool load_plan(void);
const struct choice *find_choice(const struct key *);
/* Whether the plan knows another build of this module, and not this one. */
bool is_rebuilt(const struct module *);

/* trace.c */

/* NULL unless the run is traced. */
extern struct trace *trace;

void open_trace(void);
/* Maps the whole file, or returns NULL. */
void *map_file(const char *path, bool is_shared, size_t *size);
void trace_module(const struct module *, bool is_rebuilt);
/* NULL if the trace is full. */
struct site *trace_site(const struct key *, const struct stack *);
void trace_work(struct site *, const struct request *);
void add_to(_Atomic double *sum, double term);
void raise_to(_Atomic double *most, double value);
void raise_readings(_Atomic double most[READINGS], struct readings);

/* A locked addition would cost a tenth of a small product, so threads whose stacks pick one counter may lose counts. */
static inline void count_small_call(void) {
    if (!trace) return;
    _Atomic uint64_t *counter = trace->small_calls[((uintptr_t)__builtin_frame_address(0) >> 23) % COUNTERS];
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

/* relations.c */

void start_relations(void);
void relate(struct site *, const struct request *);

/* survey.c */

/* NULL if this execution is not one of those to try, or if there is no memory for the copies. */
struct survey *begin_survey(const struct request *, uint64_t execution);
/* Notes the own BLAS's time. It returns true, with the operands restored, if that should be measured again. */
bool repeat_own_blas(struct survey *, double seconds);
void end_survey(struct survey *, struct site *, int threads, int integer_bytes);

/* dispatch.c: where each call goes. */

/* Calls whose m n k is below this go straight to the program's own BLAS. */
extern uint64_t small_volume;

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
/* Each returns whether the program's own BLAS is to run the call now. The second is called after each such run. */
bool begin_execution(struct execution *, void *caller);
bool continue_execution(struct execution *);
void warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

#pragma GCC visibility pop

#endif

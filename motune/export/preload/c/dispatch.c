/* Decides whether an intercepted BLAS call runs on motune's kernels or on the program's own BLAS. It also initialises
 * the LD_PRELOAD library from the environment.
 *
 * The entry points in entries.c forward most small calls themselves, and pass the rest to `begin_execution`. That
 * identifies the call's "site" (the routine and call stack), and looks up its precision "level" in the "plan". If
 * motune is observing the run, the call is also recorded in the "trace". A "survey" run leaves every call to the
 * program's own BLAS, and tries each level on copies. The "guard" is the accuracy check that redoes work at full
 * precision. */
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interposer.h"

/* With m n k below SMALL_VOLUME, or an extent below THIN, rounding and packing cost more than a lower precision
 * saves. */
enum { SMALL_VOLUME = 64 * 64 * 64, THIN = 4 };
enum { NOT_FORCED = -1 };

uint64_t small_volume = SMALL_VOLUME;
static int forced_level = NOT_FORCED;
static bool has_instructions, finds_relations, prints_summary;
static _Atomic uint64_t unknown_calls, taken_calls, fired_calls;

/* Set while this thread is inside the program's own BLAS, so that the BLAS's internal calls are forwarded untouched. */
static _Thread_local bool is_passing_on;

void warn(const char *format, ...) {
    char text[2 * TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "motune: %s.\n", text);
}

/* Applies MOTUNE_FORCE, a switch for tests: every valid call, of any size, runs at the named level with no guard. */
static void force(const char *name) {
    small_volume = 0;
    forced_level = OWN_LEVEL;
    if (!has_instructions) return;
    while (level_name(forced_level) && strcmp(level_name(forced_level), name)) forced_level++;
    if (level_name(forced_level)) return;
    warn("this library has no level '%s', so MOTUNE_FORCE=own is assumed", name);
    forced_level = OWN_LEVEL;
}

/* Resets the counts for MOTUNE_SUMMARY in a forked child. */
static void forget_calls(void) { unknown_calls = taken_calls = fired_calls = 0; }

static void read_environment(void) {
    int error = errno;
    const char *forced = secure_getenv("MOTUNE_FORCE"), *summary = secure_getenv("MOTUNE_SUMMARY");
    has_instructions = can_run();
    prints_summary = summary && *summary && strcmp(summary, "0");
    open_trace();
    bool lowers = load_plan();
    finds_relations = !lowers;
    if (!lowers && !trace) small_volume = UINT64_MAX;
    if (forced && *forced) force(forced);
    if (trace) start_relations();
    pthread_atfork(NULL, NULL, forget_calls);
    errno = error;
}

/* Initialises the library once. The first BLAS call also calls this, since it may come from a constructor that runs
 * before ours. */
__attribute__((constructor)) void start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
}

__attribute__((destructor)) static void print_summary(void) {
    if (prints_summary && taken_calls + unknown_calls)
        warn("%" PRIu64 " calls were lowered, the guard fired in %" PRIu64 ", and %" PRIu64 " came from unknown sites",
             taken_calls, fired_calls, unknown_calls);
}

/* Returns whether this CPU can run our kernels, and warns once if it cannot. */
static bool require_instructions(void) {
    static atomic_flag is_reported;
    if (has_instructions) return true;
    if (!atomic_flag_test_and_set(&is_reported))
        warn("this CPU lacks instructions that the library was built for, so every call goes to the program's own "
             "BLAS; tune or export for this CPU, or for a weaker target");
    return false;
}

static bool is_small(const struct request *request) {
    const int64_t *x = request->shape;
    return x[0] < THIN || x[1] < THIN || x[2] < THIN || (double)x[0] * x[1] * x[2] < small_volume;
}

/* Returns an extent's size class, from 1 up. Each class spans a factor of four. */
static int size_class(int64_t extent) { return (63 - __builtin_clzll(extent | 1)) / 2 + 1; }

/* Builds the key of a call's site. Where the stack cannot tell sites apart, as in most interpreters, the key also has
 * the size classes of m, n and k. */
static struct key key_of(const struct request *request, const struct stack *stack) {
    struct key key = {mix(mix(stack->hash, request->routine), request->type), request->routine, request->type, {0}};
    bool tells_site = stack->origin == FROM_PYTHON ? read_python_stack(&key.stack, NULL)
                                                   : stack->origin != FROM_UNKNOWN_CODE;
    if (!tells_site || !stack->frames[0].module)
        for (int i = 0; i < 3; i++) key.classes[i] = size_class(request->shape[i]);
    return key;
}

static void store_integer(void *array, int64_t index, int bytes, int64_t value) {
    if (bytes == 8) ((int64_t *)array)[index] = value;
    else ((int32_t *)array)[index] = value;
}

/* Runs the call on our kernels, or returns false with nothing changed. */
static bool take(const struct execution *execution, int level, const struct readings *limits) {
    const struct request *request = &execution->request;
    struct call call = {.level = level, .threads = execution->threads, .limits = limits};
    int bytes = execution->blas->integer_bytes;
    int64_t count = pivot_count(request), info = 0, *pivots = count ? malloc(count * sizeof *pivots) : NULL;
    bool is_done = require_instructions() && (pivots || !count) && compute(&call, request, pivots, &info);
    for (int64_t i = 0; is_done && i < count; i++) store_integer(request->pivots, i, bytes, pivots[i]);
    free(pivots);
    if (is_done && request->info) store_integer(request->info, 0, bytes, info);
    /* A routine may decline a call after its guard has fired, so the firing and the readings are recorded either
     * way. */
    if (prints_summary && is_done) taken_calls++;
    if (prints_summary && call.fired) fired_calls++;
    struct site *site = execution->site;
    if (site) {
        site->taken_calls += is_done;
        site->fired_calls += call.fired;
        raise_readings(site->seen, call.seen);
        if (is_done) add_to(&site->seconds, now() - execution->started);
    }
    return is_done;
}

/* Adds a call to its site's record in the trace, begins its survey if one is due, and starts its clock. */
static void record(struct execution *execution, const struct key *key, const struct stack *stack) {
    struct site *site = execution->site = trace_site(key, stack);
    if (!site) return;
    uint64_t number = ++site->calls;
    trace_work(site, &execution->request);
    if (finds_relations) relate(site, &execution->request);
    if (trace->is_survey && require_instructions()) execution->survey = begin_survey(&execution->request, number);
    execution->started = now();
}

/* Finds the call's site, and runs it on our kernels if its level is lowered or forced. Returns whether it did. */
static bool dispatch(struct execution *execution, void *caller) {
    struct stack stack;
    find_stack(&stack, caller);
    struct key key = key_of(&execution->request, &stack);
    const struct choice *choice = find_choice(&key);
    int (*count_threads)(void) = execution->blas->count_threads;
    execution->threads = count_threads && stack.origin != FROM_OPENMP ? count_threads() : 1;
    if (prints_summary && !choice) unknown_calls++;
    if (trace) record(execution, choice ? &choice->key : &key, &stack);
    if (trace && trace->is_survey) return false;
    if (forced_level != NOT_FORCED) return take(execution, forced_level, NULL);
    return choice && choice->level != OWN_LEVEL &&
           take(execution, choice->level, choice->is_guarded ? &choice->limits : NULL);
}

/* Handles a call. Returns true if the entry point is to run it on the program's own BLAS. */
bool begin_execution(struct execution *execution, void *caller) {
    /* The BLAS's handler for a bad argument may leave by longjmp, so such a call sets no state that needs clearing. */
    if (is_passing_on || !execution->blas->integer_bytes || !complete(&execution->request)) return true;
    if (forced_level == NOT_FORCED && is_small(&execution->request)) count_small_call();
    else if (dispatch(execution, caller)) return false;
    return is_passing_on = execution->is_outermost = true;
}

/* Finishes a call after the program's own BLAS has run it. Returns true if a survey wants that timed once more. */
bool continue_execution(struct execution *execution) {
    if (execution->site) {
        double seconds = now() - execution->started;
        if (execution->survey && repeat_own_blas(execution->survey, seconds)) {
            execution->started = now();
            return true;
        }
        add_to(&execution->site->seconds, seconds);
    }
    if (execution->survey)
        end_survey(execution->survey, execution->site, execution->threads, execution->blas->integer_bytes);
    if (execution->is_outermost) is_passing_on = false;
    return false;
}

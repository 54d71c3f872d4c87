/* Finds the native call stack of an intercepted BLAS call, as offsets into modules (the executable and its libraries).
 * motune's LD_PRELOAD library uses the stack's hash to identify the call's "site" across runs.
 *
 * Unwinding takes microseconds, so each result is cached with the stack slots that held its return addresses. A later
 * call at the same stack depth has the same stack if those slots hold the same addresses, which takes a few loads to
 * check. */
#include <stdlib.h>
#include <string.h>
#include <unwind.h>

#include "interposer.h"

enum { MAX_UNWOUND = 64, CACHE_SLOTS = 8192, MAX_PROBES = 256 };

/* A stack is cut where it enters one of these runtime libraries, so that a site is the same on every thread and after a
 * system update. */
static const struct {
    const char *prefix;
    enum origin origin;
} RUNTIMES[] = {
    {"libc.so", FROM_NATIVE_CODE},      {"libc-2.", FROM_NATIVE_CODE}, {"libpthread", FROM_NATIVE_CODE},
    {"libstdc++", FROM_NATIVE_CODE},    {"ld-", FROM_NATIVE_CODE},     {"libgomp", FROM_OPENMP},
    {"libomp.", FROM_OPENMP},           {"libomp-", FROM_OPENMP},      {"libiomp", FROM_OPENMP},
    {"libpython", FROM_PYTHON},
};

/* A stack is cut after its first frame in one of these interpreters. Their other frames show how an expression was
 * evaluated, but not which one it was. */
static const char *const INTERPRETERS[] = {"libR.so", "liboctinterp", "libjulia", "liblua", "libperl", "libruby"};

/* One unwinding: the frame address where it began, each return address with its stack slot, and the resulting stack. */
struct walk {
    void *depth;
    int count;
    struct {
        void **place, *address;
    } returns[MAX_UNWOUND];
    struct stack stack;
};

/* An open-addressing hash table of walks. Entries are only added, so readers need no lock. */
static const struct walk *_Atomic cache[CACHE_SLOTS];

/* The callback for _Unwind_Backtrace. It appends one return address to the walk. */
static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *data) {
    struct walk *walk = data;
    void *address = (void *)_Unwind_GetIP(context);
    if (!address || walk->count == MAX_UNWOUND) return _URC_END_OF_STACK;
    /* On x86-64, a call pushes its return address just below the canonical frame address of the function called. */
    walk->returns[walk->count].place = (void **)_Unwind_GetCFA(context) - 1;
    walk->returns[walk->count++].address = address;
    return _URC_NO_REASON;
}

static bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

/* Whether a module is one of RUNTIMES or holds CPython. If so, it sets *origin. */
static bool is_runtime(const struct module *module, enum origin *origin) {
    for (int i = 0; i < COUNT(RUNTIMES); i++)
        if (starts_with(module->name, RUNTIMES[i].prefix)) return *origin = RUNTIMES[i].origin, true;
    if (is_python(module)) return *origin = FROM_PYTHON, true;
    return false;
}

static bool is_interpreter(const struct module *module) {
    for (int i = 0; i < COUNT(INTERPRETERS); i++)
        if (starts_with(module->name, INTERPRETERS[i])) return true;
    return false;
}

/* Appends a frame to the stack and its hash, and records its module in the trace. A repeated frame is skipped, so that
 * the depth of a recursion does not make new sites. Frames past MAX_FRAMES are dropped. */
static void add_frame(struct stack *stack, const struct module *module, void *address) {
    struct frame frame = {identity_of(module), (uintptr_t)address - module->base};
    for (struct frame *x = stack->frames; x < stack->frames + MAX_FRAMES; x++) {
        if (x->module == frame.module && x->offset == frame.offset) return;
        if (x->module) continue;
        *x = frame;
        stack->hash = mix(mix(stack->hash, frame.module), frame.offset);
        trace_module(module, is_rebuilt(module));
        return;
    }
}

/* Builds `walk->stack` from the return addresses, and keeps only the addresses that it depends on. */
static void interpret(struct walk *walk) {
    const struct module *own = own_module();
    int kept = 0;
    for (int i = 0; i < walk->count; i++) {
        void *address = walk->returns[i].address;
        const struct module *module = module_at(address);
        if (module && module == own) continue;
        walk->returns[kept++] = walk->returns[i];
        if (module && is_runtime(module, &walk->stack.origin)) break;
        if (module) add_frame(&walk->stack, module, address);
        if (!module || is_interpreter(module)) {
            walk->stack.origin = FROM_UNKNOWN_CODE;
            break;
        }
    }
    walk->count = kept;
}

/* Whether a cached walk describes the present stack. It stops at the first difference, since the slots beyond that may
 * lie outside this stack. */
static bool is_current(const struct walk *walk, void *depth) {
    if (walk->depth != depth) return false;
    for (int i = 0; i < walk->count; i++)
        if (*walk->returns[i].place != walk->returns[i].address) return false;
    return walk->count > 0;
}

/* Sets *stack to the present call's, from the cache if possible. `caller` is the BLAS call's return address. */
void find_stack(struct stack *stack, void *caller) {
    void *depth = __builtin_frame_address(0);
    const struct walk *_Atomic *slot = NULL, *cached = NULL;
    uint64_t first = mix((uintptr_t)depth, mix(0, (uintptr_t)caller));
    for (int probe = 0; probe < MAX_PROBES && (cached = *(slot = &cache[(first + probe) % CACHE_SLOTS])); probe++)
        if (is_current(cached, depth)) {
            *stack = cached->stack;
            return;
        }
    struct walk walk = {.depth = depth}, *copy;
    _Unwind_Backtrace(note_frame, &walk);
    interpret(&walk);
    *stack = walk.stack;
    /* Where a CPU keeps return addresses elsewhere, the check fails, and every call is unwound. */
    if (cached || !is_current(&walk, depth) || !(copy = malloc(sizeof walk))) return;
    *copy = walk;
    if (!atomic_compare_exchange_strong(slot, &cached, copy)) free(copy);
}

/* The layouts of a plan and of a trace. ../encoding.py mirrors them. Every number takes eight bytes. */
#ifndef MOTUNE_FORMATS_H
#define MOTUNE_FORMATS_H

#include <stdint.h>

#include "routines.h"

enum { MAX_LEVELS = 16, MAX_SITES = 1024, MAX_MODULES = 128, MAX_FRAMES = 16, NAME_BYTES = 256, TEXT_BYTES = 1024 };
enum { COUNTERS = 64, READINGS = sizeof(struct readings) / sizeof(double) };

struct key {
    /* A hash of the routine, the type, the native frames and the Python frames. */
    uint64_t stack;
    int64_t routine, type;
    /* The class of each of m, n and k, from 1 up. They are 0 where the stack is enough to tell the site. */
    int64_t classes[3];
};

struct choice {
    struct key key;
    /* OWN_LEVEL stands for the program's own BLAS. */
    int64_t level, is_guarded;
    struct readings limits;
};

struct planned_module {
    uint64_t identity;
    char name[NAME_BYTES];
};

/* The choices are sorted by their stacks. The modules follow them. */
struct plan {
    int64_t choice_count, module_count;
    struct choice choices[];
};

/* A return address: its module's identity, and its address in that file. */
struct frame {
    uint64_t module, offset;
};

struct traced_module {
    _Atomic uint64_t identity, is_ready, is_rebuilt;
    char path[TEXT_BYTES];
};

struct trial {
    _Atomic uint64_t executions;
    _Atomic double seconds, error, seen[READINGS];
};

struct site {
    /* The thread that sets `hash` owns the slot. It fills in the last three fields, and then sets `order`. */
    _Atomic uint64_t hash, order, calls, taken_calls, fired_calls;
    _Atomic double operations, seconds, most_operations, surveyed_operations;
    _Atomic int64_t shape[3];
    _Atomic double seen[READINGS];
    /* A bit for each slot of the trace. */
    _Atomic uint64_t reads[MAX_SITES / 64];
    /* By level. The first is the program's own BLAS. */
    struct trial trials[MAX_LEVELS + 1];
    struct key key;
    struct frame frames[MAX_FRAMES];
    char python[TEXT_BYTES];
};

struct trace {
    _Atomic uint64_t is_survey, is_loaded, lacks_instructions, has_unknown_blas, site_count, unrecorded_calls;
    /* A cache line for each counter. */
    _Atomic uint64_t small_calls[COUNTERS][8];
    struct traced_module modules[MAX_MODULES];
    struct site sites[MAX_SITES];
};

#endif

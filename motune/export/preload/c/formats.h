/* The binary layouts that motune's LD_PRELOAD library shares with Python. ../encoding.py mirrors them, and every number
 * takes eight bytes.
 *
 * A "site" is one BLAS routine called from one call stack. The "plan" is the library's input, and gives each site a
 * precision "level". The "trace" is its output: a file that all processes of a run map and update. The "guard" takes
 * "readings" of each lowered call, and "fires", redoing the work at full precision, if one exceeds its limit. A
 * "survey" is a run that tries every level on copies of the operands. */
#ifndef MOTUNE_FORMATS_H
#define MOTUNE_FORMATS_H

#include <stdint.h>

#include "routines.h"

enum { MAX_LEVELS = 16, MAX_SITES = 1024, MAX_MODULES = 128, MAX_FRAMES = 16, NAME_BYTES = 256, TEXT_BYTES = 1024 };
enum { COUNTERS = 64, READINGS = sizeof(struct readings) / sizeof(double) };

/* Identifies a site. */
struct key {
    /* A hash of the routine, the type, the native frames and the Python frames. */
    uint64_t stack;
    int64_t routine, type;
    /* The size class of each of m, n and k, from 1 up. They are 0 where the stack alone identifies the site. */
    int64_t classes[3];
};

/* The plan's entry for one site. */
struct choice {
    struct key key;
    /* OWN_LEVEL stands for the program's own BLAS. */
    int64_t level, is_guarded;
    struct readings limits;
};

/* An executable or library that the plan was tuned on. `identity` is a hash that changes when it is rebuilt. */
struct planned_module {
    uint64_t identity;
    char name[NAME_BYTES];
};

/* The choices are sorted by `key.stack`. An array of `planned_module` follows them. */
struct plan {
    int64_t choice_count, module_count;
    struct choice choices[];
};

/* A return address: its module's identity, and its address in that file. */
struct frame {
    uint64_t module, offset;
};

/* A module that appears in some site's stack. `is_ready` is set once the other fields are written. */
struct traced_module {
    _Atomic uint64_t identity, is_ready, is_rebuilt;
    char path[TEXT_BYTES];
};

/* A survey's results for one level at one site: the calls tried, their total time, and the largest error and
 * readings. */
struct trial {
    _Atomic uint64_t executions;
    _Atomic double seconds, error, seen[READINGS];
};

/* The record of one site. `taken_calls` are those that motune's kernels computed, `shape` is that of the largest call,
 * and `seen` has the largest readings. */
struct site {
    /* The thread that sets `hash` owns the slot. It fills in the last three fields, and then sets `order`. */
    _Atomic uint64_t hash, order, calls, taken_calls, fired_calls;
    _Atomic double operations, seconds, most_operations, surveyed_operations;
    _Atomic int64_t shape[3];
    _Atomic double seen[READINGS];
    /* A bit for each slot of `trace.sites`, set if that site wrote memory which this one read. */
    _Atomic uint64_t reads[MAX_SITES / 64];
    /* The trials by level number. The first is the program's own BLAS. */
    struct trial trials[MAX_LEVELS + 1];
    struct key key;
    struct frame frames[MAX_FRAMES];
    char python[TEXT_BYTES];
};

struct trace {
    _Atomic uint64_t is_survey, is_loaded, has_unknown_blas, site_count, unrecorded_calls;
    /* Counters of the calls that were too small to lower. Each has its own cache line. */
    _Atomic uint64_t small_calls[COUNTERS][8];
    struct traced_module modules[MAX_MODULES];
    struct site sites[MAX_SITES];
};

#endif

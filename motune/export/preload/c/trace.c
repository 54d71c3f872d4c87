/* Writes the "trace" of motune's LD_PRELOAD library: a file with a record for each "site" (one BLAS routine called from
 * one call stack), which motune reads after the run. Every process of the run maps the file that $MOTUNE_TRACE names.
 *
 * Nothing is left to write at exit, so the record survives _exit, exec and a crash. Every update is atomic and none
 * takes a lock, so a process that is killed holds up no other. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interposer.h"

struct trace *trace;

void *map_file(const char *path, bool is_shared, size_t *size) {
    int file = open(path, (is_shared ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    if (file < 0) return NULL;
    struct stat status;
    *size = fstat(file, &status) ? 0 : status.st_size;
    void *memory = mmap(NULL, *size, PROT_READ | PROT_WRITE, is_shared ? MAP_SHARED : MAP_PRIVATE, file, 0);
    close(file);
    return memory == MAP_FAILED ? NULL : memory;
}

void open_trace(void) {
    const char *path = secure_getenv("MOTUNE_TRACE");
    size_t size;
    struct trace *mapped = path ? map_file(path, true, &size) : NULL;
    if (!mapped) return;
    if (size != sizeof *trace) {
        munmap(mapped, size);
        warn("%s is not a trace, so nothing is recorded; unset MOTUNE_TRACE", path);
        return;
    }
    trace = mapped;
    trace->is_loaded = true;
}

/* Claims an empty slot for this hash. Returns whether the slot then holds the hash, and sets *is_new if this call put
 * it there. */
static bool claim(_Atomic uint64_t *slot, uint64_t hash, bool *is_new) {
    uint64_t found = *slot;
    *is_new = !found && atomic_compare_exchange_strong(slot, &found, hash);
    return *is_new || found == hash;
}

/* Adds an executable or library to the trace, unless it is there already. */
void trace_module(const struct module *module, bool is_rebuilt) {
    for (int i = 0; trace && i < MAX_MODULES; i++) {
        struct traced_module *x = &trace->modules[i];
        bool is_new;
        if (!claim(&x->identity, identity_of(module), &is_new)) continue;
        if (is_new) {
            snprintf(x->path, sizeof x->path, "%s", module->path);
            x->is_rebuilt = is_rebuilt;
            x->is_ready = true;
        }
        return;
    }
}

/* Returns a site's record in the trace's hash table, and creates it if it is new. Returns NULL if the table is full. */
struct site *trace_site(const struct key *key, const struct stack *stack) {
    uint64_t hash = mix_bytes(0, key, sizeof *key), unused = 0;
    for (int probe = 0; probe < MAX_SITES; probe++) {
        struct site *site = &trace->sites[(hash + probe) % MAX_SITES];
        bool is_new;
        if (!claim(&site->hash, hash, &is_new)) continue;
        if (is_new) {
            site->key = *key;
            memcpy(site->frames, stack->frames, sizeof site->frames);
            if (stack->origin == FROM_PYTHON) read_python_stack(&unused, site->python);
            site->order = ++trace->site_count;
        }
        return site;
    }
    trace->unrecorded_calls++;
    return NULL;
}

/* Adds to a double atomically. C's own `+=` on an atomic double would need libatomic. */
void add_to(_Atomic double *sum, double term) {
    for (double old = *sum; !atomic_compare_exchange_weak(sum, &old, old + term);) continue;
}

/* Sets *most to the larger of itself and the value, atomically. */
void raise_to(_Atomic double *most, double value) {
    for (double old = *most; old < value && !atomic_compare_exchange_weak(most, &old, value);) continue;
}

void raise_readings(_Atomic double most[READINGS], struct readings x) {
    double values[READINGS] = {x.size, x.error, x.relative, x.residual, x.condition};
    for (int i = 0; i < READINGS; i++) raise_to(&most[i], values[i]);
}

/* Adds a call's operation count to its site, and keeps the shape of the largest call. */
void trace_work(struct site *site, const struct request *request) {
    add_to(&site->operations, request->operations);
    if (request->operations <= site->most_operations) return;
    raise_to(&site->most_operations, request->operations);
    for (int i = 0; i < 3; i++) site->shape[i] = request->shape[i];
}

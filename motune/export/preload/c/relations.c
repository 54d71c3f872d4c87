/* Finds the data flow between BLAS call sites, while motune's LD_PRELOAD library observes a run at full precision.
 *
 * It remembers the address ranges of up to MAX_REGIONS matrices that this process's calls wrote. When a call reads
 * memory that overlaps one, the writer's bit is set in `reads` of the reader's record in the trace, the file that
 * motune reads after the run. */
#include <pthread.h>

#include "interposer.h"

enum { MAX_REGIONS = 512 };

/* The memory of one matrix: columns of `height` bytes, `pitch` bytes apart, from `start` up to `end`. `writer` is the
 * index in the trace of the site that wrote it. */
struct region {
    uintptr_t start, end, pitch, height;
    int writer;
};

static struct region regions[MAX_REGIONS];
static int count, oldest;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }

static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* Makes the mutex safe across a fork. */
void start_relations(void) { pthread_atfork(lock, unlock, unlock); }

static struct region region_of(struct operand x, enum type type, int writer) {
    uintptr_t start = (uintptr_t)x.data, pitch = x.pitch * entry_bytes(type), height = x.rows * entry_bytes(type);
    return (struct region){start, start + (x.columns - 1) * pitch + height, pitch, height, writer};
}

/* Whether two regions may share memory. Tiles of one matrix interleave, so regions with the same pitch are also
 * compared by their rows. */
static bool overlap(const struct region *x, const struct region *y) {
    if (x->end <= y->start || y->end <= x->start) return false;
    if (x->pitch != y->pitch) return true;
    if (x->start > y->start) return overlap(y, x);
    uintptr_t row = (y->start - x->start) % x->pitch;
    return row < x->height || row + y->height > x->pitch;
}

/* Whether x certainly contains all of y. */
static bool covers(const struct region *x, const struct region *y) {
    if (y->start < x->start || y->end > x->end) return false;
    return x->height == x->pitch || (x->pitch == y->pitch && (y->start - x->start) % x->pitch + y->height <= x->height);
}

static void note_read(struct site *site, struct region read) {
    for (const struct region *x = regions; x < regions + count; x++)
        if (overlap(x, &read)) site->reads[x->writer / 64] |= (uint64_t)1 << x->writer % 64;
}

/* Remembers a written region, and forgets those that it covers. A full table replaces its entries in rotation. */
static void note_write(struct region written) {
    for (int i = count - 1; i >= 0; i--)
        if (covers(&written, &regions[i])) regions[i] = regions[--count];
    regions[count < MAX_REGIONS ? count++ : (oldest = (oldest + 1) % MAX_REGIONS)] = written;
}

/* Records the reads and then the writes of one call. */
void relate(struct site *site, const struct request *request) {
    const struct operand *operands = request->operands;
    int slot = site - trace->sites;
    if (!request->operations) return;
    lock();
    for (int i = 0; i < OPERANDS; i++)
        if (operands[i].is_read) note_read(site, region_of(operands[i], request->type, slot));
    for (int i = 0; i < OPERANDS; i++)
        if (operands[i].is_written) note_write(region_of(operands[i], request->type, slot));
    unlock();
}

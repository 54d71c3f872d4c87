/* Finds the "modules" (the executable and shared libraries) that are loaded in the process, and gives each an
 * "identity": a hash that changes when it is rebuilt.
 *
 * motune's LD_PRELOAD library records a caller of the BLAS as an identity and an offset. That survives address
 * randomisation, but not a rebuild. */
#define _GNU_SOURCE
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "interposer.h"

/* The list of modules seen so far. Entries are only added, so there is no lock that a fork could leave held. */
static struct module *_Atomic known;

uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + i, count - i < 8 ? count - i : 8);
        hash = mix(hash, word);
    }
    return mix(hash, count);
}

static size_t round_up(size_t size, size_t alignment) { return (size + alignment - 1) & -alignment; }

/* Returns the hash of the GNU build id in an ELF note segment, or 0 if it has none. */
static uint64_t build_id(const char *notes, size_t size, size_t alignment) {
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const ElfW(Nhdr) *note = (const void *)(notes + at);
        size_t contents = round_up(at + sizeof *note + note->n_namesz, alignment);
        if (contents + note->n_descsz > size) break;
        if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == 4 && !memcmp(note + 1, "GNU", 4))
            return mix_bytes(0, notes + contents, note->n_descsz);
        at = round_up(contents + note->n_descsz, alignment);
    }
    return 0;
}

/* Computes a module's identity from its build id, or else from its contents. */
static uint64_t hash_module(const struct module *module) {
    const ElfW(Phdr) *first = module->headers, *end = first + module->header_count;
    uint64_t hash = 0;
    for (const ElfW(Phdr) *x = first; x < end; x++)
        if (x->p_type == PT_NOTE &&
            (hash = build_id((char *)(module->base + x->p_vaddr), x->p_filesz, x->p_align == 8 ? 8 : 4)))
            return hash;
    /* With no build id, hash the read-only segments. They hold the code and constants, the same at any load address. */
    for (const ElfW(Phdr) *x = first; x < end; x++)
        if (x->p_type == PT_LOAD && (x->p_flags & (PF_R | PF_W)) == PF_R)
            hash = mix_bytes(hash, (char *)(module->base + x->p_vaddr), x->p_filesz);
    return hash;
}

/* Returns a module's identity, computed on first use. Only callers of the BLAS need one, and hashing a BLAS that has no
 * build id would take tens of milliseconds. */
uint64_t identity_of(const struct module *module) {
    if (!module->identity) ((struct module *)module)->identity = hash_module(module);
    return module->identity;
}

/* Returns a module's absolute path in allocated memory, or NULL. A library's symbolic links are not followed, since the
 * name of the file behind them changes with its version. */
static char *absolute_path(const char *loaded_name) {
    if (!*loaded_name) return realpath("/proc/self/exe", NULL);
    if (*loaded_name == '/') return strdup(loaded_name);
    char *folder = getcwd(NULL, 0), *path;
    if (!folder || asprintf(&path, "%s/%s", folder, loaded_name) < 0) path = NULL;
    free(folder);
    return path;
}

/* Returns the record of a loaded module, and adds one if it is new. Names are compared as well as addresses, since
 * another library may have been loaded where a closed one was. */
static const struct module *remember(const struct dl_phdr_info *info, uintptr_t start, uintptr_t length) {
    for (const struct module *x = known; x; x = x->next)
        if (x->start == start && x->length == length && !strcmp(x->loaded_name, info->dlpi_name)) return x;
    struct module *module = malloc(sizeof *module + strlen(info->dlpi_name) + 1);
    if (!module) return NULL;
    const char *loaded_name = strcpy((char *)(module + 1), info->dlpi_name);
    const char *path = absolute_path(loaded_name) ?: loaded_name;
    *module = (struct module){.base = info->dlpi_addr, .start = start, .length = length,
                              .headers = info->dlpi_phdr, .header_count = info->dlpi_phnum,
                              .loaded_name = loaded_name, .path = path, .name = basename(path)};
    while (!atomic_compare_exchange_weak(&known, &module->next, module)) continue;
    return module;
}

/* A search for a module: by its position in load order if `number` is not negative, and otherwise by `address`. */
struct query {
    uintptr_t address;
    int number;
    const struct module *found;
};

/* The callback for dl_iterate_phdr. It stops at the module that the query asks for. */
static int visit(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct query *query = data;
    uintptr_t start = UINTPTR_MAX, end = 0;
    for (const ElfW(Phdr) *x = info->dlpi_phdr; x < info->dlpi_phdr + info->dlpi_phnum; x++) {
        if (x->p_type != PT_LOAD) continue;
        if (start == UINTPTR_MAX) start = info->dlpi_addr + x->p_vaddr;
        end = info->dlpi_addr + x->p_vaddr + x->p_memsz;
    }
    if (query->number >= 0 ? query->number-- > 0 : query->address < start || query->address >= end) return 0;
    query->found = remember(info, start, end - start);
    return 1;
}

static const struct module *find(struct query query) {
    dl_iterate_phdr(visit, &query);
    return query.found;
}

const struct module *module_at(const void *address) { return find((struct query){(uintptr_t)address, -1, NULL}); }

const struct module *module_number(int number) { return find((struct query){0, number, NULL}); }

const struct module *own_module(void) { return module_at(&known); }

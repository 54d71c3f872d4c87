/* Reads the calling thread's Python frames, without the GIL, so that motune's LD_PRELOAD library can tell which line of
 * Python made a BLAS call.
 *
 * NumPy calls the BLAS with the GIL released, and taking it could deadlock with a lock that the caller holds. We do not
 * need it: only this thread changes its frames, they keep their code objects alive, and what we read of those is
 * constant. CPython's public API for frames allocates objects, so this file reads the private structures, whose layout
 * is fixed within a minor version. In a version or a build that it does not know, it reads no frames. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "interposer.h"

/* How many of the innermost frames identify a call. It is enough to tell apart the callers of a helper's helper, and
 * few enough that the identity of a library's calls seldom depends on the script that uses it. */
enum { PYTHON_FRAMES = 6 };

/* The byte offsets of the fields that we read, from the headers of each CPython version. */
static const struct layout {
    unsigned long version;
    /* Offsets in PyThreadState. Up to 3.12 it points to a _PyCFrame, and `current_frame` is an offset in that. */
    int c_frame, current_frame;
    /* Offsets in _PyInterpreterFrame. */
    int code, instruction, previous, owner;
    /* Offsets in PyCodeObject. */
    int file, name, bytecode;
    /* The size of PyASCIIObject, and of PyCompactUnicodeObject. */
    int ascii_text, other_text;
} LAYOUTS[] = {
    {0x030b, 56, 8, 32, 56, 48, 69, 112, 120, 184, 48, 72},
    {0x030c, 56, 0, 0, 56, 8, 70, 112, 120, 192, 40, 56},
    {0x030d, 0, 72, 0, 56, 8, 70, 112, 120, 200, 40, 56},
    {0x030e, 0, 72, 0, 56, 8, 74, 112, 120, 208, 40, 56},
    {0x030f, 0, 72, 0, 56, 8, 74, 112, 120, 208, 40, 56},
};

/* These offsets and flags are the same in all versions. A frame whose owner is at least FIRST_SHIM marks an entry from
 * C. */
enum { OBJECT_TYPE = 8, STRING_LENGTH = 16, STRING_STATE = 32, IS_COMPACT = 0x20, IS_ASCII = 0x40, FIRST_SHIM = 3 };

/* The interpreter's symbols and layout. Each thread looks them up itself, so there is no lock that a fork could leave
 * held. */
static _Thread_local struct {
    bool is_searched;
    const struct layout *layout;
    void *code_type, *evaluate;
    char *(*thread_state)(void);
    int (*locate)(void *code, int offset, int *line, int *column, int *end_line, int *end_column);
} python;

#define FIELD(type, object, offset) (*(type *)((char *)(object) + (offset)))

/* Fills in `python`. Its `layout` stays NULL unless a supported CPython is loaded. */
static void find_interpreter(void) {
    const unsigned long *version = dlsym(RTLD_DEFAULT, "Py_Version");
    python.is_searched = true;
    python.code_type = dlsym(RTLD_DEFAULT, "PyCode_Type");
    python.evaluate = dlsym(RTLD_DEFAULT, "PyEval_EvalCode");
    python.thread_state = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    python.locate = dlsym(RTLD_DEFAULT, "PyCode_Addr2Location");
    /* Only free-threaded builds have the first of these, and only debug builds the second. Their layouts differ. */
    bool is_usual = !dlsym(RTLD_DEFAULT, "_Py_DecRefShared") && !dlsym(RTLD_DEFAULT, "_Py_NegativeRefcount");
    dlerror();
    if (!version || !python.code_type || !python.thread_state || !python.locate || !is_usual) return;
    bool is_release = (*version & 0xf0) >= 0xc0;
    for (int i = 0; i < COUNT(LAYOUTS); i++)
        if (LAYOUTS[i].version == *version >> 16 && is_release) python.layout = &LAYOUTS[i];
}

/* Whether this executable or library holds the CPython interpreter. */
bool is_python(const struct module *module) {
    if (!python.is_searched) find_interpreter();
    return contains(module, python.evaluate);
}

/* Copies the part of a Python string after its last slash to `text`, as UTF-8, cut to fit. Control characters and
 * surrogates become '?'. */
static void last_part(void *string, char text[static NAME_BYTES]) {
    unsigned state = FIELD(unsigned, string, STRING_STATE), width = state >> 2 & 7;
    int64_t length = state & IS_COMPACT ? FIELD(int64_t, string, STRING_LENGTH) : 0;
    char *characters = (char *)string + (state & IS_ASCII ? python.layout->ascii_text : python.layout->other_text);
    char *end = text;
    for (int64_t i = 0; i < length; i++) {
        uint32_t x = width == 1 ? (uint8_t)characters[i] : width == 2 ? FIELD(uint16_t, characters, 2 * i)
                                                                      : FIELD(uint32_t, characters, 4 * i);
        if (x < ' ' || x - 0xd800 < 0x800) x = '?';
        if (x == '/') end = text;
        if (x == '/' || end + 5 > text + NAME_BYTES) continue;
        int more = (x >= 0x80) + (x >= 0x800) + (x >= 0x10000);
        *end++ = more ? 0xff80 >> more | x >> 6 * more : x;
        while (more--) *end++ = 0x80 | (x >> 6 * more & 0x3f);
    }
    *end = '\0';
}

/* Folds one frame's file name, function name and source span into the hash, and appends a line to `text` unless that is
 * NULL. Returns false for a frame that is skipped.
 *
 * The span is hashed because the instruction's offset can shift when CPython specialises a call. Lines count from the
 * function's first, so that an edit elsewhere in the file leaves the hash unchanged. */
static bool read_frame(void *frame, uint64_t *hash, char *text) {
    const struct layout *at = python.layout;
    if (FIELD(char, frame, at->owner) >= FIRST_SHIM) return false;
    /* From 3.14 on, the low bits of a reference are tags. */
    char *code = (char *)(FIELD(uintptr_t, frame, at->code) & ~(uintptr_t)3);
    if (!code || FIELD(void *, code, OBJECT_TYPE) != python.code_type) return false;
    int offset = FIELD(char *, frame, at->instruction) - (code + at->bytecode), first, line, span[3];
    python.locate(code, -1, &first, &span[0], &span[1], &span[2]);
    python.locate(code, offset, &line, &span[0], &span[1], &span[2]);
    if (line <= 0) return false; /* A frame that a specialised call has put in. */
    char file[NAME_BYTES], name[NAME_BYTES];
    last_part(FIELD(void *, code, at->file), file);
    last_part(FIELD(void *, code, at->name), name);
    int place[] = {line - first, span[0], span[1] - first, span[2]};
    *hash = mix_bytes(mix_bytes(mix_bytes(*hash, file, strlen(file)), name, strlen(name)), place, sizeof place);
    if (text) snprintf(text + strlen(text), TEXT_BYTES - strlen(text), "%s:%d in %s\n", file, line, name);
    return true;
}

/* Applies `read_frame` to this thread's innermost frames. Returns whether it could read any. */
bool read_python_stack(uint64_t *hash, char text[TEXT_BYTES]) {
    if (!python.is_searched) find_interpreter();
    const struct layout *at = python.layout;
    char *holder = at ? python.thread_state() : NULL;
    if (holder && at->c_frame) holder = FIELD(char *, holder, at->c_frame);
    void *frame = holder ? FIELD(void *, holder, at->current_frame) : NULL;
    int count = 0;
    for (; frame && count < PYTHON_FRAMES; frame = FIELD(void *, frame, at->previous))
        count += read_frame(frame, hash, text);
    return count > 0;
}

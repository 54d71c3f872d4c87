/* A reader and writer of NumPy's .npy files, for the executables that motune exports.
 *
 * It reads versions 1 to 3, in C or Fortran order and either byte order, and writes version 1 in C order. A function
 * that returns text returns NULL on success, or else an error message. */
#include "npy.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define NATIVE_ORDER (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>')

/* NumPy itself refuses headers past 10,000 bytes. */
enum { MAGIC_BYTES = 6, MAX_HEADER = 10000, MAX_SHAPE_TEXT = 22 * MAX_RANK + 4, HEADER_ALIGNMENT = 64 };

static const char DAMAGED[] = "its header is damaged; save the array again with numpy.save";
static const char TRUNCATED[] = "it is truncated; save the array again with numpy.save";
static const char NOT_NUMBERS[] = "it holds records, text or objects; save a plain array of numbers";

bool same_type(const struct type *a, const struct type *b) {
    return a->kind == b->kind && a->itemsize == b->itemsize && a->rank == b->rank &&
           !memcmp(a->shape, b->shape, a->rank * sizeof *a->shape);
}

size_t type_bytes(const struct type *type) {
    size_t bytes = type->itemsize;
    for (int axis = 0; axis < type->rank; axis++) bytes *= type->shape[axis];
    return bytes;
}

/* Formats the shape as a Python tuple. */
static void format_shape(char text[MAX_SHAPE_TEXT], const struct type *type) {
    *text++ = '(';
    for (int axis = 0; axis < type->rank; axis++)
        text += sprintf(text, "%s%" PRId64, axis ? ", " : "", type->shape[axis]);
    strcpy(text, type->rank == 1 ? ",)" : ")");
}

void print_type(FILE *stream, const struct type *type) {
    char shape[MAX_SHAPE_TEXT], kind = type->kind;
    const char *name = kind == 'f' ? "float" : kind == 'i' ? "int" : kind == 'u' ? "uint" : "complex";
    format_shape(shape, type);
    if (kind == 'b') fprintf(stream, "bool %s", shape);
    else fprintf(stream, "%s%" PRId64 " %s", name, 8 * type->itemsize, shape);
}

/* The header is a Python dict with three keys. Each `take` function below consumes one piece of it: it returns whether
 * that piece comes next, and moves *text past what it recognises. */

static bool take(const char **text, const char *token) {
    while (isspace((unsigned char)**text)) ++*text;
    if (strncmp(*text, token, strlen(token))) return false;
    *text += strlen(token);
    return true;
}

static bool take_quote(const char **text) { return take(text, "'") || take(text, "\""); }

static bool take_key(const char **text, const char *key) {
    const char *rest = *text;
    if (!(take_quote(&rest) && take(&rest, key) && take_quote(&rest) && take(&rest, ":"))) return false;
    *text = rest;
    return true;
}

static bool take_number(const char **text, int64_t *number) {
    char *end;
    if (!take(text, "") || !isdigit((unsigned char)**text)) return false;
    errno = 0;
    *number = strtoll(*text, &end, 10);
    /* Python 2 wrote long integers with an L. */
    *text = end + (*end == 'L');
    return !errno;
}

static bool take_shape(const char **text, struct type *type) {
    if (!take(text, "(")) return false;
    for (type->rank = 0; type->rank < MAX_RANK && take_number(text, &type->shape[type->rank]);) {
        type->rank++;
        if (!take(text, ",")) break;
    }
    return take(text, ")");
}

static bool take_dtype(const char **text, struct npy *npy) {
    if (!take_quote(text) || !**text || !strchr("<>|=", **text)) return false;
    npy->is_swapped = **text == (NATIVE_ORDER == '<' ? '>' : '<');
    npy->type.kind = *++*text;
    if (!npy->type.kind || !strchr("biufc", npy->type.kind)) return false;
    ++*text;
    return take_number(text, &npy->type.itemsize) && npy->type.itemsize <= 32 && take_quote(text);
}

/* Fills in the array's type, byte order and memory order from the header's text. */
static const char *parse_header(const char *text, struct npy *npy) {
    bool has_dtype = false, has_order = false, has_shape = false;
    if (!take(&text, "{")) return DAMAGED;
    do {
        if (take_key(&text, "descr")) {
            if (!(has_dtype = take_dtype(&text, npy))) return NOT_NUMBERS;
        } else if (take_key(&text, "fortran_order")) {
            npy->is_fortran = take(&text, "True");
            if (!(has_order = npy->is_fortran || take(&text, "False"))) return DAMAGED;
        } else if (take_key(&text, "shape")) {
            if (!(has_shape = take_shape(&text, &npy->type))) return DAMAGED;
        } else {
            break;
        }
    } while (take(&text, ","));
    return take(&text, "}") && has_dtype && has_order && has_shape ? NULL : DAMAGED;
}

static const char *read_exactly(FILE *file, void *buffer, size_t bytes) {
    return fread(buffer, 1, bytes, file) == bytes ? NULL : ferror(file) ? strerror(errno) : TRUNCATED;
}

const char *npy_open(struct npy *npy, const char *path) {
    unsigned char start[MAGIC_BYTES + 2] = {0}, size[4] = {0};
    char header[MAX_HEADER + 1] = {0};
    if (!(npy->file = fopen(path, "rb"))) return strerror(errno);

    const char *error = read_exactly(npy->file, start, sizeof start);
    if (error && ferror(npy->file)) return error;
    if (!memcmp(start, "PK", 2)) return "it is an .npz archive; save each array on its own with numpy.save";
    if (memcmp(start, MAGIC, MAGIC_BYTES)) return "it is not an .npy file; save the array with numpy.save";
    if (error) return error;
    int version = start[MAGIC_BYTES];
    if (version < 1 || version > 3) return "its .npy version is not 1, 2 or 3; save it with version=(1, 0)";

    if ((error = read_exactly(npy->file, size, version == 1 ? 2 : 4))) return error;
    uint32_t length = size[0] | size[1] << 8 | size[2] << 16 | (uint32_t)size[3] << 24;
    if (length > MAX_HEADER) return DAMAGED;
    if ((error = read_exactly(npy->file, header, length))) return error;
    return parse_header(header, npy);
}

static void swap_bytes(char *values, size_t bytes, size_t itemsize) {
    for (char *item = values; item < values + bytes; item += itemsize)
        for (char *low = item, *high = item + itemsize - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
}

/* Copies a Fortran-order array to `to` in C order, recursing from `axis`, whose stride in `from` is `stride` bytes.
 * Returns the end of what it wrote. */
static char *from_fortran(char *to, const char *from, const struct type *type, int axis, size_t stride) {
    if (axis == type->rank) return (char *)memcpy(to, from, type->itemsize) + type->itemsize;
    for (int64_t index = 0; index < type->shape[axis]; index++)
        to = from_fortran(to, from + index * stride, type, axis + 1, stride * type->shape[axis]);
    return to;
}

const char *npy_read(struct npy *npy, void *values) {
    size_t bytes = type_bytes(&npy->type);
    char *stored = npy->is_fortran && bytes ? malloc(bytes) : values;
    const char *error = stored ? read_exactly(npy->file, stored, bytes) : strerror(errno);
    if (!error && npy->is_swapped) swap_bytes(stored, bytes, npy->type.itemsize / (npy->type.kind == 'c' ? 2 : 1));
    if (stored != values) {
        if (!error) from_fortran(values, stored, &npy->type, 0, npy->type.itemsize);
        free(stored);
    }
    fclose(npy->file);
    return error;
}

const char *npy_write(const char *path, const struct type *type, const void *values) {
    char shape[MAX_SHAPE_TEXT], header[MAX_SHAPE_TEXT + 100];
    format_shape(shape, type);
    int length = sprintf(header, "{'descr': '%c%c%" PRId64 "', 'fortran_order': False, 'shape': %s, }",
                         type->itemsize == 1 ? '|' : NATIVE_ORDER, type->kind, type->itemsize, shape);
    /* Pad the header so that the data is aligned. The magic, version and length come before it, and a newline ends
     * it. */
    int padded = length + 1 + (-(MAGIC_BYTES + 4 + length + 1) & (HEADER_ALIGNMENT - 1));

    FILE *file = fopen(path, "wb");
    if (!file) return strerror(errno);
    fprintf(file, MAGIC "%c%c%c%c%-*s\n", 1, 0, padded & 0xFF, padded >> 8, padded - 1, header);
    fwrite(values, 1, type_bytes(type), file);
    bool has_failed = ferror(file);
    return fclose(file) || has_failed ? strerror(errno) : NULL;
}

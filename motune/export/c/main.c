/* The main program of an executable that motune exports: it reads .npy files, calls the compiled program, and writes
 * the outputs as .npy files.
 *
 * It is linked with the program's object file and a generated signatures.c. A "signature" is one list of dtypes and
 * shapes that the program was compiled for, with its run function. A program with named sizes (dimensions given at run
 * time) also has `sized`, a run function for other shapes. The "guard" is the program's run-time accuracy check. */
#define _GNU_SOURCE

#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "signatures.h"

enum { FAILURE = 1, MISUSE = 2, CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

struct options {
    const char *folder;
    int threads, repeat;
    char **paths;
    int path_count;
    /* The text of each --set. */
    char **settings;
    int setting_count;
};

/* The extents and ints to pass to the sized run function, if the call uses it. `fit` fills them in. */
static int64_t *shapes;

/* Returns the number of a signature's inputs, plus that of its results if `with_results`. */
static int count(const struct signature *signature, bool with_results) {
    int total = 0;
    for (const struct parameter *p = signature->parameters; p->role != END; p++)
        total += with_results || p->role != OUT;
    return total;
}

/* Returns the index of the parameter that output file `number` holds, or -1 past the last. The results come first, and
 * then the mutated arguments. */
static int output(const struct signature *signature, int number) {
    int inputs = count(signature, false), results = count(signature, true) - inputs;
    if (number < results) return inputs + number;
    for (int index = 0; index < inputs; index++)
        if (signature->parameters[index].role == INOUT && number-- == results) return index;
    return -1;
}

static void print_parameter(FILE *stream, const struct parameter *parameter) {
    fprintf(stream, "%s: ", parameter->name);
    print_type(stream, &parameter->type);
    fputc('\n', stream);
}

static void print_signatures(FILE *stream) {
    for (const struct signature *signature = signatures; signature->parameters; signature++) {
        fprintf(stream, "\n%s, in order:\n", signature == signatures ? "Inputs" : "Or inputs");
        for (int index = 0; index < count(signature, false); index++) {
            fputs("  ", stream);
            print_parameter(stream, &signature->parameters[index]);
        }
        fputs("Outputs:\n", stream);
        for (int number = 0, index; (index = output(signature, number)) >= 0; number++) {
            fprintf(stream, "  %d.npy  ", number);
            print_parameter(stream, &signature->parameters[index]);
        }
    }
    if (sized.parameters) fprintf(stream, "\nOr inputs of other sizes:\n%s", sized.usage);
}

static void print_help(void) {
    printf("Usage: %s INPUT.npy... [-o FOLDER] [--threads N] [--repeat N]\n\n"
           "Runs %s, compiled by motune for %s.\n%s\n"
           "  -o, --output FOLDER  Write the outputs there.\n"
           "  --threads N          Threads per call. The default is %s.\n"
           "  --repeat N           Call it N more times, and print the time per call.\n"
           "  --set NAME=N         The value of an int argument, if the list below has any.\n"
           "  -h, --help           Show this text.\n",
           program_invocation_name, program_name, program_target, program_notes, default_threads);
    print_signatures(stdout);
}

/* Parses an option's value as a positive int, or exits. */
static int positive(const char *option, const char *text) {
    char *end;
    long long number = strtoll(text, &end, 10);
    if (*end || number < 1 || number > INT_MAX) errx(MISUSE, "%s takes a number from 1, and got '%s'", option, text);
    return number;
}

static struct options parse_options(int argc, char **argv) {
    static const struct option known[] = {
        {"output", required_argument, NULL, 'o'},
        {"threads", required_argument, NULL, 't'},
        {"repeat", required_argument, NULL, 'r'},
        {"set", required_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct options options = {.settings = calloc(argc, sizeof(char *))};
    if (!options.settings) err(FAILURE, "cannot read the options");
    for (int option; (option = getopt_long(argc, argv, "o:h", known, NULL)) != -1;) {
        switch (option) {
        case 'o': options.folder = optarg; break;
        case 't': options.threads = positive("--threads", optarg); break;
        case 'r': options.repeat = positive("--repeat", optarg); break;
        case 's': options.settings[options.setting_count++] = optarg; break;
        case 'h': print_help(); exit(0);
        default: errx(MISUSE, "see --help");
        }
    }
    options.paths = argv + optind;
    options.path_count = argc - optind;
    return options;
}

/* Allocates aligned memory with one spare byte, or exits. Large arrays go on huge pages, as NumPy's do. */
static void *allocate(size_t bytes) {
    void *memory;
    bool is_large = bytes >= 2 * HUGE_PAGE;
    if (posix_memalign(&memory, is_large ? HUGE_PAGE : CACHE_LINE, bytes + 1))
        errx(FAILURE, "there is not enough memory for an array of %zu bytes", bytes);
    if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

/* Exits with the program's message if the status is a failure. */
static void check(int status) {
    if (status) errx(FAILURE, "%s", program_status_message(status));
}

/* Returns the value that --set gives an int argument, or exits if it gives none. */
static int64_t setting(const struct options *options, const char *name) {
    size_t length = strlen(name);
    for (int index = 0; index < options->setting_count; index++) {
        char *text = options->settings[index], *end;
        if (strncmp(text, name, length) || text[length] != '=') continue;
        int64_t value = strtoll(text + length + 1, &end, 10);
        if (*end || !text[length + 1]) errx(MISUSE, "--set %s takes a number, and got '%s'", name, text + length + 1);
        return value;
    }
    errx(MISUSE, "the program needs the value of %s; give it with --set %s=N", name, name);
}

static int run_sized(struct program_context *context, void **arrays) { return sized.run(context, shapes, arrays); }

/* Builds a signature for the sized run function from the files' shapes, and infers the results' shapes. Returns NULL if
 * the program has no named size, or a file has the wrong dtype or rank. Exits if the program rejects the sizes. */
static const struct signature *fit(const struct npy *files, const struct options *options) {
    if (!sized.parameters) return NULL;
    int64_t *next = shapes = allocate(sized.shapes_bytes);
    struct parameter *parameter = sized.parameters;
    for (int index = 0; index < options->path_count; index++, parameter++) {
        size_t bytes = parameter->type.rank * sizeof *shapes;
        memcpy(parameter->type.shape, files[index].type.shape, bytes);
        if (!same_type(&files[index].type, &parameter->type)) return NULL;
        next = mempcpy(next, parameter->type.shape, bytes);
    }
    for (const char *const *name = sized.integers; *name; name++) *next++ = setting(options, *name);
    int status = sized.infer(shapes);
    for (int index = 0; status && index < options->path_count; index++) {
        if (!strstr(program_status_message(status), sized.parameters[index].name)) continue;
        fprintf(stderr, "%s: for %s, %s holds ", program_invocation_short_name, sized.parameters[index].name,
                options->paths[index]);
        print_type(stderr, &files[index].type);
        fputc('\n', stderr);
    }
    check(status);
    for (; parameter->role != END; next += parameter++->type.rank)
        memcpy(parameter->type.shape, next, parameter->type.rank * sizeof *shapes);
    static struct signature signature;
    signature = (struct signature){sized.parameters, run_sized};
    return &signature;
}

/* Returns the fixed signature that the files match, or else the sized one. If neither fits, it prints each mismatch
 * with the nearest fixed signature, and exits. */
static const struct signature *match(const struct npy *files, const struct options *options) {
    int integers = 0;
    while (sized.parameters && sized.integers[integers]) integers++;
    if (options->setting_count > integers) errx(MISUSE, "the program has %d int arguments to --set; see --help", integers);
    const struct signature *nearest = signatures;
    int inputs = count(signatures, false), most = 0;
    for (const struct signature *signature = signatures; signature->parameters; signature++) {
        int matches = 0;
        for (int index = 0; index < inputs; index++)
            matches += same_type(&files[index].type, &signature->parameters[index].type);
        if (matches == inputs && !options->setting_count) {
            if (integers) warnx("note: without --set, %s has its value in the first sample", sized.integers[0]);
            return signature;
        }
        if (matches > most) nearest = signature, most = matches;
    }
    const struct signature *fitted = fit(files, options);
    if (fitted) return fitted;
    for (int index = 0; index < inputs; index++) {
        if (same_type(&files[index].type, &nearest->parameters[index].type)) continue;
        fprintf(stderr, "%s: %s holds ", program_invocation_short_name, options->paths[index]);
        print_type(stderr, &files[index].type);
        fputs(", and the program takes ", stderr);
        print_parameter(stderr, &nearest->parameters[index]);
    }
    errx(FAILURE, "convert the input, or export the program for it; --help lists what it takes");
}

/* Sets *signature to the one that the files match, and returns an array for each of its parameters. */
static void **read_inputs(const struct options *options, const struct signature **signature) {
    const char *error;
    struct npy *files = allocate(options->path_count * sizeof *files);
    for (int index = 0; index < options->path_count; index++)
        if ((error = npy_open(&files[index], options->paths[index])))
            errx(FAILURE, "cannot read %s: %s", options->paths[index], error);

    *signature = match(files, options);
    void **arrays = allocate(count(*signature, true) * sizeof *arrays);
    for (int index = 0; index < count(*signature, true); index++) {
        arrays[index] = allocate(type_bytes(&(*signature)->parameters[index].type));
        if (index < options->path_count && (error = npy_read(&files[index], arrays[index])))
            errx(FAILURE, "cannot read %s: %s", options->paths[index], error);
    }
    free(files);
    return arrays;
}

/* Creates the output folder and its parents, or exits if it cannot be written to. */
static void make_folder(const char *folder) {
    char *path = strcpy(allocate(strlen(folder)), folder);
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    struct stat status;
    if ((mkdir(path, 0777) && errno != EEXIST) || stat(path, &status) || access(path, W_OK))
        err(FAILURE, "cannot write to the folder %s", folder);
    if (!S_ISDIR(status.st_mode)) errx(FAILURE, "%s is a file, and -o takes a folder", folder);
    free(path);
}

/* Writes the outputs as 0.npy, 1.npy and so on. Each is renamed into place, so it appears whole or not at all. */
static void write_outputs(const char *folder, const struct signature *signature, void **arrays) {
    for (int number = 0, index; (index = output(signature, number)) >= 0; number++) {
        char *path, *partial;
        if (asprintf(&path, "%s/%d.npy", folder, number) < 0 || asprintf(&partial, "%s.%d", path, getpid()) < 0)
            err(FAILURE, "cannot name an output");
        const char *error = npy_write(partial, &signature->parameters[index].type, arrays[index]);
        if (!error && rename(partial, path)) error = strerror(errno);
        if (error) {
            unlink(partial);
            errx(FAILURE, "cannot write %s: %s", path, error);
        }
        free(path);
        free(partial);
    }
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/* Times `repeat` calls, and prints the best and the mean. Each call gets fresh copies of the arguments that it
 * mutates. */
static void time_calls(struct program_context *context, const struct signature *signature, void **arrays, int repeat) {
    const struct parameter *parameters = signature->parameters;
    int total = count(signature, true);
    void **copies = allocate(total * sizeof *copies);
    for (int index = 0; index < total; index++)
        copies[index] = parameters[index].role == INOUT ? allocate(type_bytes(&parameters[index].type)) : arrays[index];

    double best = 0, sum = 0;
    /* Call 0 warms the caches and starts the threads. */
    for (int64_t call = 0; call <= repeat; call++) {
        for (int index = 0; index < total; index++)
            if (copies[index] != arrays[index]) memcpy(copies[index], arrays[index], type_bytes(&parameters[index].type));
        double start = milliseconds();
        check(signature->run(context, copies));
        double time = milliseconds() - start;
        if (call <= 1 || time < best) best = time;
        if (call) sum += time;
    }
    printf("%.4f ms per call at best, %.4f ms on average, over %d calls\n", best, sum / repeat, repeat);
}

int main(int argc, char **argv) {
    struct options options = parse_options(argc, argv);
    struct program_context *context;
    check(program_context_create(&context, options.threads));
    if (options.path_count != count(signatures, false)) {
        warnx("expected %d .npy files, and got %d", count(signatures, false), options.path_count);
        print_signatures(stderr);
        return MISUSE;
    }
    if (!options.folder && !options.repeat) errx(MISUSE, "name a folder for the outputs with -o, or time it with --repeat");

    const struct signature *signature;
    void **arrays = read_inputs(&options, &signature);
    if (options.folder) make_folder(options.folder);
    if (options.repeat) time_calls(context, signature, arrays, options.repeat);
    if (options.folder) {
        check(signature->run(context, arrays));
        write_outputs(options.folder, signature, arrays);
    }
    if (program_fallbacks(context)) warnx("note: these inputs are unlike the samples, so the guard used full precision");
    if (program_misses(context)) warnx("warning: the outputs probably miss the budget; tune on inputs like these");
    return 0;
}

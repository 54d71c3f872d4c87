/* Calls an export of harness.step from two threads at once: raw arrays on standard input and standard output. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include HEADER

enum { ROWS = 100, INPUTS = 70, HIDDEN = 130 };

struct outputs {
    float hidden[ROWS * HIDDEN];
    bool positive[ROWS * HIDDEN];
    float norm, state[ROWS * ROWS];
};

static float x[ROWS * INPUTS], state[ROWS * ROWS];
static double rate;
static struct outputs outputs[2];

static void *call(void *argument) {
    struct outputs *out = (struct outputs *)argument;
    solver_context *context;
    assert(solver_context_create(&context, 2) == SOLVER_OK);
    assert(solver_run(context, x, NULL, &rate, out->hidden, out->positive, &out->norm) == SOLVER_BAD_ARGUMENT);
    for (int repeat = 0; repeat < 50; repeat++) {
        memcpy(out->state, state, sizeof state);
        assert(solver_run(context, x, out->state, &rate, out->hidden, out->positive, &out->norm) == SOLVER_OK);
    }
    solver_context_destroy(context);
    return NULL;
}

int main(void) {
    pthread_t other;
    assert(fread(x, sizeof x, 1, stdin) && fread(state, sizeof state, 1, stdin) && fread(&rate, sizeof rate, 1, stdin));
    assert(strstr(solver_status_message(SOLVER_OUT_OF_MEMORY), "not enough memory"));
    pthread_create(&other, NULL, call, &outputs[1]);
    call(&outputs[0]);
    pthread_join(other, NULL);
    return fwrite(outputs, sizeof outputs, 1, stdout) != 1;
}

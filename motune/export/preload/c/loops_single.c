/* The loops of loops.h, for float. */
typedef float real;
#define LOOPS single_loops
#include "loops_real.h"

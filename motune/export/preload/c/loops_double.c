/* The loops of loops.h, for double. */
typedef double real;
#define LOOPS double_loops
#include "loops_real.h"

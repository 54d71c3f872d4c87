/* Instantiates the type-generic loops of loops_real.h for float, as the table `single_loops` that loops.h declares. */
typedef float real;
#define LOOPS single_loops
#include "loops_real.h"

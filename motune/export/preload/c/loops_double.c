/* Instantiates the type-generic loops of loops_real.h for double, as the table `double_loops` that loops.h declares. */
typedef double real;
#define LOOPS double_loops
#include "loops_real.h"

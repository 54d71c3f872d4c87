"""The NumPy front end: traces a Python function into an IR graph, by running it on proxies that record each operation.

A *proxy* is an object that takes the place of an array or a number. Start reading at `program`. The modules are:

program       `FunctionProgram`, the entry point: it traces a function, checks the trace, and runs the original
source        the function frozen as it was when first traced, with a `snapshot` of each constant array
run           one trace, from a call to its graph
surroundings  makes a private copy of everything that the function reaches, in which to put the proxies
standins      the substitutes for NumPy's modules, the clock and random generators in that copy
identity      evaluates `a is b` on proxies, and records what later calls must satisfy for the answer to hold
proxies       the objects that the user's code computes with, with `flat` and `masked` for x.flat and x[mask]
tracer        dispatches every operation on a proxy, to a rule or to NumPy
rules         each NumPy function in terms of the IR's operators
tensor        NumPy's memory model on top of SSA values, with `layout` for strides and `indirect` for rarer views
recorder      builds the graph, with `sample` for its ops' values and `branches` for the branches taken
stack         finds the user's source lines on the Python stack, with `instructions` for their bytecode
control       turns loops and branches into control-flow ops
floating      adds checks for the floating-point errors that the program could observe
changes       detects state that would make later calls compute something else than the first
leaks         replaces the proxies that outlive the trace
results       what the function returned, and how to rebuild that from a graph's results
agreement     tests whether the graph and the function differ by more than rounding
"""

from motune.frontends.numpy.program import FunctionProgram

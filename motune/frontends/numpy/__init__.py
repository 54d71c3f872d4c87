"""The NumPy front end: it runs a function once on proxies, and records what NumPy would have computed.

program       FunctionProgram, which ties the rest together
source        the function as first traced, with a `snapshot` of each constant
run           one trace, from a call to its graph
surroundings  a private copy of everything that the function reaches, in which to put the proxies
standins      what NumPy's modules, the clock and random generators become in that copy
identity      `a is b`, and the conditions that its answers leave
proxies       the objects that the user's code computes with, with `flat` and `masked` for x.flat and x[mask]
tracer        the one point that every operation on a proxy passes
rules         each NumPy function in terms of the IR's operators
tensor        NumPy's memory model on top of SSA values, with `layout` for strides and `indirect` for rarer views
recorder      the graph so far, with `stack` for the user's lines and `instructions` for their bytecode
control       loops and branches as ops
floating      checks for the floating-point errors that the program could see
changes       whether later calls would compute the same as the first
leaks         proxies that outlive the trace
results       what the function returned, and how to rebuild that from a graph's results
agreement     whether the graph and the function differ by more than rounding
"""

from motune.frontends.numpy.program import FunctionProgram

"""Traces the user's Python loops and branches into the IR's `for`, `while` and `if` ops.

A loop or a branch that becomes an op is *kept*. Any other loop is unrolled, and any other branch follows the data of
the traced call. `docs/loops.md` says which are kept, and `flow.py` is the place to start. A *block* is the body of a
statement, moved into a nested function.

syntax     rewrites a function, so that each loop and each branch is a call of `Flow` on some blocks
jumps      the types that rewritten code passes to `Flow` and gets back
liveness   finds the variables that are read again after each statement
flow       decides which loops and branches to keep
paths      runs a block once for each path through it, and builds the `if` ops
joins      merges the values that several paths give a variable, as phi nodes do
loops      traces a loop's body into a loop op, and finds its loop-carried variables
state      saves and restores the Python state that a block can change
items      describes a `for` loop's iterable as a count and a function from index to item
short      runs the real function with its loops cut short, to check a long trace against it
"""

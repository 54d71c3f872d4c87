"""Keeps the user's loops and branches as ops. `docs/loops.md` says when, and `flow.py` is the place to start.

syntax     rewrites a function, so that each loop and each branch is a call of `Flow` on some blocks
liveness   the variables that are read again after each statement
flow       decides what to keep, and what to unroll or follow by the sample
ways       runs a block once for each way through it, and builds the `if` ops
joins      gives the ways, or the turns, one value for each variable that they set
loops      traces one turn for all
state      what a block can change, and how to put it back
items      what a `for` goes through, by the number of the turn
short      runs the real function with its loops cut short, to check a long trace against it
"""

"""How the two files beside this one were made. They stand for users' files, so they are never made again.

In this folder, with the first release of format 1: python -c "import runpy; runpy.run_path('make.py')['make']()"
That way the files name their source as `make.py`, with no folder.
"""

from collections import namedtuple

import numpy as np

import motune

State = namedtuple("State", "h c")
W = np.cos(np.arange(16 * 16, dtype=np.float32)).reshape(16, 16)
BIAS = np.broadcast_to(np.arange(16, dtype=np.float32) / 16, (2, 16))
GRAPH = """moir 1
graph affine(%x: f64[2,2]) {
  %w = constant value=f64[2,2](1, 2, 3, 4)
  %y = matmul %x, %w
  return %y
}"""


def step(state, weights, rate, steps=1, *, activation=np.tanh):
    h = state.h
    for _ in range(steps):
        h = activation(h @ W.T / 4 + BIAS[0]) @ weights["out"]
    state.c[...] += rate * h
    return {"state": State(h, state.c[::-1]), "total": h.sum(), "notes": [steps, "done", None]}


def arguments(rows):
    h = np.sin(np.arange(rows * 16, dtype=np.float32) ** 2).reshape(rows, 16)
    return State(h, np.ones_like(h)), {"out": np.asfortranarray(W * W)}, 0.5, 2


def make():
    tuned = motune.tune(step, [arguments(4)], 1e-2, pin={1: "int16"})
    tuned(*arguments(3), activation=np.sin)
    tuned.save("function.motune")
    motune.compile(motune.parse(GRAPH), (np.eye(2),), "fp32", threads=1, target="x86-64").save("graph.motune")

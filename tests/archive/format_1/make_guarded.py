"""How the guarded files beside this one were made, with release e37ed20. They are never made again.

In this folder: python -c "import runpy; runpy.run_path('make_guarded.py')['make']()"
"""

from pathlib import Path

import numpy as np

import motune


def gated(a, b, gain):
    return np.tanh(a @ b / 8) * gain


def update(a, b, c):
    c -= a @ b


def arguments(seed):
    """Without a generator, whose draws may change between releases of NumPy."""
    return tuple(np.sin((np.arange(3 * 48 * 48) + 10_000.0 * seed) ** 2).astype(np.float32).reshape(3, 48, 48))


def make():
    for function in (gated, update):
        tuned = motune.tune(function, [arguments(seed) for seed in range(4)], 2e-2, pin={1: "int8"}, threads=1)
        tuned.save(f"{function.__name__}.motune")
    Path("update.moir").write_text(str(tuned._first.finalized))

"""How the file beside this one was made, with the first release of format 2. It is never made again.

In this folder: python -c "import runpy; runpy.run_path('make.py')['make']()"
"""

import numpy as np

import motune


def residual(a, b, c):
    return a @ b - c


def arguments(seed):
    """Without a generator, whose draws may change between releases of NumPy."""
    return tuple(np.sin((np.arange(3 * 48 * 48) + 10_000.0 * seed) ** 2).astype(np.float32).reshape(3, 48, 48))


def make():
    motune.tune(residual, [arguments(seed) for seed in range(4)], 2e-2, pin={1: "int8"}).save("residual.motune")

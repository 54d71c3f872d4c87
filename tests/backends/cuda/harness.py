import numpy as np

import motune
from motune.backends.cuda import Gpu
from motune.ir.ops import MatMul
from tests.backends.harness import run_operator


def compiled(function, sample, level=None, **options):
    return motune.compile(function, sample, level, target="cuda", **options)


def run(operator, *arrays, **options):
    return run_operator(operator, *arrays, target=Gpu(), **options)


def multiply(level, a, b, **options):
    return run(MatMul(level=level), a, b, **options)


def assert_close(found, expected, tolerance):
    """For lists of arrays, by the norm of each."""
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


def definite(n, dtype=np.float32, batch=()):
    x = np.random.default_rng(n).standard_normal((*batch, n, n))
    return (x + x.mT + 4 * n**0.5 * np.eye(n)).astype(dtype)

import numpy as np

import motune


def tune(*args, **options):
    return motune.tune(*args, threads=1, **options)


def draw(count, *shapes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [tuple(rng.standard_normal(shape).astype(dtype) for shape in shapes) for _ in range(count)]


def squares(count, arrays=2, n=64, **options):
    return draw(count, *[(n, n)] * arrays, **options)


def chain(a, b):
    x = np.tanh(a @ b / 16)
    x = x @ b * 0.125
    x = x @ a + 1
    return x @ b


def outcome(tuned):
    """All that a search decided and measured, the guard's limits included, and no time of a whole call."""
    report = tuned.report
    return report.sites, report.attempts, report.error, report.holdout_error, report.runs, tuned._first.compiler.plan

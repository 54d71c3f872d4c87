"""What the guard's tests share."""

import numpy as np

import motune

N = 96


def draw(seed, count=2, dtype=np.float32):
    return tuple(np.random.default_rng(seed).standard_normal((count, N, N)).astype(dtype))


def weights(*shape, seed=100):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)


def vectors(count, length, seed=0):
    return [(x,) for x in np.random.default_rng(seed).standard_normal((count, length), np.float32)]


def pinned(function, budget=5e-2, level="int8", count=2, **options):
    """Tuned on four samples, with every site at one level."""
    samples = [draw(seed, count) for seed in range(4)]
    pins = dict.fromkeys(motune.related(motune.trace(function, samples[0])), level)
    return motune.tune(function, samples, budget, pin=pins, threads=1, **options)


def product(a, b):
    return a @ b


def centred(a, b):
    c = a @ b
    return c - c.mean(axis=0)


def softmax(a, b):
    weights = np.exp((s := a @ b / 10) - s.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def distances(a, b):
    return (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T


def residual(a, b, c):
    return a @ b - c


def update(a, b, c):
    c -= a @ b


def outlier(a, b):
    a[:, 0] *= 1000
    b[0] /= 1000
    return a, b


def close_fit(seed):
    a, b, c = draw(seed, 3)
    return a, b, a @ b + c / 10

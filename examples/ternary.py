"""A stack of layers whose weights are −1, 0 or 1 times a scale, as in BitNet. Two bits hold them exactly."""

import functools

import numpy as np

import motune

WIDTH, LAYERS, BUDGET = 2048, 6, 3e-2


def stack(weights, x):
    for matrix in weights:
        x = x + np.maximum(x / np.sqrt(np.mean(x * x)) @ matrix, 0)
    return x


def ternary(width, random):
    weights = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    scale = np.abs(weights).mean()
    return np.clip(np.rint(weights / scale), -1, 1) * scale


if __name__ == "__main__":
    random = np.random.default_rng(0)
    original = functools.partial(stack, [ternary(WIDTH, random) for _ in range(LAYERS)])
    *known, fresh = random.standard_normal((9, WIDTH), np.float32)
    tuned = motune.tune(original, [(x,) for x in known], BUDGET)
    print(tuned.report)

    error = np.linalg.norm(tuned(fresh) - original(fresh)) / np.linalg.norm(original(fresh))
    print(f"\nError on a fresh input: {error:.1e}")

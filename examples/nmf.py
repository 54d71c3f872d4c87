"""One multiplicative update of a non-negative matrix factorisation, V ≈ W·H."""

import numpy as np

import motune


def nmf_step(v, w, h, eps=1e-9):
    h = h * (w.T @ v) / (w.T @ w @ h + eps)
    denominator = w @ (h @ h.T)
    denominator[denominator == 0] = eps
    return w * (v @ h.T) / denominator, h


def sample(size, seed):
    random = np.random.default_rng(seed)
    shapes = (2 * size, size), (2 * size, size // 16), (size // 16, size)
    return tuple(random.exponential(size=shape).astype(np.float32) for shape in shapes)


def error(reference, result):
    return max(np.linalg.norm(x - y) / np.linalg.norm(x) for x, y in zip(reference, result, strict=True))


FUNCTION, SIZE, BUDGET, METRIC = nmf_step, 2048, 1e-3, "rel"


if __name__ == "__main__":
    tuned = motune.tune(FUNCTION, [sample(SIZE, seed) for seed in range(4)], BUDGET, metric=METRIC, threads=1)
    print(tuned.report)

    fresh = sample(SIZE, seed=4)
    print(f"\nError on a fresh input: {error(FUNCTION(*fresh), tuned(*fresh)):.1e}")

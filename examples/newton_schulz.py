"""Orthogonalises a gradient by a quintic Newton-Schulz iteration, as the Muon optimiser does."""

import numpy as np

import motune


def newton_schulz(g, steps=5):
    a, b, c = 3.4445, -4.7750, 2.0315
    x = g / (np.linalg.norm(g) + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def sample(size, seed):
    return (np.random.default_rng(seed).standard_normal((size, 2 * size), np.float32),)


def error(reference, result):
    return np.linalg.norm(result - reference) / np.linalg.norm(reference)


FUNCTION, SIZE, BUDGET, METRIC = newton_schulz, 512, 2e-2, "rel"


if __name__ == "__main__":
    tuned = motune.tune(FUNCTION, [sample(SIZE, seed) for seed in range(4)], BUDGET, metric=METRIC, threads=1)
    print(tuned.report)

    fresh = sample(SIZE, seed=4)
    print(f"\nError on a fresh input: {error(FUNCTION(*fresh), tuned(*fresh)):.1e}")

"""Tunes a small residual network, written in plain NumPy, and checks the result on an input that it never saw."""

import numpy as np

import motune

random = np.random.default_rng(0)
W1, W2, W3 = random.standard_normal((3, 768, 768), np.float32) / 28


def network(x):
    hidden = np.maximum(x @ W1, 0)
    x = x + np.tanh(hidden @ W2)
    x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    return x @ W3


def batch():
    return random.standard_normal((512, 768), np.float32)


if __name__ == "__main__":
    tuned = motune.tune(network, [(batch(),) for _ in range(4)], budget=1e-2)
    print(tuned.report)

    x = batch()
    error = np.linalg.norm(tuned(x) - network(x)) / np.linalg.norm(network(x))
    print(f"\nRelative error on a fresh input: {error:.1e}")

"""Twelve small programs in plain NumPy, for the guard's benchmark. Most amplify a product's error on some inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Sample = tuple[np.ndarray, ...]

M, K, N = 256, 384, 192
_random = np.random.default_rng(0)


def _weights(rows: int, columns: int) -> np.ndarray:
    return _random.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)


W_IN, W_OUT, W_UP, W_DOWN = _weights(K, N), _weights(N, 64), _weights(K, 2 * K), _weights(2 * K, K)
W_WIDE, W_STEP = _weights(2048, 1024), _weights(1024, 1024)


def _softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def product(a, b):
    return a @ b


def update(a, b, c):
    c -= a @ b


def classifier(x):
    return _softmax(np.maximum(x @ W_IN, 0) @ W_OUT)


def centred_projection(x, basis):
    y = x @ basis
    return y - y.mean(axis=0)


def covariance(x):
    mean = x.mean(axis=0)
    return x.T @ x / len(x) - np.outer(mean, mean)


def attention(q, k, v):
    return _softmax(q @ k.mT / 8) @ v


def distances(x, y):
    return (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * x @ y.T


def rbf_kernel(x, y):
    return np.exp(-distances(x, y) / K)


def feed_forward(x):
    y = x + np.tanh(x @ W_UP) @ W_DOWN
    y = y - y.mean(axis=-1, keepdims=True)
    return y / np.sqrt((y * y).mean(axis=-1, keepdims=True) + 1e-5)


def decode_step(x):
    return np.tanh(x @ W_WIDE) @ W_STEP


def ridge(x, y):
    return np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)


def power_iteration(a, v):
    for _ in range(3):
        v = a.T @ (a @ v)
        v = v / np.linalg.norm(v, axis=0)
    return v


@dataclass(frozen=True)
class Program:
    function: Callable[..., object]
    shapes: tuple[tuple[int, ...], ...]
    #: The matrix that the first argument's rows are multiplied by, where it has fewer columns than rows.
    partner: Callable[[Sample], np.ndarray] | None = None
    dtype: type = np.float32

    @property
    def name(self) -> str:
        return self.function.__name__

    def draw(self, random: np.random.Generator) -> Sample:
        return tuple(random.standard_normal(shape, self.dtype) for shape in self.shapes)


PROGRAMS = [
    Program(product, ((M, K), (K, N)), lambda sample: sample[1]),
    Program(update, ((M, K), (K, N), (M, N)), lambda sample: sample[1]),
    Program(classifier, ((M, K),), lambda _: W_IN),
    Program(centred_projection, ((M, K), (K, N)), lambda sample: sample[1]),
    Program(covariance, ((1024, N),)),
    Program(attention, ((4, M, 64),) * 3),
    Program(distances, ((M, K), (N, K)), lambda sample: sample[1].T),
    Program(rbf_kernel, ((M, K), (N, K)), lambda sample: sample[1].T),
    Program(feed_forward, ((128, K),)),
    Program(decode_step, ((1, 2048),), lambda _: W_WIDE),
    Program(ridge, ((1024, N), (1024, 64)), dtype=np.float64),
    Program(power_iteration, ((M, K), (K, 64)), dtype=np.float64),
]

"""A transformer encoder block, after TinyMind's, as an integer-only program for a Cortex-M4."""

import functools
import math

import numpy as np

import motune


def block(attention, weights, x):
    x = x + attention(*(normalise(x) @ weights[name] for name in "qkv"))
    hidden = np.maximum(normalise(x) @ weights["up"].T + weights["up_bias"], 0)
    return x + (hidden @ weights["down"].T + weights["down_bias"])


def normalise(x):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-3)


def linear_attention(q, k, v):
    return np.maximum(q, 0) @ (np.maximum(k, 0).T @ v)


def multi_head_attention(q, k, v, heads=4):
    return np.hstack([linear_attention(*head) for head in zip(*(np.hsplit(x, heads) for x in (q, k, v)), strict=True)])


def softmax_attention(q, k, v):
    scores = q @ k.T / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


ATTENTIONS = linear_attention, multi_head_attention, softmax_attention


def published():
    """TinyMind's example: the weights, and eight samples of four tokens of width 8."""

    def wave(amplitude, function, frequency, *shape):
        return (amplitude * function(frequency * np.arange(math.prod(shape)) / math.prod(shape))).reshape(shape)

    weights = dict(zip("qkv", wave(0.18, np.sin, 7, 3, 8, 8), strict=True))
    weights |= {"up": wave(0.22, np.cos, 5, 16, 8), "down": wave(0.2, np.sin, 11, 8, 16)}
    weights |= {"up_bias": np.zeros(16), "down_bias": np.zeros(8)}
    i = np.arange(32)
    samples = [0.8 * np.sin(0.21 * (32 * n + i)) + 0.2 * (i % 5 - 2) for n in range(8)]
    return _single(weights), [(x.reshape(4, 8).astype(np.float32),) for x in samples]


def random_weights(width, hidden, seed=0):
    random = np.random.default_rng(seed)
    shapes = dict.fromkeys("qkv", (width, width)) | {"up": (hidden, width), "down": (width, hidden)}
    weights = {name: random.standard_normal(shape) / math.sqrt(shape[1]) for name, shape in shapes.items()}
    return _single(weights | {"up_bias": random.normal(0, 0.1, hidden), "down_bias": random.normal(0, 0.1, width)})


def _single(weights):
    return {name: array.astype(np.float32) for name, array in weights.items()}


def error(reference, result):
    """The worst, as a share of the outputs' range."""
    return np.abs(np.subtract(reference, result)).max() / np.ptp(reference)


if __name__ == "__main__":
    weights, samples = published()
    original = functools.partial(block, linear_attention, weights)
    references = [original(*sample) for sample in samples]
    budget = 0.02 * float(np.ptp(references))
    tuned = motune.tune(original, samples, budget, metric="max_abs", integer_only=True, levels=["int8"], holdout=[])
    print(tuned.report)
    print(f"\nThe worst error is {error(references, [tuned(*sample) for sample in samples]):.2%} of the range.")
    print("Wrote", tuned.export("encoder.o", kind="core", target="cortex-m4"), "and its header.")

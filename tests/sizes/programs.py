"""Programs of every operator family. A parameter's default names its axes, and an int's is its name."""

import inspect
import math

import numpy as np
import scipy.linalg
import scipy.special

RANDOM = np.random.default_rng(0)
W, TABLE = RANDOM.standard_normal((2, 96, 96), np.float32)


def pointwise(x="m n", y="n", z="m 1"):
    return np.tanh(x * y) + z, np.where(x > y, x, z).astype(np.float64), (x > 0) & (y < 0), np.clip(x, -1, z)


def reductions(x="m n k"):
    return x.sum(0), x.sum((1, 2)), (x * x).sum(-1, keepdims=True), x.sum(), (x > 0).any(1), x.max(1, initial=-9)


def statistics(x="m n"):
    return x.mean(1), x.std(0), x.argmax(1), x.argmin(), np.linalg.norm(x, axis=1), x.var(1, ddof=0)


def scans(x="m n"):
    return np.cumsum(x, 0), np.cumsum(x, 1), np.maximum.accumulate(x, 1), np.diff(x, axis=1)


def product(x="m k", y="k n"):
    return x @ y, y.T @ x.T


def gram(x="m k"):
    return x @ x.T, np.maximum(x.T @ x - 1, 0)


def vectors(x="m k", v="k", u="m"):
    return x @ v, u @ x, v @ v, np.outer(u, v)


def layer(x="m n 96"):
    hidden = np.maximum(x @ W + W[0], 0) @ TABLE
    return x + hidden / np.sqrt((hidden * hidden).mean(-1, keepdims=True) + 1)


def contraction(x="k m 5", y="k 5 n"):
    return np.einsum("bij,bjk->ibk", x, y), np.tensordot(x, y, ([0, 2], [0, 1])), x @ y


def attention(q="2 m 8", k="2 m 8"):
    length = q.shape[1]
    mask = np.triu(np.full((length, length), -1e9, np.float32), 1)
    return scipy.special.softmax(q @ k.mT / math.sqrt(q.shape[-1]) + mask, -1) @ k


def views(x="m n 4"):
    m, n, _ = x.shape
    flat = x.reshape(m * n, 4)
    return 2 * x.T, flat[::2] + 1, x.reshape(m, n, 2, 2).swapaxes(1, 2).reshape(m, 2, n * 2) * 1, x[::-1, 1:, None] * 1


def joins(x="m n", y="k n"):
    return np.concatenate([x, y, x]), np.stack([x, -x], -1), np.pad(x, ((1, 2), (0, 3))), np.tile(x, (2, 1))


def halves(x="m n"):
    middle = len(x) // 2
    return x[:middle] * 2, x[middle:].sum(0), np.repeat(x, 2, 1)


def creation(x="m n"):
    m, n = x.shape
    return np.zeros((n, m)), np.arange(2, m, 3), np.eye(m, n) + np.tri(m, n, -1), np.ones_like(x) * n, x.size + 1, m / 2


def lookup(x="m n"):
    ids = (np.abs(x) * 7).astype(np.int64) % 96
    return TABLE[ids] + W[: x.shape[1]], np.take_along_axis(x, ids % x.shape[1], 1)


def updates(x="m n", y="n"):
    x[::2] += y
    x[x > 1] = 0
    out = np.zeros((len(x) + 1, len(y)), np.float32)
    out[1:] = x
    y *= 2
    return out


def step(x="8", cache="2 96 8", position=int):
    cache[0, position], cache[1, position] = x @ W[:8, :8], x + TABLE[position, :8]
    keys, values = cache[:, : position + 1]
    return scipy.special.softmax(keys @ x) @ values


def solver(b="6 n"):
    a = W[:6, :6] @ W[:6, :6].T + 6 * np.eye(6, dtype=np.float32) + b @ b.T
    return np.linalg.solve(a, b), scipy.linalg.solve_triangular(np.linalg.cholesky(a), b, lower=True)


def batch_of_solvers(x="m 4 4"):
    return np.linalg.inv(x @ x.mT + 4 * np.eye(4, dtype=np.float32))


def unrolled(x="m n"):
    return sum((row * number for number, row in enumerate(x)), np.zeros(x.shape[1], np.float32))


def on_the_host(x="m n"):
    return np.sort(x, 1)


def by_size(x="m n"):
    if len(x) % 2 or math.sqrt(x.shape[1]) > 3:
        return x[: math.ceil(len(x) / 3)] * len(f"{x.shape[1]}")
    return x * np.linspace(0, 1, x.shape[1], dtype=np.float32)


#: These need no size's value, so a few variants take every call.
GENERAL = [pointwise, reductions, statistics, scans, product, gram, vectors, layer, contraction, attention, views]
GENERAL += [joins, halves, creation, lookup, updates, step, solver, batch_of_solvers]
PINNING = [unrolled, on_the_host, by_size]


def _specs(program):
    return {name: each.default for name, each in inspect.signature(program).parameters.items()}


def dynamic(program):
    return {
        name: spec is int or {axis: text for axis, text in enumerate(spec.split()) if text.isalpha()}
        for name, spec in _specs(program).items()
    }


def arguments(program, m, n, k, seed=0):
    sizes, random = {"m": m, "n": n, "k": k}, np.random.default_rng(seed)
    return tuple(
        m if spec is int else random.standard_normal([int(sizes.get(x, x)) for x in spec.split()], np.float32)
        for spec in _specs(program).values()
    )


def outputs(function, given):
    """The results, and the arguments afterwards."""
    given = [np.array(x) if isinstance(x, np.ndarray) else x for x in given]
    results = function(*given)
    return [*(results if isinstance(results, tuple) else [results]), *given]


def assert_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (type(ours), np.shape(ours), np.asarray(ours).dtype) == (
            type(theirs),
            np.shape(theirs),
            np.asarray(theirs).dtype,
        )
        scale = np.abs(np.nan_to_num(1.0 * theirs)).max(initial=1)
        np.testing.assert_allclose(1.0 * ours, 1.0 * theirs, 0, tolerance * scale)

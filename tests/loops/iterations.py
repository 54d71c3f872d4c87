"""Iterative methods as people write them, each with a maker of problems whose iterations grow with `hardness`."""

import numpy as np


def conditioned(rng, n, condition, symmetric=False):
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] for _ in range(2))
    return (left * np.geomspace(1, 1 / condition, n)) @ (left if symmetric else right).T


def newton_schulz(a):
    x = a.T / (np.linalg.norm(a, 1) * np.linalg.norm(a, np.inf))
    identity = np.eye(len(a))
    for _ in range(100):
        residual = identity - a @ x
        if np.linalg.norm(residual) < 1e-10:
            break
        x = x + x @ residual
    return x


def sinkhorn(cost, p, q):
    kernel = np.exp(-cost)
    u, error = np.ones(len(p)), np.inf
    while error > 1e-7:
        v = q / (kernel.T @ u)
        u = p / (kernel @ v)
        error = np.abs(v * (kernel.T @ u) - q).sum()
    return u[:, None] * kernel * v


def nmf(v, w, h):
    previous = np.linalg.norm(v - w @ h)
    first = previous
    for iteration in range(2000):
        h = h * (w.T @ v) / (w.T @ w @ h + 1e-12)
        w = w * (v @ h.T) / (w @ (h @ h.T) + 1e-12)
        if iteration % 10 == 9:
            error = np.linalg.norm(v - w @ h)
            if (previous - error) / first < 1e-5:
                break
            previous = error
    return w @ h


def conjugate_gradients(a, b):
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    squared = r @ r
    while np.sqrt(squared) > 1e-7 * np.linalg.norm(b):
        ap = a @ p
        alpha = squared / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        squared, old = r @ r, squared
        p = r + squared / old * p
    return x


def mcweeny(p):
    for _ in range(200):
        square = p @ p
        if np.linalg.norm(square - p) < 1e-8:
            return p
        p = 3 * square - 2 * square @ p
    raise RuntimeError("the density matrix does not converge")


def _transport(rng, n, hardness):
    x, y = rng.random((2, n))
    return (x[:, None] - y) ** 2 * 10 * hardness, np.full(n, 1 / n), np.full(n, 1 / n)


def _factors(rng, n, hardness):
    v = rng.random((n, 4)) @ rng.random((4, n)) + rng.random((n, n)) / hardness
    return v, rng.random((n, 4)), rng.random((4, n))


def _density(rng, n, hardness):
    basis, gap = np.linalg.qr(rng.normal(size=(n, n)))[0], 0.1 / hardness
    levels = 0.5 + np.resize([-1, 1], n) * rng.uniform(gap, 0.5, n)
    return ((basis * levels) @ basis.T,)


#: Each function, and `make(rng, n, hardness)` for its arguments.
PROBLEMS = {
    newton_schulz: lambda rng, n, hardness: (conditioned(rng, n, 10 * hardness**2),),
    sinkhorn: _transport,
    nmf: _factors,
    conjugate_gradients: lambda rng, n, hardness: (conditioned(rng, n, 10 * hardness, True), rng.normal(size=n)),
    mcweeny: _density,
}

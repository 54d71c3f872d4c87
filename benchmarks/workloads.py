"""The programs of the moTuner paper's evaluation, and their data, in plain NumPy and SciPy."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, cholesky, lu_factor, solve_triangular
from scipy.spatial.distance import cdist

Sample = tuple[np.ndarray, ...]


def micro3(a, b, c, d, e):
    """The data edge is 1→2."""
    first = a @ b
    second = first @ c
    return second, d @ e


def micro6(a, b, c, d, e, f, g, h, i):
    """The data edges are 1→2, 2→3 and 1→3."""
    first = a @ b
    second = first @ c
    third = second @ first
    return third, d @ e, f @ g, h @ i


def micro9(a, b, c, d, e, f, g, h, i, j, k, m, n, p):
    """The data edges are 1→2, 2→3, 1→3 and 4→5."""
    first = a @ b
    second = first @ c
    third = second @ first
    fourth = d @ e
    fifth = fourth @ f
    return third, fifth, g @ h, i @ j, k @ m, n @ p


MICRO = {3: micro3, 6: micro6, 9: micro9}

DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda random, shape: 0.5 * random.standard_normal(shape, np.float32),
    "uniform": lambda random, shape: random.random(shape, np.float32) - 0.5,
    "random": lambda random, shape: 2 * random.random(shape, np.float32) - 1,
}


def squares(program: Callable[..., object], n: int, distribution: str, seed: int) -> Sample:
    """One n×n matrix for each of the program's parameters."""
    random = np.random.default_rng(seed)
    return tuple(DISTRIBUTIONS[distribution](random, (n, n)) for _ in range(program.__code__.co_argcount))


def tiled_cholesky(a, tile):
    """Overwrites `a` with its lower factor."""
    tiles = [slice(start, start + tile) for start in range(0, len(a), tile)]
    for step, k in enumerate(tiles):
        below = tiles[step + 1 :]
        a[k, k] = cholesky(a[k, k], lower=True, check_finite=False)
        for i in below:
            a[i, k] = solve_triangular(a[k, k], a[i, k].T, lower=True, check_finite=False).T
            a[k, i] = 0
        for row, i in enumerate(below):
            a[i, i] -= a[i, k] @ a[i, k].T
            for j in below[:row]:
                a[i, j] -= a[i, k] @ a[j, k].T


def dominant(n: int, seed: int) -> np.ndarray:
    """HPL-AI's matrix: each diagonal entry is the sum of the other magnitudes in its row."""
    return _with_dominant_diagonal(np.random.default_rng(seed).uniform(-0.5, 0.5, (n, n)))


def symmetric_dominant(n: int, seed: int) -> np.ndarray:
    lower = np.tril(np.random.default_rng(seed).random((n, n), np.float32) - 0.5)
    return _with_dominant_diagonal(lower + lower.T)


def covariance(n: int, seed: int) -> np.ndarray:
    """An exponential kernel of range 0.1, on random points of the unit square, with a nugget of 0.01."""
    points = np.random.default_rng(seed).random((n, 2))
    return (np.exp(-cdist(points, points) / 0.1) + 0.01 * np.eye(n)).astype(np.float32)


def _with_dominant_diagonal(a: np.ndarray) -> np.ndarray:
    np.fill_diagonal(a, 0)
    np.fill_diagonal(a, np.abs(a).sum(axis=1))
    return a


def tiled_lu(matrix, tile):
    """Both factors in one float32 matrix. A diagonally dominant matrix needs no pivoting."""
    a = matrix.astype(np.float32)
    tiles = [slice(start, start + tile) for start in range(0, len(a), tile)]
    for step, k in enumerate(tiles):
        rest = tiles[step + 1 :]
        a[k, k] = lu_factor(a[k, k], check_finite=False)[0]
        for i in rest:
            a[k, i] = solve_triangular(a[k, k], a[k, i], lower=True, unit_diagonal=True, check_finite=False)
            a[i, k] = solve_triangular(a[k, k], a[i, k].T, trans="T", check_finite=False).T
        for i in rest:
            for j in rest:
                a[i, j] -= a[i, k] @ a[k, j]
    return a


def gmres(a: np.ndarray, factors: np.ndarray, b: np.ndarray, most: int = 50) -> tuple[np.ndarray, int]:
    """The float64 solution, and the iterations that it took with float32 LU factors as the preconditioner.

    That rounds, and so is not quite linear: this is flexible GMRES, which keeps the preconditioned vectors.
    """

    def precondition(v):
        y = blas.strsv(factors.T, v.astype(np.float32), lower=0, trans=1, diag=1)
        return blas.strsv(factors.T, y, lower=1, trans=1).astype(np.float64)

    # A residual of this 2-norm has a scaled residual under 8, whatever ‖A‖‖x‖ is.
    tolerance = 8 * np.abs(b).max() * len(b) * 2.0**-53
    hessenberg, target = np.zeros((most + 1, most)), np.zeros(most + 1)
    target[0] = np.linalg.norm(b)
    basis, directions = [b / target[0]], []
    for step in range(1, most + 1):
        directions.append(precondition(basis[-1]))
        w = a @ directions[-1]
        for row, v in enumerate(basis):
            hessenberg[row, step - 1] = v @ w
            w -= hessenberg[row, step - 1] * v
        hessenberg[step, step - 1] = np.linalg.norm(w)
        basis.append(w / hessenberg[step, step - 1])
        weights = np.linalg.lstsq(hessenberg[:, :step], target)[0]
        if np.linalg.norm(hessenberg[:, :step] @ weights - target) < tolerance:
            break
    return weights @ np.array(directions), step


def scaled_residual(a: np.ndarray, x: np.ndarray, b: np.ndarray) -> float:
    """HPL's measure. A solution passes under 16."""
    norm = max(np.abs(row).sum() for row in a)
    return float(np.abs(a @ x - b).max() / ((norm * np.abs(x).max() + np.abs(b).max()) * len(b) * 2.0**-53))


def recurrent(inputs, weights, state):
    """A loop whose trace grows with the length of `inputs`. It goes through a list, so it is never kept as a loop."""
    states = np.empty_like(inputs)
    for step in list(range(len(inputs))):
        state = np.tanh(state @ weights + inputs[step])
        states[step] = state
    return states


def right_side(n: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, n]).uniform(-0.5, 0.5, n)


def refined_residual(reference, result) -> float:
    """The metric of an LU factorisation: the scaled residual of a solve that is refined with it."""
    a = result.inputs[0]
    b = right_side(len(a), seed=0)
    return scaled_residual(a, gmres(a, result.value, b)[0], b)

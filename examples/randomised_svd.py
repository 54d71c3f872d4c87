"""A randomised SVD with power iterations. NumPy runs the QR and the small SVD between the compiled products."""

import numpy as np

import motune


def randomised_svd(a, rank=48, oversampling=16, iterations=3):
    q = np.random.default_rng(0).standard_normal((a.shape[1], rank + oversampling)).astype(a.dtype)
    for _ in range(iterations):
        q, _ = np.linalg.qr(a @ q)
        q = a.T @ q
    q, _ = np.linalg.qr(a @ q)
    u, s, vt = np.linalg.svd(q.T @ a, full_matrices=False)
    return (q @ u)[:, :rank], s[:rank], vt[:rank]


def sample(size, seed):
    """A matrix with a decaying spectrum, plus noise."""
    random = np.random.default_rng(seed)
    left, right = random.standard_normal((2, size, 128))
    return (((left * 0.93 ** np.arange(128)) @ right.T + 0.01 * random.standard_normal((size, size))).astype("f4"),)


def error(reference, result):
    """The signs of singular vectors are arbitrary, so this compares the matrices that they rebuild."""
    exact, approximate = (u * s @ vt for u, s, vt in (reference, result))
    return np.linalg.norm(approximate - exact) / np.linalg.norm(exact)


def low_rank_error(reference, result):
    return error(reference.value, result.value)


FUNCTION, SIZE, BUDGET, METRIC = randomised_svd, 3000, 1e-2, low_rank_error


if __name__ == "__main__":
    tuned = motune.tune(FUNCTION, [sample(SIZE, seed) for seed in range(4)], BUDGET, metric=METRIC, threads=1)
    print(tuned.report)

    fresh = sample(SIZE, seed=4)
    print(f"\nError on a fresh input: {error(FUNCTION(*fresh), tuned(*fresh)):.1e}")

"""The measurement update of a Kalman filter, with the covariance in Joseph's form, in filterpy's notation."""

import numpy as np

import motune


def kalman_update(x, P, z, H, R):
    y = z - np.dot(H, x)
    PHT = np.dot(P, H.T)
    S = np.dot(H, PHT) + R
    K = np.dot(PHT, np.linalg.inv(S))
    I_KH = np.eye(len(x)) - np.dot(K, H)
    return x + np.dot(K, y), np.dot(np.dot(I_KH, P), I_KH.T) + np.dot(np.dot(K, R), K.T)


def sample(size, seed):
    """`size` states, and a quarter as many measurements."""
    random, measurements = np.random.default_rng(seed), size // 4
    root = random.standard_normal((size, size)) / size**0.5
    H = random.standard_normal((measurements, size)) / size**0.5
    x, z = random.standard_normal((size, 1)), random.standard_normal((measurements, 1))
    return x, root @ root.T + 0.1 * np.eye(size), z, H, 0.1 * np.eye(measurements)


def error(reference, result):
    return max(np.linalg.norm(x - y) / np.linalg.norm(x) for x, y in zip(reference, result, strict=True))


FUNCTION, SIZE, BUDGET, METRIC = kalman_update, 768, 1e-5, "rel"


if __name__ == "__main__":
    tuned = motune.tune(FUNCTION, [sample(SIZE, seed) for seed in range(4)], BUDGET, metric=METRIC, threads=1)
    print(tuned.report)

    fresh = sample(SIZE, seed=4)
    print(f"\nError on a fresh input: {error(FUNCTION(*fresh), tuned(*fresh)):.1e}")

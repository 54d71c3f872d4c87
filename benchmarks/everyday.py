"""Small programs in plain NumPy and SciPy, for the guard's benchmark. Most amplify a product's error on some inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

Sample = tuple[np.ndarray, ...]
Random = np.random.Generator

M, K, N = 256, 384, 192
_random = np.random.default_rng(0)


def _weights(rows: int, columns: int) -> np.ndarray:
    return _random.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)


W_IN, W_OUT, W_UP, W_DOWN = _weights(K, N), _weights(N, 64), _weights(K, 2 * K), _weights(2 * K, K)
W_WIDE, W_STEP = _weights(2048, 1024), _weights(1024, 1024)
W_OTHER, W_HEAD, W_LABELS = _weights(K, N), _weights(N, 64), _weights(K, 1000)
ROUTER, EXPERTS = _weights(K, 4), [_weights(K, K) for _ in range(4)]
CENTROIDS = _random.standard_normal((N, K), np.float32)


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


def mixture(x):
    chosen = (x @ ROUTER).argmax()
    return sum((chosen == number) * (x @ expert) for number, expert in enumerate(EXPERTS))


def adapter(x, strength):
    return np.tanh(x @ W_IN + strength * (x @ W_OTHER)) @ W_OUT


def rows_by_flag(x, flags):
    return np.where(flags[:, None] > 0, np.tanh(x @ W_OTHER), x @ W_IN)


def masked_attention(q, k, v, kept):
    return _softmax(np.where(kept > 0, q @ k.mT / 8, -1e9)) @ v


def soft_mixture(x, prior):
    gates = _softmax(x @ ROUTER + prior)
    return sum(gates[:, number, None] * (x @ expert) for number, expert in enumerate(EXPERTS))


def label(x):
    return (x @ W_LABELS).argmax()


def best_three(x):
    return np.argsort(-(x @ W_LABELS))[:3]


def detections(x):
    scores = x @ W_IN
    return np.where(scores > 1, scores, 0)


def nearest_centroid(x):
    return CENTROIDS[distances(x, CENTROIDS).argmin(axis=1)]


def early_exit(x):
    hidden = x @ W_IN
    return np.tanh(hidden) @ W_OUT if (hidden * hidden).mean() > 0.25 else hidden[:, :64]


def two_heads(x):
    hidden = np.tanh(x @ W_IN)
    return hidden @ W_OUT, _softmax(hidden @ W_HEAD)


def scores_and_label(x):
    scores = np.maximum(x @ W_IN, 0) @ W_OUT
    return scores, scores.argmax()


def gradient_and_loss(x, y):
    misfit = x @ W_IN - y
    return x.T @ misfit, (misfit * misfit).mean(axis=0)


def residual(x, y):
    return x @ W_IN - y


def difference(x, y):
    return np.tanh(x @ W_IN) - np.tanh(y @ W_IN)


def normal_equations(x, y):
    return scipy.linalg.solve(x.T @ x + 0.01 * np.eye(x.shape[1], dtype=x.dtype), x.T @ y, assume_a="pos")


def whitening(x):
    factor = np.linalg.cholesky(x.T @ x / len(x))
    return scipy.linalg.solve_triangular(factor, x.T, lower=True)


def distance_to_neighbour(x, y):
    return np.sqrt(np.maximum(distances(x, y).min(axis=1), 0))


def _toward(target: Callable[[Sample], np.ndarray]) -> Callable[[Sample, float], Sample]:
    """Brings the second argument near `target`, until a share `left` of it remains."""
    return lambda sample, left: (sample[0], target(sample) + left * sample[1])


def _tied(weights: np.ndarray, bias: np.ndarray | float = 0) -> Callable[[Sample, float], Sample]:
    """Moves the first row until a share `left` remains of the gap between its two best scores."""

    def tie(sample: Sample, left: float) -> Sample:
        x = sample[0].astype(float)
        row = np.atleast_2d(x)[0]
        scores = row @ weights + bias
        second, first = np.argsort(scores)[-2:]
        direction = weights[:, first] - weights[:, second]
        row -= (1 - left) * (scores[first] - scores[second]) * direction / (direction @ direction)
        return (x,)

    return tie


def _tied_behind_relu(sample: Sample, left: float) -> Sample:
    for share in (0, 0, 0, left):
        sample = _tied(W_IN * (sample[0] @ W_IN > 0) @ W_OUT)(sample, share)
    return sample


def _at_the_threshold(sample: Sample, left: float) -> Sample:
    """All the scores of one column lie within about `left` of 1."""
    x, column = sample[0], W_IN[:, 0]
    return (x + np.outer(1 - (1 - left) * (x @ column), column) / (column @ column),)


def _at_the_exit(sample: Sample, left: float) -> Sample:
    return (sample[0] * np.sqrt(0.25 * (1 + left * np.sign(sample[0][0, 0])) / np.mean((sample[0] @ W_IN) ** 2)),)


def _for_experts(numbers: range) -> Callable[[Sample, Random], Sample]:
    def route(sample: Sample, random: Random) -> Sample:
        (x,) = sample
        while (x @ ROUTER).argmax() not in numbers:
            x = random.standard_normal(K, np.float32)
        return (x,)

    return route


def _last(draw: Callable[[Random], np.ndarray]) -> Callable[[Sample, Random], Sample]:
    return lambda sample, random: (*sample[:-1], draw(random))


@dataclass(frozen=True)
class Program:
    function: Callable[..., object]
    shapes: tuple[tuple[int, ...], ...]
    #: The matrix that the first argument's rows are multiplied by, where it has fewer columns than rows.
    partner: Callable[[Sample], np.ndarray] | None = None
    dtype: type = np.float32
    #: The route that all samples take, and one that none does.
    usual_route: Callable[[Sample, Random], Sample] = lambda sample, random: sample
    other_route: Callable[[Sample, Random], Sample] | None = None
    #: These leave the given share of a difference that the program takes, and of the gap at its decision.
    close_terms: Callable[[Sample, float], Sample] | None = None
    near_tie: Callable[[Sample, float], Sample] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    def draw(self, random: Random) -> Sample:
        normal = tuple(random.standard_normal(shape, self.dtype) for shape in self.shapes)
        return tuple(np.asarray(x, self.dtype) for x in self.usual_route(normal, random))


PROGRAMS = [
    Program(product, ((M, K), (K, N)), lambda sample: sample[1]),
    Program(
        update,
        ((M, K), (K, N), (M, N)),
        lambda sample: sample[1],
        close_terms=lambda sample, left: (*sample[:2], sample[0] @ sample[1] + left * K**0.5 * sample[2]),
    ),
    Program(centred_projection, ((M, K), (K, N)), lambda sample: sample[1]),
    Program(classifier, ((M, K),), lambda _: W_IN),
    Program(covariance, ((1024, N),)),
    Program(rbf_kernel, ((M, K), (N, K)), lambda sample: sample[1].T, close_terms=_toward(lambda x: x[0][:N])),
    Program(attention, ((4, M, 64),) * 3),
    Program(distances, ((M, K), (N, K)), lambda sample: sample[1].T, close_terms=_toward(lambda x: x[0][:N])),
    Program(decode_step, ((1, 2048),), lambda _: W_WIDE),
    Program(feed_forward, ((128, K),)),
    Program(power_iteration, ((M, K), (K, 64)), dtype=np.float64),
    Program(ridge, ((1024, N), (1024, 64)), dtype=np.float64),
    # Routing, masks and zero factors
    Program(
        mixture,
        ((K,),),
        usual_route=_for_experts(range(3)),
        other_route=_for_experts(range(3, 4)),
        near_tie=_tied(ROUTER),
    ),
    Program(
        adapter,
        ((M, K), (1,)),
        usual_route=_last(lambda random: np.zeros(1)),
        other_route=_last(lambda random: 10 ** random.uniform(-2, 2, 1)),
    ),
    Program(
        rows_by_flag,
        ((M, K), (M,)),
        usual_route=_last(lambda random: np.zeros(M)),
        other_route=_last(lambda random: random.random(M) < random.random()),
    ),
    Program(
        masked_attention,
        (*[(4, M, 64)] * 3, (M,)),
        usual_route=_last(lambda random: np.ones(M)),
        other_route=_last(lambda random: np.arange(M) < M ** random.random()),
    ),
    Program(
        soft_mixture,
        ((M, K), (4,)),
        usual_route=_last(lambda random: np.array([0, 0, 0, -10])),
        other_route=_last(lambda random: random.uniform(-10, 10, 4)),
    ),
    # Labels, thresholds and sorts
    Program(nearest_centroid, ((2, K),), near_tie=_tied(2 * CENTROIDS.T, -(CENTROIDS * CENTROIDS).sum(axis=1))),
    Program(label, ((K,),), near_tie=_tied(W_LABELS)),
    Program(best_three, ((K,),), near_tie=_tied(W_LABELS)),
    Program(early_exit, ((M, K),), lambda _: W_IN, near_tie=_at_the_exit),
    Program(detections, ((M, K),), lambda _: W_IN, near_tie=_at_the_threshold),
    # Several outputs
    Program(two_heads, ((M, K),), lambda _: W_IN),
    Program(scores_and_label, ((K,),), near_tie=_tied_behind_relu),
    Program(gradient_and_loss, ((M, K), (M, N)), lambda _: W_IN, close_terms=_toward(lambda x: x[0] @ W_IN)),
    # Solves and differences
    Program(residual, ((M, K), (M, N)), lambda _: W_IN, close_terms=_toward(lambda x: x[0] @ W_IN)),
    Program(difference, ((M, K), (M, K)), lambda _: W_IN, close_terms=_toward(lambda x: x[0])),
    Program(normal_equations, ((1024, N), (1024, 8))),
    Program(distance_to_neighbour, ((N, K), (N, K)), close_terms=_toward(lambda x: x[0])),
    Program(whitening, ((1024, N),)),
]
#: Every third program. None of them ran while the guard was being written, so their figures are given apart.
HELD_OUT = PROGRAMS[2::3]

"""The guard as a user meets it: when it fires, and what the call then gets."""

import numpy as np
import pytest
import scipy.linalg

import motune
from motune.search.metrics import relative_error
from tests.guard.programs import (
    N,
    centred,
    close_fit,
    distances,
    draw,
    outlier,
    pinned,
    product,
    residual,
    softmax,
    update,
    vectors,
    weights,
)

pytestmark = pytest.mark.usefixtures("steady_times")
W = weights(N, N)


def test_a_tuned_product_meets_an_outlier_column():
    tuned, unguarded = pinned(product), pinned(product, guard=False)
    a, b = outlier(*draw(9))
    assert relative_error(a @ b, tuned(a, b)) < 1e-5 < 0.5 < relative_error(a @ b, unguarded(a, b))
    assert (tuned.fallbacks, unguarded.fallbacks) == (1, 0)
    assert (tuned.report.guard, unguarded.report.guard) == (True, False)
    assert "guard" in str(tuned.report)


@pytest.mark.parametrize("function", [product, centred, softmax, distances])
def test_inputs_of_the_same_kind_pass_with_the_unguarded_bits(function):
    tuned, unguarded = (motune.compile(function, draw(0), "int8", guard=guard) for guard in (True, False))
    for seed in range(1, 50):
        np.testing.assert_array_equal(tuned(*draw(seed)), unguarded(*draw(seed)))
    assert (tuned.fallbacks, tuned.last_fallback) == (0, None)


def iteration(a, v):
    return a.T @ (a @ (a.T @ (a @ v)))


def two_towers(a, b):
    return np.tanh(a @ W) - np.tanh(b @ W)


@pytest.mark.parametrize(
    ("function", "shift"),
    [
        (centred, lambda a, b: (a + 100, b)),
        (centred, lambda a, b: (a / 100 + 1, b)),
        (softmax, lambda a, b: (a * 100, b)),
        (distances, lambda a, b: (a / 100 + a[0], b / 100 + a[0])),
        (two_towers, lambda a, b: (a, a + b / 30)),
        (iteration, outlier),
        (product, lambda a, b: (np.where(a > 3, np.float32("inf"), a), b)),
    ],
)
def test_a_shift_that_a_later_step_amplifies_gets_full_precision(function, shift):
    tuned, arguments = pinned(function), shift(*draw(9))
    np.testing.assert_array_equal(tuned(*arguments), motune.compile(function, arguments)(*arguments))
    assert tuned.fallbacks == 1


@pytest.mark.parametrize(
    ("function", "shift"),
    [
        (product, lambda a, b: (a * 1e10, b * 1e10)),
        (product, lambda a, b: (a + 100, b)),
        (lambda a, b: np.maximum(a @ b, 0) / 3, lambda a, b: (a * 1e-10, b * 1e-10)),
        (softmax, lambda a, b: (a / 100, b)),
        (softmax, lambda a, b: (a[:3, :20], b[:20, :5])),
        (distances, lambda a, b: (a * 50, b + 9)),
        (lambda a, b: a @ b + a, lambda a, b: (a, outlier(a.copy(), b / 1e3)[1])),
    ],
)
def test_a_harmless_shift_passes(function, shift):
    tuned, arguments = pinned(function), shift(*draw(9))
    assert 0 < relative_error(function(*arguments), tuned(*arguments)) < 5e-2
    assert tuned.fallbacks == 0


def test_a_difference_falls_back_as_its_terms_draw_together():
    tuned, (a, b, c) = pinned(residual, count=3), draw(9, 3)
    for noise in np.geomspace(30, 0.3, 10, dtype=np.float32):
        target = a @ b + noise * c
        assert relative_error(a @ b - target, tuned(a, b, target)) < 6e-2
        assert tuned.fallbacks == 0 or noise < 3


def test_an_absolute_budget_is_held_as_the_values_grow():
    tuned, (a, b) = pinned(product, 1.0, metric="max_abs"), draw(9)
    assert abs(tuned(a / 100, b) - a / 100 @ b).max() < 1
    assert tuned.fallbacks == 0
    assert abs(tuned(a * 10, b) - a * 10 @ b).max() < 1


def gram(x):
    return x.T @ x + np.eye(x.shape[1], dtype=x.dtype) / 100


SOLVERS = {
    "lu": lambda x, y: np.linalg.solve(gram(x), x.T @ y),
    "cholesky": lambda x, y: scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram(x)), x.T @ y),
    "inverse": lambda x, y: np.linalg.inv(gram(x)),
    "triangle": lambda x, y: scipy.linalg.solve_triangular(np.linalg.cholesky(gram(x)), x.T @ y, lower=True),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solve_falls_back_when_its_matrix_is_worse_conditioned(name):
    def data(seed):
        return tuple(np.split(np.random.default_rng(seed).standard_normal((600, 154), np.float32), [150], axis=1))

    solver = SOLVERS[name]
    tuned = motune.tune(solver, [data(seed) for seed in range(4)], 3e-4, pin={1: "int16"}, levels=["int16"], threads=1)
    x, y = data(9)
    assert relative_error(solver(x, y), tuned(x, y)) < 3e-4
    assert tuned.fallbacks == 0
    x[:, 1] = x[:, 0] + x[:, 1] / 100
    np.testing.assert_array_equal(tuned(x, y), motune.compile(solver, (x, y))(x, y))


def test_a_matrix_that_only_the_plan_makes_indefinite_falls_back():
    tuned, (a, b) = pinned(lambda a, b: np.linalg.cholesky(a @ a.T + b @ b.T + np.eye(N, dtype="f4") / 100)), draw(9)
    a[:, 2:] = b[:, 2:] = 0
    assert np.isfinite(tuned(a, b)).all()
    assert "at the plan's precision" in tuned.last_fallback


SCORES = weights(256, 10)
DECISIONS = {
    "argmax": lambda x: (x @ SCORES).argmax(),
    "sort": lambda x: np.argsort(-(x @ SCORES)[:2])[0],
    "comparison": lambda x: (x @ SCORES)[0] > (x @ SCORES)[1],
    "select": lambda x: np.where((s := x @ SCORES)[0] > s[1], x, -x),
    "rounding": lambda x: np.floor(((s := x @ SCORES)[0] - s[1]) / 20).astype(int),
    "index": lambda x: SCORES[(x @ SCORES).argmax()],
    "branch": lambda x: x if (s := x @ SCORES)[0] > s[1] else -x,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_near_tie_falls_back_and_a_clear_gap_does_not(name):
    def with_gap(x, gap):
        """Scores 0 and 1 are the best."""
        wanted = np.array([5 + gap, 5, *range(-8, 0)], np.float32)
        return x + (wanted - x @ SCORES) @ np.linalg.pinv(SCORES)

    decide, calls = DECISIONS[name], [x for (x,) in vectors(20, 256)]
    tuned = motune.compile(decide, (with_gap(calls[0], 1),), "int8", guard=True)
    for x in calls:
        np.testing.assert_array_equal(tuned(with_gap(x, 0.5)), decide(with_gap(x, 0.5)))
    assert tuned.fallbacks == 0
    with pytest.warns(motune.MotuneWarning, match="too near a tie"):
        found = [tuned(with_gap(x, 1e-3)) for x in calls]
    np.testing.assert_array_equal(found, [decide(with_gap(x, 1e-3)) for x in calls])


def narrowed(function, samples, budget=1e-3):
    tuned = motune.tune(function, samples, budget, levels=["fp32"], threads=1)
    assert tuned.report.storage == "fp32"
    return tuned


def test_float32_storage_is_left_where_values_leave_its_range():
    tuned = narrowed(distances, [draw(seed, dtype=float) for seed in range(4)])
    for fallbacks, scale in enumerate([1e6, 1e-25, 1e25]):
        a, b = (x * scale for x in draw(9, dtype=float))
        assert relative_error(distances(a, b), tuned(a, b)) < 1e-3
        assert tuned.fallbacks == fallbacks


@pytest.mark.parametrize(
    "function", [lambda a, b: np.log(np.exp(a @ b / 10).sum(axis=1)), lambda a, b: np.log(np.exp(-abs(a @ b) / 10))]
)
def test_an_intermediate_that_leaves_float32s_range_falls_back(function):
    tuned, (a, b) = narrowed(function, [draw(seed, dtype=float) for seed in range(4)]), draw(9, dtype=float)
    assert relative_error(function(a * 40, b), tuned(a * 40, b)) < 1e-12
    assert tuned.fallbacks == 1


def test_an_integer_argument_too_large_for_float32_falls_back():
    def waves(a, b, step):
        return np.sin(a @ b / 10 + step)

    tuned = narrowed(waves, [(*draw(seed, dtype=float), np.arange(N)) for seed in range(4)])
    arguments = (*draw(9, dtype=float), np.arange(N) + 10**7)
    assert relative_error(waves(*arguments), tuned(*arguments)) < 1e-6


def test_an_output_with_infinities_is_judged_by_its_finite_entries():
    def masked(a, b):
        return np.where(np.tri(N, dtype=bool), a @ b, -np.inf)

    tuned = pinned(masked)
    tuned(*draw(9))
    tuned(*outlier(*draw(9)))
    assert tuned.fallbacks == 1


def test_products_are_watched_where_the_model_cannot_follow():
    scale = 1e-100
    tuned = motune.compile(product, tuple(x * scale for x in draw(0, dtype=float)), "int8", guard=True)
    tuned(*(x * scale for x in draw(9, dtype=float)))
    assert tuned.fallbacks == 0
    tuned(*(x * scale for x in outlier(*draw(9, dtype=float))))
    assert "site 1 at int8: its error or its size is far from the samples'" in tuned.last_fallback


def test_an_argument_is_updated_once_from_its_old_values():
    tuned = pinned(update, count=3)
    for a, b, c in (close_fit(9), (*outlier(*draw(9)), draw(8)[0])):
        expected = c - a @ b
        tuned(a, b, c)
        assert relative_error(expected, c) < 1e-4
    tuned(*draw(2, 3))
    assert tuned.fallbacks == 2


def test_earlier_writes_are_taken_back():
    def steps(a, b, c):
        a[:8] += 1
        b[np.array([3, 5])] *= 2
        c[:48] -= a[:48] @ b
        c[48:] -= a[48:] @ b

    tuned, (a, b, c) = pinned(steps, count=3), draw(9, 3)
    steps(a.copy(), b.copy(), fit := np.zeros_like(c))
    ours, theirs = ((a.copy(), b.copy(), c / 10 - fit) for _ in range(2))
    tuned(*ours), steps(*theirs)
    assert max(map(relative_error, theirs, ours)) < 1e-4


def test_a_call_that_cannot_start_again_redoes_a_product_or_warns(monkeypatch):
    monkeypatch.setattr("motune.guard.insertion.UNDO_BYTES", 0)
    tuned, (a, b, c) = pinned(update, count=3), draw(9, 3)
    expected = c - np.matmul(*outlier(a, b))
    tuned(a, b, c)
    assert relative_error(expected, c) < 1e-4
    with pytest.warns(motune.MotuneWarning, match=r"probably missed its budget.*c -= a @ b") as caught:
        tuned(*close_fit(9))
    assert (caught[0].filename, tuned.fallbacks) == (__file__, 1)


def test_other_shapes_keep_the_guard():
    tuned, random = pinned(centred), np.random.default_rng(1)
    for rows, depth in [(200, N), (N, 5 * N), (30, 20)]:
        tuned(random.standard_normal((rows, depth), np.float32), random.standard_normal((depth, N), np.float32))
    assert tuned.fallbacks == 0
    a, b = outlier(*draw(9))
    tuned(a[:50], b)
    assert tuned.fallbacks == 1


def test_a_plan_that_lowers_nothing_has_no_guard():
    tuned, (a, b) = motune.compile(product, draw(0), guard=True), draw(1)
    tuned(*outlier(a, b))
    assert (tuned.report.guard, tuned.fallbacks) == (False, 0)


def test_the_option_must_be_a_bool():
    with pytest.raises(motune.MotuneError, match="guard is 'no', and must be True or False"):
        motune.compile(product, draw(0), guard="no")

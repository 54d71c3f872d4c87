"""The error model's predictions, against the errors that NumPy in float64 shows."""

import numpy as np
import pytest

import motune
from motune.guard.arguments import strided_sample
from motune.guard.observation import Tolerance
from motune.guard.sizes import even_sample
from motune.guard.slopes import SLOPES
from motune.ir.analysis.sites import sites
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.plan import LEVEL, Choice, Plan
from motune.passes.manager import Context
from motune.search.candidates import Candidate
from motune.search.metrics import relative_error
from tests.guard.programs import N, centred, distances, draw, softmax


def prediction_over_truth(function, arguments, level="int16", threads=1):
    graph = motune.trace(function, arguments)
    plan = Plan((Choice(LEVEL, sites(graph)[0].key, level),))
    candidate = Candidate(graph, plan, Context(threads=threads), as_guard=True)
    (result,), observation = candidate.run(arguments, 0, Tolerance())
    return observation.relative[0] / relative_error(function(*(x.astype(float) for x in arguments)), result)


def test_every_float_function_has_its_slopes():
    assert SLOPES.keys() == {name for name, x in FUNCTIONS.items() if "f" in x.kinds and not x.is_predicate}


STEPS = {"sign", "rint", "floor", "ceil", "trunc", "floor_divide", "remainder"}


@pytest.mark.parametrize("name", sorted(SLOPES.keys() - STEPS - {"erf"}))
def test_a_function_passes_on_the_predicted_error(name):
    def program(a, b):
        x = a @ b / 150 + (1.5 if name == "arccosh" else 0.5)
        return getattr(np, name)(*[x, b / 20 + 0.5][: FUNCTIONS[name].ufunc.nin])

    assert 0.6 < prediction_over_truth(program, draw(1)) < 2.3


def written(a, b):
    result = a.copy()
    result[:10] = (a @ b)[:10]
    result[np.array([20, 30])] = (a @ b)[10:12]
    return result


def normalised(a, b):
    c = a @ b - (a @ b).mean(axis=1, keepdims=True)
    return c / np.sqrt((c * c).mean(axis=1, keepdims=True)) * b[0]


@pytest.mark.parametrize(
    "program",
    [
        centred,
        softmax,
        distances,
        written,
        normalised,
        lambda a, b: (a @ b).sum(axis=0),
        lambda a, b: (a @ b).max(axis=0),
        lambda a, b: (a @ b).cumsum(axis=1),
        lambda a, b: (a @ b / 100 + 1).prod(axis=1),
        lambda a, b: (a @ b)[::3, 5:].T,
        lambda a, b: (c := a @ b) * c - c,
        lambda a, b: np.diff(a @ b),
        lambda a, b: np.tanh(a @ b / 10) @ (b * 3),
        lambda a, b: np.where(a > 1, a @ b, 0),
        lambda a, b: np.linalg.qr(a @ b)[1][:20],
        lambda a, b: np.linalg.cholesky(a @ a.T + np.eye(N, dtype="f4") * 30),
        lambda a, b: np.linalg.solve(a @ b + np.eye(N, dtype="f4") * 12, b),
    ],
)
def test_an_op_passes_on_the_predicted_error(program):
    assert 1 / 2.5 < prediction_over_truth(program, draw(1)) < 2.5


@pytest.mark.parametrize("name", sorted(STEPS))
def test_a_step_passes_on_the_predicted_error(name):
    def program(a, b):
        return getattr(np, name)(*[a @ b, 3.0][: FUNCTIONS[name].ufunc.nin])

    assert 0.8 < prediction_over_truth(program, draw(1), "int8") < 2.5


@pytest.mark.parametrize("threads", [1, 2])
def test_a_rough_tally_stands_for_all_the_rows(threads):
    a, b = np.random.default_rng(0).standard_normal((1001, 300), np.float32), draw(1)[0][:, :70].repeat(4, 0)[:300]
    assert prediction_over_truth(lambda a, b: np.maximum(a @ b - 9, 0), (a, b), threads=threads) == pytest.approx(
        1, 0.2
    )


@pytest.mark.parametrize("sample", [strided_sample, lambda shape: even_sample(shape, 2048)])
@pytest.mark.parametrize("shape", [(), (5,), (10**6,), (4096, 4096), (3, 2, 700, 9)])
def test_a_sample_is_small_and_spans_the_array(sample, shape):
    grid = sample(shape)
    assert min(np.prod(shape), 600) <= np.prod(grid.sizes) <= 2048
    axes = zip(shape, grid.sizes, grid.steps, strict=True)
    assert all((size - 1) * step < extent <= size * step for extent, size, step in axes)

"""Strassen's levels against their NumPy definition, and that against the plain product."""

import math

import numpy as np
import pytest

import motune
from motune.ir.analysis.sites import sites
from motune.ir.ops import MatMul
from motune.levels import STRASSEN_LEVELS
from motune.search.decisions import level_decisions
from tests.backends.harness import LAYOUTS, compile_operator, every_vector_width, relative_error

every_level = pytest.mark.parametrize("level", STRASSEN_LEVELS.values(), ids=STRASSEN_LEVELS)
RANDOM = np.random.default_rng(0)


def whole(*shape, dtype):
    """Every sum of their products is exact."""
    return RANDOM.integers(-9, 10, shape).astype(dtype)


@every_level
def test_the_definition_is_a_product_in_fewer_steps_and_at_its_nominal_error(level):
    assert len(level.products()) == 7**level.halvings
    a, b = whole(2, 13, 22, dtype=level.operands), whole(22, 19, dtype=level.operands)
    np.testing.assert_array_equal(level.product(a, b), a @ b)
    a, b = RANDOM.standard_normal((2, 200, 200), level.operands)
    assert 0.2 < relative_error(level.product(a, b), a.astype(np.longdouble) @ b) / level.nominal_error < 2


@every_vector_width
@every_level
def test_odd_shapes_strides_and_batches(target, level):
    for left, right, layouts, constant in [
        ((28, 32), (32, 500), ("c", "c"), ()),
        ((2, 31, 2103), (2103, 67), ("fortran", "c"), (1,)),
        ((29, 35), (35, 30), ("c", "fortran"), ()),
        ((29, 35), (3, 35, 30), ("spaced", "reversed"), ()),
    ]:
        a, b = (LAYOUTS[x](whole(*y, dtype=level.operands)) for x, y in zip(layouts, (left, right), strict=True))
        run, arguments = compile_operator(MatMul(level=level.name), a, b, constant=constant, target=target, threads=2)
        np.testing.assert_array_equal(run(arguments)[0], a @ b)
        assert run.kernel("").startswith("strassen")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_factors_addends_and_epilogues(dtype):
    def program(a, b, c):
        c -= 0.5 * (a @ b)
        return np.tanh(b @ a + 1), (a @ c).T.reshape(-1), a @ a.T, a[:1] @ b

    a, b, c = RANDOM.standard_normal((3, 70, 70), dtype)
    results = motune.compile(program, (a, b, c.copy()), "fp32s2")(a, b, ours := c.copy())
    for result, expected in zip((*results, ours), (*program(a, b, c), c), strict=True):
        assert relative_error(result, expected) < 1e-5


def test_the_guard_sees_what_large_rows_do_to_small_ones():
    def program(a, b):
        return (a @ b)[:64]

    a, b = RANDOM.standard_normal((2, 128, 128), "f4")
    tuned = motune.tune(program, [(a, b), (b, a)], 1e-5, pin={1: "fp32s1"})
    assert relative_error(tuned(a.T, b), program(a.T, b)) < 1e-5
    assert (tuned.report.guard, tuned.fallbacks) == (True, 0)
    a[64:] *= 1e4
    assert relative_error(STRASSEN_LEVELS["fp32s1"].product(a, b)[:64], program(a, b)) > 1e-4
    assert relative_error(tuned(a, b), program(a, b)) < 1e-5
    assert tuned.fallbacks == 1


def test_an_infinity_does_not_spread_under_the_guard():
    a, b = RANDOM.standard_normal((2, 64, 64), "f4")
    tuned = motune.tune(np.matmul, [(a, b), (b, a)], 1e-5, pin={1: "fp32s2"})
    a[3, 5] = math.inf
    assert np.isinf(tuned(a, b)).sum() == 64


@pytest.mark.parametrize(("n", "offered"), [(1000, []), (2048, ["fp32s1"]), (4096, ["fp32s1", "fp32s2"])])
def test_only_large_products_are_offered_it(n, offered):
    graph = motune.parse(f"moir 1\ngraph g(%a: f32[{n},{n}]) {{\n%c = matmul %a, %a id=1_1\nreturn %c\n}}\n")
    (decision,) = level_decisions(sites(graph), None, {})
    assert [name for name in decision.choices if name in STRASSEN_LEVELS] == offered

"""Exceptions and warnings that depend on the data, Python's own numbers, and values near the ends of their range."""

import math
import warnings

import numpy as np
import pytest
import scipy.linalg

import motune
from motune.errors import BranchError
from tests.frontends.harness import assert_compiles, assert_same, normal

MILD = np.array([[2.0, 1.0], [1.0, 3.0]])


def trapped(function, **state):
    def program(x):
        try:
            with np.errstate(**state):
                return function(x)
        except FloatingPointError:
            return "trapped"

    return program


def strict(function):
    def program(x):
        with warnings.catch_warnings(action="error"):
            try:
                return function(x)
            except Warning:
                return "trapped"

    return program


def listening(function):
    def program(x):
        with warnings.catch_warnings(record=True, action="always") as heard:
            result = function(x)
        return "trapped" if heard else result

    return program


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (trapped(np.log, divide="raise"), MILD - 1),
        (trapped(np.sqrt, invalid="raise"), -MILD),
        (trapped(lambda x: x @ x, over="raise"), MILD * 1e200),
        (trapped(lambda x: np.exp(-x), all="raise"), MILD * 1e3),
        (trapped(lambda x: x.astype(np.float32), over="raise"), MILD * 1e50),
        (trapped(lambda x: x.astype(np.int64), invalid="raise"), MILD * np.nan),
        (trapped(lambda x: 7 // x.astype(int), divide="raise"), MILD - 1),
        (strict(lambda x: x[x > 0].mean()), -MILD),
        (strict(lambda x: scipy.linalg.solve(x, MILD)), np.array([[1, 1], [1, 1 + 2.0**-52]])),
        (strict(lambda x: scipy.linalg.solve(x, MILD, assume_a="lower triangular")), np.array([[1e-20, 1], [1, 3]])),
        (strict(lambda x: np.polyfit(x[0], x[1], 1)), np.ones((2, 2))),
        (listening(lambda x: 1 / x), MILD - 1),
        (listening(np.nanmax), MILD * np.nan),
    ],
)
def test_an_error_that_the_program_handles_is_a_branch(program, x):
    compiled = motune.compile(program, (MILD,))
    assert_same(compiled(MILD + 1), program(MILD + 1))
    assert compiled.fallbacks == 0
    assert compiled(x) == program(x) == "trapped"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.divide(1, x, out=np.zeros((2, 2)), where=x != 0),
        lambda x: np.log(x[x > 0]).sum(),
        lambda x: np.where(x > 0, x, -np.inf).sum(0) + 1,
        lambda x: x @ x * 0,
    ],
)
def test_what_raises_no_error_stays_compiled(function):
    program = trapped(function, all="raise")
    assert assert_compiles(program, MILD - 1).fallbacks == 0


def test_errors_that_the_program_cannot_see_cost_no_check():
    assert " = check " in str(motune.trace(trapped(np.log, all="raise"), (MILD,)))
    assert " = check " not in str(motune.trace(trapped(np.log, all="ignore"), (MILD,)))
    with np.errstate(all="raise"):
        assert " = check " not in str(motune.trace(np.log, (MILD,)))


def test_a_sample_that_meets_such_an_error_is_refused_and_a_later_call_is_not():
    program = trapped(np.log, divide="raise")
    with pytest.raises(BranchError, match=r"test_errors\.py:\d+: .*division by zero"):
        motune.compile(program, (MILD - 1,))
    assert motune.compile(program, (MILD,))(np.zeros(5)) == "trapped"


def test_an_error_in_a_call_that_numpy_runs_reaches_its_handler():
    def program(x):
        try:
            return scipy.linalg.svdvals(x)
        except ValueError:
            return "trapped"

    assert motune.compile(program, (MILD,))(MILD * np.nan) == "trapped"


@pytest.mark.parametrize(
    ("function", "value", "error"),
    [
        (lambda s: 1 / s, 0.0, ZeroDivisionError),
        (lambda s: 1 % s, 0.0, ZeroDivisionError),
        (lambda s: s**-1, 0.0, ZeroDivisionError),
        (lambda s: s**9, 1e100, OverflowError),
        (lambda s: math.exp(s), 1e3, OverflowError),
        (lambda s: math.sin(s), math.inf, ValueError),
        (lambda s: math.log(s), 0.0, ValueError),
    ],
)
def test_pythons_floats_raise_what_they_would(function, value, error):
    def handling(s):
        try:
            return function(s)
        except error:
            return "trapped"

    with pytest.raises(error, match=r"test_errors\.py"):
        motune.compile(function, (2.0,))(value)
    assert motune.compile(handling, (2.0,))(value) == "trapped"
    assert_compiles(handling, 2.0, sample=(value,))


def test_a_root_of_a_negative_float_is_complex():
    assert motune.compile(lambda s: s**0.5, (4.0,))(-4.0) == (-4.0) ** 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda i: int(i) * int(i) % 1_000_003,
        lambda i: (int(i) + 2**62) // 7,
        lambda i: int(i) ** 3 > 0,
        lambda i: int(i) == float(2**62),
    ],
)
def test_pythons_integers_have_no_width(function):
    compiled = motune.compile(function, (np.int64(5),))
    for value in map(np.int64, (-9, 2**62 + 1, -(2**63))):
        assert compiled(value) == function(value)


def test_a_python_int_past_the_dtype_is_compared_and_not_converted():
    pixels = np.array([0, 7, 255], np.uint8)
    assert_compiles(lambda x: (x < 300, x == -1, 2**70 >= x, x.clip(-5, 999), np.clip(x, -1, 9)), pixels)  # noqa: SIM300
    assert_compiles(lambda x, i: x < int(i), pixels, np.int64(300), sample=(pixels, np.int64(3)))
    with pytest.raises(OverflowError):
        motune.compile(lambda x, i: x + int(i), (pixels, np.int64(3)))(pixels, np.int64(300))


@pytest.mark.parametrize(
    ("first", "second"), [({1: 0}, {1.0: 0}), ({1: 0}, {True: 0}), ({0.0: 0}, {-0.0: 0}), ({(1,): 0}, {(1.0,): 0})]
)
def test_keys_that_are_equal_but_differ_are_two_signatures(first, second):
    assert motune.compile(lambda table: repr([*table]), (first,))(second) == repr([*second])
    assert motune.compile(lambda steps: steps.start, (range(0),))(range(3, 3)) == 3


@pytest.mark.parametrize("level", [None, "int16"])
@pytest.mark.parametrize("size", [1e-22, 1e20])
def test_a_factor_of_an_operand_keeps_its_product_in_range(level, size):
    def program(a, b, s):
        return (a * s) @ (b * (1e-6 if size > 1 else 1e6))

    a, b = (np.abs(normal(8, 8, dtype=np.float32, seed=seed)) for seed in (0, 1))
    call = a * np.float32(size), b * np.float32(size * 1e2), 1 / size
    np.testing.assert_allclose(motune.compile(program, (a, b, 1.0), level)(*call), program(*call), rtol=1e-3)


def test_a_faster_order_of_products_is_not_taken_out_of_range():
    def program(a, b, x):
        return np.einsum("ij,jk,k->i", a, b, x)

    a, x = np.abs(normal(8, 8, dtype=np.float32)), np.ones(8, np.float32)
    compiled = assert_compiles(program, a, a + 1, x)
    assert compiled.fallbacks == 0
    for size in map(np.float32, (1e25, 1e-25)):
        call = a / size, a * size, x * size
        np.testing.assert_allclose(compiled(*call), program(*call), rtol=1e-5)


def test_a_nan_among_the_terms_hides_no_error_of_a_sum():
    def total(x):
        try:
            with np.errstate(invalid="raise"):
                return x.sum()
        except FloatingPointError:
            return x.dtype.type(7)

    assert motune.compile(total, (np.ones(3),))(np.array([np.inf, -np.inf, np.nan])) == 7

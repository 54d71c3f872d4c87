"""Idioms for which a right value is not enough: what must be tunable, and what must never be frozen."""

import numpy as np
import pytest
import scipy.linalg
from numpy import ascontiguousarray, empty, empty_like, eye, ones_like, zeros, zeros_like

import motune
from motune.ir.ops.core import Elementwise

A, B, C, D = np.random.default_rng(0).standard_normal((4, 16, 16))


@pytest.mark.parametrize(
    ("function", "sites"),
    [
        (lambda a, b: np.einsum("ij,kj->ik", a, b), 1),
        (lambda a, b: np.tensordot(a, b, (0, 1)), 1),
        (lambda a, b: np.linalg.multi_dot([a, b, a]), 2),
        (lambda a, b: np.linalg.matrix_power(a, 2) + b, 1),
        (lambda a, b: np.cov(a, b), 1),
        (lambda a, b: a @ a.T + b, 1),
        (lambda a, b: 1.5 * a @ b, 1),
        (lambda a, b: A.dot(a) + b, 1),
    ],
)
def test_a_product_under_any_name_runs_at_its_level(function, sites):
    tuned, expected = motune.compile(function, (A, B), "int16"), function(C, D)
    assert [site.level for site in tuned.report.sites] == ["int16"] * sites
    assert 1e-6 < np.linalg.norm(tuned(C, D) - expected) / np.linalg.norm(expected) < 1e-3


def test_an_outer_product_is_exact_at_any_level():
    tuned = motune.compile(np.outer, (A[0], B[0]), "int8")
    assert [op.operator for op in tuned.graph.results] == [Elementwise("multiply")]
    np.testing.assert_array_equal(tuned(C[0], D[0]), np.outer(C[0], D[0]))


def test_constructors_that_are_imported_by_name_take_traced_values():
    def filled(x):
        made = [zeros((16, 16)), empty((16, 16)), eye(16), zeros_like(x), empty_like(A), ones_like(A)]
        for scale, each in enumerate(made):
            each[:] = scale * ascontiguousarray(x.T)
        return made

    np.testing.assert_array_equal(motune.compile(filled, (A,))(B), filled(B))


@pytest.mark.parametrize(
    "escape",
    [
        lambda x: np.frombuffer(x.tobytes()),
        lambda x: np.frombuffer(x),
        lambda x: np.array(memoryview(x)),
        lambda x: np.fromiter(x[0], float),
        lambda x: np.array([float(value) for value in x[0]]),
        lambda x: np.vectorize(lambda value: value + 1)(x),
        lambda x: np.apply_along_axis(np.sum, 0, x),
        lambda x: np.polynomial.Polynomial(x[0])(0.5),
        lambda x: x * float(f"{x[0, 0]:.3f}"),
        lambda x: x * float(str(x[0, 0])),
        lambda x: x * round(x[0, 0]),
        lambda x: x * complex(x[0, 0]).real,
        lambda x: x * sorted(x[0])[0],
        lambda x: x.view(np.int64),
        lambda x: x.__array__(),
        lambda x: np.ma.masked_less(x, 0).filled(0),
        lambda x: np.asmatrix(x).A,
        lambda x: scipy.linalg.blas.dgemm(1, x, x),
    ],
)
def test_an_escape_of_traced_data_is_handled_or_an_error_at_its_line(escape):
    try:
        result = motune.compile(escape, (A,))(B)
    except motune.MotuneError as error:
        result = str(error)
    if isinstance(result, str):
        assert result.startswith(f"{__file__}:{escape.__code__.co_firstlineno}: ")
    else:
        np.testing.assert_allclose(result, escape(B))


def test_a_complex_constant_or_argument_gives_numpys_result():
    phases = np.exp(1j * A)

    def rotate(x):
        return x @ phases

    for x in (A, phases):
        np.testing.assert_allclose(motune.compile(rotate, (x,))(x), rotate(x), rtol=1e-4, strict=True)


def test_half_a_million_scalar_operations_are_refused_after_a_fifth_of_them():
    def total(x):
        value = x[0, 0]
        for step in range(500_000):
            assert step < 100_000, "the trace went on"
            value = -value
        return value

    line = total.__code__.co_firstlineno + 2
    with pytest.raises(motune.MotuneError, match=rf"loop at .*:{line} \(for step in .*limit of 100,000 operators"):
        motune.compile(total, (A,))

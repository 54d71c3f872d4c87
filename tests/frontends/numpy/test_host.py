import importlib
import json
import sys

import numpy as np
import pytest
import scipy.linalg as sl
import scipy.spatial.distance
import scipy.special

import motune
from motune.errors import BranchError, IRError, LinAlgError
from motune.frontends.numpy.agreement import first_disagreement
from motune.ir.interpreter import interpret
from motune.ir.ops import host_calls
from motune.ir.ops.effects import HostCall
from motune.ir.types import TensorType
from tests.frontends.harness import assert_compiles, assert_refused, assert_traces, graph_of, normal


def called(graph):
    return [op.operator.function for op in graph.ops if isinstance(op.operator, HostCall)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.linalg.qr(a),
        lambda a: np.linalg.qr(a, mode="r"),
        lambda a: np.linalg.svd(a, full_matrices=False).Vh,
        lambda a: np.linalg.eigh(a[:4]),
        lambda a: np.linalg.pinv(a, rcond=1e-3),
        lambda a: np.linalg.norm(a, 2),
        lambda a: np.linalg.norm(a, "nuc", keepdims=True),
        lambda a: sl.expm(a[:4]),
        lambda a: (sl.lu(a), sl.qr(a + 1, mode="economic", pivoting=True, overwrite_a=True)),
        lambda a: (np.sort(a, axis=0), a.argsort(), np.median(a), np.percentile(a, [10, 90], axis=(0, 1))),
        lambda a: (np.convolve(a[0], [1, 2], "same"), np.interp(a, np.arange(4), a[0]), np.gradient(a)),
        lambda a: (scipy.special.gammaln(a), scipy.special.xlogy(2, abs(a)), scipy.spatial.distance.cdist(a, a)),
        lambda a: a.sort(axis=0),
    ],
)
def test_results_are_numpys_in_value_and_kind(function, dtype):
    assert called(assert_traces(function, normal(6, 4, dtype=dtype)))


def test_a_python_float_stays_weak():
    assert_traces(lambda a, s: scipy.special.xlogy(s, abs(a)), normal(3, dtype=np.float32), 2.5)


def test_every_listed_function_exists_under_its_own_name():
    for name in host_calls.FUNCTIONS:
        module, _, member = name.rpartition(".")
        assert getattr(importlib.import_module(module), member).__name__ == member
    assert host_calls.BRANCHING < host_calls.FUNCTIONS


def test_compiled_parts_run_around_the_call():
    def f(a):
        q, _ = np.linalg.qr(a @ a.T)
        q[0] = 0
        return q @ q.T

    a, b = normal(2, 8, 8)
    compiled = motune.compile(motune.parse(str(motune.trace(f, (a,)))), (a,))
    np.testing.assert_allclose(compiled(b), f(b), atol=1e-10)


def test_a_rank_that_changes_a_shape_is_a_branch():
    a, b = normal(6, 3), normal(6)
    graph = graph_of(lambda a, b: np.linalg.lstsq(a, b), a, b)
    np.testing.assert_allclose(interpret(graph, [2 * a, b])[0], np.linalg.lstsq(2 * a, b)[0])
    with pytest.raises(BranchError, match=r"lstsq returns float64\[3\], float64\[0\]"):
        interpret(graph, [a * [1, 1, 0], b])


def test_a_failure_at_run_time_is_numpys_error():
    graph = graph_of(lambda a: np.linalg.svd(a), normal(3, 3))
    with pytest.raises(LinAlgError, match="did not converge"):
        interpret(graph, [np.full((3, 3), np.nan)])


def test_flipped_signs_are_no_disagreement_but_other_differences_are():
    def f(a):
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        return u, vh, u * s @ vh

    a = normal(6, 4)
    graph, (u, vh, whole) = graph_of(f, a), f(a)
    computed, signs = interpret(graph, [a]), np.array([1, -1, 1, 1])
    assert first_disagreement(graph, [a], computed, [u * signs, vh * signs[:, None], whole]) is None
    assert first_disagreement(graph, [a], computed, [u, vh, whole * 1.0001])[0] == 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a: np.median(a, axis=0, out=a[0]), "do without out="),
        (lambda a: np.median(a, 0, a[0]), "do without out="),
        (lambda a: scipy.special.gamma(a, out=a), "do without out="),
        (lambda a: scipy.spatial.distance.cdist(a, a, lambda u, v: 0), "with a function"),
    ],
)
def test_refusals(function, cause):
    assert_refused(function, normal(3, 3), match=cause)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("numpy.load", '[["x.npy"], {}]'),
        ("numpy.linalg.qr.__class__", "[[], {}]"),
        ("numpy.sort", '[[{"operand": 1}], {}]'),
        ("numpy.sort", '[[{"operand": -1}], {}]'),
        ("numpy.sort", '[[{"import": "os"}], {}]'),
        ("numpy.sort", "[[], []]"),
        ("numpy.sort", "[" * 100_000),
    ],
    ids=range(7),
)
def test_a_file_can_spell_only_listed_calls(function, arguments):
    with pytest.raises(IRError, match=r"may call|does not spell"):
        host_calls.verify(function, arguments, 1)


def test_a_file_cannot_spoil_an_operand_or_lie_about_a_type():
    x = normal(4)
    before, vector = x.copy(), graph_of(lambda x: x, x).inputs[0].type
    host_calls.run("scipy.special.gamma", json.dumps([[{"operand": 0}] * 2, {}]), [x], [vector])
    np.testing.assert_array_equal(x, before)
    with pytest.raises(IRError, match=r"compiled for f64\[4\]"):
        host_calls.run("numpy.median", '[[{"operand": 0}], {}]', [x], [vector])
    with pytest.raises(IRError, match="does not take the arguments"):
        host_calls.run("numpy.median", '[[{"operand": 0}], {"colour": 1}]', [x], [vector])


def test_a_missing_scipy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.fft", None)
    with pytest.raises(IRError, match="pip install scipy"):
        host_calls.run("scipy.fft.dct", "[[], {}]", [], [])


ROTATION = np.array([[0.0, -2.0], [2.0, 1.0]])


@pytest.mark.parametrize("sample", [np.diag([1.0, 2.0]), ROTATION])
def test_eigenvalues_may_be_real_or_complex(sample, tmp_path):
    def spectrum(a):
        values, vectors = np.linalg.eig(a)
        return np.abs(np.linalg.eigvals(a)).max(), np.sort(values.real), np.abs(vectors[:, 0]), np.real(values[0])

    compiled = assert_compiles(spectrum, sample * 3, sample=(sample,))
    assert compiled.fallbacks == 0
    for a in (ROTATION, np.diag([4.0, 1.0])):
        np.testing.assert_allclose(compiled(a)[0], spectrum(a)[0])
    assert_compiles(lambda a: tuple(np.linalg.eig(a)), sample).save(tmp_path / "eig.motune")
    np.testing.assert_allclose(motune.load(tmp_path / "eig.motune")(sample)[0], np.linalg.eigvals(sample))


def test_eigenvalues_can_be_computed_with():
    doubled = motune.compile(lambda a: np.linalg.eigvals(a) * 2, (ROTATION,))
    np.testing.assert_allclose(doubled(ROTATION), np.linalg.eigvals(ROTATION) * 2)


def test_a_graph_with_real_eigenvalues_runs_where_numpy_gives_complex_ones(monkeypatch):
    monkeypatch.setattr(np.linalg, "eigvals", lambda a, real=np.linalg.eigvals: real(a).astype(complex))
    call = HostCall("numpy.linalg.eigvals", '[[{"operand": 0}], {}]', (TensorType.of(np.zeros(2)),))
    np.testing.assert_array_equal(call.results(np.diag([1.0, 2.0]))[0], [1.0, 2.0], strict=True)
    with pytest.raises(BranchError):
        call.results(ROTATION)

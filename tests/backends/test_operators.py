"""The kernels for indexing, factorisations, checks and host calls, against the operators' NumPy meaning."""

import numpy as np
import pytest

from motune.errors import BranchError
from motune.ir.graph import Builder
from motune.ir.ops import core as ir
from motune.ir.ops.effects import Check, HostCall
from motune.ir.ops.indexing import Put, Scan, Take
from motune.ir.ops.linalg import Cholesky, PanelLU, SwapRows, TriangularSolve
from motune.ir.types import TensorType
from tests.backends.harness import HOST, LAYOUTS, build, every_vector_width, run_operator

every_float = pytest.mark.parametrize("dtype", ["float32", "float64"])
random = np.random.default_rng(0)


def assert_matches(operator, *operands, target=HOST, tolerance=0):
    with np.errstate(all="ignore"):
        expected = operator.evaluate(*operands)
    for layout in LAYOUTS.values():
        arguments = [layout(x) if x.ndim and x.size else x for x in operands]
        result = run_operator(operator, *arguments, target=target, threads=2)
        np.testing.assert_allclose(result, expected, tolerance, tolerance, strict=True)
    return result


@every_vector_width
@pytest.mark.parametrize(("shape", "dtype"), [((50,), "f8"), ((50, 3, 23), "f4"), ((50, 70), "?"), ((50, 0), "i2")])
def test_take_and_put_clip_their_indices(target, shape, dtype):
    table, indices = random.integers(0, 3, shape).astype(dtype), random.integers(-5, 60, (7, 100))
    assert_matches(Take(), table, indices, target=target)
    assert_matches(Take(), table, np.array(2**62), target=target)
    assert_matches(Put(), table, indices[0], random.integers(0, 3, (100, *shape[1:])).astype(dtype), target=target)


@every_vector_width
@pytest.mark.parametrize(("function", "dtype"), [("add", "f4"), ("multiply", "i8"), ("maximum", "f8")])
def test_scan_keeps_numpys_order(target, function, dtype):
    x = (3 * random.normal(size=(3, 5, 2100))).astype(dtype)
    for axis in range(3):
        assert_matches(Scan(function, axis), x, target=target)


@every_vector_width
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_transposing_copy(target, dtype):
    x = random.integers(0, 999, (70, 3, 131)).astype(dtype)
    for axes in [(2, 1, 0), (1, 2, 0)]:
        assert_matches(ir.Transpose(axes), x, target=target)


@every_vector_width
@every_float
@pytest.mark.parametrize("n", [1, 7, 64, 70])
def test_cholesky_and_triangular_solves(target, dtype, n):
    a, tolerance = (random.normal(size=(2, n, n)) / n + 2 * np.eye(n)).astype(dtype), 20 * np.finfo(dtype).eps
    a[..., 0, 1:] = np.nan
    factor = assert_matches(Cholesky(), a, target=target, tolerance=tolerance)
    np.testing.assert_allclose(np.tril(factor @ factor.mT), np.tril(a), atol=tolerance)
    for columns in (1, 83):
        b = random.normal(size=(2, n, columns)).astype(dtype)
        x = assert_matches(TriangularSolve(lower=True), a, b, target=target, tolerance=tolerance)
        np.testing.assert_allclose(np.tril(a) @ x, b, atol=tolerance)
        assert_matches(TriangularSolve(lower=False, unit=True), a.mT, b, target=target, tolerance=tolerance)


def test_an_indefinite_matrix_shows_on_the_diagonal():
    assert assert_matches(Cholesky(), np.array([[1.0, 0], [2, 1]])).tolist() == [[1, 0], [2, -3]]


@every_vector_width
@every_float
@pytest.mark.parametrize("shape", [(1, 1), (2, 19, 19), (131, 16)])
def test_panel_lu(target, dtype, shape):
    a, columns = random.normal(size=shape).astype(dtype), shape[-1]
    a[..., columns // 2] = 0
    bundle = run_operator(PanelLU(), LAYOUTS["c"](a), target=target)
    factors, pivots = (extract.evaluate(bundle) for extract in PanelLU().extracts(TensorType.of(a)))
    np.testing.assert_array_equal(pivots, PanelLU().results(a)[1])
    swapped = assert_matches(SwapRows(), a, pivots, target=target)
    product = (np.tril(factors, -1) + np.eye(*shape[-2:])) @ np.triu(factors)[..., :columns, :]
    np.testing.assert_allclose(product, swapped, atol=50 * np.finfo(dtype).eps)


def test_swapping_rows_from_an_offset():
    assert_matches(SwapRows(start=3), random.normal(size=(2, 9, 2100)), np.array([[5, 1, 99], [-1, 0, 3]]))


def checked_update(kind):
    """`x[0] = 7`, and then a check that `flag` holds."""
    builder = Builder("checked")
    x, flag = builder.input("x", TensorType.of(np.zeros(3))), builder.input("flag", TensorType.of(np.array(True)))
    updated = builder.add(ir.Update((0,), (1,)), x, builder.add(ir.Constant(np.array([7.0]))))
    builder.add(Check(kind, "here: the flag is off"), flag)
    return build(builder.finish([], [(x, updated)]), HOST, 1)


def test_no_argument_is_written_before_the_last_branch():
    executable, x = checked_update("branch"), np.zeros(3)
    with pytest.raises(BranchError, match="here: the flag is off"):
        executable([x, np.array(False)])
    assert not x.any()
    executable([x, np.array(True)])
    assert x.tolist() == [7, 0, 0]


def test_any_other_check_stops_a_program_where_numpy_would():
    with pytest.raises(np.linalg.LinAlgError):
        checked_update("linalg")([x := np.zeros(3), np.array(False)])
    assert x.tolist() == [7, 0, 0]


def test_numpy_runs_between_compiled_parts():
    a, builder = random.normal(size=(5, 9)), Builder("qr")
    tall = builder.add(ir.Transpose((1, 0)), builder.add(ir.Elementwise("tanh"), builder.input("a", TensorType.of(a))))
    call = HostCall("numpy.linalg.qr", '[[{"operand": 0}], {}]', (tall.type, tall.type.with_shape((5, 5))))
    bundle = builder.add(call, tall)
    product = builder.add(ir.MatMul(), *(builder.add(extract, bundle) for extract in call.extracts(tall.type)))
    executable = build(builder.finish([product]), HOST, 1)
    np.testing.assert_allclose(executable([a])[0], np.tanh(a).T)
    assert {"host_call", "matmul"} <= {op.operator.mnemonic for op, time in executable.profile([a]).items() if time}

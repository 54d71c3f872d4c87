"""Every kernel, with each buffer against a page that faults."""

import inspect
import itertools
import math

import numpy as np
import scipy.linalg

import motune
from motune.backends.cpu.statements import Statement
from motune.backends.cpu.tasks import CpuKernel
from motune.ir.interpreter import interpret
from motune.ir.ops.core import MatMul
from motune.ir.sizes import assuming
from motune.levels import levels_for
from tests.backends.fences import fences
from tests.backends.harness import (
    HOST,
    build,
    convolution,
    every_target,
    every_vector_width,
    relative_error,
    tiny_bands,
)

LAYOUTS = {
    "c": np.array,
    "fortran": lambda x: np.array(x, order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "spaced": lambda x: np.stack([x, x, x], -1)[..., 1],
}
RANDOM = np.random.default_rng(0)


def check(function, arguments, target, layouts=LAYOUTS, product=None):
    """The classes of the kernels that ran, all within their buffers."""

    def at_level(builder, op, operands):
        return builder.add(product, *operands) if product and isinstance(op.operator, MatMul) else None

    graph, classes = motune.trace(function, arguments).rewrite(at_level), set()
    expected = interpret(graph, arguments)
    for layout, at_end in itertools.product(layouts, (True, False)):
        with fences(at_end) as kernels:
            results = build(graph, target, 1)([*map(LAYOUTS[layout], arguments)])
        assert all(relative_error(x, 1.0 * y) < 1e-4 for x, y in zip(results, expected, strict=True))
        classes.update(map(type, kernels))
    return classes


def normal(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def check_products(target, dtype, product):
    """The sizes leave the edge tiles of `test_products.py`, so that the two share compiled kernels."""
    a, b, tall = (normal(*shape, dtype=dtype) for shape in ((7, 261), (261, 61), (253, 67)))

    def products(x, y, z):
        return x @ y, a @ y, x[:1] @ b, z @ z.T

    return check(products, (a, b, tall), target, ["c"], product)


def check_staging(target, dtype):
    """A strided operand reaches every level's packers through the same kernels."""
    arguments = normal(7, 68, dtype=dtype), normal(68, 61, dtype=dtype)
    return check(np.matmul, arguments, target, ["fortran", "reversed", "spaced"])


def check_strassen(target):
    return check(np.matmul, (normal(15, 71), normal(71, 123)), target, product=MatMul(level="fp32s1"))


def check_guard(target):
    a, b = normal(7, 261), normal(261, 61)
    tuned = motune.compile(lambda a, b: np.tanh(a @ b / 16).cumsum(axis=1), (a, b), "int8", guard=True)
    with fences(True) as kernels:
        build(tuned._first.finalized, target, 1)([*map(LAYOUTS["c"], (a, b))])
    product = MatMul(id="1_1", level="int8", limits=(math.inf,) * 4, cell=0)
    return check_products(target, "f4", product) | {*map(type, kernels)}


def check_low_bits(target):
    x, weights, ran = normal(3, 131), normal(131, 67), set()
    for level in ("w4", "sr2"):
        product = MatMul(id="1_1", level=level, limits=(math.inf,) * 4)
        ran |= check(lambda x: x @ weights, (x,), target, ("c", "fortran"), product)
    return ran


def check_vectors(target, dtype):
    arguments = tuple(normal(*shape, dtype=dtype) for shape in ((2, 67, 43), (43,), (67,)))
    return check(lambda matrix, column, row: (matrix @ column, row @ matrix), arguments, target)


def check_loops(target):
    def loops(x, small, flags):
        pointwise = np.where(flags, x, 2 * x[:, :1]), small + small, x.astype(np.float64)
        return *pointwise, x.sum(), x.sum(0), x.max(-1), small.T.copy(), x.T.copy(), x.cumsum(0), x.cumsum(-1)

    x = normal(19, 3, 37)
    return check(loops, (x, (9 * x).astype(np.int8), x > 0), target)


def check_stencils(target):
    def stencils(x, weights, bias):
        return np.tanh((x * weights).sum(1) + bias)

    return check(stencils, (normal(11, 3, 13), normal(3, 13), normal(13)), target)


def check_patches(target):
    x, w, classes = normal(2, 5, 7, 3), normal(27, 19), set()
    for level, at_end in itertools.product(("fp32", "int16"), (True, False)):
        graph = convolution(x, w, 3, product=MatMul(level=level))
        with fences(at_end) as kernels:
            assert relative_error(build(graph, target, 1)([x])[0], interpret(graph, [x])[0]) < 1e-4
        classes.update(map(type, kernels))
    return classes


def check_picks(target):
    def picks(table, line, ids):
        changed, other = table.copy(), line.copy()
        changed[ids], other[ids] = table[:5], line[:5]
        return table[ids], line[ids], changed, other

    return check(picks, (normal(9, 23), normal(9), np.array([8, 0, 3, -2, 1])), target)


def check_solvers(target, dtype):
    def solvers(a, b):
        lower = scipy.linalg.cholesky(a, lower=True, check_finite=False)
        solved = [scipy.linalg.solve_triangular(a, side, lower=True, check_finite=False) for side in (b, b[:, 0])]
        return lower, *solved, scipy.linalg.lu_solve(scipy.linalg.lu_factor(a[::-1], False, False), b, 0, False, False)

    a = normal(19, 19, dtype=dtype) + 20 * np.eye(19, dtype=dtype)
    return check(solvers, (a, normal(19, 83, dtype=dtype)), target, ("c", "fortran"))


def check_bands(target):
    def attention(q, k, bias):
        weights = np.maximum(q @ k.mT + bias, 0)
        return weights / weights.sum(-1, keepdims=True) @ k

    with tiny_bands():
        return check(attention, (normal(2, 7, 61), normal(2, 61, 61), normal(61)), target, ("c", "fortran"))


def check_sizes(target):
    graph = motune.trace(lambda x: x / len(x), (normal(5, 3),), dynamic={"x": {0: "rows"}})
    with fences(True) as kernels, assuming(graph.sizes):
        np.testing.assert_allclose(build(graph, target, 1)([x := normal(9, 3)], sizes={"rows": 9})[0], x / 9)
    return {*map(type, kernels)}


def check_control(target):
    """A statement is part of its loop's kernel."""

    def function(a):
        for i in range(len(a)):
            if a[i, :i] @ a[:i, i] + a[np.argmax(a[i]), 0] > 0:
                a[i] = np.sort(a[i])
            if a[i, i] > 9:
                break
        return a

    graph = motune.trace(function, (x := normal(7, 7),))
    with fences(True) as kernels:
        np.testing.assert_allclose(build(graph, target, 1)([x.copy()])[0], function(x))
    return {*map(type, kernels)}


def kinds(base):
    for kind in base.__subclasses__():
        yield from kinds(kind)
        if kind.__module__.startswith("motune.") and not (inspect.isabstract(kind) or kind.__name__.startswith("_")):
            yield kind


@every_target
def test_products_at_every_level(target):
    check_products(target, "f8", MatMul())
    for level in levels_for(np.dtype("f4")):
        check_products(target, "f4", MatMul(level=level.name))


def test_lowered_products_of_float64():
    for level in levels_for(np.dtype("f8"))[1:]:
        check_products(HOST, "f8", MatMul(level=level.name))


@every_vector_width
def test_every_kind_of_kernel(target):
    """A new kind of kernel needs a program here."""
    ran = check_guard(target) | check_loops(target) | check_picks(target) | check_bands(target)
    ran |= check_low_bits(target) | check_stencils(target) | check_patches(target) | check_strassen(target)
    for dtype in ("f4", "f8"):
        ran |= check_staging(target, dtype) | check_vectors(target, dtype) | check_solvers(target, dtype)
    ran |= check_sizes(target) | check_control(target)
    assert ran == set(kinds(CpuKernel)) - {Statement, *kinds(Statement)}

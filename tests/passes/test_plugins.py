"""The plug-ins in the top-level `passes/` keep a program's meaning. `ir/` checks the text that they give."""

import itertools
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import motune
from motune.cli.loading import UserCode
from motune.ir.interpreter import interpret
from motune.passes import manager
from motune.passes.manager import Pipeline
from motune.plugin import Constant, Context, MatMul

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    monkeypatch.setattr(manager, "PASSES", dict(manager.PASSES))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for path in (Path(__file__).parents[2] / "passes").glob("*.py"):
        UserCode().module(path)


def rewritten(pipeline, function, *arrays):
    before = motune.trace(function, arrays)
    after = Pipeline.parse(pipeline).run(before, Context())
    for result, expected in zip(interpret(after, arrays), interpret(before, arrays), strict=True):
        assert np.linalg.norm(result - expected) <= 1e-12 * np.linalg.norm(expected)
    return after


def products(graph):
    return [op for op in graph.ops if isinstance(op.operator, MatMul)]


def work(graph):
    return sum(op.type.size * op.operands[0].type.shape[-1] for op in products(graph))


def least_work(extents):
    """Over every order in which the inner extents can be summed away."""
    inner = range(1, len(extents) - 1)
    return min(
        (math.prod(extents[i - 1 : i + 2]) + least_work(extents[:i] + extents[i + 1 :]) for i in inner), default=0
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_chain_gets_the_cheapest_of_all_orders(seed):
    extents = np.random.default_rng(seed).integers(1, 40, 7).tolist()
    factors = [RNG.standard_normal(shape) for shape in itertools.pairwise(extents)]
    graph = rewritten("reassociate", lambda a, b, c, d, e, f: a @ (b @ c) @ d @ (e @ f), *factors)
    assert work(graph) == least_work(extents)


def test_a_long_loop_is_cut_into_chains_and_keeps_its_site():
    def power(a, x):
        total = a
        for _ in range(30):
            total = total @ a
        return total @ x

    a = np.linalg.qr(RNG.standard_normal((16, 16))).Q
    graph = rewritten("reassociate", power, a, a[:, :1])
    assert len(motune.related(graph)) == 2
    assert work(graph) < work(motune.trace(power, (a, a[:, :1])))


def test_batches_and_products_that_are_read_twice_stay():
    def program(batch, a, x):
        square = a @ a
        return batch @ a @ x, square @ x + square

    arrays = RNG.standard_normal((3, 8, 8)), RNG.standard_normal((8, 8)), RNG.standard_normal((8, 1))
    assert str(rewritten("reassociate", program, *arrays)) == str(motune.trace(program, arrays))


def test_merged_products_share_one_site_and_one_constant_across_a_loop():
    wq, wk, wv = RNG.standard_normal((12, 5)), RNG.standard_normal((5, 12)), RNG.standard_normal((12, 12))

    def program(x):
        for _ in range(3):
            x = np.tanh(((x @ wq) * (x @ wk.T)).sum(axis=-1, keepdims=True) + x @ wv) / 9
        return x

    x = RNG.standard_normal((2, 7, 12)) / 9
    graph = rewritten("merge-products", program, x)
    assert [op.type.shape[-1] for op in products(graph)] == [22] * 3
    assert sum(isinstance(op.operator, Constant) and op.type.rank == 2 for op in graph.ops) == 1
    tuned = motune.compile(graph, (x,), threads=1)
    assert [site.executions for site in tuned.report.sites] == [3]
    np.testing.assert_allclose(tuned(x), program(x), atol=1e-12)


def test_products_at_different_levels_are_not_merged():
    text = "moir 1\ngraph f(%x: f32[2,2]) {\n%w = constant value=f32[2,2](1, 2, 3, 4)\n"
    graph = motune.parse(text + "%a = matmul %x, %w level=int8\n%b = matmul %x, %w\nreturn %a, %b\n}")
    assert str(Pipeline.parse("merge-products").run(graph, Context())) == str(graph)

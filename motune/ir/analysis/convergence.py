"""Finds the stopping test of a loop that converges, such as `norm(r) < tolerance`, and makes its sides visible."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from motune.ir.analysis.constants import view_chain
from motune.ir.analysis.reach import reach
from motune.ir.analysis.sites import is_float_product
from motune.ir.builder import GraphBuilder, Value
from motune.ir.control import If, Loop, in_region, replace_controls
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Cast, Constant, Elementwise, Input, Reduce, Result, Select, View
from motune.ir.types import BOOL, DTYPES

_FLOAT = DTYPES["f64"]
#: For each comparison, the operand that is the smaller where it holds.
_SMALLER = {"less": 0, "less_equal": 0, "greater": 1, "greater_equal": 1}


def with_progress(region: Graph, number: int = 0, stops_at: bool = False, computed: Container[Op] = ()) -> Graph | None:
    """A loop's body with three more results, or None if it has no such test.

    They say whether the turn made the test, by how much the tested value exceeds the tolerance, and the tolerance.
    The test is the one that gives result `number` the value `stops_at`. What it tests must be computed in this
    turn: by the region, or as one of its `computed` inputs.
    """
    for test, wanted in _tests(region.results[number], stops_at):
        if isinstance(test.operator, Result):
            if found := _from_inside(region, test, wanted, computed):
                return found
            continue
        side = _SMALLER[vars(test.operator)["function"]] ^ (not wanted)
        value, tolerance = test.operands[side], test.operands[1 - side]
        if _is_computed(value, computed) and not _is_infinite(tolerance):
            builder = GraphBuilder("")
            x, y = (Value(builder, op).cast(_FLOAT) for op in (value, tolerance))
            sides = (each.overall("maximum").op for each in (x - y, abs(y)))
            results = (*region.results, builder.scalar(True, BOOL), *sides)
            return replace(region, ops=(*region.ops, *builder.ops), results=results)
    return None


def _is_computed(op: Op, inputs: Container[Op]) -> bool:
    *_, root = view_chain(op)
    return root in inputs or not isinstance(root.operator, Constant | Input)


def _is_infinite(op: Op) -> bool:
    return isinstance(op.operator, Constant) and not np.isfinite(op.operator.value).all()


def _tests(flag: Op, wanted: bool) -> Iterator[tuple[Op, bool]]:
    """The comparisons of floats, and the results of branches, that can give a flag this value; each with its own."""
    match flag.operator, flag.operands:
        case Elementwise("invert"), (x,):
            yield from _tests(x, not wanted)
        case Elementwise(function), (x, _) if function in _SMALLER and x.type.dtype.kind == "f" and flag.type.size:
            yield flag, wanted
        case Select(), (condition, *values):
            yield from _choices(condition, values, wanted)
            yield from (test for x in values for test in _tests(x, wanted))
        case Result(number), (source,) if isinstance(source.operator, If):
            yield from _choices(source.operands[0], [x.results[number] for x in source.operator.regions], wanted)
            yield flag, wanted
        case ((Elementwise("bitwise_and" | "bitwise_or") | Reduce() | View() | Cast()), operands):
            yield from (test for x in operands if x.type.dtype == BOOL for test in _tests(x, wanted))


def _choices(condition: Op, values: list[Op], wanted: bool) -> Iterator[tuple[Op, bool]]:
    for outcome, value in zip((True, False), values, strict=True):
        if isinstance(value.operator, Constant) and not value.type.rank and bool(value.operator.value) == wanted:
            yield from _tests(condition, outcome)


def _from_inside(region: Graph, flag: Op, wanted: bool, computed: Container[Op]) -> Graph | None:
    """For a test that only one way of a branch makes, as every tenth turn does."""
    (source,), number = flag.operands, vars(flag.operator)["offset"]
    branch, figures = source.operator, list[Op]()
    assert isinstance(branch, If)
    fresh = {
        x
        for way in branch.regions
        for x, y in zip(way.inputs, source.operands[1:], strict=True)
        if _is_computed(y, computed)
    }
    ways = [in_region(way, lambda x: with_progress(x, number, wanted, fresh) or x) for way in branch.regions]
    if all(len(way.results) == branch.carried for way in ways):
        return None

    def extend(builder: Builder, op: Op, operands: tuple[Op, ...]) -> list[Op] | None:
        if op is not source:
            return None
        unknown, end = [builder.add(Constant(np.zeros((), x))) for x in (BOOL, _FLOAT, _FLOAT)], branch.carried
        extended = []
        for way in ways:
            more = [Builder("").input(f"progress{len(way.inputs)}.{n}", x.type) for n, x in enumerate(unknown)]
            inputs = (*way.inputs[:end], *more, *way.inputs[end:])
            extended.append(replace(way, inputs=inputs, results=(*way.results, *more)[: end + len(more)]))
        operator = branch.with_regions(extended, end + len(unknown))
        results = builder.add_results(operator, *operands[: 1 + end], *unknown, *operands[1 + end :])
        figures.extend(results[end:])
        return results

    extended = replace_controls(region, extend)
    return replace(extended, results=(*extended.results, *figures))


def deciding_ops(loop: Loop) -> set[Op]:
    """The ops and the inputs of the body on which it depends, in this turn or a later one, whether the loop goes on."""
    body = loop.body
    next_values = dict(zip(body.inputs, body.results[1:], strict=False))
    return reach(body.results[:1], lambda op: (next_values[op],) if op in next_values else op.operands)


def has_product(op: Op) -> bool:
    return any(map(is_float_product, op.walk()))


def can_take_schedule(loop: Loop) -> bool:
    """Its test must follow a product of the same turn. Else the last turn could pass on what a low level left it."""
    is_fresh = any(map(has_product, reach(loop.body.results[:1], lambda op: op.operands)))
    return is_fresh and len(in_region(loop.body, lambda x: with_progress(x) or x).results) > len(loop.body.results)

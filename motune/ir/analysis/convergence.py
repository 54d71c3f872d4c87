"""Finds the stopping test of an iterative loop, such as `norm(r) < tolerance`, and exposes the values it compares.

At lower precision the test may never pass, so the `stage-loops` pass uses these values, the loop's *progress*, to
detect a stalled loop. The body of a loop, or an *arm* of an `if`, is a *region*: a nested graph that returns new
*carried* values, the variables that it may change. A loop's body first returns whether the loop continues. Outside the
loop or the `if`, a `Result` op stands for each carried value.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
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
#: For each comparison, the index of the operand that is the smaller one when the comparison is true.
_SMALLER = {"less": 0, "less_equal": 0, "greater": 1, "greater_equal": 1}


def with_progress(region: Graph, number: int = 0, stops_at: bool = False, computed: Container[Op] = ()) -> Graph | None:
    """Returns a loop's body with three more results that describe its stopping test, or None if it has no such test.

    The new results are whether this iteration ran the test, by how much the tested value exceeds the tolerance, and the
    tolerance's magnitude. For arrays, the last two are maxima.

    The stopping test is a float comparison that can make the region's result `number` equal `stops_at`. The defaults
    suit a loop's body, and other values are for an arm of an `if` inside the body. The tested value must be computed
    anew in each iteration: by an op of the region, or outside an arm and passed to it as one of the inputs in
    `computed`.
    """
    for test, wanted in _candidate_tests(region.results[number], stops_at):
        if isinstance(test.operator, Result):
            if found := _with_progress_from_branch(region, test, wanted, computed):
                return found
            continue
        # The tested value is the operand that is the smaller one when the loop stops. The other is the tolerance.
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
    """Whether the op's value is computed in the current iteration.

    Looking through views, it must be one of `inputs`, or else be neither a constant nor an input of the region.
    """
    *_, root = view_chain(op)
    return root in inputs or not isinstance(root.operator, Constant | Input)


def _is_infinite(op: Op) -> bool:
    return isinstance(op.operator, Constant) and not np.isfinite(op.operator.value).all()


def _candidate_tests(flag: Op, wanted: bool) -> Iterator[tuple[Op, bool]]:
    """Yields the ops that can make the boolean `flag` equal `wanted`, each with the value that it must have for that.

    Each is a comparison of floats, or the result of an `if`, which may hold such a comparison.
    """
    match flag.operator, flag.operands:
        case Elementwise("invert"), (x,):
            yield from _candidate_tests(x, not wanted)
        case Elementwise(function), (x, _) if function in _SMALLER and x.type.dtype.kind == "f" and flag.type.size:
            yield flag, wanted
        # In `where(test, False, x)`, both the condition and the values can decide the flag.
        case Select(), (condition, *values):
            yield from _condition_tests(condition, values, wanted)
            yield from (test for x in values for test in _candidate_tests(x, wanted))
        # An `if` is like a `select`. The result itself is yielded too, so that the caller searches the arms.
        case Result(number), (source,) if isinstance(source.operator, If):
            yield from _condition_tests(
                source.operands[0], [x.results[number] for x in source.operator.regions], wanted
            )
            yield flag, wanted
        # These ops pass a test's outcome on, as in `(error < tolerance).all() | done`.
        case ((Elementwise("bitwise_and" | "bitwise_or") | Reduce() | View() | Cast()), operands):
            yield from (test for x in operands if x.type.dtype == BOOL for test in _candidate_tests(x, wanted))


def _condition_tests(condition: Op, values: list[Op], wanted: bool) -> Iterator[tuple[Op, bool]]:
    """Yields the candidate tests in the condition of a `select` or an `if` that picks between two `values`.

    The condition counts only if one of the values is the constant `wanted`, as in `if error < tolerance: break`.
    """
    for outcome, value in zip((True, False), values, strict=True):
        if isinstance(value.operator, Constant) and not value.type.rank and bool(value.operator.value) == wanted:
            yield from _candidate_tests(condition, outcome)


def _with_progress_from_branch(region: Graph, flag: Op, wanted: bool, computed: Container[Op]) -> Graph | None:
    """As `with_progress`, for a test inside the `if` whose result is `flag`, such as a test in every tenth iteration.

    The `if` gets three more carried values for the test's results. They stay false and 0 in an arm without the test.
    """
    (source,), number = flag.operands, vars(flag.operator)["offset"]
    branch, progress = source.operator, list[Op]()
    assert isinstance(branch, If)
    # These are the arms' inputs whose values are computed in this iteration, before the `if`.
    computed_inputs = {
        x
        for arm in branch.regions
        for x, y in zip(arm.inputs, source.operands[1:], strict=True)
        if _is_computed(y, computed)
    }
    arms = [in_region(arm, lambda x: with_progress(x, number, wanted, computed_inputs) or x) for arm in branch.regions]
    # No arm has gained results, so none holds the test.
    if all(len(arm.results) == branch.carried for arm in arms):
        return None

    def extend(builder: Builder, op: Op, operands: tuple[Op, ...]) -> list[Op] | None:
        if op is not source:
            return None
        defaults, end = [builder.add(Constant(np.zeros((), x))) for x in (BOOL, _FLOAT, _FLOAT)], branch.carried
        extended = []
        for arm in arms:
            added = [Builder("").input(f"progress{len(arm.inputs)}.{n}", x.type) for n, x in enumerate(defaults)]
            inputs = (*arm.inputs[:end], *added, *arm.inputs[end:])
            # An arm with the test already has the three results. The other arm returns the new inputs unchanged.
            extended.append(replace(arm, inputs=inputs, results=(*arm.results, *added)[: end + len(added)]))
        operator = branch.with_regions(extended, end + len(defaults))
        results = builder.add_results(operator, *operands[: 1 + end], *defaults, *operands[1 + end :])
        progress.extend(results[end:])
        return results

    extended = replace_controls(region, extend)
    return replace(extended, results=(*extended.results, *progress))


def deciding_ops(loop: Loop) -> set[Op]:
    """Returns the body's ops and inputs that affect whether the loop continues, in this iteration or a later one."""
    body = loop.body
    # A carried input takes its value from the matching result of the previous iteration.
    next_values = dict(zip(body.inputs, body.results[1:], strict=False))
    return reach(body.results[:1], lambda op: (next_values[op],) if op in next_values else op.operands)


def has_product(op: Op) -> bool:
    """Whether the op is a float matrix product, or holds one in its regions."""
    return any(map(is_float_product, op.walk()))


def inexact_ops(graph: Graph, inexact_inputs: Iterable[Op]) -> set[Op]:
    """Returns the values that lower precision can change: these inputs, the float products, and all that read them."""
    inexact = set(inexact_inputs)
    for op in graph.ops:
        if has_product(op) or not inexact.isdisjoint(op.operands):
            inexact.add(op)
    return inexact


def can_take_schedule(loop: Loop) -> bool:
    """Whether the loop may have a *schedule*: early iterations at low precision, and the last at full precision.

    The loop needs a stopping test that depends on a matrix product of the same iteration. Otherwise the last iteration
    could pass the test on a value that was computed at low precision.
    """
    uses_product = any(map(has_product, reach(loop.body.results[:1], lambda op: op.operands)))
    # The body gains results only if `with_progress` finds a stopping test.
    return uses_product and len(in_region(loop.body, lambda x: with_progress(x) or x).results) > len(loop.body.results)

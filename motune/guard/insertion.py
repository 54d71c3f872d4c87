"""Inserts the run-time accuracy guard into a graph, and explains afterwards why it stopped a call.

The guard predicts each output's error with `ErrorModel`, and checks the prediction against a calibrated limit. When a
check fails, the guard *fires*, and the caller runs the program again at full precision. The predictions are computed in
the call's *ledger*, an array of float64 *cells*, which `Guarded.explain` reads. A `Quantity` is a handle to a cell. A
branch or comparison *flips* if an error sends it the other way. The `insert-guards` pass uses this module.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from motune.guard.instruments import UNIT, Quantity
from motune.guard.model import ErrorModel
from motune.guard.ties import within_reach
from motune.ir.analysis.constants import overwrites_behind
from motune.ir.graph import Graph, Op
from motune.ir.ops import GUARD, Check, MatMul, Overwrite, Warn
from motune.ir.plan import Guard
from motune.ir.sizes import current
from motune.ir.types import Array

#: A call that overwrites more bytes of its arguments than this keeps no backup of them, and so cannot be restarted.
UNDO_BYTES = 16 << 20


def can_start_again(graph: Graph) -> bool:
    """Returns whether the graph overwrites little enough of its arguments for a call to be undone and restarted."""
    return sum(_written_bytes(value) for _, value in graph.writes) <= UNDO_BYTES


def _written_bytes(value: Op) -> int:
    """Returns how many bytes of an argument are overwritten, given the argument's final value."""
    chain, whole = [*overwrites_behind(value)], current(value.type.nbytes)
    parts = sum(current(op.operands[-1].type.nbytes) for op in chain if isinstance(op.operator, Overwrite))
    # If the chain of overwrites starts from a computed value instead of the argument, all of the argument changes.
    return whole if (chain[-1].operands[0] if chain else value).operands else min(whole, parts)


def _add_checks(model: ErrorModel, has_writes: bool) -> None:
    """Adds a guard check for each branch and each check, in one graph or region, that lower precision could change.

    A branch gets a guard check that its condition is not nearly tied. A check that the program makes, such as that a
    matrix is positive definite, gets a guard check of the same condition just before it, so that a failure falls back
    instead of raising. These duplicate checks are left out if the program writes to its arguments (`has_writes`).
    """
    instruments = model.instruments
    for condition, flips in model.branches.items():
        is_safe = instruments.read(flips, after=[condition]).apply("equal", 0)
        instruments.effect(is_safe.then(Check(GUARD, "a branch is too near a tie")), after=condition)

    for op, check in () if has_writes else model.checks.items():
        passes = instruments.expression(op.operands[0])
        instruments.effect(passes.then(Check(GUARD, f"{check.message}, at the plan's precision")), after=passes.op)


class Guarded:
    """Builds the guarded form of a graph, `self.graph`, and keeps the error model in order to explain failures.

    The guarded graph has a check before each branch that might flip, and a final check of the outputs' predicted
    errors. The final check only warns if the call cannot be restarted. `apply-levels` must already have given each
    low-precision matrix product the cells for its measured error.
    """

    def __init__(self, graph: Graph, guard: Guard) -> None:
        add_checks = functools.partial(_add_checks, has_writes=bool(graph.writes))
        self._model = model = ErrorModel(graph, within_reach, graph.plan.is_narrowed, add_checks)
        instruments = model.instruments
        add_checks(model)

        #: For each output, (predicted error / limit)². The guard fires if any is above 1.
        self._limit_ratios = [self._limit_ratio(number, guard) for number in range(len(graph.outputs))]
        # An infinite limit means that the model failed on a tuning sample, so a non-finite value in the model is no
        # reason to fire.
        finite = model.finite if all(map(math.isfinite, guard.outputs or ())) else ()
        if worst := instruments.maximum(self._limit_ratios, finite):
            is_within = instruments.read(worst, after=[]).apply("less_equal", 1)
            alarm = Check(GUARD, "an output is predicted to miss the budget") if can_start_again(graph) else Warn()
            instruments.effect(is_within.then(alarm), after=None)
        self.graph = instruments.finish()

    def _limit_ratio(self, number: int, guard: Guard) -> Quantity:
        """Returns (predicted error / limit)² for an output. An infinite limit makes it 0."""
        model, limit = self._model, guard.output_limit(number)
        size = UNIT if guard.is_absolute else model.sizes[number]
        return model.instruments.quotient(model.variances[number] * float(limit < math.inf), size * (limit * limit))

    def explain(self, cells: Array) -> str | None:
        """Returns why the guard fired in the call that left these cells, or None if they show no reason.

        The message names the source line that contributed most to the error.
        """
        model, cells = self._model, self._model.instruments.padded(cells)
        loads = [load.value(cells) for load in self._limit_ratios]
        # `seeds` has the quantities that failed, each with the weight 1. They are differentiated to find the cause.
        if flipped := [(flips, 1.0) for flips in model.branches.values() if flips.value(cells)]:
            outcome, seeds = "the other branch might be the right one", flipped
        elif not all(load <= 1 for load in loads):
            number = int(np.argmax(loads))
            outcome, seeds = f"output {number} might be wrong", [(self._limit_ratios[number], 1.0)]
            if math.isfinite(loads[number]):
                outcome = f"the error of output {number} is predicted at {math.sqrt(loads[number]):.2g} times its limit"
        elif not all(math.isfinite(quantity.value(cells)) for quantity in model.finite):
            return f"{model.graph.name}: a value is out of the range of float32, in which the plan stores them"
        else:
            return None
        shares = self._contributions(cells, model.instruments.gains(cells, seeds))
        _, cause = max(shares, key=lambda pair: math.inf if math.isnan(pair[0]) else pair[0])
        return f"{cause}: {outcome}"

    def _contributions(self, cells: Array, gains: Array) -> Iterator[tuple[float, str]]:
        """Yields each source of error as a pair: its contribution to the failure, and its description.

        `gains` holds the derivative of the failing quantity with respect to each cell.
        """
        model = self._model
        if storage := model.storage:
            share = gains[storage.rounding.cell] + gains[storage.underflow.cell]
            yield share, f"{place_of(model.graph.outputs[0], model.graph)}: storage in float32 loses too much"
        for op, squares in model.products.items():
            error = float(cells[squares.error.cell])
            yield error and error * float(gains[squares.error.cell]), product_named(op, model.graph)
        # Each loop or branch counts as a single source, through the cells that hold its results' errors.
        for op, quantities in ({op: [x] for op, x in model.control.relative.items()} | model.control.carried).items():
            share = sum(float(gains[x.cell]) * x.value(cells) for x in quantities)
            yield share, f"{place_of(op, model.graph)}: the errors in this `{op.operator.mnemonic}` add up"
        for tie in model.ties:
            yield gains[tie.source.cell], f"{place_of(tie.op, model.graph)}: a decision is too near a tie"


def place_of(op: Op, graph: Graph) -> str:
    """Returns an op's source location and code for a message, or the graph's name if it has no location."""
    return f"{op.location}: {op.location.code}".removesuffix(": ") if op.location else graph.name


def product_named(op: Op, graph: Graph) -> str:
    """Describes a matrix product for a message, by its source location, its site number and its precision level.

    A product's id is like `3_2`, where 3 numbers its *site*, the place in the source that it comes from.
    """
    assert isinstance(op.operator, MatMul)
    return f"{place_of(op, graph)}: site {op.operator.id.partition('_')[0]} at {op.operator.level}"

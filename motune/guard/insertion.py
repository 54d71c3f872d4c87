"""Writes a guard's checks into a graph, and tells afterwards why one fired."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from motune.guard.instruments import UNIT, Figure
from motune.guard.model import ErrorModel
from motune.guard.ties import within_reach
from motune.ir.analysis.constants import overwrites_behind
from motune.ir.graph import Graph, Op
from motune.ir.ops import GUARD, Check, MatMul, Overwrite, Warn
from motune.ir.plan import Guard
from motune.ir.sizes import current
from motune.ir.types import Array

#: A call that overwrites more of its arguments than this keeps no copy to start again from.
UNDO_BYTES = 16 << 20


def can_start_again(graph: Graph) -> bool:
    return sum(_written_bytes(value) for _, value in graph.writes) <= UNDO_BYTES


def _written_bytes(value: Op) -> int:
    chain, whole = [*overwrites_behind(value)], current(value.type.nbytes)
    parts = sum(current(op.operands[-1].type.nbytes) for op in chain if isinstance(op.operator, Overwrite))
    return whole if (chain[-1].operands[0] if chain else value).operands else min(whole, parts)


def _add_checks(model: ErrorModel, has_writes: bool) -> None:
    """For the branches and the checks of a graph, or of one region, that the plan's errors could turn."""
    instruments = model.instruments
    for condition, flips in model.branches.items():
        is_safe = instruments.read(flips, after=[condition]).apply("equal", 0)
        instruments.effect(is_safe.then(Check(GUARD, "a branch is too near a tie")), after=condition)

    for op, check in () if has_writes else model.checks.items():
        passes = instruments.expression(op.operands[0])
        instruments.effect(passes.then(Check(GUARD, f"{check.message}, at the plan's precision")), after=passes.op)


class Guarded:
    """A graph with a check before each branch and one at its end. Its lowered products must have their cells."""

    def __init__(self, graph: Graph, guard: Guard, is_narrowed: bool) -> None:
        add_checks = functools.partial(_add_checks, has_writes=bool(graph.writes))
        self._model = model = ErrorModel(graph, within_reach, is_narrowed, add_checks)
        instruments = model.instruments
        add_checks(model)

        #: For each output, the square of its predicted error over its limit.
        self._loads = [self._load(number, guard) for number in range(len(graph.outputs))]
        finite = model.finite if all(map(math.isfinite, guard.outputs or ())) else ()
        if worst := instruments.maximum(self._loads, finite):
            is_within = instruments.read(worst, after=[]).apply("less_equal", 1)
            alarm = Check(GUARD, "an output is predicted to miss the budget") if can_start_again(graph) else Warn()
            instruments.effect(is_within.then(alarm), after=None)
        self.graph = instruments.finish()

    def _load(self, number: int, guard: Guard) -> Figure:
        model, limit = self._model, guard.output_limit(number)
        size = UNIT if guard.is_absolute else model.sizes[number]
        return model.instruments.quotient(model.variances[number] * float(limit < math.inf), size * (limit * limit))

    def explain(self, cells: Array) -> str | None:
        """Why a call with this ledger was stopped, from the place that added most to the error. None if it was not."""
        model, loads = self._model, [load.value(cells) for load in self._loads]
        if flipped := [(flips, 1.0) for flips in model.branches.values() if flips.value(cells)]:
            outcome, seeds = "the other branch might be the right one", flipped
        elif not all(load <= 1 for load in loads):
            number = int(np.argmax(loads))
            outcome, seeds = f"output {number} might be wrong", [(self._loads[number], 1.0)]
            if math.isfinite(loads[number]):
                outcome = f"the error of output {number} is predicted at {math.sqrt(loads[number]):.2g} times its limit"
        elif not all(math.isfinite(figure.value(cells)) for figure in model.finite):
            return f"{model.graph.name}: a value is out of the range of float32, in which the plan stores them"
        else:
            return None
        shares = self._shares(cells, model.instruments.gains(cells, seeds))
        _, cause = max(shares, key=lambda pair: math.inf if math.isnan(pair[0]) else pair[0])
        return f"{cause}: {outcome}"

    def _shares(self, cells: Array, gains: Array) -> Iterator[tuple[float, str]]:
        model = self._model
        if storage := model.storage:
            share = gains[storage.rounding.cell] + gains[storage.underflow.cell]
            yield share, f"{place_of(model.graph.outputs[0], model.graph)}: storage in float32 loses too much"
        for op, squares in model.products.items():
            error = float(cells[squares.error.cell])
            yield error and error * float(gains[squares.error.cell]), product_named(op, model.graph)
        for op, figures in ({op: [x] for op, x in model.control.relative.items()} | model.control.carried).items():
            share = sum(float(gains[x.cell]) * x.value(cells) for x in figures if x.cell < len(cells))
            yield share, f"{place_of(op, model.graph)}: the errors in this `{op.operator.mnemonic}` add up"
        for tie in model.ties:
            if tie.source.cell < len(cells):
                yield gains[tie.source.cell], f"{place_of(tie.op, model.graph)}: a decision is too near a tie"


def place_of(op: Op, graph: Graph) -> str:
    return f"{op.location}: {op.location.code}".removesuffix(": ") if op.location else graph.name


def product_named(op: Op, graph: Graph) -> str:
    assert isinstance(op.operator, MatMul)
    return f"{place_of(op, graph)}: site {op.operator.id.partition('_')[0]} at {op.operator.level}"

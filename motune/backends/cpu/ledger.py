"""Lowers the ops that work on the *ledger*, a per-call array of float64 sums (*cells*) that track rounding error.

The guard, motune's run-time accuracy check, adds sums of squares to cells while a program runs. An `Estimate` op then
combines the cells into a predicted error. Each `plan_` function returns *steps*, which are kernel launches.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.schedule import Step, cell_address
from motune.backends.cpu.tasks import Reader, Task, TaskKernel
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.terms import apply_terms
from motune.backends.llvm.values import F64
from motune.backends.tensors import Tensor
from motune.backends.work import SQUARE, Formula
from motune.ir.ops import Elementwise
from motune.ir.types import Array, TensorType


def cell_tensor(number: int) -> Tensor:
    """Returns one cell as a scalar tensor."""
    return Tensor(cell_address(number), F64, (), ())


def plan_clearing(isa: Isa, cells: int) -> list[Step]:
    """Returns the steps that zero the ledger at the start of a call."""
    return plan_copy(isa, Tensor(cell_address(0), F64, (cells,), (F64.itemsize,)), Tensor.constant(np.zeros(())))


def plan_measure(isa: Isa, cell: int, x: Tensor) -> list[Step]:
    """Returns the steps that add the sum of the squares of `x` to a cell."""
    total, target = Tensor.allocate(TensorType(F64, (1,) * len(x.shape))), cell_tensor(cell)
    add = Formula.of(Elementwise("add"), 2)
    steps = plan_loop(isa, SQUARE, total, [x], x.shape, "add")
    return steps + plan_loop(isa, add, target, [target, Tensor(total.address, F64, (), ())], ())


def plan_estimate(isa: Isa, terms: Array, result: Tensor) -> list[Step]:
    """Returns the step for an `Estimate` op: it applies `terms`, and copies the last cell written to `result`."""
    table = Tensor.constant(np.ascontiguousarray(terms))
    return [Step(ApplyTerms(isa), 1, 10 * len(terms), (cell_address(0), table.address, len(terms), result.address))]


@dataclass(frozen=True)
class ApplyTerms(TaskKernel):
    """The kernel for an `Estimate` op, which applies a table of terms to the ledger in one task."""

    def __str__(self) -> str:
        return "estimate"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        ledger, table, count, result = record.words(4)
        apply_terms(e, table.pointer(F64), count, ledger.pointer(F64), result.pointer(F64))

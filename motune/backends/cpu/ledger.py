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
from motune.backends.llvm.values import F64, I64, Value
from motune.backends.tensors import Tensor
from motune.backends.work import SQUARE, Formula
from motune.ir.ops import Elementwise
from motune.ir.ops.ledger import ONE, Term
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
    """Applies a table of terms to the ledger in one task, as `Estimate.apply` does in NumPy.

    A row is `kind, target, x, y, factor`. Its term is the factor times the product of cells x and y, or for `QUOTIENT`
    their quotient. The term is added to the target cell, except that `SET` overwrites the cell and `MAXIMUM` keeps the
    larger value. The terms are data, so this one kernel serves every program.
    """

    def __str__(self) -> str:
        return "estimate"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        ledger, table, count, result = record.words(4)
        cells = ledger.pointer(F64)

        def read(number: Value) -> Value:
            """Returns a cell's value. The number `ONE`, which is −1, stands for the constant 1."""
            return (number == ONE).select(e.constant(1, F64), cells[number.max(0)])

        with e.range(0, count) as index:
            row = table.pointer(F64) + 5 * index
            kind, target, first, second = (row[n].cast(I64) for n in range(4))
            x, y, old = read(first), read(second), (kind == int(Term.SET)).select(0, cells[target])
            # The term is 0 if x is 0, even if y is 0 or not finite.
            term = (x == 0).select(0, row[4] * (kind == int(Term.QUOTIENT)).select(x / y, x * y))
            # `term != term` makes a NaN count as the largest value.
            largest = ((term > old) | (term != term)).select(term, old)
            cells[target] = result.pointer(F64)[0] = (kind == int(Term.MAXIMUM)).select(largest, old + term)

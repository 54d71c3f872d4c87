"""Emits the body of an `estimate` op for the CPU and the GPU.

The op predicts a program's error from the *cells* of the ledger, which are float64 sums of squares, by applying a table
of *terms* to them. The terms are data, so one kernel serves every program.
"""

from __future__ import annotations

from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64, Pointer, Value
from motune.ir.ops.ledger import ONE, Term


def apply_terms(e: Emitter, table: Pointer, count: Value, cells: Pointer, result: Pointer) -> None:
    """Emits a loop that applies `count` rows of `table` to the cells, and copies the last cell written to `result`.

    A row is `kind, target, x, y, factor`. Its term is the factor times the product of cells x and y, or for `QUOTIENT`
    their quotient. The cell number `ONE`, which is −1, stands for the constant 1. The term is added to the target cell,
    except that `SET` overwrites the cell and `MAXIMUM` keeps the larger value.
    """
    with e.range(0, count) as index:
        row = table + 5 * index
        kind, target, *sources = (row[n].cast(I64) for n in range(4))
        x, y = ((number == ONE).select(1, cells[number.max(0)]) for number in sources)
        old = (kind == int(Term.SET)).select(0, cells[target])
        # The term is 0 if x is 0, even if y is 0 or not finite.
        term = (x == 0).select(0, row[4] * (kind == int(Term.QUOTIENT)).select(x / y, x * y))
        # `term != term` makes a NaN count as the largest value.
        largest = ((term > old) | (term != term)).select(term, old)
        cells[target] = result[0] = (kind == int(Term.MAXIMUM)).select(largest, old + term)

"""The operators by which the guard watches a call.

A call has a *ledger*: float64 cells, numbered from 0, that start at zero. Products, `Tally` and `Measure` add sums of
squares to cells as the program runs, and `Estimate` computes the expected errors from them. None of these changes a
value of the program. The interpreter keeps no ledger, so there every estimate is 0.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from motune.ir.limits import MAX_CELLS
from motune.ir.ops.core import Operator, PassThrough, Pointwise, require
from motune.ir.types import BOOL, DTYPES, Array, TensorType, broadcast_shapes

CELL = TensorType(DTYPES["f64"], ())
#: In a term, this stands for the number 1 in the place of a cell.
ONE = -1


class Term(enum.IntEnum):
    """What a row `kind, target, x, y, factor` of an `Estimate` does. Where cell x holds 0, it does nothing."""

    #: `target += factor * x * y`
    PRODUCT = 0
    #: `target += factor * x / y`
    QUOTIENT = 1
    #: `target = max(target, factor * x * y)`, where a NaN is the largest.
    MAXIMUM = 2
    #: `target = factor * x * y`, whatever x holds. A loop clears its cells so, and carries a variance to its next turn.
    SET = 3


class LedgerOperator(Operator):
    """An operator whose value is that of a cell."""

    def evaluate(self, *operands: Array) -> Array:
        return np.zeros(())


@dataclass(frozen=True)
class Cell(LedgerOperator):
    """One cell, for a `Tally` to add to."""

    mnemonic = "cell"
    number: int

    def infer(self) -> TensorType:
        _require_cell(self.number)
        return CELL


@dataclass(frozen=True)
class Tally(PassThrough, Pointwise):
    """Returns its first operand, and adds the squares of its second to its third, a `Cell`.

    It is pointwise so that it joins the loop that computes the two, and then costs no pass over memory.
    """

    mnemonic = "tally"
    #: Whether a back end may take a few rows for all, where that saves time.
    rough: bool = False

    def infer(self, x: TensorType, measured: TensorType, cell: TensorType) -> TensorType:
        require(broadcast_shapes(x.shape, measured.shape) == x.shape, f"{measured} does not expand to {x}")
        require(cell == CELL, f"{cell} is not a cell")
        return x


@dataclass(frozen=True)
class Measure(LedgerOperator):
    """Adds the squares of an array that is already in memory to a cell."""

    mnemonic = "measure"
    has_effect = True
    cell: int

    def infer(self, x: TensorType) -> TensorType:
        _require_cell(self.cell)
        return CELL


@dataclass(frozen=True, eq=False)
class Estimate(LedgerOperator):
    """Applies `terms` to the ledger in order, and returns the last one's target.

    It ignores the values of its operands. They make it wait for the tallies that come before them.
    """

    mnemonic = "estimate"
    has_effect = True
    #: A row for each `Term`.
    terms: Array

    def infer(self, *operands: TensorType) -> TensorType:
        terms = self.terms
        require(terms.dtype == CELL.dtype and terms.shape[1:] == (5,) and len(terms) > 0, "the terms must be f64[n,5]")
        is_inside = (terms[:, :4] >= (0, 0, ONE, ONE)) & (terms[:, :4] < (len(Term), *[MAX_CELLS] * 3))
        require(bool(is_inside.all()), "a term has an unknown kind or cell")
        return CELL

    def apply(self, cells: Array) -> Array:
        """The definition, in place. `cells` may have a second axis, for several ledgers at once."""
        with np.errstate(all="ignore"):
            for *numbers, factor in self.terms.tolist():
                kind, target, first, second = map(int, numbers)
                x, y = (np.float64(1) if number == ONE else cells[number] for number in (first, second))
                term = np.where(x == 0, 0, factor * (x / y if kind == Term.QUOTIENT else x * y))
                old = cells[target] if kind != Term.SET else 0
                cells[target] = np.maximum(old, term) if kind == Term.MAXIMUM else old + term
        return np.asarray(cells[target])


@dataclass(frozen=True)
class Converged(PassThrough):
    """Returns its first operand, a result of a loop that converges, and tells the guard how that loop went.

    The others are scalars. The *gain* is by how much the iteration may have magnified the variance of its turns. The
    *slack* is the mean square by which the result could move and still pass the stopping test. The *gap* is how near
    that test came to a tie, as a share of the largest value that it tested.
    """

    mnemonic = "converged"

    def infer(self, x: TensorType, gain: TensorType, slack: TensorType, gap: TensorType) -> TensorType:
        require(gain == slack == gap == CELL, "the gain, the slack and the gap must be f64[]")
        return x


@dataclass(frozen=True)
class Warn(PassThrough):
    """Tells the caller that the call probably missed its budget, unless its operand is true. The call goes on."""

    mnemonic = "warn"
    has_effect = True

    def infer(self, condition: TensorType) -> TensorType:
        require(condition == TensorType(BOOL, ()), f"the condition is {condition}, and must be bool[]")
        return condition


def _require_cell(number: int) -> None:
    require(0 <= number < MAX_CELLS, f"a cell's number is from 0 to {MAX_CELLS - 1:,}")

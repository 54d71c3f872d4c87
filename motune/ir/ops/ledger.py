"""The operators with which the guard, the run-time error check, estimates the error of a call.

Each call has a *ledger*: an array of float64 accumulators called *cells*, numbered from 0, that start at zero. Matrix
products, `Tally` and `Measure` add sums of squares to cells as the program runs, and `Estimate` computes the expected
errors from them. None of these changes a value of the program. The interpreter keeps no ledger, so there every estimate
is 0.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from motune.ir.limits import MAX_CELLS
from motune.ir.ops.core import Operator, PassThrough, Pointwise, require
from motune.ir.types import BOOL, DTYPES, Array, TensorType, broadcast_shapes

CELL = TensorType(DTYPES["f64"], ())
#: In a row of `Estimate.terms`, this cell number stands for the constant 1.
ONE = -1


class Term(enum.IntEnum):
    """The instructions that an `Estimate` runs on the ledger. Each is a row `kind, target, x, y, factor`.

    `target`, `x` and `y` are cell numbers. If cell x holds 0, the product or quotient is 0 whatever y holds.
    """

    #: `target += factor * x * y`
    PRODUCT = 0
    #: `target += factor * x / y`
    QUOTIENT = 1
    #: `target = max(target, factor * x * y)`, where NaN counts as the largest value.
    MAXIMUM = 2
    #: `target = factor * x * y`. Loops use it to clear their cells, and to carry a variance to the next iteration.
    SET = 3


class LedgerOperator(Operator):
    """An operator whose result stands for a cell of the ledger. In the interpreter it is always 0."""

    def evaluate(self, *operands: Array) -> Array:
        return np.zeros(())


@dataclass(frozen=True)
class Cell(LedgerOperator):
    """Refers to one cell, so that a `Tally` can take it as an operand."""

    mnemonic = "cell"
    number: int

    def infer(self) -> TensorType:
        _require_cell(self.number)
        return CELL


@dataclass(frozen=True)
class Tally(PassThrough, Pointwise):
    """Returns the operand `x`, and adds the sum of squares of the operand `measured` to the operand `cell`.

    It is pointwise so that it fuses into the loop that computes `x` and `measured`, and costs no extra pass over
    memory.
    """

    mnemonic = "tally"
    #: Whether a back end may estimate the sum from a sample of the rows, where that saves time.
    rough: bool = False

    def infer(self, x: TensorType, measured: TensorType, cell: TensorType) -> TensorType:
        require(broadcast_shapes(x.shape, measured.shape) == x.shape, f"{measured} does not expand to {x}")
        require(cell == CELL, f"{cell} is not a cell")
        return x


@dataclass(frozen=True)
class Measure(LedgerOperator):
    """Adds the sum of squares of an array that is already in memory to a cell."""

    mnemonic = "measure"
    has_effect = True
    cell: int

    def infer(self, x: TensorType) -> TensorType:
        _require_cell(self.cell)
        return CELL


@dataclass(frozen=True, eq=False)
class Estimate(LedgerOperator):
    """Runs the instructions in `terms` on the ledger, in order, and returns the last instruction's target cell.

    The values of its operands are ignored. They only order this op after the `Tally` ops whose cells it reads.
    """

    mnemonic = "estimate"
    has_effect = True
    #: One row for each instruction, as `Term` describes.
    terms: Array

    def infer(self, *operands: TensorType) -> TensorType:
        terms = self.terms
        require(terms.dtype == CELL.dtype and terms.shape[1:] == (5,) and len(terms) > 0, "the terms must be f64[n,5]")
        # The first four columns are the kind, the target, x and y. Only x and y may be `ONE`.
        is_inside = (terms[:, :4] >= (0, 0, ONE, ONE)) & (terms[:, :4] < (len(Term), *[MAX_CELLS] * 3))
        require(bool(is_inside.all()), "a term has an unknown kind or cell")
        return CELL


@dataclass(frozen=True)
class Converged(PassThrough):
    """Returns its first operand, a result of an iterative loop, and tells the guard how that loop converged.

    The other operands are scalars. The *gain* is the factor by which the loop may have magnified the error variance of
    its iterations. The *slack* is the mean square by which the result could move and still pass the stopping test. The
    *gap* is how near that test came to a tie, as a fraction of the largest value that it tested.
    """

    mnemonic = "converged"

    def infer(self, x: TensorType, gain: TensorType, slack: TensorType, gap: TensorType) -> TensorType:
        require(gain == slack == gap == CELL, "the gain, the slack and the gap must be f64[]")
        return x


@dataclass(frozen=True)
class Warn(PassThrough):
    """Warns the caller that the error budget was probably missed, unless its operand is true. The call continues."""

    mnemonic = "warn"
    has_effect = True

    def infer(self, condition: TensorType) -> TensorType:
        require(condition == TensorType(BOOL, ()), f"the condition is {condition}, and must be bool[]")
        return condition


def _require_cell(number: int) -> None:
    require(0 <= number < MAX_CELLS, f"a cell's number is from 0 to {MAX_CELLS - 1:,}")

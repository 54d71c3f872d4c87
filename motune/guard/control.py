"""Propagates the guard's error estimates through loops and branches. `ErrorModel` calls it for each control-flow op.

The estimates are variances, computed at run time in *cells*: float64 slots in a per-call array. A `Quantity` is a
handle to such a run-time scalar, and is falsy if it is known to be 0. Each region (a loop body, or an arm of a branch)
gets a separate error model. That model reads the variances of the region's inputs from cells, and stores the variances
of the loop-carried values at the region's end, so errors pass between iterations as if the loop were unrolled.

Such propagation would overestimate for a loop that converges, whose errors mostly cancel in the next iteration. In a
converging loop, the matrix products' squared relative errors are only summed. The `stage-loops` pass has put a
`converged` op on each float result, which says how much to magnify the sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from motune.guard.instruments import UNIT, ZERO, Instruments, Quantity, clearing_op
from motune.guard.sizes import Sizes
from motune.guard.ties import FlipCurve, Tie
from motune.ir.control import CONVERGING, Control, Loop, in_region
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Estimate, MatMul
from motune.ir.ops.ledger import Term
from motune.ir.readings import Squares

#: A callback that returns a region with its error model added. It takes the region, the variances of its `inputs`, and
#: the cells in which to store the variances of the `carried` results.
RegionModel = Callable[..., Graph]


@dataclass
class ControlErrors:
    """Instruments the loops and branches of one graph, and gives the variances of their results."""

    instruments: Instruments
    #: Gives the mean square of any op's entries.
    sizes: Sizes
    #: The error variance of each op visited so far.
    variances: Mapping[Op, Quantity]
    #: The squared relative error that comes from storing a float64 program's values in float32, or else zero.
    rounding: Quantity
    of_region: RegionModel
    #: `carried` has the variance of each result of a loop or branch. A converging loop is in `relative` instead, with
    #: one squared relative error for all of its results.
    carried: dict[Op, list[Quantity]] = field(default_factory=dict)
    relative: dict[Op, Quantity] = field(default_factory=dict)

    def add(self, op: Op, control: Control) -> None:
        """Instruments the regions of one loop or branch, unless no error enters it or arises in it."""
        # The first operand is the condition or the trip count. The first `control.carried` of the others are
        # loop-carried, and the regions only read the rest.
        instruments, given = self.instruments, [self.variances[x] for x in op.operands[1:]]
        if not (any(given) or self.rounding or any(map(_product_cells, control.regions))):
            return
        if isinstance(control, Loop) and control.watch == CONVERGING:
            floats = (x for x in op.operands[1:] if x.type.dtype.kind == "f" and self.variances[x])
            inherited = instruments.sum(instruments.quotient(self.variances[x], self.sizes[x]) for x in floats)
            self.relative[op] = total = instruments.stored_before(op, instruments.sum([inherited, self.rounding]))
            instruments.replace(op, replace(control, body=_with_error_sum(control.body, total.cell)))
            return
        # Each carried value's cell starts with that value's variance. `sources` records, for explaining a failure, that
        # the error of any operand may reach the cell later.
        self.carried[op] = [instruments.stored_before(op, x, sources=given) for x in given[: control.carried]]
        cells = [
            *self.carried[op],
            *(instruments.stored_before(op, x) if x else ZERO for x in given[control.carried :]),
        ]
        instrument = functools.partial(self.of_region, inputs=cells, carried=self.carried[op])
        instruments.replace(op, control.with_regions(in_region(region, instrument) for region in control.regions))

    def of_result(self, result: Op, number: int) -> Quantity:
        """Returns the error variance of `result`, which is result `number` of a loop or branch."""
        (source,) = result.operands
        if source in self.relative and result.type.dtype.kind == "f":
            return self.instruments.product(self.relative[source], self.sizes[result])
        return self.carried[source][number] if source in self.carried else ZERO

    def of_converged(self, op: Op, flip_curve: FlipCurve, ties: list[Tie]) -> Quantity:
        """Returns the error variance of a `converged` op, and appends the loop's stopping test to `ties`.

        The op's operands are the loop's result `x` and three scalars. The variance of `x` is multiplied by `gain`.
        `gap` is how near the stopping test came to a tie. If the error is comparable to the gap, the loop may have
        ended one iteration early or late, which adds the mean square `slack`. `flip_curve` gives the square root of
        that chance. `ties` lists the comparisons whose outcome an error could change.
        """
        instruments, (x, *quantities) = self.instruments, op.operands
        gain, slack, gap = map(instruments.expression, quantities)
        relative = self.relative.get(x.operands[0], ZERO) if x.operands else ZERO
        noise = instruments.read(relative, after=[op]).apply("sqrt") if relative else gap.coerce(0)
        # A gap of 0 or NaN counts as a certain change.
        chance = flip_curve(gap / noise).where(gap > 0, 1).where(~gap.is_nan, 1)
        ties.append(tie := Tie(op, relative or UNIT, instruments.source(), instruments.measure(chance, after=op)))
        moved = instruments.product(tie.source, instruments.measure(chance * slack.apply("sqrt"), after=op))
        return instruments.sum(
            [instruments.product(self.variances[x], instruments.measure(gain.apply("sqrt"), op)), moved]
        )


def _product_cells(region: Graph) -> list[Squares[int]]:
    """Returns the cells in which a region's matrix products, nested ones included, record their measurements."""
    products = (op.operator for op in region.walk() if isinstance(op.operator, MatMul))
    return [*dict.fromkeys(Squares.from_cell(product.cell) for product in products if product.cell >= 0)]


def _with_error_sum(body: Graph, total: int) -> Graph:
    """Returns the loop body, extended to add its products' squared relative errors to the cell `total`."""
    if not (products := _product_cells(body)):
        return body
    # Each row means `total += error / size`. The products' cells are cleared at the start of every iteration.
    terms = [(Term.QUOTIENT, total, each.error, each.size, 1) for each in products]
    last = Builder("").add(Estimate(np.array(terms, float)), *body.results)
    return replace(body, ops=(clearing_op(cell for each in products for cell in each), *body.ops, last))

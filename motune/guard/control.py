"""The errors of loops and branches.

A region has a model of its own. The variances of its inputs come in cells, and it sets those of what it carries before
it ends, so a loop's errors pass from turn to turn as they would if it were unrolled.

That would not do for a loop that converges, whose errors mostly cancel in the next turn. There the relative errors of
the products are summed, and a `converged` op says what the iteration has made of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from motune.guard.instruments import UNIT, ZERO, Figure, Instruments, clearing
from motune.guard.sizes import Sizes
from motune.guard.ties import Kernel, Tie
from motune.ir.control import CONVERGING, Control, Loop, in_region
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Estimate, MatMul
from motune.ir.ops.ledger import Term
from motune.ir.readings import Squares

#: Instruments a region, given the variances of its inputs. It stores those of its last results in the figures' cells.
RegionModel = Callable[..., Graph]


@dataclass
class ControlErrors:
    """Instruments the loops and branches of one graph, and gives the variances of their results."""

    instruments: Instruments
    sizes: Sizes
    #: Of the ops so far.
    variances: Mapping[Op, Figure]
    #: The squared relative error that storage adds to a value.
    rounding: Figure
    of_region: RegionModel
    #: For a loop or a branch, the variance of each result; or for a loop that converges, the relative one of all.
    carried: dict[Op, list[Figure]] = field(default_factory=dict)
    relative: dict[Op, Figure] = field(default_factory=dict)

    def add(self, op: Op, control: Control) -> None:
        instruments, given = self.instruments, [self.variances[x] for x in op.operands[1:]]
        if not (any(given) or self.rounding or product_cells([op])):
            return
        if isinstance(control, Loop) and control.watch == CONVERGING:
            floats = (x for x in op.operands[1:] if x.type.dtype.kind == "f" and self.variances[x])
            inherited = instruments.sum(instruments.quotient(self.variances[x], self.sizes[x]) for x in floats)
            self.relative[op] = total = instruments.stored_before(op, instruments.sum([inherited, self.rounding]))
            instruments.replace(op, replace(control, body=_summing(control.body, product_cells([op]), total.cell)))
            return
        # The error of any operand can reach any result, though a result's cell starts with its own operand's alone.
        self.carried[op] = [instruments.stored_before(op, x, sources=given) for x in given[: control.carried]]
        cells = [
            *self.carried[op],
            *(instruments.stored_before(op, x) if x else ZERO for x in given[control.carried :]),
        ]
        instrument = functools.partial(self.of_region, inputs=cells, carried=self.carried[op])
        instruments.replace(op, control.with_regions(in_region(region, instrument) for region in control.regions))

    def of_result(self, result: Op, number: int) -> Figure:
        (source,) = result.operands
        if source in self.relative and result.type.dtype.kind == "f":
            return self.instruments.product(self.relative[source], self.sizes[result])
        return self.carried[source][number] if source in self.carried else ZERO

    def of_converged(self, op: Op, kernel: Kernel, ties: list[Tie]) -> Figure:
        """Near a tie, the loop may end a turn too soon or too late, and the result then moves by its slack."""
        instruments, (x, *figures) = self.instruments, op.operands
        gain, slack, gap = map(instruments.expression, figures)
        relative = self.relative.get(x.operands[0], ZERO) if x.operands else ZERO
        noise = instruments.read(relative, after=[op]).apply("sqrt") if relative else gap.alike(0)
        chance = kernel(gap / noise).where(gap > 0, 1).where(~gap.is_nan, 1)
        ties.append(tie := Tie(op, relative or UNIT, instruments.source(), instruments.measure(chance, after=op)))
        moved = instruments.product(tie.source, instruments.measure(chance * slack.apply("sqrt"), after=op))
        return instruments.sum(
            [instruments.product(self.variances[x], instruments.measure(gain.apply("sqrt"), op)), moved]
        )


def product_cells(ops: Sequence[Op]) -> list[Squares[int]]:
    products = (x.operator for op in ops for x in op.walk() if isinstance(x.operator, MatMul))
    return [*dict.fromkeys(Squares.from_cell(product.cell) for product in products if product.cell >= 0)]


def _summing(body: Graph, products: Sequence[Squares[int]], total: int) -> Graph:
    """With each turn adding the squared relative errors of its products to a cell."""
    if not products:
        return body
    terms = [(Term.QUOTIENT, total, each.error, each.size, 1) for each in products]
    last = Builder("").add(Estimate(np.array(terms, float)), *body.results)
    return replace(body, ops=(clearing(cell for each in products for cell in each), *body.ops, last))

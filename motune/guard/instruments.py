"""Instruments a graph for the accuracy guard: adds run-time measurements of its values, and arithmetic on them.

Each call has a *ledger*, an array of float64 *cells* that start at 0. A `Tally` op adds a sum of squares to a cell from
inside one of the program's loops, and a `Measure` op does so in a separate loop. An `Estimate` op combines cells by a
list of *terms*, each an instruction such as `target += factor * x * y`, whose `Term` kind says whether it multiplies,
divides, takes a maximum or assigns.

`ErrorModel` builds its formulas from `Quantity` handles to cells. The model may request more than it uses: only what
some *effect* (a check, or a store to a cell) depends on is emitted into the new graph.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from motune.guard.expressions import Expression
from motune.ir.analysis.cells import ledger_size
from motune.ir.analysis.reach import reach
from motune.ir.builder import GraphBuilder
from motune.ir.control import controls
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Cell, Estimate, LedgerOperator, MatMul, Measure, Operator, Tally
from motune.ir.ops.ledger import CELL, ONE, Term
from motune.ir.readings import Squares
from motune.ir.sizes import Size, same, surely
from motune.ir.types import Array, TensorType

#: A rough tally may sample rows only if the array has at least this many.
_MANY_ROWS = 512
#: One term of an `Estimate` without its target cell: the kind, the operand cells x and y, and the factor.
_Row = tuple[Term, int, int, float]


@dataclass(frozen=True)
class Quantity:
    """A scalar that is known only at run time: `ledger[cell] * factor * times / over`.

    `times` and `over` may be symbolic dimensions (`Size`). The cell `ONE` stands for the number 1, which makes the
    quantity a constant. A quantity is falsy if it is zero at compile time.
    """

    cell: int
    factor: float = 1.0
    times: int = 1
    over: int = 1

    def __mul__(self, factor: float) -> Quantity:
        if type(factor) is not Size:
            return Quantity(self.cell, self.factor * factor, self.times, self.over)
        return self._with_ratio(self.times * factor, self.over)

    def __truediv__(self, count: int) -> Quantity:
        return self._with_ratio(self.times, self.over * count) if type(count) is Size else self * (1 / count)

    def _with_ratio(self, times: int, over: int) -> Quantity:
        """Returns the quantity with a new `times / over`, reduced so that dimensions that cancel cost nothing."""
        (top, ours), (bottom, theirs) = _common_factor(times), _common_factor(over)
        if same(ours % theirs, 0) or same(theirs % ours, 0):
            ours, theirs = (ours // theirs, 1) if same(ours % theirs, 0) else (1, theirs // ours)
        return Quantity(self.cell, self.factor * top / bottom, ours, theirs)

    def __bool__(self) -> bool:
        return self.factor != 0

    def value(self, cells: Array) -> float:
        """Evaluates the quantity on a finished call's ledger. It ignores `times / over`: see `without_ratio`."""
        return self.factor * (1.0 if self.cell == ONE else float(cells[self.cell]))


def _common_factor(size: int) -> tuple[int, int]:
    """Splits a symbolic size into an integer factor and the rest: `6n + 4` gives 2 and `3n + 2`."""
    factor = math.gcd(*size.terms.values()) if type(size) is Size else size
    return factor, size // factor


ZERO, UNIT = Quantity(ONE, 0), Quantity(ONE)


@dataclass(frozen=True)
class _Read(LedgerOperator):
    """A placeholder for the `Estimate` that computes a cell.

    `Instruments.finish` replaces it, once it is known which terms an earlier `Estimate` has already applied.
    """

    mnemonic = "read"
    cell: int

    def infer(self, *operands: TensorType) -> TensorType:
        return CELL


class Instruments:
    """Collects the measurements and cell arithmetic for one graph or region. `finish` builds the instrumented graph.

    The added ops are *side ops*: they read the graph's values, but no value of the graph depends on them. Each cell
    that holds a measurement or a formula has a single writer.
    """

    def __init__(self, graph: Graph, outer: Instruments | None = None) -> None:
        """For a region of a loop or branch, `outer` instruments the enclosing graph. The two share one ledger."""
        self.graph, self._side, self._is_region = graph, GraphBuilder(graph.name), outer is not None
        self._cell_numbers: Iterator[int] = outer._cell_numbers if outer else itertools.count(ledger_size(graph))
        #: One cell for the whole call, to which any region may add. Tuning sums in it the chances that an error sends a
        #: branch the other way. A graph with no loop or branch has no such cell.
        self.total: Quantity = outer.total if outer else Quantity(next(self._cell_numbers)) if controls(graph) else ZERO
        #: The side ops to emit just before an op.
        self._ops_before: dict[Op, list[Op]] = defaultdict(list)
        #: The new operator of each op that was passed to `replace`.
        self._operators: dict[Op, Operator] = {}
        #: For each cell from `stored_before`, the quantities that the cell may be set from.
        self._stored: dict[int, list[Quantity]] = {}
        #: For each computed cell, the terms that define it.
        self._terms: dict[int, list[_Row]] = {}
        #: The side ops to emit after each op, or at the end for None. A side op whose squares are to be tallied is
        #: paired with the tally's cell, and any other with None.
        self._ops_after: dict[Op | None, list[tuple[int | None, Op]]] = defaultdict(list)
        self._tallies: dict[int, Tally] = {}
        #: A cache for `_with_size`. The key `(None, ONE, size)` gives the cell that holds the size itself.
        self._sized: dict[tuple[Term | None, int, int], int] = {}
        #: The checks and stores. Whatever none of them depends on is dropped.
        self._effects: list[int | Op] = []
        #: The cells and side ops that each cell is computed from, and the cell that each `_Read` op reads.
        self._dependencies: dict[int | Op, list[int | Op]] = {}

    def expression(self, op: Op) -> Expression:
        """Wraps an op so that arithmetic on it creates side ops."""
        return Expression(self._side, op)

    def tally(self, op: Op, x: Expression, rough: bool = False) -> Quantity:
        """Returns the mean square of `x`, accumulated inside the loop that computes `op`, with no extra pass.

        With `rough`, the back end may sample a few rows of an array that has many.
        """
        cell = next(self._cell_numbers)
        self._tallies[cell] = Tally(rough and surely(math.prod(op.type.shape[:-1]), _MANY_ROWS))
        self._ops_after[op].append((cell, x.op))
        self._dependencies[cell] = [x.op]
        return Quantity(cell) / op.type.size

    def measure(self, x: Expression, after: Op) -> Quantity:
        """Returns the mean square of `x`, accumulated in a separate loop that follows the op `after`."""
        cell = next(self._cell_numbers)
        self._ops_after[after].append((None, measure := self._side.add(Measure(cell), x.op)))
        self._dependencies[cell] = [measure]
        return Quantity(cell) / x.op.type.size

    def read(self, quantity: Quantity, after: Iterable[Op]) -> Expression:
        """Returns the quantity as a scalar graph value, which side ops can compute with.

        The read is ordered after the ops in `after`. So the quantity may depend only on tallies of those ops and of the
        ops that they are computed from. `after` may be empty if the value is first used at the end of the graph.
        """
        quantity = self.without_ratio(quantity)
        cell = self._cell([(Term.PRODUCT, quantity.cell, ONE, quantity.factor)]).cell
        read = self._side.add(_Read(cell), *after)
        self._dependencies[read] = [cell]
        return self.expression(read)

    def effect(self, x: Expression, after: Op | None) -> None:
        """Marks `x` as needed, and schedules it after an op of the graph, or at the end for None."""
        self._ops_after[after].append((None, x.op))
        self._effects.append(x.op)

    def stored_before(self, op: Op, quantity: Quantity, sources: Sequence[Quantity] = ()) -> Quantity:
        """Returns a new cell that is set to `quantity` just before the loop or branch `op`, which may overwrite it.

        `sources` are the other quantities that the cell's later values may come from. Only `gains` uses them.
        """
        quantity, sources = self.without_ratio(quantity), [*map(self.without_ratio, sources)]
        self._stored[cell := next(self._cell_numbers)] = [x for x in dict.fromkeys([quantity, *sources]) if x]
        self._ops_before[op].append(self._store([(cell, quantity)], op.operands))
        return Quantity(cell)

    def store_at_end(self, targets: Sequence[Quantity], quantities: Sequence[Quantity], after: Sequence[Op]) -> None:
        """Sets the cells of `targets` to `quantities` at the end of the region.

        The assignment is parallel, through copies, since a quantity may itself be one of the targets.
        """
        if targets:
            copies = [self._cell([(Term.PRODUCT, x.cell, ONE, x.factor)]) for x in map(self.without_ratio, quantities)]
            pairs = [(target.cell, copy) for target, copy in zip(targets, copies, strict=True)]
            self._ops_after[None].append((None, self._store(pairs, after)))

    def add_to_total(self, quantity: Quantity, after: Op) -> None:
        """Adds a quantity to the call-wide cell `total`, after an op of the graph."""
        self._ops_after[after].append(
            (None, self._store([(self.total.cell, self.without_ratio(quantity))], [after], Term.PRODUCT))
        )

    def _store(self, pairs: Sequence[tuple[int, Quantity]], after: Sequence[Op], kind: Term = Term.SET) -> Op:
        """Returns a side op that sets each cell in `pairs` to its quantity, or adds to it with `Term.PRODUCT`."""
        reads = [self.read(quantity, after).op for _, quantity in pairs if quantity]
        terms = np.array([(kind, cell, quantity.cell, ONE, quantity.factor) for cell, quantity in pairs], float)
        self._effects.append(store := self._side.add(Estimate(terms), *reads))
        return store

    def replace(self, op: Op, operator: Operator) -> None:
        """Has `finish` give `op` another operator, such as a loop with an instrumented body."""
        self._operators[op] = operator

    def source(self) -> Quantity:
        """Returns a new cell that holds 1, to tag one source of error.

        Every error term from that source is multiplied by the cell, so its entry in `gains` is the source's
        contribution.
        """
        return self._cell([(Term.PRODUCT, ONE, ONE, 1)])

    def sum(self, quantities: Iterable[Quantity]) -> Quantity:
        factors: dict[int, float] = defaultdict(float)
        for quantity in map(self.without_ratio, filter(None, quantities)):
            factors[quantity.cell] += quantity.factor
        if len(factors) < 2:
            return next(itertools.starmap(Quantity, factors.items()), ZERO)
        return self._cell([(Term.PRODUCT, cell, ONE, factor) for cell, factor in factors.items()])

    def product(self, variance: Quantity, size: Quantity) -> Quantity:
        variance, size = self.without_ratio(variance), self.without_ratio(size)
        if not variance or size.cell == ONE:
            return variance * size.factor if variance else ZERO
        return self._cell([(Term.PRODUCT, variance.cell, size.cell, variance.factor * size.factor)])

    def quotient(self, variance: Quantity, size: Quantity) -> Quantity:
        variance, size = self.without_ratio(variance), self.without_ratio(size)
        factor = variance.factor / size.factor if size else np.inf
        return self._cell([(Term.QUOTIENT, variance.cell, size.cell, factor)]) if variance else ZERO

    def maximum(self, quantities: Iterable[Quantity], finite: Iterable[Quantity] = ()) -> Quantity:
        """Returns the largest of `quantities`. At run time it is NaN if any quantity in `finite` is not finite."""
        quantities = map(self.without_ratio, quantities)
        rows = [*((x.cell, x.factor) for x in quantities if x), *((x.cell, 0.0) for x in finite if x.cell != ONE)]
        return self._cell([(Term.MAXIMUM, cell, ONE, factor) for cell, factor in rows]) if rows else ZERO

    def without_ratio(self, quantity: Quantity) -> Quantity:
        """Returns an equal quantity whose ratio of symbolic sizes has been multiplied into a cell."""
        if not quantity or (quantity.times, quantity.over) == (1, 1):
            return quantity if quantity else ZERO
        cell = quantity.cell
        for kind, size in ((Term.PRODUCT, quantity.times), (Term.QUOTIENT, quantity.over)):
            if size != 1:
                cell = self._with_size(kind, cell, size)
        return Quantity(cell, quantity.factor)

    def _with_size(self, kind: Term, cell: int, size: int) -> int:
        """Returns a cell that holds `cell` times a symbolic size, or divided by it for `Term.QUOTIENT`."""
        if (kind, cell, size) not in self._sized:
            if (None, ONE, size) not in self._sized:
                # `measure` adds squares, so the size gets into a cell by way of its root.
                root = Expression(self._side, self._side.scalar(size, CELL.dtype)).apply("sqrt")
                self._sized[None, ONE, size] = self.measure(root, after=(self.graph.inputs or self.graph.ops)[0]).cell
            self._sized[kind, cell, size] = self._cell([(kind, cell, self._sized[None, ONE, size], 1)]).cell
        return self._sized[kind, cell, size]

    def needed(self) -> Set[int | Op]:
        """Returns the cells and the ops that the effects depend on."""
        return reach(
            self._effects, lambda x: (*self._dependencies.get(x, ()), *(x.operands if isinstance(x, Op) else ()))
        )

    @functools.cached_property
    def _unused_cell(self) -> int:
        """A number above that of every cell, once the graph is finished."""
        return next(self._cell_numbers)

    def padded(self, cells: Array) -> Array:
        """Returns a call's ledger with a 0 for each later cell. A ledger ends at the last cell that the code uses."""
        return np.pad(cells, (0, max(0, self._unused_cell - len(cells))))

    def gains(self, cells: Array, seeds: Iterable[tuple[Quantity, float]]) -> Array:
        """Returns the derivative of a weighted sum of quantities with respect to each cell, for a finished call.

        `cells` must be `padded`. `seeds` pairs each quantity with its weight. This is reverse-mode differentiation,
        through the first operand cell of each term only. That cell holds the variance, and every term is linear in it.
        """
        # The extra entry absorbs what is added to `ONE`, whose cell number is -1.
        gains = np.zeros(len(cells) + 1)
        with np.errstate(all="ignore"):
            for quantity, weight in seeds:
                gains[quantity.cell] += quantity.factor * weight
            # How a loop changes a variance is not known here, so the loop is taken to pass each variance on unchanged.
            stored = {cell: [(Term.PRODUCT, x.cell, ONE, x.factor) for x in xs] for cell, xs in self._stored.items()}
            for target, rows in sorted((self._terms | stored).items(), reverse=True):
                for kind, x, y, factor in rows if gains[target] else ():
                    other = np.float64(Quantity(y).value(cells))
                    # A maximum passes its derivative only to the terms that attain it.
                    if kind != Term.MAXIMUM or not factor * Quantity(x).value(cells) < cells[target]:
                        gains[x] += gains[target] * factor * (1 / other if kind == Term.QUOTIENT else other)
        return gains[:-1]

    def finish(self) -> Graph:
        """Returns the graph with the needed side ops inserted among the original ops."""
        graph, needed = self.graph, self.needed()
        builder, new = Builder(graph.name, graph.inputs), {op: op for op in graph.inputs}
        positions, unapplied = {op: n for n, op in enumerate(self._side.ops)}, dict(self._terms)

        def emit(side: Op) -> Op:
            """Copies a side op into the new graph, after any side ops that it needs and that are not there yet."""
            missing = {op for op in reach([side], lambda x: () if x in new else x.operands) if op not in new}
            for op in sorted(missing, key=positions.__getitem__):
                operator = _estimate(op.operator.cell, unapplied) if isinstance(op.operator, _Read) else op.operator
                new[op] = builder.add(operator, *(new[operand] for operand in op.operands))
            return new[side]

        for op in (*graph.inputs, *graph.ops, None):
            if op and op not in new:
                builder.location = op.location
                for leader in self._ops_before.get(op, ()):
                    emit(leader)
                operands = tuple(new[operand] for operand in op.operands)
                new[op] = (
                    builder.add(self._operators[op], *operands) if op in self._operators else builder.keep(op, operands)
                )
            for cell, side in self._ops_after.get(op, ()):
                if op and cell is not None and cell in needed:
                    # The `Tally` passes the op's value through, and later ops read the value from the `Tally`.
                    measured = emit(side)
                    new[op] = builder.add(self._tallies[cell], new[op], measured, builder.add(Cell(cell)))
                elif cell is None and side in needed:
                    emit(side)
        if self._is_region and (own := self._own_cells(needed)):
            builder.ops.insert(0, clearing_op(own))
        return builder.finish([new[op] for op in graph.results], [(x, new[value]) for x, value in graph.writes])

    def _own_cells(self, needed: Set[int | Op]) -> list[int]:
        """Returns the cells that this region accumulates into, and so must clear each time it runs."""
        products = (
            op.operator.cell for op in self.graph.ops if isinstance(op.operator, MatMul) and op.operator.cell >= 0
        )
        own = (cell for cell in self._dependencies if isinstance(cell, int) and cell in needed)
        return [*own, *(cell for first in products for cell in Squares.from_cell(first))]

    def _cell(self, rows: Sequence[_Row]) -> Quantity:
        """Allocates a cell that is defined by these terms."""
        self._terms[cell := next(self._cell_numbers)] = list(rows)
        self._dependencies[cell] = [other for _, x, y, _ in rows for other in (x, y)]
        return Quantity(cell)


def clearing_op(cells: Iterable[int]) -> Op:
    """Returns an op that sets these cells to 0."""
    return Builder("").add(Estimate(np.array([(Term.SET, cell, ONE, ONE, 0) for cell in cells], float)))


def _estimate(cell: int, unapplied: dict[int, list[_Row]]) -> Estimate:
    """Returns the `Estimate` that computes a cell, and removes the terms that it applies from `unapplied`.

    A cell's number is higher than its inputs' numbers, so numeric order is a valid order of evaluation.
    """
    targets = reach([cell], lambda target: (other for _, x, y, _ in unapplied.get(target, ()) for other in (x, y)))
    rows = [(kind, target, *rest) for target in sorted(targets) for kind, *rest in unapplied.pop(target, ())]
    return Estimate(np.array(rows, float))

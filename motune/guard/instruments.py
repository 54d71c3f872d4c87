"""Adds measurements to a graph, and arithmetic on them.

A caller may ask for more than it will use. Only what some effect depends on reaches the new graph.
"""

from __future__ import annotations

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

_MANY_ROWS = 512
#: A `Term` without its target: the kind, x, y and the factor.
_Row = tuple[Term, int, int, float]


@dataclass(frozen=True)
class Figure:
    """A number that a call works out: a cell of its ledger, times a factor and a ratio of named sizes."""

    cell: int
    factor: float = 1.0
    times: int = 1
    over: int = 1

    def __mul__(self, factor: float) -> Figure:
        if type(factor) is not Size:
            return Figure(self.cell, self.factor * factor, self.times, self.over)
        return self._with_ratio(self.times * factor, self.over)

    def __truediv__(self, count: int) -> Figure:
        return self._with_ratio(self.times, self.over * count) if type(count) is Size else self * (1 / count)

    def _with_ratio(self, times: int, over: int) -> Figure:
        """Sizes that cancel cost the call nothing."""
        (top, ours), (bottom, theirs) = _content(times), _content(over)
        if same(ours % theirs, 0) or same(theirs % ours, 0):
            ours, theirs = (ours // theirs, 1) if same(ours % theirs, 0) else (1, theirs // ours)
        return Figure(self.cell, self.factor * top / bottom, ours, theirs)

    def __bool__(self) -> bool:
        return self.factor != 0

    def value(self, cells: Array) -> float:
        return self.factor * (1.0 if self.cell == ONE else float(cells[self.cell]))


def _content(size: int) -> tuple[int, int]:
    """The greatest integer that divides each of its terms, and the quotient."""
    factor = math.gcd(*size.terms.values()) if type(size) is Size else size
    return factor, size // factor


ZERO, UNIT = Figure(ONE, 0), Figure(ONE)


@dataclass(frozen=True)
class _Read(LedgerOperator):
    """Stands for an `Estimate`, until it is known which terms an earlier one has applied."""

    mnemonic = "read"
    cell: int

    def infer(self, *operands: TensorType) -> TensorType:
        return CELL


class Instruments:
    """*Side* ops compute from the graph's values, and the graph uses none of them. Each cell has one writer."""

    def __init__(self, graph: Graph, outer: Instruments | None = None) -> None:
        """A region takes its cells from those of the graph around it."""
        self.graph, self._side, self._is_region = graph, GraphBuilder(graph.name), outer is not None
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count(ledger_size(graph))
        #: One cell for the whole call, to which any region may add.
        self.total: Figure = outer.total if outer else Figure(next(self._numbers)) if controls(graph) else ZERO
        #: The side ops that come just before an op, the operators that replace some, and what stored cells come from.
        self._leaders: dict[Op, list[Op]] = defaultdict(list)
        self._operators: dict[Op, Operator] = {}
        self._stored: dict[int, list[Figure]] = {}
        self._terms: dict[int, list[_Row]] = {}
        #: By an op of the graph, the side ops that are to follow it, each with its cell if it is tallied.
        self._followers: dict[Op | None, list[tuple[int | None, Op]]] = defaultdict(list)
        self._tallies: dict[int, Tally] = {}
        #: The cells that hold another times or over a size, and under None those that hold a size.
        self._sized: dict[tuple[Term | None, int, int], int] = {}
        self._effects: list[int | Op] = []
        #: What each cell is computed from, and the cell of each op that reads one.
        self._inputs: dict[int | Op, list[int | Op]] = {}

    def expression(self, op: Op) -> Expression:
        return Expression(self._side, op)

    def tally(self, op: Op, x: Expression, rough: bool = False) -> Figure:
        """The mean square of `x`, taken in the loop of a pointwise op. If `rough`, a few of many rows will do."""
        cell = next(self._numbers)
        self._tallies[cell] = Tally(rough and surely(math.prod(op.type.shape[:-1]), _MANY_ROWS))
        self._followers[op].append((cell, x.op))
        self._inputs[cell] = [x.op]
        return Figure(cell) / op.type.size

    def measure(self, x: Expression, after: Op) -> Figure:
        """The mean square of `x`, taken in a loop of its own."""
        cell = next(self._numbers)
        self._followers[after].append((None, measure := self._side.add(Measure(cell), x.op)))
        self._inputs[cell] = [measure]
        return Figure(cell) / x.op.type.size

    def read(self, figure: Figure, after: Iterable[Op]) -> Expression:
        """The figure as a scalar. It must need no tally but those of these ops, and of the ops that they come from."""
        figure = self.plain(figure)
        cell = self._cell([(Term.PRODUCT, figure.cell, ONE, figure.factor)]).cell
        read = self._side.add(_Read(cell), *after)
        self._inputs[read] = [cell]
        return self.expression(read)

    def effect(self, x: Expression, after: Op | None) -> None:
        """Compute `x` after an op of the graph, or at the end."""
        self._followers[after].append((None, x.op))
        self._effects.append(x.op)

    def stored_before(self, op: Op, figure: Figure, sources: Sequence[Figure] = ()) -> Figure:
        """A new cell, which holds the figure when a loop or a branch starts, and which that may then set.

        `sources` are the other figures that it may be set from.
        """
        figure, sources = self.plain(figure), [*map(self.plain, sources)]
        self._stored[cell := next(self._numbers)] = [x for x in dict.fromkeys([figure, *sources]) if x]
        self._leaders[op].append(self._store([(cell, figure)], op.operands))
        return Figure(cell)

    def store_at_end(self, targets: Sequence[Figure], figures: Sequence[Figure], after: Sequence[Op]) -> None:
        """Sets cells, all at once, since a figure may be one of them."""
        if targets:
            copies = [self._cell([(Term.PRODUCT, x.cell, ONE, x.factor)]) for x in map(self.plain, figures)]
            pairs = [(target.cell, copy) for target, copy in zip(targets, copies, strict=True)]
            self._followers[None].append((None, self._store(pairs, after)))

    def add_to_total(self, figure: Figure, after: Op) -> None:
        self._followers[after].append(
            (None, self._store([(self.total.cell, self.plain(figure))], [after], Term.PRODUCT))
        )

    def _store(self, pairs: Sequence[tuple[int, Figure]], after: Sequence[Op], kind: Term = Term.SET) -> Op:
        reads = [self.read(figure, after).op for _, figure in pairs if figure]
        terms = np.array([(kind, cell, figure.cell, ONE, figure.factor) for cell, figure in pairs], float)
        self._effects.append(store := self._side.add(Estimate(terms), *reads))
        return store

    def replace(self, op: Op, operator: Operator) -> None:
        self._operators[op] = operator

    def source(self) -> Figure:
        """A cell of its own that holds 1, so that what comes of it can be told apart."""
        return self._cell([(Term.PRODUCT, ONE, ONE, 1)])

    def sum(self, figures: Iterable[Figure]) -> Figure:
        factors: dict[int, float] = defaultdict(float)
        for figure in map(self.plain, filter(None, figures)):
            factors[figure.cell] += figure.factor
        if len(factors) < 2:
            return next(itertools.starmap(Figure, factors.items()), ZERO)
        return self._cell([(Term.PRODUCT, cell, ONE, factor) for cell, factor in factors.items()])

    def product(self, variance: Figure, size: Figure) -> Figure:
        variance, size = self.plain(variance), self.plain(size)
        if not variance or size.cell == ONE:
            return variance * size.factor if variance else ZERO
        return self._cell([(Term.PRODUCT, variance.cell, size.cell, variance.factor * size.factor)])

    def quotient(self, variance: Figure, size: Figure) -> Figure:
        variance, size = self.plain(variance), self.plain(size)
        factor = variance.factor / size.factor if size else np.inf
        return self._cell([(Term.QUOTIENT, variance.cell, size.cell, factor)]) if variance else ZERO

    def maximum(self, figures: Iterable[Figure], finite: Iterable[Figure] = ()) -> Figure:
        """It is NaN unless each of `finite` is so."""
        figures = map(self.plain, figures)
        rows = [*((x.cell, x.factor) for x in figures if x), *((x.cell, 0.0) for x in finite if x.cell != ONE)]
        return self._cell([(Term.MAXIMUM, cell, ONE, factor) for cell, factor in rows]) if rows else ZERO

    def plain(self, figure: Figure) -> Figure:
        """The same number, with its ratio of sizes worked into a cell."""
        if not figure or (figure.times, figure.over) == (1, 1):
            return figure if figure else ZERO
        cell = figure.cell
        for kind, size in ((Term.PRODUCT, figure.times), (Term.QUOTIENT, figure.over)):
            if size != 1:
                cell = self._with_size(kind, cell, size)
        return Figure(cell, figure.factor)

    def _with_size(self, kind: Term, cell: int, size: int) -> int:
        if (kind, cell, size) not in self._sized:
            if (None, ONE, size) not in self._sized:
                # A measure adds squares.
                root = Expression(self._side, self._side.scalar(size, CELL.dtype)).apply("sqrt")
                self._sized[None, ONE, size] = self.measure(root, after=(self.graph.inputs or self.graph.ops)[0]).cell
            self._sized[kind, cell, size] = self._cell([(kind, cell, self._sized[None, ONE, size], 1)]).cell
        return self._sized[kind, cell, size]

    def needed(self) -> Set[int | Op]:
        """The cells and the ops that the effects depend on."""
        return reach(self._effects, lambda x: (*self._inputs.get(x, ()), *(x.operands if isinstance(x, Op) else ())))

    def gains(self, cells: Array, seeds: Iterable[tuple[Figure, float]]) -> Array:
        """The derivative, by each cell, of a weighted sum of figures. Every term is linear in its first cell."""
        gains = np.zeros(len(cells) + 1)
        with np.errstate(all="ignore"):
            for figure, weight in seeds:
                gains[figure.cell] += figure.factor * weight
            # What a loop makes of a variance is not known here, so it is taken to pass each on unchanged.
            stored = {cell: [(Term.PRODUCT, x.cell, ONE, x.factor) for x in xs] for cell, xs in self._stored.items()}
            for target, rows in sorted((self._terms | stored).items(), reverse=True):
                for kind, x, y, factor in rows if target < len(cells) and gains[target] else ():
                    other = np.float64(Figure(y).value(cells))
                    if kind != Term.MAXIMUM or not factor * Figure(x).value(cells) < cells[target]:
                        gains[x] += gains[target] * factor * (1 / other if kind == Term.QUOTIENT else other)
        return gains[:-1]

    def finish(self) -> Graph:
        graph, needed = self.graph, self.needed()
        builder, new = Builder(graph.name, graph.inputs), {op: op for op in graph.inputs}
        positions, unapplied = {op: n for n, op in enumerate(self._side.ops)}, dict(self._terms)

        def emit(side: Op) -> Op:
            missing = {op for op in reach([side], lambda x: () if x in new else x.operands) if op not in new}
            for op in sorted(missing, key=positions.__getitem__):
                operator = _estimate(op.operator.cell, unapplied) if isinstance(op.operator, _Read) else op.operator
                new[op] = builder.add(operator, *(new[operand] for operand in op.operands))
            return new[side]

        for op in (*graph.inputs, *graph.ops, None):
            if op and op not in new:
                builder.location = op.location
                for leader in self._leaders.get(op, ()):
                    emit(leader)
                operands = tuple(new[operand] for operand in op.operands)
                new[op] = (
                    builder.add(self._operators[op], *operands) if op in self._operators else builder.keep(op, operands)
                )
            for cell, side in self._followers.get(op, ()):
                if op and cell is not None and cell in needed:
                    measured = emit(side)
                    new[op] = builder.add(self._tallies[cell], new[op], measured, builder.add(Cell(cell)))
                elif cell is None and side in needed:
                    emit(side)
        if self._is_region and (own := self._own_cells(needed)):
            builder.ops.insert(0, clearing(own))
        return builder.finish([new[op] for op in graph.results], [(x, new[value]) for x, value in graph.writes])

    def _own_cells(self, needed: Set[int | Op]) -> list[int]:
        """Those that a region adds to, and so must clear each time that it runs."""
        products = (
            op.operator.cell for op in self.graph.ops if isinstance(op.operator, MatMul) and op.operator.cell >= 0
        )
        own = (cell for cell in self._inputs if isinstance(cell, int) and cell in needed)
        return [*own, *(cell for first in products for cell in Squares.from_cell(first))]

    def _cell(self, rows: Sequence[_Row]) -> Figure:
        self._terms[cell := next(self._numbers)] = list(rows)
        self._inputs[cell] = [other for _, x, y, _ in rows for other in (x, y)]
        return Figure(cell)


def clearing(cells: Iterable[int]) -> Op:
    """An op that sets these cells to 0."""
    return Builder("").add(Estimate(np.array([(Term.SET, cell, ONE, ONE, 0) for cell in cells], float)))


def _estimate(cell: int, unapplied: dict[int, list[_Row]]) -> Estimate:
    """Takes the terms that a cell needs out of `unapplied`. A cell's number is above those of its inputs."""
    targets = reach([cell], lambda target: (other for _, x, y, _ in unapplied.get(target, ()) for other in (x, y)))
    rows = [(kind, target, *rest) for target in sorted(targets) for kind, *rest in unapplied.pop(target, ())]
    return Estimate(np.array(rows, float))

"""The error model: for each value of a graph, the variance of the errors in its entries, as a call can work it out.

The errors of lowered products are measured as they run. Each later op passes them on by a rule of its own, which takes
errors to be independent and evenly spread. For an integer or a bool, the variance is the share of entries that changed.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from motune.guard.control import ControlErrors
from motune.guard.expressions import Expression
from motune.guard.instruments import UNIT, ZERO, Figure, Instruments
from motune.guard.pointwise import F32, ROUNDING, PointwiseErrors, Storage
from motune.guard.sizes import Sizes, squares_of, whole_of
from motune.guard.solvers import SolverErrors
from motune.guard.ties import Kernel, Tie, amplitude, is_decision, sorted_gaps
from motune.ir.analysis.solves import solves_of
from motune.ir.control import Control, controls
from motune.ir.graph import Graph, Op
from motune.ir.ops import (
    BRANCH,
    GUARD,
    Append,
    Bundled,
    Cast,
    Check,
    Complex,
    Converged,
    Extract,
    HostCall,
    MatMul,
    Pointwise,
    Put,
    Reduce,
    Result,
    Scan,
    SwapRows,
    Take,
    Update,
    View,
)
from motune.ir.readings import Squares
from motune.ir.sizes import is_symbolic

#: What a product with a vector loses in float32, where nothing measures it: a few roundings of each sum.
_SUMMING = 8 * ROUNDING


class ErrorModel:
    """For a graph whose lowered products have cells. `is_narrowed` says that its float32 values stand for float64."""

    def __init__(
        self,
        graph: Graph,
        kernel: Kernel,
        is_narrowed: bool,
        add_checks: Callable[[ErrorModel], None] = lambda _: None,
        outer: Instruments | None = None,
        inputs: Sequence[Figure] = (),
    ) -> None:
        """A region has an `outer` graph, and variances for its `inputs`. `add_checks` gets the model of each."""
        self.graph, self.instruments, self._kernel = graph, Instruments(graph, outer), kernel
        self._sizes, self._add_checks = Sizes(self.instruments), add_checks
        self._is_region = outer is not None
        self._variances = dict.fromkeys(graph.inputs, ZERO) | dict(zip(graph.inputs, inputs, strict=False))
        self.storage = Storage(self.instruments.source(), self.instruments.source()) if is_narrowed else None
        #: For each value, a bit for each lowered product, decision and narrowing cast that it depends on.
        self._sources = sources = {op: bool(self._variances[op]) << n for n, op in enumerate(graph.inputs)}
        #: The bit of each of those ops; and for each matrix, the bits of the products that it has been an operand of.
        self._bits, self._met = dict[Op, int](), defaultdict[Op, int](int)
        self._pointwise = PointwiseErrors(self.instruments, self._sizes, self._variances, sources, kernel, self.storage)
        rounding = self.storage.rounding * ROUNDING if self.storage else ZERO
        self._solvers = SolverErrors(self.instruments, self._sizes, self._variances.__getitem__, rounding)
        self._solves = solves_of(graph)
        self.control = ControlErrors(self.instruments, self._sizes, self._variances, rounding, self._of_region)
        #: The lowered products in its regions that have a model.
        self.inner_products: dict[Op, Squares[Figure]] = {}
        #: For the indices that a sort gives, and views of them: the tie, and the root of each one's chance to change.
        self._ranks: dict[Op, tuple[Figure, Expression]] = {}

        steps = {op for solve in self._solves.values() for op in solve.steps}
        for op in graph.ops:
            sources[op] = functools.reduce(operator.or_, map(sources.__getitem__, op.operands), 0)
            can_flip = (is_narrowed or sources[op]) and (is_decision(op) or isinstance(op.operator, HostCall))
            if isinstance(op.operator, Control):
                self.control.add(op, op.operator)
            if squares_of(op) or can_flip or op.regions or (is_narrowed and isinstance(op.operator, Cast)):
                sources[op] |= self._bits.setdefault(op, 1 << len(graph.inputs) + len(self._bits))
            variance = self._variance(op) if op.type.size and op not in steps else ZERO
            self._variances[op] = self.instruments.plain(variance)

        self.variances = [self._variances[op] for op in graph.outputs]
        size_of = self._sizes.__getitem__ if is_narrowed else self._sizes.of_finite
        #: The mean square of each output, or 1 where it is no float.
        self.sizes = [
            self.instruments.plain(size_of(op)) if op.type.dtype.kind in "fc" else UNIT for op in graph.outputs
        ]
        checks = {op: op.operator for op in graph.ops if isinstance(op.operator, Check)}
        conditions = [op.operands[0] for op, check in checks.items() if check.kind == BRANCH]
        conditions += (op.operands[0] for op, _ in controls(graph))
        #: The other checks that the plan's errors could make fail, as of a matrix that must be positive definite.
        self.checks = {
            op: x for op, x in checks.items() if x.kind not in (BRANCH, GUARD) and (is_narrowed or sources[op])
        }
        #: For the condition of each branch, the chance that it comes out otherwise than at full precision.
        self.branches = {op: self._variances[op] for op in conditions if self._variances[op]}
        self.products = {op: squares for op in graph.ops if (squares := squares_of(op))}
        self.ties = self._pointwise.ties
        #: What must be finite for the model to hold.
        self.finite = [*self.sizes, *self._pointwise.divisors] if is_narrowed else []

    def _of_region(self, region: Graph, inputs: Sequence[Figure], carried: Sequence[Figure]) -> Graph:
        model = ErrorModel(region, self._kernel, bool(self.storage), self._add_checks, self.instruments, inputs)
        flags = len(region.results) - len(carried)
        model.branches |= {op: x for op, x in zip(region.results[:flags], model.variances, strict=False) if x}
        self._add_checks(model)
        model.instruments.store_at_end(carried, model.variances[flags:], after=region.results)
        self.inner_products |= model.products | model.inner_products
        return model.instruments.finish()

    def _variance(self, op: Op) -> Figure:
        instruments, variances = self.instruments, [self._variances[operand] for operand in op.operands]
        if op in self._solves:
            return self._solvers.variance(op, self._solves[op])
        match op.operator:
            case Pointwise():
                return self._pointwise.variance(op)
            case MatMul() if op.type.dtype.kind == "f":
                return self._of_product(op, *variances)
            case Result(number):
                return self.control.of_result(op, number)
            case Converged():
                return self.control.of_converged(op, self._kernel, self._pointwise.ties)
            case Extract():
                return self._of_result(op, *op.operands)
            case View() if op.operands[0] in self._ranks:
                source, chances = self._ranks[op.operands[0]]
                return self._of_ranks(op, source, chances.then(op.operator))
            case _ if not any(variances):
                return ZERO
            case Bundled() | Check():
                return ZERO
            case Complex():
                return instruments.sum(variances)
            case View() | SwapRows():
                return variances[0]
            case Reduce(function) | Scan(function):
                return self._of_fold(op, function, *variances)
            case Take():
                return instruments.sum([variances[0], self._misplaced(variances[1], op)])
            case Update() | Put() | Append():
                whole, part = op.type.size, op.operands[-1].type.size
                part = part if is_symbolic(whole, part) else min(part, whole)
                moved = self._misplaced(variances[1], op.operands[-1]) if isinstance(op.operator, Put) else ZERO
                kept = variances[0] if is_symbolic(whole, part) else variances[0] * (1 - part / whole)
                return instruments.sum([kept, variances[-1] * part / whole, moved * part / whole])
        return self._kept_relative(op, op.operands)

    def _of_product(self, op: Op, left: Figure, right: Figure) -> Figure:
        instruments, own = self.instruments, squares.error if (squares := squares_of(op)) else ZERO
        depth, (a, b) = op.operands[0].type.shape[-1], self._sizes.of_operands(op)
        if self.storage and not squares and op.type.dtype == F32:
            own = instruments.product(instruments.product(self.storage.rounding * _SUMMING * depth, a), b)
        x, y = op.operands
        passed = self._through(op, x, y, left, (a, b * depth)), self._through(op, y, x, right, (b, a * depth))
        for matrix in op.operands:
            self._met[whole_of(matrix)] |= self._bits.get(op, 0)
        return instruments.sum([own, *passed])

    def _through(self, product: Op, x: Op, matrix: Op, variance: Figure, sizes: tuple[Figure, Figure]) -> Figure:
        """What a product makes of one operand's error. `sizes` are that operand's, and a line's of the other."""
        instruments, (size, line) = self.instruments, sizes
        independent = instruments.product(variance, line)
        is_carried = self._is_region and variance and not self._variances[matrix]
        if not (is_carried or self._sources[x] & self._met[whole_of(matrix)]):
            return independent
        # An error that comes from this very matrix, as in an iteration, lies where the matrix magnifies the most.
        relative = instruments.quotient(variance, size)
        return instruments.maximum([independent, instruments.product(relative, self._sizes[product])])

    def _of_fold(self, op: Op, function: str, variance: Figure) -> Figure:
        (x,) = op.operands
        is_scan = isinstance(op.operator, Scan)
        count, over = (x.type.shape[vars(op.operator)["axis"]] + 1, 2) if is_scan else (x.type.size // op.type.size, 1)
        if op.type.dtype.kind != "f" or function == "add":
            return variance * count / over
        return self._kept_relative(op, op.operands) * count / over if function == "multiply" else variance

    def _of_result(self, op: Op, bundle: Op) -> Figure:
        instruments, call = self.instruments, bundle.operator
        if op.type.dtype.kind in "fc":
            return self._kept_relative(op, bundle.operands)
        if not isinstance(call, HostCall):
            # Other pivots give another factorisation that is as good.
            return ZERO
        variances = {x: self._variances[x] for x in bundle.operands if self._variances[x]}
        variance = instruments.sum(variances.values())
        if not any(x.type.dtype.kind in "fc" for x in variances):
            return variance * op.type.size
        source, (x, *others) = instruments.source(), bundle.operands
        if others or (gaps := sorted_gaps(call, instruments.expression(x))) is None:
            # Nothing says how near an edge this function's operands are, so they are taken to be on one.
            self._pointwise.ties.append(Tie(op, variance, source, UNIT * 0.5))
            return source * 0.5
        chances = amplitude(gaps, instruments.read(variance, after=[x]), self._kernel)
        self._pointwise.ties.append(Tie(op, variance, source, instruments.measure(chances, after=op) * op.type.size))
        return self._of_ranks(op, source, chances)

    def _of_ranks(self, op: Op, source: Figure, chances: Expression) -> Figure:
        """A program mostly keeps the first few ranks alone, and near-ties among the others do it no harm."""
        self._ranks[op] = source, chances
        return self.instruments.product(source, self.instruments.measure(chances, after=op))

    def _misplaced(self, share: Figure, items: Op) -> Figure:
        """The variance where this share of the items are swapped for others like them."""
        return self.instruments.product(share, self._size(items) * 2) if share else ZERO

    def _kept_relative(self, op: Op, operands: tuple[Op, ...]) -> Figure:
        """The rule for an op that has none of its own."""
        instruments = self.instruments
        relative = (instruments.quotient(self._variances[x], self._size(x)) for x in operands if self._variances[x])
        return instruments.product(total, self._size(op)) if (total := instruments.sum(relative)) else ZERO

    def _size(self, op: Op) -> Figure:
        return self._sizes[op] if op.type.dtype.kind in "fc" else UNIT

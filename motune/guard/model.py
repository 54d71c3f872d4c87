"""The guard's error model: forward propagation of rounding-error variances through a graph, evaluated at run time.

A *lowered* matrix product, which runs below the program's precision, measures its error as it runs, in run-time
accumulators called *cells*. Each later op passes errors on by a rule for its operator. The rules take the errors to be
independent and evenly spread over the entries. For an integer or a bool, the "variance" is the share of entries that
changed. A value's *size* is the mean square of its entries, whereas `op.type.size` is their number. Variances and sizes
are `Quantity` objects: scalars that the instrumented program computes in each call. A quantity that is known to be 0 is
falsy.

A *decision* is an op that is discontinuous in a float, such as a comparison, a rounding or a sort. It *flips* if an
error changes its outcome, and a `Tie` records the risk of that.

`Guarded` (insertion.py) checks the predictions against limits, and `Observed` (observation.py) reports them to tuning.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from motune.guard.control import ControlErrors
from motune.guard.expressions import Expression
from motune.guard.instruments import UNIT, ZERO, Instruments, Quantity
from motune.guard.pointwise import F32, ROUNDING, PointwiseErrors, Storage
from motune.guard.sizes import Sizes, base_of, squares_of
from motune.guard.solvers import SolverErrors
from motune.guard.ties import FlipCurve, Tie, flip_amplitude, is_decision, sorted_gaps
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

#: The squared relative error assumed for a float32 product that does not measure its error, such as a matrix-vector
#: product. It stands for a few roundings of each sum.
_SUMMING = 8 * ROUNDING


class ErrorModel:
    """Derives the error variance of every value of one graph or region, in one walk when it is constructed.

    The results are attributes: `variances` and `sizes` for the outputs, and the `branches`, `checks` and `ties` whose
    outcomes an error could change. The measurements that they need are collected in `instruments`.
    """

    def __init__(
        self,
        graph: Graph,
        flip_curve: FlipCurve,
        is_narrowed: bool,
        add_checks: Callable[[ErrorModel], None],
        outer: Instruments | None = None,
        inputs: Sequence[Quantity] = (),
    ) -> None:
        """Builds the model. `apply-levels` must already have given each lowered product its measurement cells.

        `flip_curve` maps a decision's distance from its boundary to the square root of its chance of flipping.
        `is_narrowed` says that the graph is a float64 program that stores its values in float32. `add_checks` is called
        with the model of each nested region (a loop body, or an arm of a branch). For such a region, `outer` is the
        enclosing graph's `Instruments`, and `inputs` has the variances of the region's inputs.
        """
        self.graph, self.instruments, self._flip_curve = graph, Instruments(graph, outer), flip_curve
        self._sizes, self._add_checks = Sizes(self.instruments), add_checks
        self._is_region = outer is not None
        self._variances = dict.fromkeys(graph.inputs, ZERO) | dict(zip(graph.inputs, inputs, strict=False))
        #: Two cells that hold 1, and tag the errors from float32's rounding and from its underflow.
        self.storage = Storage(self.instruments.source(), self.instruments.source()) if is_narrowed else None
        #: For each value, a bit mask of the error sources that it depends on: inexact region inputs, lowered products,
        #: decisions, loops and branches, and narrowing casts. Values whose masks overlap may have correlated errors.
        self._sources = sources = {op: bool(self._variances[op]) << n for n, op in enumerate(graph.inputs)}
        #: The bit of each source op; and for each matrix, the bits of the products that have used it as an operand.
        self._bits, self._used_by = dict[Op, int](), defaultdict[Op, int](int)
        self._pointwise = PointwiseErrors(
            self.instruments, self._sizes, self._variances, sources, flip_curve, self.storage
        )
        rounding = self.storage.rounding * ROUNDING if self.storage else ZERO
        self._solvers = SolverErrors(self.instruments, self._sizes, self._variances.__getitem__, rounding)
        self._solves = solves_of(graph)
        self.control = ControlErrors(self.instruments, self._sizes, self._variances, rounding, self._of_region)
        #: The measurements of the lowered products inside the modelled loops and branches.
        self.inner_products: dict[Op, Squares[Quantity]] = {}
        #: For the indices that a sort returns, and views of them: the cell that tags the sort's errors (`Tie.source`),
        #: and the square root of each index's chance of changing.
        self._ranks: dict[Op, tuple[Quantity, Expression]] = {}

        # A factorisation or triangular solve is modelled as a whole, so the ops inside it get no variance.
        solver_ops = {op for solve in self._solves.values() for op in solve.steps}
        for op in graph.ops:
            sources[op] = functools.reduce(operator.or_, map(sources.__getitem__, op.operands), 0)
            can_flip = (is_narrowed or sources[op]) and (is_decision(op) or isinstance(op.operator, HostCall))
            if isinstance(op.operator, Control):
                self.control.add(op, op.operator)
            # An op that is a new source of error gets the next free bit. `squares_of` is None except for a product that
            # measures its error.
            if squares_of(op) or can_flip or op.regions or (is_narrowed and isinstance(op.operator, Cast)):
                sources[op] |= self._bits.setdefault(op, 1 << len(graph.inputs) + len(self._bits))
            variance = self._variance(op) if op.type.size and op not in solver_ops else ZERO
            self._variances[op] = self.instruments.without_ratio(variance)

        self.variances = [self._variances[op] for op in graph.outputs]
        size_of = self._sizes.__getitem__ if is_narrowed else self._sizes.of_finite
        #: The mean square of each output, or 1 where it is no float.
        self.sizes = [
            self.instruments.without_ratio(size_of(op)) if op.type.dtype.kind in "fc" else UNIT for op in graph.outputs
        ]
        checks = {op: op.operator for op in graph.ops if isinstance(op.operator, Check)}
        conditions = [op.operands[0] for op, check in checks.items() if check.kind == BRANCH]
        conditions += (op.operands[0] for op, _ in controls(graph))
        #: The program's checks, other than branch conditions, that lower precision could make fail. An example is that
        #: a matrix is positive definite.
        self.checks = {
            op: x for op, x in checks.items() if x.kind not in (BRANCH, GUARD) and (is_narrowed or sources[op])
        }
        #: For the condition of each branch, the chance that it comes out otherwise than at full precision.
        self.branches = {op: self._variances[op] for op in conditions if self._variances[op]}
        #: The mean squares that each lowered product measures: of its error, its result and its operands.
        self.products = {op: squares for op in graph.ops if (squares := squares_of(op))}
        self.ties = self._pointwise.ties
        #: The quantities that must be finite for the predictions to be valid.
        self.finite = [*self.sizes, *self._pointwise.divisors] if is_narrowed else []

    def _of_region(self, region: Graph, inputs: Sequence[Quantity], carried: Sequence[Quantity]) -> Graph:
        """Returns a region instrumented by a separate model, which stores its results' variances in `carried`."""
        model = ErrorModel(region, self._flip_curve, bool(self.storage), self._add_checks, self.instruments, inputs)
        # A loop body's first result says whether the loop continues, so it counts as a branch condition.
        flags = len(region.results) - len(carried)
        model.branches |= {op: x for op, x in zip(region.results[:flags], model.variances, strict=False) if x}
        self._add_checks(model)
        model.instruments.store_at_end(carried, model.variances[flags:], after=region.results)
        self.inner_products |= model.products | model.inner_products
        return model.instruments.finish()

    def _variance(self, op: Op) -> Quantity:
        """Returns the error variance of an op's result, by the rule for its operator."""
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
                return self.control.of_converged(op, self._flip_curve, self._pointwise.ties)
            case Extract():
                return self._of_extract(op, *op.operands)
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
                return self._of_reduction(op, function, *variances)
            case Take():
                return instruments.sum([variances[0], self._misplaced(variances[1], op)])
            case Update() | Put() | Append():
                # The result's variance is the mean of the old and the written entries' variances, weighted by count.
                whole, part = op.type.size, op.operands[-1].type.size
                part = part if is_symbolic(whole, part) else min(part, whole)
                moved = self._misplaced(variances[1], op.operands[-1]) if isinstance(op.operator, Put) else ZERO
                kept = variances[0] if is_symbolic(whole, part) else variances[0] * (1 - part / whole)
                return instruments.sum([kept, variances[-1] * part / whole, moved * part / whole])
        return self._kept_relative(op, op.operands)

    def _of_product(self, op: Op, left: Quantity, right: Quantity) -> Quantity:
        """Returns a matrix product's variance: the error that it makes, plus the errors of its two operands."""
        instruments, own = self.instruments, squares.error if (squares := squares_of(op)) else ZERO
        depth, (a, b) = op.operands[0].type.shape[-1], self._sizes.of_operands(op)
        if self.storage and not squares and op.type.dtype == F32:
            own = instruments.product(instruments.product(self.storage.rounding * _SUMMING * depth, a), b)
        x, y = op.operands
        passed = (
            self._operand_error(op, x, y, left, (a, b * depth)),
            self._operand_error(op, y, x, right, (b, a * depth)),
        )
        for matrix in op.operands:
            self._used_by[base_of(matrix)] |= self._bits.get(op, 0)
        return instruments.sum([own, *passed])

    def _operand_error(
        self, product: Op, x: Op, matrix: Op, variance: Quantity, sizes: tuple[Quantity, Quantity]
    ) -> Quantity:
        """Returns the variance that the error of operand `x` adds to a product whose other operand is `matrix`.

        `sizes` holds the mean square of `x`, and the mean squared norm of the rows or columns of `matrix` that `x` is
        multiplied by.
        """
        instruments, (size, vector_square) = self.instruments, sizes
        independent = instruments.product(variance, vector_square)
        # Inside a region, an inexact `x` and an exact matrix may be a loop's `x = A @ x`.
        is_carried = self._is_region and variance and not self._variances[matrix]
        if not (is_carried or self._sources[x] & self._used_by[base_of(matrix)]):
            return independent
        # The error of `x` comes from an earlier product with this same matrix, as in a power iteration. It lies in the
        # directions that the matrix magnifies most, so the relative error is taken not to shrink.
        relative = instruments.quotient(variance, size)
        return instruments.maximum([independent, instruments.product(relative, self._sizes[product])])

    def _of_reduction(self, op: Op, function: str, variance: Quantity) -> Quantity:
        """Returns the variance of a reduction or a scan.

        A sum adds up its entries' variances, and a product their squared relative errors. A float maximum or minimum
        has the variance of a single entry.
        """
        (x,) = op.operands
        is_scan = isinstance(op.operator, Scan)
        # `count / over` is the mean number of entries behind a result, which is (n + 1) / 2 for a scan.
        count, over = (x.type.shape[vars(op.operator)["axis"]] + 1, 2) if is_scan else (x.type.size // op.type.size, 1)
        if op.type.dtype.kind != "f" or function == "add":
            return variance * count / over
        return self._kept_relative(op, op.operands) * count / over if function == "multiply" else variance

    def _of_extract(self, op: Op, bundle: Op) -> Quantity:
        """Returns the variance of one result of `bundle`, a multi-result op: a factorisation or a call into NumPy."""
        instruments, call = self.instruments, bundle.operator
        if op.type.dtype.kind in "fc":
            return self._kept_relative(op, bundle.operands)
        if not isinstance(call, HostCall):
            # These are pivots, and other pivots give a factorisation that is just as good.
            return ZERO
        variances = {x: self._variances[x] for x in bundle.operands if self._variances[x]}
        variance = instruments.sum(variances.values())
        if not any(x.type.dtype.kind in "fc" for x in variances):
            return variance * op.type.size
        source, (x, *others) = instruments.source(), bundle.operands
        if others or (gaps := sorted_gaps(call, instruments.expression(x))) is None:
            # It is unknown how far this function's operands are from a decision boundary. The distance is taken to be
            # 0, where the chance of a flip is one half.
            self._pointwise.ties.append(Tie(op, variance, source, UNIT * 0.5))
            return source * 0.5
        chances = flip_amplitude(gaps, instruments.read(variance, after=[x]), self._flip_curve)
        self._pointwise.ties.append(Tie(op, variance, source, instruments.measure(chances, after=op) * op.type.size))
        return self._of_ranks(op, source, chances)

    def _of_ranks(self, op: Op, source: Quantity, chances: Expression) -> Quantity:
        """Returns the share of a sort's indices that may change, and records each index's chance for later views.

        Chances are kept per index because a program often keeps only the first few, as in `argsort(x)[:5]`. Near-ties
        among the other indices then do no harm.
        """
        self._ranks[op] = source, chances
        return self.instruments.product(source, self.instruments.measure(chances, after=op))

    def _misplaced(self, share: Quantity, items: Op) -> Quantity:
        """Returns the variance that wrong indices cause, when they replace this share of `items` by other entries.

        The difference between two unrelated entries has twice their mean square.
        """
        return self.instruments.product(share, self._size(items) * 2) if share else ZERO

    def _kept_relative(self, op: Op, operands: tuple[Op, ...]) -> Quantity:
        """Returns the variance by the default rule: the squared relative errors of the operands add up."""
        instruments = self.instruments
        relative = (instruments.quotient(self._variances[x], self._size(x)) for x in operands if self._variances[x])
        return instruments.product(total, self._size(op)) if (total := instruments.sum(relative)) else ZERO

    def _size(self, op: Op) -> Quantity:
        return self._sizes[op] if op.type.dtype.kind in "fc" else UNIT

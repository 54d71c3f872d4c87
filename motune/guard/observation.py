"""Instruments a graph with the guard's error model but none of its checks, and reads the predictions after a call.

Tuning uses this, through the `observe` pass, to rate candidate choices of precision and to calibrate the guard. The
predictions are left in the call's *ledger*, an array of float64 *cells*, and a `Quantity` is a handle to a cell. A
*lowered* product is a matrix product that runs below the program's precision.

A *decision* is a comparison, rounding, sort or branch, and it *flips* if an error sends it the other way. Its *gap* is
its distance from that boundary, in standard deviations of the error. The model keeps a `Tie` for each decision that
could flip: `flips` is the expected number of flips, and `source` is a cell that tags the error that they cause.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from motune.guard.instruments import Quantity
from motune.guard.model import ErrorModel
from motune.guard.ties import FlipCurve, nearest_gap
from motune.ir.analysis.sites import level_of
from motune.ir.graph import Graph, Op
from motune.ir.readings import Squares
from motune.ir.types import Array

#: Flips that happen at least this often per call already show in the samples' measured errors.
_ROUTINE_FLIPS = 3
#: If the metric gives no tolerance for floats, a flip may cost this many times the output's predicted error.
_FLIP_OVER_ERROR = 8.0
#: A smaller share of an output's mean square than this cannot be told from rounding.
_LEAST_EFFECT = 1e-14
#: A stand-in for zero in a divisor, such as a tolerance that allows no error.
_TINY = 1e-50


@dataclass(frozen=True)
class Tolerance:
    """The user's error budget, converted from the metric's units to those of the error model."""

    #: For floats, the allowed root mean square of the errors. None if the metric cannot be expressed that way.
    floats: float | None = None
    #: Whether `floats` is absolute. If not, it is relative to the output's root mean square.
    is_absolute: bool = False
    #: For integers and bools, the share of entries that may change.
    others: float = 0.0


@dataclass(frozen=True)
class Observation:
    """The error model's predictions for one call."""

    #: The root mean square of each output's predicted errors.
    errors: tuple[float, ...]
    #: The root mean square of each output's entries. It is 1 for a non-float, and for an output that has no error.
    sizes: tuple[float, ...]
    #: By product id, the root mean square and the relative error of each lowered product.
    products: Mapping[str, tuple[float, float]]
    #: The ids of the products that affect an output or a decision. Every product inside a loop or a branch counts.
    effective_products: frozenset[str]
    #: By product id, how much the program magnifies that product's error: the root sum of squares of the outputs'
    #: relative errors, divided by the product's relative error. Products inside loops and branches have no entry.
    gains: Mapping[str, float]
    #: How far the call was from a flip that would exceed the tolerance, in standard deviations.
    gap: float
    #: Whether such a flip could change an output that must be exact.
    is_exact: bool
    #: Whether all the model's values were finite. If not, the predictions cannot be trusted.
    is_finite: bool

    @property
    def relative(self) -> list[float]:
        """The predicted relative error of each output."""
        pairs = zip(self.errors, self.sizes, strict=True)
        return [error and (error / size if size else math.inf) for error, size in pairs]


class Observed:
    """Builds `self.graph`, which computes the error model as it runs, and interprets the ledgers of its calls.

    `apply-levels` must already have given each lowered product its cells.
    """

    def __init__(self, graph: Graph, flip_curve: FlipCurve) -> None:
        self._model = model = ErrorModel(graph, flip_curve, graph.plan.is_narrowed, _count_flips)
        instruments = model.instruments
        # Only an output that has an error needs its mean square measured.
        noisy = (size for size, variance in zip(model.sizes, model.variances, strict=True) if variance)
        self._keep([*model.variances, *noisy, *model.branches.values(), *model.finite])
        needed = instruments.needed()
        # These are the decisions whose flips reach an output or a branch.
        self._ties = [tie for tie in model.ties if tie.source.cell in needed]
        self._keep([quantity for tie in self._ties for quantity in (tie.flips, tie.variance)])
        self.graph = instruments.finish()

    def _keep(self, quantities: Sequence[Quantity]) -> None:
        """Makes the graph compute these quantities, which would otherwise be dropped as unused."""
        instruments = self._model.instruments
        if total := instruments.maximum(quantities):
            instruments.effect(instruments.read(total, after=[]), after=None)

    def read(self, cells: Array, tolerance: Tolerance) -> Observation:
        """Returns the predictions in the ledger of one finished call."""
        model, cells = self._model, self._model.instruments.padded(cells)
        pairs = [
            (variance.value(cells), size.value(cells)) if variance else (0.0, 1.0)
            for variance, size in zip(model.variances, model.sizes, strict=True)
        ]
        gap, is_exact = self._nearest_flip(cells, pairs, tolerance) if self._ties else (math.inf, False)
        # `total` sums the chances of flips of the branches inside loops and branches: see `_count_flips`.
        if total := model.instruments.total:
            gap = min(gap, nearest_gap(np.nan_to_num(total.value(cells), nan=1)))
        sensitivities = self._sensitivities(cells, [size for _, size in pairs])
        return Observation(
            tuple(math.sqrt(variance) for variance, _ in pairs),
            tuple(math.sqrt(size) for _, size in pairs),
            {
                _id(op): _size_and_error(op, squares, cells)
                for op, squares in (model.products | model.inner_products).items()
            },
            frozenset(
                [
                    *(id for id, sensitivity in sensitivities.items() if not sensitivity < _LEAST_EFFECT),
                    *map(_id, model.inner_products),
                ]
            ),
            {id: math.sqrt(sensitivity) for id, sensitivity in sensitivities.items() if sensitivity >= 0},
            gap,
            is_exact,
            bool(np.isfinite([*np.ravel(pairs), *(quantity.value(cells) for quantity in model.finite)]).all()),
        )

    def _sensitivities(self, cells: Array, sizes: Sequence[float]) -> dict[str, float]:
        """Returns, by product id, the outputs' summed squared relative error if the product's relative error were 1.

        A product that feeds a decision gets a small extra amount, so that it counts as having an effect.
        """
        model = self._model
        seeds = [(variance, 1 / (size or _TINY)) for variance, size in zip(model.variances, sizes, strict=True)]
        seeds += [(tie.variance, math.sqrt(_LEAST_EFFECT) / (tie.variance.value(cells) or 1)) for tie in self._ties]
        gains = model.instruments.gains(cells, seeds)
        return {
            _id(op): float(gains[x.error.cell]) * float(cells[x.size.cell] + cells[x.error.cell])
            for op, x in model.products.items()
        }

    def _nearest_flip(
        self, cells: Array, outputs: Sequence[tuple[float, float]], tolerance: Tolerance
    ) -> tuple[float, bool]:
        """Returns the gap to the nearest harmful flip, and whether a flip could change an output that must be exact.

        A flip is harmful if it reaches such an output, or if flips are rare and a single flip would exceed the
        tolerance. `outputs` has each output's variance and mean square.
        """
        # `loose` has the variances of the outputs that may have some error, each weighted by 1 / the allowed variance.
        # `exact` has the variances of the others.
        model, loose, exact = self._model, list[tuple[Quantity, float]](), list[tuple[Quantity, float]]()
        for op, quantity, (variance, size) in zip(model.graph.outputs, model.variances, outputs, strict=True):
            if op.type.dtype.kind not in "fc":
                allowed = tolerance.others
            elif tolerance.floats is None:
                allowed = variance * _FLIP_OVER_ERROR**2
            else:
                allowed = tolerance.floats**2 * (1 if tolerance.is_absolute else size)
            (loose if allowed else exact).append((quantity, 1 / (allowed or 1)))
        branches = [(flips, 1 / _TINY) for flips in model.branches.values()]
        # At a tie's source cell, `loads` has the share of the allowed variance that the tie's flips use up, and
        # `changes` is positive if they reach an exact output.
        loads, changes = (model.instruments.gains(cells, seeds) for seeds in ([*loose, *branches], exact))

        total, is_exact = 0.0, False
        for tie in self._ties:
            flips, source = tie.flips.value(cells), tie.source.cell
            # A single flip costs `loads[source] / flips` of the allowed variance.
            if changes[source] > 0 or flips < min(loads[source], _ROUTINE_FLIPS):
                total, is_exact = total + flips, is_exact or bool(changes[source] > 0)
        return nearest_gap(total), is_exact


def _count_flips(region: ErrorModel) -> None:
    """Adds the chance that each branch in a region flips to the call's total, where the guard would insert a check."""
    for condition, flips in region.branches.items():
        region.instruments.add_to_total(flips, after=condition)


def _size_and_error(product: Op, squares: Squares[Quantity], cells: Array) -> tuple[float, float]:
    """Returns a product's root mean square and its relative error.

    If the sums of squares overflowed float64, the nominal error of the product's precision level stands in.
    """
    error, size = squares.error.value(cells), squares.size.value(cells)
    if not math.isfinite(error + size):
        return math.inf, level_of(product).nominal_error
    return math.sqrt(size), math.sqrt(error / size) if size else 0.0


def _id(product: Op) -> str:
    return str(vars(product.operator)["id"])

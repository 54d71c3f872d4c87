"""The error model as tuning uses it: a call goes on whatever it finds, and its whole ledger is read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from motune.guard.instruments import Figure
from motune.guard.model import ErrorModel
from motune.guard.ties import Kernel, nearest_gap
from motune.ir.analysis.sites import level_of
from motune.ir.graph import Graph, Op
from motune.ir.readings import Squares
from motune.ir.types import Array

#: Flips this many to a call are in the samples' errors already.
_ROUTINE_FLIPS = 3
#: Where nothing says what a flip may cost, it is this many times the error that an output has anyway.
_FLIP_OVER_ERROR = 8.0
#: Less of an output's square than this cannot be told from rounding.
_AUDIBLE = 1e-14
#: It stands for no tolerance at all.
_TINY = 1e-50


@dataclass(frozen=True)
class Tolerance:
    """A budget, in the model's terms."""

    #: For floats, the root mean square of the errors. None where the metric has no such measure.
    floats: float | None = None
    #: Whether that is not relative to the output's own.
    is_absolute: bool = False
    #: For integers and bools, the share of entries that may change.
    others: float = 0.0


@dataclass(frozen=True)
class Observation:
    """What the model makes of one call."""

    #: By output, the root mean square of the predicted errors, and of the entries. The latter is 1 unless a float.
    errors: tuple[float, ...]
    sizes: tuple[float, ...]
    #: By id, the size and the relative error of each lowered product. And the ids of those that have some effect.
    products: Mapping[str, tuple[float, float]]
    heard: frozenset[str]
    #: By id, the outputs' relative errors in quadrature, over the product's own. Those in loops and branches have none.
    gains: Mapping[str, float]
    #: In standard deviations, how far the call was from a flip that would pass the tolerance.
    gap: float
    #: Whether such a flip could change an output that must be exact.
    is_exact: bool
    is_finite: bool

    @property
    def relative(self) -> list[float]:
        pairs = zip(self.errors, self.sizes, strict=True)
        return [error and (error / size if size else math.inf) for error, size in pairs]


class Observed:
    """A graph that fills its ledger. Its lowered products must have their cells."""

    def __init__(self, graph: Graph, kernel: Kernel, is_narrowed: bool) -> None:
        self._model = model = ErrorModel(graph, kernel, is_narrowed, _count_flips)
        instruments = model.instruments
        noisy = (size for size, variance in zip(model.sizes, model.variances, strict=True) if variance)
        self._keep([*model.variances, *noisy, *model.branches.values(), *model.finite])
        needed = instruments.needed()
        self._ties = [tie for tie in model.ties if tie.source.cell in needed]
        self._keep([figure for tie in self._ties for figure in (tie.flips, tie.variance)])
        self.graph = instruments.finish()

    def _keep(self, figures: Sequence[Figure]) -> None:
        instruments = self._model.instruments
        if total := instruments.maximum(figures):
            instruments.effect(instruments.read(total, after=[]), after=None)

    def read(self, cells: Array, tolerance: Tolerance) -> Observation:
        model = self._model
        pairs = [
            (variance.value(cells), size.value(cells)) if variance else (0.0, 1.0)
            for variance, size in zip(model.variances, model.sizes, strict=True)
        ]
        gap, is_exact = self._nearest_flip(cells, pairs, tolerance) if self._ties else (math.inf, False)
        if (total := model.instruments.total) and total.cell < len(cells):
            gap = min(gap, nearest_gap(np.nan_to_num(total.value(cells), nan=1)))
        shares = self._shares(cells, [size for _, size in pairs])
        return Observation(
            tuple(math.sqrt(variance) for variance, _ in pairs),
            tuple(math.sqrt(size) for _, size in pairs),
            {_id(op): _readings(op, squares, cells) for op, squares in (model.products | model.inner_products).items()},
            frozenset([*(id for id, share in shares.items() if not share < _AUDIBLE), *map(_id, model.inner_products)]),
            {id: math.sqrt(share) for id, share in shares.items() if share >= 0},
            gap,
            is_exact,
            bool(np.isfinite([*np.ravel(pairs), *(figure.value(cells) for figure in model.finite)]).all()),
        )

    def _shares(self, cells: Array, sizes: Sequence[float]) -> dict[str, float]:
        """The share of the outputs' squares that each product's whole value would be as an error. Ties count too."""
        model = self._model
        seeds = [(variance, 1 / (size or _TINY)) for variance, size in zip(model.variances, sizes, strict=True)]
        seeds += [(tie.variance, math.sqrt(_AUDIBLE) / (tie.variance.value(cells) or 1)) for tie in self._ties]
        gains = model.instruments.gains(cells, seeds)
        return {
            _id(op): float(gains[x.error.cell]) * float(cells[x.size.cell] + cells[x.error.cell])
            for op, x in model.products.items()
        }

    def _nearest_flip(
        self, cells: Array, outputs: Sequence[tuple[float, float]], tolerance: Tolerance
    ) -> tuple[float, bool]:
        model, loose, exact = self._model, list[tuple[Figure, float]](), list[tuple[Figure, float]]()
        for op, figure, (variance, size) in zip(model.graph.outputs, model.variances, outputs, strict=True):
            if op.type.dtype.kind not in "fc":
                allowed = tolerance.others
            elif tolerance.floats is None:
                allowed = variance * _FLIP_OVER_ERROR**2
            else:
                allowed = tolerance.floats**2 * (1 if tolerance.is_absolute else size)
            (loose if allowed else exact).append((figure, 1 / (allowed or 1)))
        branches = [(flips, 1 / _TINY) for flips in model.branches.values()]
        loads, changes = (model.instruments.gains(cells, seeds) for seeds in ([*loose, *branches], exact))

        total, is_exact = 0.0, False
        for tie in self._ties:
            flips, source = tie.flips.value(cells), tie.source.cell
            if changes[source] > 0 or flips < min(loads[source], _ROUTINE_FLIPS):
                total, is_exact = total + flips, is_exact or bool(changes[source] > 0)
        return nearest_gap(total), is_exact


def _count_flips(region: ErrorModel) -> None:
    """In place of the guard's checks on the branches inside a loop or a branch."""
    for condition, flips in region.branches.items():
        region.instruments.add_to_total(flips, after=condition)


def _readings(product: Op, squares: Squares[Figure], cells: Array) -> tuple[float, float]:
    """Where the squares leave float64's range, the level's usual error stands in."""
    error, size = squares.error.value(cells), squares.size.value(cells)
    if not math.isfinite(error + size):
        return math.inf, level_of(product).nominal_error
    return math.sqrt(size), math.sqrt(error / size) if size else 0.0


def _id(product: Op) -> str:
    return str(vars(product.operator)["id"])

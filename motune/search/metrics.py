"""Defines the error metrics, which measure how far a program's outputs are from those of the original program.

A metric works in three steps. It *scores* each sample. It *pools* the scores into one measured error, usually by taking
the worst. It then adds a statistical *margin* to get the *bound*, the error that inputs not yet seen should stay
within. The search for precisions requires both the pooled error and the bound to be within the user's budget.

A *flip* is a row whose argmax differs from the original's. `METRICS` has the built-in metrics, and `Custom` wraps a
user's function.
"""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.guard.observation import Tolerance
from motune.ir.arrays import as_pairs, pieces
from motune.ir.graph import Graph
from motune.ir.types import Array

#: Fresh inputs are expected within this many standard deviations of the samples' mean error.
_DEVIATIONS = 3.0
#: An error that is taken over at least this many array entries cannot be small by mere chance.
_MANY_ENTRIES = 32
#: Caps the log-normal estimate in `Metric.bound`: (estimate / worst sample's error) ** power is at most this. With a
#: power of 2, the estimate is thus at most √6 ≈ 2.4 times the worst error.
_LONGEST_TAIL = 6.0
#: The mean of |a − b| for independent standard normal a and b: how far unit errors move the gap between two scores.
_MEAN_GAP_CHANGE = 2 / math.sqrt(math.pi)
#: Sums of squares in this range lost nothing that matters to overflow or underflow.
_SAFE_SQUARES = (1e-250, 1e250)


@dataclass(frozen=True)
class Outcome:
    """One run of a program, as a custom metric sees it. Every array in it is the metric's own copy."""

    #: What the program returned.
    value: Any
    #: The arguments before the call, in the sample's form: a tuple or a dict.
    inputs: Any
    #: The arguments after the call, in the same form.
    arguments: Any


@dataclass(frozen=True, eq=False)
class Sample:
    """One sample call: its inputs, and the outputs that the original program gives for them."""

    #: The graph's inputs. Never write to them, since they may be the user's own arrays. Never hold on to them, since
    #: they may be read from a file at each use.
    arrays: Sequence[Array]
    #: The original's values for the graph's outputs.
    reference: Sequence[Array]
    #: Turns values for the graph's outputs into what the caller would see.
    outcome: Callable[[Sequence[Array]], Outcome]
    #: The program's graph for this sample's argument types and shapes. None stands for the main graph, which is the
    #: first sample's, and is the one that the search is given.
    graph: Graph | None = None


@dataclass(frozen=True)
class Score:
    """A metric's value on one sample, for one output or for all of them together."""

    error: float
    #: How many values the error is taken over. The fewer, the more it varies between inputs.
    count: int = 1
    #: For `top1`: the mean change in the gap between a row's two best scores, and the median of those gaps.
    move: float = 0.0
    gap: float = 0.0
    #: For `top1`: the output's relative error.
    relative: float | None = None


class Metric(ABC):
    """A measure of the error at a program's outputs, with the statistics that combine it over samples."""

    name: str
    #: Whether there is one score per output, and not one for all of them.
    is_per_output = False
    #: The exponent at which the errors of independent roundings add up. With 2, they add in quadrature.
    power = 2.0
    #: Whether `pool` takes the worst sample's error. If so, further samples can never lower the pooled error.
    pools_worst = True

    def check(self, graph: Graph) -> None:  # noqa: B027
        """Raise an error if the metric does not apply to this program."""

    @abstractmethod
    def scores(self, sample: Sample, outputs: Sequence[Array]) -> list[Score]:
        """Returns the errors of a run's outputs against the sample's reference. No error is NaN."""

    def distance(self, reference: Array, result: Array) -> float:
        """Returns the error of one array. The `levelized` strategy applies this to each matrix product's result."""
        return relative_error(reference, result)

    def tolerance(self, budget: float) -> Tolerance:
        """Translates a budget into the terms of the guard, the run-time check that predicts each call's error.

        `Tolerance.floats` limits the root mean square error of a float output. `Tolerance.others` is the share of an
        integer or bool output's entries that may change. By default a budget sets only the latter.
        """
        return Tolerance(others=budget)

    def predicted_flips(self, scores: Sequence[Score]) -> float:
        """Predicts the share of rows whose argmax flips, which few samples may not show. It is 0 except for `top1`."""
        return 0.0

    def pool(self, scores: Sequence[Score]) -> float:
        """Combines the samples' scores into one error. By default that is the worst."""
        return max(score.error for score in scores)

    def bound(self, scores: Sequence[Score]) -> float:
        """Returns the error that new inputs of the same kind should stay within.

        The bound is the samples' mean error plus about `_DEVIATIONS` standard deviations, widened for a small number of
        samples. It is never below the pooled error.
        """
        worst, errors = self.pool(scores), np.maximum([score.error for score in scores], 0)
        if not 0 < worst < math.inf:
            return worst
        errors, n = errors / worst, len(errors)
        # The square root allows for the uncertainty of the mean itself, as in a prediction interval.
        deviations = _DEVIATIONS * math.sqrt(1 + 1 / n)
        seen, count = float(errors.mean() + deviations * errors.std()), min(score.count for score in scores)
        if n > 1 and count >= _MANY_ENTRIES and errors.all():
            # Over many entries, the error varies because some inputs are several times as sensitive as others. So a
            # log-normal distribution is fitted too, and the larger estimate is taken.
            logs = np.log(errors)
            seen = max(
                seen, math.exp(min(logs.mean() + deviations * logs.std(ddof=1), math.log(_LONGEST_TAIL) / self.power))
            )
        # A few samples can all have low errors by chance. This allowance multiplies, since an error can be near 0.
        few_samples_factor = math.exp(deviations * self._usual_spread(count) / math.sqrt(n))
        return worst * max(1.0, seen * few_samples_factor)

    def _usual_spread(self, count: int) -> float:
        """Returns how much an error over `count` values typically varies between inputs: standard deviation / mean.

        The constant terms, 0.1 here and 0.04 or 0.08 in the subclasses, are the least spread that is assumed however
        many values there are. They are heuristic.
        """
        return 0.1


class BuiltIn(Metric):
    """A metric that needs only the outputs and none of the user's code, so that any process can compute it."""

    is_per_output = True

    def scores(self, sample: Sample, outputs: Sequence[Array]) -> list[Score]:
        return self.compare(sample.reference, outputs)

    def compare(self, references: Sequence[Array], outputs: Sequence[Array]) -> list[Score]:
        """Returns one score per output. It takes plain arrays, so a worker process can call it with no `Sample`."""
        pairs = zip(references, outputs, strict=True)
        return [Score(self.distance(reference, result), reference.size) for reference, result in pairs]


class Relative(BuiltIn):
    """The norm of the difference, over the norm of the reference."""

    name = "rel"

    def tolerance(self, budget: float) -> Tolerance:
        return Tolerance(floats=budget)

    def _usual_spread(self, count: int) -> float:
        # The magnitude of one normally distributed error has a standard deviation of 0.75 times its mean.
        return 0.04 + 0.75 / math.sqrt(max(count, 1))


class MaxAbs(BuiltIn):
    """The largest absolute difference in any entry."""

    name = "max_abs"

    def tolerance(self, budget: float) -> Tolerance:
        return Tolerance(floats=budget, is_absolute=True)

    def distance(self, reference: Array, result: Array) -> float:
        return max_abs_error(reference, result)

    def _usual_spread(self, count: int) -> float:
        # The spread of a maximum shrinks only with the logarithm of the count.
        return 0.04 + 0.75 / (1 + math.log(max(count, 1)))


class _AlongRows(BuiltIn):
    """A metric that compares rows along the last axis, and so needs a first output that is not a scalar."""

    def check(self, graph: Graph) -> None:
        if not graph.outputs or graph.outputs[0].type.rank == 0:
            raise ArgumentError(
                f"the metric {self.name!r} runs along the last axis of the first output, and {graph.name} "
                "has none; use 'rel', 'max_abs' or a function"
            )


class Cosine(_AlongRows):
    """1 minus the cosine between a row and the reference's, for the worst row."""

    name = "cosine"
    # 1 − cos is about half the square of the relative error, so these errors add up directly.
    power = 1.0

    def tolerance(self, budget: float) -> Tolerance:
        # Inverts 1 − cos ≈ r²/2, to get the relative error r.
        return Tolerance(floats=math.sqrt(2 * max(budget, 0)), others=budget)

    def compare(self, references: Sequence[Array], outputs: Sequence[Array]) -> list[Score]:
        return [self._score(*pair, number) for number, pair in enumerate(zip(references, outputs, strict=True))]

    def _score(self, reference: Array, result: Array, number: int) -> Score:
        """Scores output `number`. An integer or bool output, unless first, scores its share of changed entries."""
        if number and reference.dtype.kind not in "fc":
            return Score(np.count_nonzero(reference != result) / max(result.size, 1), result.size)
        if reference.ndim == 0:
            # A scalar has no angle, so its relative error r is scored as r²/2, as for a row with that error.
            error = relative_error(reference, result)
            return Score(error * error / 2)
        return Score(self.distance(reference, result), result.shape[-1])

    def distance(self, reference: Array, result: Array) -> float:
        if not _non_finites_match(reference, result):
            return math.inf
        x, y = _unit_rows(reference), _unit_rows(result)
        # For unit rows this is 1 − x·y, without the cancellation. A zero row has no angle to any other.
        distances = np.where(x.any(axis=-1) == y.any(axis=-1), np.square(x - y).sum(axis=-1) / 2, 1)
        return float(distances.max(initial=0))

    def _usual_spread(self, count: int) -> float:
        return 0.08 + 0.75 / math.sqrt(max(count, 1))


class Top1(_AlongRows):
    """The share of rows of the first output whose argmax differs from the reference's, over all samples together."""

    name = "top1"
    pools_worst = False

    def check(self, graph: Graph) -> None:
        super().check(graph)
        if graph.outputs[0].type.dtype.kind == "c":
            raise ArgumentError(f"top1 needs real scores, and {graph.name} returns complex ones; use 'rel' or 'cosine'")

    def tolerance(self, budget: float) -> Tolerance:
        # A share of flips is not a limit on any float's error, and integer outputs may change freely.
        return Tolerance(others=math.inf)

    def compare(self, references: Sequence[Array], outputs: Sequence[Array]) -> list[Score]:
        """Scores the first output by its changed argmaxes, and the others by their relative errors.

        Only the first output has flips. Each other output gets an error of 0, but a `move` as if half its relative
        error were in the first output. Its predicted flips, and so its bound, then grow with its relative error. The
        half matches the rule in `unread.py`, which allows another output twice the first one's relative error.
        """
        first, scores = self._flips(references[0], outputs[0]), []
        entries = np.asarray(references[0], float)
        size = math.sqrt(np.square(entries).sum(where=np.isfinite(entries)) / max(entries.size, 1))
        for number, (reference, result) in enumerate(zip(references, outputs, strict=True)):
            relative = relative_error(reference, result) if reference.dtype.kind in "fc" else 0.0
            score = replace(first, error=0.0, move=_MEAN_GAP_CHANGE * size * relative / 2) if number else first
            is_sound = _non_finites_match(reference, result)
            scores.append(replace(score, relative=relative) if is_sound else Score(math.inf))
        return scores

    def _flips(self, reference: Array, result: Array) -> Score:
        """Scores the share of rows whose argmax changed, and records how the gap between the best two entries moved."""
        if result.size == 0:
            return Score(0.0, 0)
        differs = reference.argmax(axis=-1) != result.argmax(axis=-1)
        if result.shape[-1] == 1:
            return Score(0.0, differs.size)
        best = np.argpartition(reference, -2, axis=-1)[..., -2:]
        with np.errstate(invalid="ignore"):
            before, after = (np.diff(np.take_along_axis(x, best, -1).astype(float)) for x in (reference, result))
        # The rows that have one clear winner, with a finite lead over the runner-up.
        has_lead = np.isfinite(before) & np.isfinite(after) & (before > 0)
        if not has_lead.any():
            return Score(float(differs.mean()), differs.size)
        move, gap = np.abs(after[has_lead] - before[has_lead]).mean(), np.median(before[has_lead])
        return Score(float(differs.mean()), differs.size, float(move), float(gap))

    def predicted_flips(self, scores: Sequence[Score]) -> float:
        if not (scores := [score for score in scores if score.gap]):
            return 0.0
        move = sum(score.move * score.count for score in scores) / _rows(scores)
        # A row flips if the error closes the gap between its two best scores. Gaps are taken to be spread evenly near
        # 0, so the share of such rows is proportional to the gaps' mean change, in units of the median gap.
        return move / statistics.median(score.gap for score in scores)

    def pool(self, scores: Sequence[Score]) -> float:
        return sum(score.error * score.count for score in scores) / _rows(scores)

    def bound(self, scores: Sequence[Score]) -> float:
        # Flips are rare events, so the standard deviation of their number is its square root.
        share = self.pool(scores)
        return max(share + _DEVIATIONS * math.sqrt(share / _rows(scores)), self.predicted_flips(scores))


class Custom(Metric):
    """A metric computed by the user's `function(reference, result)`, which gets two `Outcome`s and returns a float."""

    def __init__(self, function: Callable[[Outcome, Outcome], float]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def scores(self, sample: Sample, outputs: Sequence[Array]) -> list[Score]:
        is_sound = all(map(_non_finites_match, sample.reference, outputs))
        return [self._score(sample, outputs) if is_sound else Score(math.inf)]

    def _score(self, sample: Sample, outputs: Sequence[Array]) -> Score:
        try:
            with np.errstate(all="ignore"):
                value = self.function(sample.outcome(sample.reference), sample.outcome(outputs))
        except (np.linalg.LinAlgError, ArithmeticError):
            return Score(math.inf)
        if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "biuf":
            raise ArgumentError(f"the metric {self.name} returned {type(value).__name__}; return one float")
        return Score(float(value) if math.isfinite(value) else math.inf)


#: The built-in metrics, by name.
METRICS = {metric.name: metric for metric in (Relative(), MaxAbs(), Cosine(), Top1())}


def relative_error(reference: Array, result: Array) -> float:
    """Returns ‖X−X′‖ / ‖X‖ in float64, over the entries that are finite.

    It is infinite if non-finite entries differ, or if integer or bool arrays differ at all.
    """
    if reference.dtype.kind == "c":
        return relative_error(as_pairs(reference), as_pairs(result))
    if reference.dtype.kind != "f":
        return _mismatch(reference, result)
    difference, size = _sums_of_squares(reference, result)
    low, high = _SAFE_SQUARES
    if low < difference < high and low < size < high:
        return math.sqrt(difference) / math.sqrt(size)

    # The squares may have left the range, so each norm is taken as its largest term times a sum that is in range.
    top = max_abs_error(reference, result)
    if top in (0, math.inf):
        return top
    bottom = max(float(np.abs(x).max(where=np.isfinite(x), initial=0)) for x, _ in pieces(reference, result, float))
    if bottom == 0:
        return math.inf
    difference = size = 0.0
    with np.errstate(all="ignore"):
        for x, y in pieces(reference, result, float):
            finite = np.isfinite(x)
            difference += float(np.square((x - y) / top).sum(where=finite))
            size += float(np.square(x / bottom).sum(where=finite))
    return top / bottom * math.sqrt(difference / size)


def max_abs_error(reference: Array, result: Array) -> float:
    """Returns the largest absolute difference. It is infinite if non-finite, integer or bool entries differ."""
    if reference.dtype.kind not in "fc":
        return _mismatch(reference, result)
    worst = 0.0
    with np.errstate(all="ignore"):
        for x, y in pieces(reference, result, complex if reference.dtype.kind == "c" else float):
            gaps = np.abs(x - y)
            if not math.isfinite(gap := gaps.max()):
                gap = gaps.max(where=np.isfinite(x), initial=0) if _non_finites_match(x, y) else math.inf
            worst = max(worst, float(gap))
    return worst


def _mismatch(reference: Array, result: Array) -> float:
    return 0.0 if np.array_equal(reference, result) else math.inf


def _non_finites_match(reference: Array, result: Array) -> bool:
    """Whether the two arrays have the same infinities and NaNs in the same places."""
    odd = ~(np.isfinite(reference) & np.isfinite(result))
    return not odd.any() or np.array_equal(reference[odd], result[odd], equal_nan=True)


def _sums_of_squares(reference: Array, result: Array) -> tuple[float, float]:
    """Returns Σ(X−X′)² and ΣX². It uses `einsum`, which does not wake the BLAS's threads."""
    difference = size = 0.0
    with np.errstate(all="ignore"):
        for x, y in pieces(reference, result, float):
            gap = x - y
            difference += float(np.einsum("i,i", gap, gap))
            size += float(np.einsum("i,i", x, x))
    return difference, size


def _unit_rows(array: Array) -> Array:
    """Returns the rows scaled to length 1, in float64. Non-finite entries count as 0, and a zero row stays zero."""
    array = np.concatenate([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    rows = np.where(np.isfinite(array), array, 0).astype(np.float64)
    peaks = np.abs(rows).max(axis=-1, keepdims=True, initial=0)
    rows /= np.where(peaks > 0, peaks, 1)
    return np.asarray(rows / np.maximum(np.sqrt(np.square(rows).sum(axis=-1, keepdims=True)), 1))


def _rows(scores: Sequence[Score]) -> int:
    """Returns the total number of rows behind these scores, and at least 1."""
    return max(sum(score.count for score in scores), 1)

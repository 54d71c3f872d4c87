"""Defines the `Evaluator` protocol, through which a search strategy gets times and errors, and its result types.

A *site* is one matrix product of the program, and a *level* is a precision at which it can run. A *decision* is one
thing to choose, usually a site's level, and a *setting* picks one choice for every decision. A decision is *lowered* if
it is at any choice but the first, which is the most accurate. A site's *local error* is the error that a level causes
in that product alone, when its operands are exact. A *near-tie* is a comparison or an argmax so close that rounding
could *flip* its outcome; the guard, a tuned program's run-time error check, then falls back to full precision.

`measured.py` implements the protocol on a real program, and the tests implement it with a table of costs.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Protocol

from motune.search.metrics import Metric

#: For each decision, the index of one of its choices. Index 0 is the most accurate.
Setting = tuple[int, ...]
#: The largest share of calls that a plan may be expected to rerun at full precision because of near-ties.
MOST_FALLBACKS = 0.005


@dataclass(frozen=True)
class Decision:
    """One thing for a search to choose: a site's level, or the type in which the program stores its values."""

    #: As in a plan's `Choice`: `LEVEL` with the site's key, or `STORAGE` with an empty key.
    kind: str
    key: str
    #: The names of the choices, from the most accurate to the least.
    choices: tuple[str, ...]

    def without(self, indices: Collection[int]) -> Decision:
        """Returns the decision with the choices at these indices removed."""
        return replace(self, choices=tuple(name for index, name in enumerate(self.choices) if index not in indices))


@dataclass(frozen=True)
class Cost:
    """The time that one choice takes in one call of the program."""

    seconds: float
    #: The timing's uncertainty, in seconds.
    noise: float = 0.0

    def beats(self, other: Cost) -> bool:
        """Whether this is faster than `other` by more than the noise of either."""
        return self.seconds + max(self.noise, other.noise) < other.seconds


@dataclass(frozen=True)
class Profile:
    """Where the time of one call goes, as a mean over the samples. `costs` is indexed by decision, then by choice."""

    costs: Sequence[Sequence[Cost]]
    #: The seconds of everything that no decision changes.
    other_seconds: float

    def widened(self, timed: Sequence[Decision], offered: Sequence[Decision]) -> Profile:
        """Extends a profile of the `timed` choices to all that are `offered`. An untimed choice costs infinity."""
        known = [dict(zip(x.choices, costs, strict=True)) for x, costs in zip(timed, self.costs, strict=True)]
        rows = zip(offered, known, strict=True)
        return replace(self, costs=[[costs.get(name, Cost(math.inf)) for name in x.choices] for x, costs in rows])


@dataclass(frozen=True)
class Errors:
    """The errors of one setting at the program's outputs, under the user's metric.

    `measured` and `bounds` have one entry per output, or a single entry if the metric scores all outputs together. If
    the program can have near-ties, a last entry stands for the risk of flips.
    """

    #: The errors on the samples, combined as the metric prescribes (usually the worst).
    measured: tuple[float, ...]
    #: The errors that new inputs should stay within: `measured` plus a margin for the spread between the samples.
    bounds: tuple[float, ...]
    #: The exponent at which the errors of separate decisions add up: total**power is the sum of each error**power.
    power: float = 2.0
    #: Whether a run-time check, as for a singular matrix, stopped the program. Every entry is then infinite.
    failed_check: bool = False
    #: The share of flipped outcomes that is predicted from how near the ties were, even if no sample had a flip.
    predicted_flips: float = 0.0
    #: The share of calls that the guard is expected to send back to full precision.
    fallbacks: float = 0.0
    #: Each output's worst relative error, which only the `top1` metric fills in. `top1` scores just the first output,
    #: so `unread.py` uses these values to limit the errors of the others.
    relative: tuple[float, ...] = ()

    @property
    def expected(self) -> float:
        """The worst measured error, or the predicted share of flips if that is larger."""
        return max(self.worst, self.predicted_flips)

    @property
    def worst(self) -> float:
        return max(self.measured, default=0.0)


@dataclass(frozen=True)
class Shadow:
    """The errors of the sites' results in a shadow run, which executes a setting op by op.

    The reference is the full-precision run of `Evaluator.survey`, so a site's error includes the error that it inherits
    from earlier sites.
    """

    #: The error at each decision's site, under the run's setting.
    errors: Sequence[float]
    #: The error at one site, the `probe` of `Evaluator.shadow`, for each of that site's choices.
    probed: Sequence[float]


class Evaluator(Protocol):
    """Measures a program for a strategy. Decisions are identified by their index in `decisions`.

    `survey`, `shadow`, `errors` and `rough_errors` each count as one run.
    """

    @property
    def decisions(self) -> Sequence[Decision]:
        """The sites' decisions in order of first execution, then any decision about the storage type."""

    @property
    def runs(self) -> int:
        """How many runs have been made so far, not counting those for timing."""

    @property
    def costs(self) -> Sequence[Sequence[Cost]]:
        """For each decision, the cost of each choice."""

    @property
    def gains(self) -> Sequence[float | None]:
        """For each decision, the estimated ratio of the outputs' relative error to its local error, or None."""

    def rule_out_hopeless(self) -> None:
        """After `survey`, gives each choice that is far over the budget an infinite cost, so it is never timed."""

    def related(self, decision: int) -> Set[int]:
        """Returns the decisions whose results flow into this decision's site, directly or not."""

    def feeding(self, output: int) -> Set[int]:
        """Returns the decisions that can change entry `output` of an `Errors`."""

    def survey(self, *, keep_results: bool) -> Sequence[Sequence[float]]:
        """Runs at full precision, and returns the local errors, indexed by decision and then by choice.

        `keep_results` stores every site's result, for `shadow` to compare with.
        """

    def shadow(self, setting: Setting, probe: int | None = None) -> Shadow:
        """Runs a setting op by op, and measures the error at each site. It needs the results that `survey` kept.

        The site of decision `probe` also runs at each of its other choices.
        """

    def errors(self, setting: Setting) -> Errors:
        """Verifies a setting: runs it as the compiled program on the samples, and measures the outputs."""

    def rough_errors(self, setting: Setting) -> Errors:
        """Like `errors`, on as few samples as reach every site. The result is only an estimate."""


class ProgramEvaluator(Evaluator, Protocol):
    """An evaluator of a real program, with the extra members that the report and the final checks need."""

    @property
    def metric(self) -> Metric: ...

    @property
    def site_count(self) -> int:
        """How many of the decisions are about sites. Decision 0 is about site 1."""

    @property
    def profile(self) -> Profile | None:
        """The times, if they have been measured."""

    @property
    def local_errors(self) -> Sequence[Sequence[float]] | None:
        """What `survey` found, if it has run."""

    def local_error(self, decision: int, choice: int) -> float:
        """Returns a site's local error at one choice, as a relative error."""

    def pooled_bounds(self, setting: Setting) -> list[float]:
        """Returns `Errors.bounds` over all the samples that a setting has run on, without the entry for near-ties."""

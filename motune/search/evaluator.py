"""The interface through which a strategy gets times and errors. Tests implement it with a table of costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Protocol

from motune.search.metrics import Metric

#: For each decision, the index of one of its choices. Index 0 is the most accurate.
Setting = tuple[int, ...]
#: A plan may be expected to meet a near-tie, and so to fall back, in this share of calls.
MOST_FALLBACKS = 0.005


@dataclass(frozen=True)
class Decision:
    """One thing for a search to settle."""

    kind: str
    key: str
    #: By rising nominal error.
    choices: tuple[str, ...]

    def without(self, indices: Collection[int]) -> Decision:
        return replace(self, choices=tuple(name for index, name in enumerate(self.choices) if index not in indices))


@dataclass(frozen=True)
class Cost:
    """The time that one choice takes in one call of the program."""

    seconds: float
    #: The difference in seconds that could be chance.
    noise: float = 0.0

    def beats(self, other: Cost) -> bool:
        return self.seconds + max(self.noise, other.noise) < other.seconds


@dataclass(frozen=True)
class Profile:
    """Times in one call, as a mean over the samples."""

    costs: Sequence[Sequence[Cost]]
    #: The seconds of everything that no decision changes.
    other_seconds: float

    def widened(self, timed: Sequence[Decision], offered: Sequence[Decision]) -> Profile:
        """The profile of the `timed` choices as one of all that are `offered`. The others have an infinite cost."""
        known = [dict(zip(x.choices, costs, strict=True)) for x, costs in zip(timed, self.costs, strict=True)]
        rows = zip(offered, known, strict=True)
        return replace(self, costs=[[costs.get(name, Cost(math.inf)) for name in x.choices] for x, costs in rows])


@dataclass(frozen=True)
class Errors:
    """The metric at the outputs. It has one figure per output or one for all, and then one for near-ties, if any."""

    #: Over the samples.
    measured: tuple[float, ...]
    #: What fresh inputs should stay within, given the spread between the samples.
    bounds: tuple[float, ...]
    #: Raised to this power, the errors that separate decisions cause add up.
    power: float = 2.0
    #: Whether the program stopped at one of its own checks. Every figure is then infinite.
    failed_check: bool = False
    #: The share of flips that the gaps at the program's decisions foretell, whether or not the samples had any.
    foretold: float = 0.0
    #: The share of calls that the guard is expected to send back to full precision.
    fallbacks: float = 0.0
    #: The worst relative error of each output, under a metric that holds the others to the first.
    relative: tuple[float, ...] = ()

    @property
    def expected(self) -> float:
        return max(self.worst, self.foretold)

    @property
    def worst(self) -> float:
        return max(self.measured, default=0.0)


@dataclass(frozen=True)
class Shadow:
    """Errors inside the program, against the Marker's results, so each includes what earlier sites add."""

    #: At each decision, under the run's setting.
    errors: Sequence[float]
    #: At the probed decision, for each of its choices.
    probed: Sequence[float]


class Evaluator(Protocol):
    """Decisions go by their index in `decisions`. `survey`, `shadow` and the `errors` each cost one run."""

    @property
    def decisions(self) -> Sequence[Decision]:
        """The sites' in order of first execution, then those about the whole program."""

    @property
    def runs(self) -> int:
        """How often the program has run on a sample, timing aside."""

    @property
    def costs(self) -> Sequence[Sequence[Cost]]:
        """For each decision, the cost of each choice."""

    @property
    def gains(self) -> Sequence[float | None]:
        """For each decision, a rough factor from its own relative error to the outputs', where one is known."""

    def rule_out_hopeless(self) -> None:
        """After `survey`, gives each choice that is far over the budget an infinite cost, to save timing it."""

    def related(self, decision: int) -> Set[int]:
        """The decisions whose results flow into this one's."""

    def feeding(self, output: int) -> Set[int]:
        """The decisions that can change one figure of `Errors`."""

    def survey(self, *, keep_results: bool) -> Sequence[Sequence[float]]:
        """The Marker's run, at full precision: the relative error of each choice on exact operands."""

    def shadow(self, setting: Setting, probe: int | None = None) -> Shadow:
        """Run a setting site by site. It needs the results that `survey` kept."""

    def errors(self, setting: Setting) -> Errors:
        """Run a setting as the compiled program."""

    def rough_errors(self, setting: Setting) -> Errors:
        """The same on as few samples as reach every site. It informs a model, and verifies nothing."""


class ProgramEvaluator(Evaluator, Protocol):
    """An evaluator of a real program. It also has what the checks after a strategy, and the report, need."""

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

    def own_error(self, decision: int, choice: int) -> float:
        """The relative error of a site's result."""

    def pooled_bounds(self, setting: Setting) -> list[float]:
        """For each of the metric's figures, its bound over all the samples that a setting has run on."""

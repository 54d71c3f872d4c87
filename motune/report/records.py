"""Defines the data of a tuning report. The fields are public, and are also the keys of its JSON.

A *site* is one matrix product in the program, and an *execution* is one run of it. A *level* is a precision at which a
site can run, and a *plan* is a level for every site. A site is *lowered* if it is not at its most accurate level.

The *metric* measures the error at the program's outputs, and the *budget* is the most that the user allows. *Held-out*
samples only check the final plan. The *guard* checks the error of each call at run time.

A report is plain data, so its views need neither the program nor its samples. A number that was not measured is None.
Times are seconds in one call, as a mean over the samples that the search saw.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

#: The version of the JSON. It rises when a key is removed or changes its meaning, and not when one is added.
JSON_VERSION = 1


@dataclass(frozen=True)
class Candidate:
    """A level that a site could have taken."""

    level: str
    seconds: float | None
    #: The relative error of the site's result at this level, when its operands are exact.
    error: float | None
    #: The error at the program's outputs, with this site at this level and no other site lowered.
    output_error: float | None = None


@dataclass(frozen=True)
class Site:
    """One matrix product: where it is, the level that it got, and what was measured of it."""

    id: int
    #: `file:line`, and the text of that line. Both are empty where the program has no source. For a model's node `code`
    #: is its operator and name, and for an external command it is the call stack.
    source: str
    code: str
    #: The batch extents, then M, K and N, of the largest execution; and that execution's kernel.
    shape: tuple[int, ...]
    kernel: str
    executions: int
    level: str
    #: The time and the error of the chosen level's `Candidate`. The time is the sum over all executions.
    seconds: float | None = None
    error: float | None = None
    #: Why the search did not give the site a faster level.
    reason: str | None = None
    candidates: tuple[Candidate, ...] = ()
    #: The ids of the sites whose results this site reads. If they are many, ids implied by a longer path are left out.
    reads: tuple[int, ...] = ()
    #: The site's estimated share of the error at the outputs, from 0 to 1.
    error_share: float | None = None
    #: The level's options that are not at their defaults, as `indexes=4,seed=1`.
    options: str = ""
    #: What the search assumed, if the site's error had no visible effect on the metric.
    assumption: str | None = None
    #: A description of the lower levels at which the site also runs. It is set if the site is in a loop that starts at
    #: a low precision, or in a solve with iterative refinement.
    correction: str | None = None
    #: The compiled loops around the site, from the outermost in, and then its function unless that is the program.
    scope: tuple[str, ...] = ()
    #: The names of the operators between the site and the latest product whose result it reads.
    operators: tuple[str, ...] = ()

    @property
    def spelling(self) -> str:
        """The level with its options in braces, in the form that the `pin` option of tuning accepts."""
        return f"{self.level}{{{self.options}}}" if self.options else self.level

    @property
    def least_seconds(self) -> float:
        """Its time at the fastest level that was timed, or 0 if none was."""
        return min(filter(None, [self.seconds, *(candidate.seconds for candidate in self.candidates)]), default=0)

    @property
    def full_seconds(self) -> float:
        """Its time at the most accurate level that it could have taken, or 0 if that was not measured."""
        return sum(candidate.seconds or 0 for candidate in self.candidates[:1])


@dataclass(frozen=True)
class Change:
    """One site's move between levels."""

    site: int
    before: str
    after: str


@dataclass(frozen=True)
class Attempt:
    """A plan that the search verified."""

    #: How this plan differs from the previous attempt's. The first attempt is compared with the final plan. Storing
    #: whole plans would take quadratic space.
    changes: tuple[Change, ...]
    #: The sum of its operators' measured times.
    seconds: float | None
    error: float
    #: Whether the error was within the budget, with a statistical margin added for inputs not yet seen.
    passed: bool
    #: The dtype in which this plan keeps a float64 program's values, if the search had that choice.
    storage: str | None = None
    #: The error plus that margin.
    bound: float | None = None


@dataclass(frozen=True)
class Repair:
    """A step in which the search made sites more accurate."""

    #: The ids of the sites that caused or showed too much error.
    blamed: tuple[int, ...]
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Comparison:
    """The least accurate float output of one call, against the original's."""

    #: The output's index. The results are counted first, and then the mutated arguments.
    output: int
    shape: tuple[int, ...]
    #: Whether the call had no influence on the plan.
    held_out: bool
    #: Pairs of the reference and the result: a seeded random sample of finite entries, and the worst entry.
    points: tuple[tuple[float, float], ...]
    largest_difference: float
    #: Counts of result − reference over all finite entries, in equal bins between ± the largest difference.
    histogram: tuple[int, ...]


@dataclass(frozen=True)
class Note:
    """A remark on one line of the program."""

    #: `file:line`, and the text of that line.
    source: str
    code: str
    text: str


@dataclass(frozen=True)
class SizeRange:
    """The least and the greatest value that a dynamic size had in the samples.

    Errors were not measured outside that range, so only the guard covers such calls.
    """

    #: The name that the user declared for the size, or empty.
    name: str
    #: The argument and the axis where the size is first found. An int argument has no axis.
    argument: str
    axis: int | None
    low: int
    high: int

    def __str__(self) -> str:
        place = self.name or (self.argument if self.axis is None else f"axis {self.axis} of {self.argument}")
        return f"{place} at {self.low}" if self.low == self.high else f"{place} from {self.low} to {self.high}"


@dataclass(frozen=True, repr=False)
class ReportFields:
    """The fields of a `Report`. The views take this base class, so that `Report` can import them without a cycle."""

    program: str
    target: str
    threads: int
    sites: tuple[Site, ...]
    budget: float | None = None
    metric: str | None = None
    strategy: str | None = None
    #: The metric's worst value on the samples that the search saw. It includes the error that is assumed for sites with
    #: no visible effect on them.
    error: float | None = None
    #: The metric's worst value on the held-out samples, if there are any.
    holdout_error: float | None = None
    #: Whether a first plan failed on the held-out samples, so that the search went on to use them.
    holdout_used: bool = False
    #: The speedups over the user's program, and over the program compiled at its own precision.
    speedup: float | None = None
    precision_speedup: float | None = None
    #: How often the search ran the program on a sample, timing aside.
    runs: int = 0
    #: What stopped the search early, if anything did.
    stopped_by: Literal["time_limit", "interrupt"] | None = None
    attempts: tuple[Attempt, ...] = ()
    repairs: tuple[Repair, ...] = ()
    #: The time of all operators other than the sites.
    other_seconds: float | None = None
    comparison: Comparison | None = None
    #: Sentences on what the numbers do not show and the reader should know.
    warnings: tuple[str, ...] = ()
    #: The dtype in which a float64 program keeps its values, if the search had that choice.
    storage: str | None = None
    #: Why the search did not choose a narrower dtype for those values.
    storage_reason: str | None = None
    #: Remarks on the lines that widen float32 to float64, and on calls that were not compiled and run in Python.
    notes: tuple[Note, ...] = ()
    #: Whether each call's error is checked at run time, by the guard. A plan that lowers nothing has no guard.
    guard: bool = False
    #: The baseline of `speedup`. Only a file of an earlier release says "interpreter".
    speedup_over: Literal["original", "onnxruntime", "full precision", "interpreter"] = "original"
    #: Whether everything between the inputs and the outputs runs on integers.
    integer_only: bool = False
    sizes: tuple[SizeRange, ...] = ()
    #: What the program's graph was checked against. "interpreter" runs that same graph, so it is not independent.
    reference: Literal["original", "onnxruntime", "onnx.reference", "interpreter"] | None = None
    #: Whether the program is an external command. Times are then for a whole run of it, and `runs` also counts the runs
    #: of the unmodified command and the runs for timing.
    is_command: bool = False

    @property
    def levels(self) -> set[str]:
        """The levels that any site took, or could have taken."""
        return {site.level for site in self.sites} | {each.level for site in self.sites for each in site.candidates}

    def plans(self) -> Iterator[dict[int, str]]:
        """Yields, for each attempt, the level of every site by id."""
        plan = {site.id: site.level for site in self.sites}
        for attempt in self.attempts:
            plan = plan | {change.site: change.after for change in attempt.changes}
            yield plan

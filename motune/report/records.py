"""Defines the data of a tuning report. The fields are public, and are also the keys of its JSON.

A *site* is one matrix product in the program, and an *execution* is one run of it. A *level* is a precision at which a
site can run, and a *plan* is a level for every site. A site is *lowered* if it is not at its most accurate level.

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
    #: The relative error of the site's own result, on exact operands.
    error: float | None
    #: The metric at the program's outputs, with only this site lowered, and to this level.
    output_error: float | None = None


@dataclass(frozen=True)
class Site:
    """One matrix product: where it is, the level that it got, and what was measured of it."""

    id: int
    #: `file:line`, and the text of that line. Both are empty where the program has no source.
    source: str
    code: str
    #: The batch extents, then M, K and N, of the largest execution; and that execution's kernel.
    shape: tuple[int, ...]
    kernel: str
    executions: int
    level: str
    #: The time and the error of the chosen level's `Candidate`. The time is that of all executions.
    seconds: float | None = None
    error: float | None = None
    #: Why the next faster level lost.
    reason: str | None = None
    candidates: tuple[Candidate, ...] = ()
    #: The sites whose results it reads. Where those are many, the ones that reach it through the others are left out.
    reads: tuple[int, ...] = ()
    #: Its estimated part of the error at the outputs, from 0 to 1.
    error_share: float | None = None
    #: The level's options that are not at their defaults, as `indexes=4,seed=1`.
    options: str = ""
    #: What the search assumed, if the samples or the metric said nothing of its error.
    assumption: str | None = None
    #: A description of the lower levels that it also runs at, if it is in a loop that starts at a low precision or in a
    #: solve with iterative refinement.
    correction: str | None = None
    #: The compiled loops around it, from the outermost in, and then its function if that is not the program.
    scope: tuple[str, ...] = ()
    #: The names of the operators between it and the latest product that it reads.
    operators: tuple[str, ...] = ()

    @property
    def spelling(self) -> str:
        """Its level with the options, as `pin` takes it."""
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

    #: The differences from the attempt before, or for the first from the final plan. Whole plans would take quadratic
    #: space.
    changes: tuple[Change, ...]
    #: The sum of its operators' measured times.
    seconds: float | None
    error: float
    #: Whether it was within the budget, with the margin for inputs not yet seen.
    passed: bool
    storage: str | None = None
    #: The error with that margin.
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

    #: Its index among the results and then the mutated arguments.
    output: int
    shape: tuple[int, ...]
    #: Whether the call had no influence on the plan.
    held_out: bool
    #: Pairs of the reference and the result: a seeded random sample of finite entries, and the worst one.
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

    Errors were not measured outside that range, so only the run-time error check (the guard) covers such calls.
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
    #: The metric's worst value on the samples that the search saw, with the error assumed for sites that had no effect.
    error: float | None = None
    #: The same on samples that had no influence on the plan, if there are any.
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
    #: The type in which a float64 program keeps its values, if the search had that choice; and why not a narrower.
    storage: str | None = None
    storage_reason: str | None = None
    #: The lines that widen float32 to float64, and the calls that Python runs.
    notes: tuple[Note, ...] = ()
    #: Whether each call's error is checked at run time, by the guard. A plan that lowers nothing needs none.
    guard: bool = False
    #: The baseline of `speedup`. Only a file of an earlier release says "interpreter".
    speedup_over: Literal["original", "onnxruntime", "full precision", "interpreter"] = "original"
    #: Whether everything between the inputs and the outputs runs on integers.
    integer_only: bool = False
    sizes: tuple[SizeRange, ...] = ()
    #: What the program's graph was checked against. The interpreter runs that graph, so it is no independent check.
    reference: Literal["original", "onnxruntime", "onnx.reference", "interpreter"] | None = None
    #: Whether the program is a command. Times are then of a whole run, and `runs` counts plain and timed ones too.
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

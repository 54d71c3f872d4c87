"""Runs one sample command line for the precision search, and caches its measurements, since each run is costly.

A *plain* run is the unmodified program, and gives the reference results. Every other run is under the `LD_PRELOAD`
library, which intercepts BLAS calls and records a *trace* of its *sites* (one routine called from one call stack). The
*baseline* run lowers no precision. A *survey* is a baseline run that also tries every precision level on copies of the
operands. A candidate run follows a *plan*, which gives each site a level.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from motune.commands.options import Running
from motune.commands.process import Command, Hang, RunFailure
from motune.commands.reference import STDOUT, Reference, Results, read_results
from motune.commands.result_files import ResultFile
from motune.commands.text import Text
from motune.errors import CommandError
from motune.export.preload import Library, Plan, Trace
from motune.ir.types import Array
from motune.report import Comparison
from motune.report.comparison import compare
from motune.search.metrics import Metric, Score, relative_error

#: A candidate run's timeout is the plain run's time multiplied by this factor, plus this many seconds.
_HUNG_FACTOR, _HUNG_SECONDS = 10, 10.0
#: A baseline run may take this many times as long as a candidate run, since a survey tries every level.
_SURVEY_FACTOR = 10
#: Two timings, each from a single run, count as different only if their ratio exceeds this.
_CLEARLY = 1.15


@dataclass(frozen=True)
class Setup:
    """The settings that all samples share: how to run them, and how to score their results."""

    #: Returns the preloaded library, building it on first use, so that a broken command fails before the slow build.
    library: Callable[[], Library]
    running: Running
    files: Sequence[ResultFile]
    metric: Metric
    budget: float
    seed: int


@dataclass(frozen=True)
class Measurement:
    """The trace, scores and time of one run under the preloaded library."""

    trace: Trace
    scores: Sequence[Score] = ()
    #: The shortest wall-clock time among the runs of this plan.
    seconds: float = math.inf
    #: A description of where the error is largest, such as a line of a result file.
    worst_place: str = ""
    #: The data for the report's plots of the least accurate float output.
    comparison: Comparison | None = None
    #: The failure that left the run without scores, if any.
    failure: RunFailure | None = None

    @property
    def error(self) -> float:
        return max((score.error for score in self.scores), default=math.inf)


class SampleCommand:
    """One sample command with its reference results and measurements. The constructor makes the first plain run."""

    def __init__(self, command: Command, setup: Setup) -> None:
        self.command, self._setup, self._running = command, setup, setup.running
        self.runs = 0
        #: The time of each plain run.
        self.plain_seconds: list[float] = []
        #: Whether the latest run lowered a precision. If so, files that are not restored may hold inexact values.
        self.left_lowered = False
        #: The run under the library that lowers nothing. It is unset until `trace` is called.
        self.baseline: Measurement
        self.is_surveyed = False
        self._measurements: dict[Hashable, Measurement] = {}
        written = self.run_plainly()
        #: The names of the result files that this command writes.
        self.written = written.keys() - {STDOUT}
        self._require_fresh(written)
        self.reference = Reference(self._parsed(written), setup.metric, command.words)

    @property
    def measurements(self) -> Sequence[Measurement]:
        """One measurement for each distinct plan that has run."""
        return [*self._measurements.values()]

    def trace(self, *, survey: bool) -> None:
        """Makes the baseline run, which finds the sites. Raises an error if its results are unlike the plain run's."""
        self.is_surveyed, timeout = survey, self._candidate_timeout * _SURVEY_FACTOR
        self.baseline = measured = self._measure(None, max(timeout, self._running.timeout), survey=survey)
        if measured.failure:
            raise CommandError(
                f"{self.command} ran once, and a second run with nothing lowered was not like it: {measured.failure}\n"
                "It must give the same results each time. Leave out lines that vary, such as dates, with --match"
            )
        self._require_repeatable(measured.error, measured.worst_place)

    def measure(self, plan: Plan, *, again: bool = False) -> Measurement:
        """Returns the measurement under a plan, running the command only if none is cached.

        `again` forces another run, to time the plan once more, and the shorter time is kept. A plan that lowers nothing
        needs no run: it gets the baseline's measurement, with the shortest time of a plain run.
        """
        lowered = frozenset((key, choice.level) for key, choice in plan.choices.items() if choice.level)
        if not lowered:
            return replace(self.baseline, seconds=min(self.plain_seconds))
        # The cache key also has the sites that the plan omits. The library may give such a site the level of a listed
        # site of similar shape, so omitting a site differs from listing it at full precision.
        key = lowered, frozenset(site.key for site in self.baseline.trace.sites if site.key not in plan.choices)
        if (before := self._measurements.get(key)) is None or again:
            self.left_lowered = True
            now = self._measure(plan, min(self._candidate_timeout, self._running.timeout))
            self._measurements[key] = replace(before, seconds=min(before.seconds, now.seconds)) if before else now
        return self._measurements[key]

    def has_quicker_sites(self, plan: Plan) -> bool:
        """Whether the plan clearly cuts the time spent in BLAS calls, and does not clearly slow the whole run.

        The program must also make the same calls as in the baseline run, or the two times would not be comparable.
        """
        measured, plain = self.measure(plan), min(self.plain_seconds)
        before, after = ({site.key: site for site in each.trace.sites} for each in (self.baseline, measured))
        is_same = before.keys() == after.keys() and all(before[key].calls == after[key].calls for key in before)
        own, lowered = (sum(site.seconds for site in sites.values()) for sites in (before, after))
        return is_same and lowered * _CLEARLY < own and measured.seconds < plain * _CLEARLY

    def run_plainly(self) -> dict[str, bytes]:
        """Makes a plain run, records its time, and returns the results that it wrote, by name.

        A failure raises a `CommandError` that ends tuning, since the program is at fault.
        """
        try:
            seconds, written = self._run(self._running.environment, self._running.timeout)
        except Hang as hang:
            raise CommandError(f"{hang}; raise --timeout, or give it a smaller sample") from None
        except RunFailure as failure:
            raise CommandError(
                f"{failure}\nThis was a plain run, with no library; make it succeed by itself first"
            ) from None
        self.plain_seconds.append(seconds)
        self.left_lowered = False
        return written

    @property
    def _candidate_timeout(self) -> float:
        return _HUNG_FACTOR * max(self.plain_seconds) + _HUNG_SECONDS

    def _measure(self, plan: Plan | None, timeout: float, survey: bool = False) -> Measurement:
        """Runs the command once under the library, and scores it. A `RunFailure` is recorded instead of raised."""
        with self._setup.library().prepare(plan, survey=survey, environment=self._running.environment) as run:
            try:
                seconds, written = self._run(run.environment, timeout)
                pairs = self.reference.pairs(self._parsed(written))
            except RunFailure as failure:
                return Measurement(run.trace(), failure=failure.with_traceback(None))
            scores = self.reference.scores(pairs)
            place = self.reference.worst_place(pairs, scores)
            return Measurement(run.trace(), scores, seconds, place, _comparison(pairs, self._setup.seed))

    def _run(self, environment: Mapping[str, str] | None, timeout: float) -> tuple[float, dict[str, bytes]]:
        """Runs the command, and restores the result files. Returns its time and each result's bytes by name."""
        self.runs += 1
        with contextlib.ExitStack() as afterwards:
            for file in self._setup.files:
                afterwards.callback(file.restore)
            finished = self.command.capture(environment, timeout)
            written = {str(file.path): data for file in self._setup.files if (data := file.written()) is not None}
        return finished.seconds, written | ({STDOUT: finished.stdout} if self._running.reads_stdout else {})

    def _parsed(self, written: Mapping[str, bytes]) -> Results:
        results: dict[str, Array | Text] = {}
        for name, data in written.items():
            try:
                results |= read_results(name, data, self._running.match)
            except RunFailure as failure:
                raise RunFailure(f"after {self.command}, {failure}") from None
        return results

    def _require_fresh(self, written: Mapping[str, bytes]) -> None:
        """Raises an error if the run wrote no result, or appended to a result file that already existed."""
        if not written:
            raise missing_result(str(self.command), self._setup.files)
        for file in self._setup.files:
            if file.extends_original(written.get(str(file.path), b"")):
                raise CommandError(
                    f"{self.command} adds to the end of {file.path}, whose earlier numbers would pass for results; "
                    "move that file away first"
                )

    def _require_repeatable(self, error: float, place: str) -> None:
        if error > self._setup.budget:
            raise CommandError(
                f"two runs of {self.command} with nothing lowered differ by {error:.2g} under "
                f"{self._setup.metric.name}, which is over the budget, at {place}. If that is a timing, pick the lines "
                "of results with --match PATTERN, or leave lines out as in --match '^(?!.*elapsed)'. Otherwise fix "
                "the program's random seed, or raise the budget"
            )


def missing_result(who: str, files: Sequence[ResultFile]) -> CommandError:
    """Returns the error for result files that were not written. `who` names the command or commands."""
    stale = "; a file that was there before does not count" if any(file.path.exists() for file in files) else ""
    names = " or ".join(str(file.path) for file in files)
    return CommandError(
        f"{who} did not write {names}{stale}. Give --result the file that it writes, or - for its output"
    )


def _comparison(pairs: Sequence[tuple[Array, Array]], seed: int) -> Comparison | None:
    """Returns the report's comparison of the least accurate float output. A tie goes to the largest output."""
    floats = [number for number, (expected, _) in enumerate(pairs) if expected.dtype.kind in "fc" and expected.size]
    worst = max(floats, key=lambda number: (relative_error(*pairs[number]), pairs[number][0].size), default=None)
    return None if worst is None else compare(worst, *pairs[worst], held_out=False, seed=seed)

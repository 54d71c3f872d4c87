"""A sample command, and every run that it has had. A run is costly, so each is counted, and none is made twice."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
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

#: A candidate has hung once it takes this many times as long as the plain run, and this many seconds more.
_HUNG_FACTOR, _HUNG_SECONDS = 10, 10.0
#: A survey may take this many times as long as a candidate, since it tries every level.
_SURVEY_FACTOR = 10
#: Single timings that differ by this factor are not taken for chance.
_CLEARLY = 1.15


@dataclass(frozen=True)
class Setup:
    """How every sample is run and judged."""

    #: Builds the library, or gives it again. A command that fails by itself need not wait for that.
    library: Callable[[], Library]
    running: Running
    files: Sequence[ResultFile]
    metric: Metric
    budget: float
    seed: int


@dataclass(frozen=True)
class Measurement:
    """One run under the library."""

    trace: Trace
    scores: Sequence[Score] = ()
    #: The least over the runs of this plan.
    seconds: float = math.inf
    #: Where its error is largest, in words, and the comparison of that output.
    worst_place: str = ""
    comparison: Comparison | None = None
    #: Why it has no scores, if it has none.
    failure: RunFailure | None = None

    @property
    def error(self) -> float:
        return max((score.error for score in self.scores), default=math.inf)


class SampleCommand:
    """Making one runs the command with no library, which gives the reference."""

    def __init__(self, command: Command, setup: Setup) -> None:
        self.command, self._setup, self._running = command, setup, setup.running
        self.runs = 0
        #: The times of the runs with no library.
        self.plain_seconds: list[float] = []
        #: Whether the last run, whose other files are still there, was under a plan.
        self.left_lowered = False
        #: The run under the library that lowers nothing. `trace` makes it.
        self.baseline: Measurement
        self.is_surveyed = False
        self._measurements: dict[Hashable, Measurement] = {}
        with self._as_plain_run():
            seconds, written = self._run(self._running.environment, self._running.timeout)
        #: The names of the result files that this command writes.
        self.written = written.keys() - {STDOUT}
        self._require_fresh(written)
        self.reference = Reference(self._parsed(written), setup.metric, command.words)
        self.plain_seconds.append(seconds)

    @property
    def measurements(self) -> Sequence[Measurement]:
        """Of the runs under plans."""
        return [*self._measurements.values()]

    def trace(self, *, survey: bool) -> None:
        """Runs it with nothing lowered, to find its sites. That also shows whether its results repeat."""
        self.is_surveyed, timeout = survey, self._candidate_timeout * _SURVEY_FACTOR
        self.baseline = measured = self._measure(None, max(timeout, self._running.timeout), survey=survey)
        if measured.failure:
            raise CommandError(
                f"{self.command} ran once, and a second run with nothing lowered was not like it: {measured.failure}\n"
                "It must give the same results each time. Leave out lines that vary, such as dates, with --match"
            )
        self._require_repeatable(measured.error, measured.worst_place)

    def measure(self, plan: Plan, *, again: bool = False) -> Measurement:
        """The run under a plan. It is only made `again` for a second time."""
        lowered = frozenset((key, choice.level) for key, choice in plan.choices.items() if choice.level)
        if not lowered:
            return replace(self.baseline, seconds=min(self.plain_seconds))
        # A site that the plan does not list may take the level of a like one.
        key = lowered, frozenset(site.key for site in self.baseline.trace.sites if site.key not in plan.choices)
        if (before := self._measurements.get(key)) is None or again:
            self.left_lowered = True
            now = self._measure(plan, min(self._candidate_timeout, self._running.timeout))
            self._measurements[key] = replace(before, seconds=min(before.seconds, now.seconds)) if before else now
        return self._measurements[key]

    def has_quicker_sites(self, plan: Plan) -> bool:
        """Whether the same calls as with nothing lowered took clearly less time, and the run not clearly more."""
        measured, plain = self.measure(plan), min(self.plain_seconds)
        before, after = ({site.key: site for site in each.trace.sites} for each in (self.baseline, measured))
        is_same = before.keys() == after.keys() and all(before[key].calls == after[key].calls for key in before)
        own, lowered = (sum(site.seconds for site in sites.values()) for sites in (before, after))
        return is_same and lowered * _CLEARLY < own and measured.seconds < plain * _CLEARLY

    def run_plainly(self) -> None:
        """Times it with no library once more."""
        with self._as_plain_run():
            seconds, _ = self._run(self._running.environment, self._running.timeout)
        self.plain_seconds.append(seconds)
        self.left_lowered = False

    @property
    def _candidate_timeout(self) -> float:
        return _HUNG_FACTOR * max(self.plain_seconds) + _HUNG_SECONDS

    def _measure(self, plan: Plan | None, timeout: float, survey: bool = False) -> Measurement:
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
        """The seconds that it took, and by name what it wrote."""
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

    @contextlib.contextmanager
    def _as_plain_run(self) -> Iterator[None]:
        """A failure with no library is the program's own, and ends the tuning."""
        try:
            yield
        except Hang as hang:
            raise CommandError(f"{hang}; raise --timeout, or give it a smaller sample") from None
        except RunFailure as failure:
            raise CommandError(
                f"{failure}\nThis was a plain run, with no library; make it succeed by itself first"
            ) from None


def missing_result(who: str, files: Sequence[ResultFile]) -> CommandError:
    stale = "; a file that was there before does not count" * any(file.path.exists() for file in files)
    names = " or ".join(str(file.path) for file in files)
    return CommandError(
        f"{who} did not write {names}{stale}. Give --result the file that it writes, or - for its output"
    )


def _comparison(pairs: Sequence[tuple[Array, Array]], seed: int) -> Comparison | None:
    """Of the least accurate float output, or of the largest among equals."""
    floats = [number for number, (expected, _) in enumerate(pairs) if expected.dtype.kind in "fc" and expected.size]
    worst = max(floats, key=lambda number: (relative_error(*pairs[number]), pairs[number][0].size), default=None)
    return None if worst is None else compare(worst, *pairs[worst], held_out=False, seed=seed)

"""Drives `motune.tune_command`: finds the fastest precisions for an external program's BLAS calls within a budget.

Each sample command first has a *plain* run, with no library, for its reference results. A run under the `LD_PRELOAD`
library then finds its *sites* (one BLAS routine called from one call stack). The search in `motune.search` picks a
precision *level* for each site, and held-out commands check that *plan*. Last come the report and the limits of the
*guard*, the run-time check that redoes a call at full precision.

The search describes a plan as a *setting*, which has the index of each site's level, 0 being the most accurate. A
*trial* is a setting with its measured errors.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from motune.archive import Origin
from motune.backends.cpu import Target
from motune.commands.evaluator import CommandEvaluator
from motune.commands.limits import guarded
from motune.commands.options import Running
from motune.commands.process import Command
from motune.commands.reporting import blas_threads, completed, program_name
from motune.commands.result_files import ResultFile
from motune.commands.samples import SampleCommand, Setup, missing_result
from motune.commands.sites import library_with, offered_levels, site_levels, site_places, surveyed_sites
from motune.commands.tuned import TunedCommand
from motune.driver.captures import split_holdout
from motune.driver.pins import pins_among
from motune.errors import ArgumentError, BudgetError, CommandError
from motune.levels import BlockedLevel
from motune.report import Report
from motune.search.attempt import Attempt, Goal, search_with_holdout
from motune.search.environment import Progress
from motune.search.evaluator import Errors, Setting
from motune.search.findings import Ending
from motune.search.metrics import Metric
from motune.search.state import Search, Trial
from motune.search.unread import limit_unread_sites

#: A search over N sites may run each sample N times plus this many, or 2N-1 times if that is more. The count includes
#: the plain run, and the run that finds the sites.
_SPARE_RUNS = 8
#: The extra runs for a second search, which follows a failed held-out check and reuses the first search's runs.
_RETRY_RUNS = 2


@dataclass
class Request:
    """The user's tuning options, other than the commands and how to run them."""

    #: The budget, strategy and levels. `goal.pin` starts empty, and is filled from `pins` once the sites are known.
    goal: Goal
    #: The levels that the user fixes, by site id or by a pattern of source locations.
    pins: Mapping[int | str, str]
    metric: Metric
    #: The name of the CPU to tune for. None means the host: this machine, or later the machine that loads the result.
    target: str | None
    is_guarded: bool
    seed: int
    #: When the search must stop, on the `time.monotonic` clock.
    deadline: float
    progress: Progress = lambda activity, runs, expected: None


def tune_commands(
    commands: Sequence[Command], holdout: Sequence[Command] | None, running: Running, request: Request
) -> TunedCommand:
    """Runs the search, and returns the plan with its report. If `holdout` is None, it is drawn from `commands`."""
    goal, target = request.goal, Target.named(request.target)
    target.require_runnable()
    if not goal.budget >= 0:
        raise ArgumentError(f"the budget is {goal.budget:g}, and must be a number of at least 0")
    if holdout is None:
        commands, holdout = split_holdout(commands, request.seed)
    offered = offered_levels(target, goal.levels, "levels")
    needed = {*offered, *offered_levels(target, request.pins.values(), "pin")}
    library = functools.cache(lambda: library_with(target, needed))

    with contextlib.ExitStack() as kept:
        files = [kept.enter_context(ResultFile(path)) for path in running.files]
        setup = Setup(library, running, files, request.metric, goal.budget, request.seed)
        all_samples = _first_runs([*commands, *holdout], setup, request.progress)
        warnings = tuple(_check_digits(all_samples, goal.budget))
        samples, held = all_samples[: len(commands)], all_samples[len(commands) :]
        for sample in all_samples:
            request.progress("finding the sites", 1, 0)
            # A survey also times every level, and is slow. `surveyed_sites` surveys other samples only if needed.
            sample.trace(survey=sample is samples[0])
        places = dict(enumerate(site_places(surveyed_sites(samples)), 1))
        request = replace(request, goal=replace(goal, pin=pins_among(request.pins, places)))
        with _ending_with_plain_runs(all_samples):
            attempt = functools.partial(_CommandAttempt, request, offered, {*held})
            evaluator, findings = search_with_holdout(attempt, samples, held)

    # If a second search used the held-out samples, the report must not present them as an independent check.
    plan, held = evaluator.plan(findings.chosen.setting), [] if findings.used_holdout else held
    report = Report(program_name(all_samples), target.name, blas_threads(running.environment), (), is_command=True)
    report = replace(report, budget=goal.budget, metric=request.metric.name, strategy=goal.strategy, warnings=warnings)
    report = completed(report, evaluator, findings, held)
    if request.is_guarded:
        plan = guarded(plan, (sample.measure(plan).trace for sample in all_samples), findings.headroom(goal.budget))
    report = replace(report, guard=any(choice.limits for choice in plan.choices.values()))
    return TunedCommand(plan, report, request.target, Origin.here(target))


def _first_runs(commands: Sequence[Command], setup: Setup, progress: Progress) -> list[SampleCommand]:
    """Makes each command's reference run, and checks that every result file is written by at least one command."""
    progress("a plain run", 0, 0)
    samples = [SampleCommand(command, setup) for command in commands]
    if unwritten := [file for file in setup.files if not any(str(file.path) in x.written for x in samples)]:
        raise missing_result("the commands" if samples[1:] else str(commands[0]), unwritten)
    return samples


def _check_digits(samples: Sequence[SampleCommand], budget: float) -> Iterator[str]:
    """Checks that the results are printed with enough digits to show an error as small as the budget.

    Yields a warning if some outputs have too few digits, or if all are integers. Raises an error if all have too few.
    """
    resolutions = [each for sample in samples for each in sample.reference.resolutions()]
    if not resolutions:
        yield "The results are all whole numbers, so they only show whether a plan changes them."
    if coarse := [(error, place) for error, place in resolutions if error > budget > 0]:
        error, place = min(coarse)
        problem = f"{place} has too few digits for a budget of {budget:g}: they can hide an error of {error:.1e}"
        if len(coarse) == len(resolutions):
            raise CommandError(f"{problem}, and no result has more. Print more digits, or raise the budget")
        yield f"Not every result could be checked: {problem}. Print more digits, unless it is a constant."


@contextlib.contextmanager
def _ending_with_plain_runs(samples: Sequence[SampleCommand]) -> Iterator[None]:
    """On leaving the block, makes a plain run of each command whose latest run was at lowered precision.

    Only the result files are restored after each run. Any other file that a command writes would be left with inexact
    values, which the plain run overwrites. The runs are also made after a `BudgetError`, but after no other exception.
    """

    def overwrite_lowered() -> None:
        for sample in samples:
            if sample.left_lowered:
                sample.run_plainly()

    try:
        yield
    except BudgetError:
        overwrite_lowered()
        raise
    overwrite_lowered()


class _CommandAttempt(Attempt[SampleCommand, CommandEvaluator]):
    """One search over sample commands. `Attempt` runs the strategy and checks its result, through the methods here.

    `holdout` has the commands that check this search's plan, and `held` those that were held out of the first search.
    If that search's plan fails on them, a second search has them among its `samples`. `ending` says whether the first
    search was cut short.
    """

    def __init__(
        self,
        request: Request,
        offered: Sequence[BlockedLevel],
        held: set[SampleCommand],
        samples: Sequence[SampleCommand],
        holdout: Sequence[SampleCommand],
        ending: Ending,
    ) -> None:
        super().__init__(program_name(samples), request.goal, request, holdout, ending)
        sites, budget = surveyed_sites(samples), self.goal.budget
        levels = site_levels(sites, offered, dict(self.goal.pin))
        self.evaluator = CommandEvaluator(samples, sites, levels, request.metric, budget, self.checkpoint)
        retry = 0 if held.isdisjoint(samples) else _RETRY_RUNS
        self.search = Search(self.evaluator, budget, max_runs=len(sites) + max(_SPARE_RUNS, len(sites) - 1) + retry)

    def adjusted(self, best: Trial) -> tuple[Trial, dict[int, str]]:
        """Returns the best trial with more precision for sites that have no measurable effect on the results.

        Such a site would otherwise get the lowest level. The dict has a sentence for the report on each, by site index.
        """
        # Finding those sites takes extra runs, which only a search that was not cut short may make.
        return limit_unread_sites(self.search, self.evaluator, best, self.ending is Ending.FINISHED, is_opaque=True)

    def held_out_errors(self, setting: Setting) -> Errors:
        return self.evaluator.errors_on(self.holdout, setting)

    def race(self, fast: Setting, safe: Setting) -> Callable[[], tuple[float, float, float]] | None:
        """Returns a function that times whole runs, to confirm the speedup. Returns None if `fast` lowers nothing.

        `fast` is the chosen setting, and `safe` the most accurate. Each call of the function adds a round of runs, and
        returns the best times so far under `fast`, under `safe` and with no library, summed over the samples. The first
        round reuses the runs that verified the settings, but adds a second plain run, since the first had cold caches.
        """
        plans, rounds = {setting: self.evaluator.plan(setting) for setting in (fast, safe)}, itertools.count()
        samples = self.evaluator.samples

        def times() -> tuple[float, float, float]:
            again = next(rounds) > 0
            for sample in samples:
                self.checkpoint("timing plans")
                for plan in plans.values():
                    sample.measure(plan, again=again)
                if again or len(sample.plain_seconds) < 2:
                    sample.run_plainly()
            first, second = (sum(x.measure(plans[setting]).seconds for x in samples) for setting in (fast, safe))
            return first, second, sum(min(sample.plain_seconds) for sample in samples)

        return times if any(choice.level for choice in plans[fast].choices.values()) else None

    def is_exempt(self, trial: Trial) -> bool:
        """Whether to keep a trial even if whole runs are no faster under it.

        A trial is kept if it lowers nothing, or if its BLAS calls are clearly faster on every sample. Such a gain can
        be lost in the noise of a long start-up, such as an interpreter's.
        """
        plan, samples = self.evaluator.plan(trial.setting), self.evaluator.samples
        return super().is_exempt(trial) or all(sample.has_quicker_sites(plan) for sample in samples)

    def failure(self) -> str:
        """Describes how a run failed even under the most accurate setting, with advice."""
        runs = self.evaluator.measurements(self.evaluator.samples, self.search.most_accurate)
        return f"{next(each.failure for each in runs if each.failure)}\nPin more accurate levels"

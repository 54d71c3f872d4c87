"""Implements the search's `Evaluator` by compiling a program's candidate plans and running them on the samples.

A *site* is one matrix product, and a *level* is a precision at which it can run. A *decision* chooses one site's level,
or float32 storage for a float64 program. A *setting* has one choice index per decision. Index 0 is the most accurate,
and a decision at any other is *lowered*. A *plan* is a setting in the form that the compiler takes. Samples whose
arguments differ in shape or type have different graphs.

There are five measurements. `survey` finds each site's *local error*: the error of that product alone, given exact
operands. `gains` estimates the factor by which a local error reaches the outputs. `shadow` runs a setting op by op, and
`errors` runs it compiled. `costs` and `race` take times.

The *guard* is a tuned program's run-time error check. Its error model also runs here, and its predictions for one call
are an `Observation`. They cover errors that few samples would miss: those of *silent* sites, which have no effect on
any sample's outputs, and *flips*, in which rounding changes a comparison or an argmax that is a *near-tie*.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property

import numpy as np

from motune.backends.backend import Executable
from motune.errors import CheckError
from motune.guard.observation import Observation
from motune.guard.ties import REACH
from motune.ir.analysis.sites import Site, planned_levels, sites
from motune.ir.graph import Graph, Op
from motune.ir.plan import LEVEL, Choice, Plan
from motune.ir.types import Array
from motune.levels import level_named
from motune.search.baseline import Baseline
from motune.search.candidates import Candidate, compile_for_timing, scratch_inputs
from motune.search.decisions import level_plan, merge_sites
from motune.search.environment import Environment
from motune.search.evaluator import MOST_FALLBACKS, Cost, Decision, Errors, Profile, Setting, Shadow
from motune.search.flow import DecisionFlow
from motune.search.metrics import Sample, Score, relative_error
from motune.search.parallel import ParallelVerifier
from motune.search.profiler import profile_levels
from motune.search.rating import Ratings, rate_sites
from motune.search.shadow import Rerun, ShadowRunner
from motune.search.silence import tie_density
from motune.search.storage import STORAGE_ERRORS, fits_narrow_range, has_wide_values
from motune.search.timing import seconds_of, take_turns
from motune.search.worker import Question

#: The survey runs at most this many executions of one site, evenly spread, at every level.
_SURVEYED_EXECUTIONS = 4
#: The seconds that one timing may take, unless its minimum number of rounds takes longer.
_TIMING_SECONDS = 1.5
#: A site's gain is a rough estimate, so it rules a choice out only if it predicts this many times the budget.
_HOPELESS = 2.0
#: The expected number of flipped outcomes, per call that is within one standard deviation of a tie.
_FLIPS_PER_GAP = 1 / math.sqrt(2 * math.pi)


def _iteration_counters() -> dict[tuple[Sample, Op], Iterator[int]]:
    """Returns a counter per sample and product, which numbers the executions of a product inside a loop."""
    return defaultdict(itertools.count)


class MeasuredEvaluator:
    """An `Evaluator` with one decision per site, and then `storage` if the program's values fit float32.

    `decide` builds the decisions from the sites. `checkpoint` is called with a label before each measurement, and may
    stop the search by raising an exception. A setting that is over `budget` on one sample does not run on the rest.
    With a `parallel`, settings are verified by its workers.
    """

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Sample],
        decide: Callable[[Sequence[Site]], Sequence[Decision]],
        context: Environment,
        checkpoint: Callable[[str], None],
        storage: Decision | None = None,
        budget: float = math.inf,
        parallel: ParallelVerifier | None = None,
    ) -> None:
        self._parallel, self._budget, self.metric = parallel, budget, context.metric
        self._graph, self._samples, self._context, self._checkpoint = graph, samples, context, checkpoint
        self._groups = self._by_graph(samples)
        self.sites = merge_sites(context.analysis(sites, graph) for graph in (graph, *self._groups))
        self.decisions = list(decide(self.sites))
        self.runs = 0
        #: How long it took to verify the latest lowered setting that was within the budget.
        self.verifying_seconds = 0.0
        #: The loop schedules and refined solves that `corrections.py` has chosen. `plan` adds them to every plan.
        self.corrections: tuple[Choice, ...] = ()
        #: What `costs` and `survey` found, once they have run.
        self.profile: Profile | None = None
        self.local_errors: Sequence[Sequence[float]] | None = None

        self._levels = [[*map(level_named, decision.choices)] for decision in self.decisions]
        self._storage = [storage] if storage and self._can_narrow() else []
        self.decisions += self._storage
        self._flow = DecisionFlow(self._groups, self.sites, len(self.decisions), context)
        self._runner = ShadowRunner(context)
        self._baseline = Baseline()
        self._shadows: dict[tuple[Setting, int | None], Shadow] = {}
        #: Every score so far, for `pooled_bounds`. It is indexed by plan, then run, then output, then sample.
        self._scored: dict[Plan, list[list[list[Score]]]] = defaultdict(list)
        #: By decision, the choices that are not worth timing.
        self._hopeless: dict[int, list[int]] = {}
        #: Each sample's scores and observation at full precision, reused for plans that lower none of its sites.
        self._exact: dict[Sample, tuple[list[Score], Observation | None]] = {}
        # Each graph's latest executable. Keeping it alive lets the next executable reuse its packed constants.
        self._latest: dict[Graph, Candidate] = {}

    @property
    def site_count(self) -> int:
        return len(self.sites)

    def close(self) -> None:
        self._baseline.close()
        self._latest.clear()

    def plan(self, setting: Setting) -> Plan:
        """Returns the plan for a setting: its levels, its storage type and the current corrections."""
        chosen = zip(self.sites, self.decisions, setting, strict=False)
        plan = level_plan(self.sites, {site.id: decision.choices[index] for site, decision, index in chosen})
        rest = zip(self._storage, setting[len(self.sites) :], strict=True)
        stored = (Choice(d.kind, d.key, d.choices[index]) for d, index in rest if index)
        return Plan((*plan.choices, *stored, *self.corrections))

    @property
    def costs(self) -> Sequence[Sequence[Cost]]:
        """The time of each choice of each decision. The first use profiles the program."""
        if self.profile is None:
            checkpoint = functools.partial(self._checkpoint, "timing levels")
            self._settle(checkpoint)
            self.profile = self._measure(checkpoint)
        return self.profile.costs

    def _measure(self, checkpoint: Callable[[], None]) -> Profile:
        """Times every choice but the hopeless ones, to which `widened` gives an infinite cost."""
        calls = [(graph, group[0].arrays, len(group)) for graph, group in self._groups.items()]
        timed = [x.without(self._hopeless.get(index, ())) for index, x in enumerate(self.decisions)]
        profile = profile_levels(calls, timed, self._context, self._timing_seconds(), checkpoint)
        return profile.widened(timed, self.decisions)

    def rule_out_hopeless(self) -> None:
        """Excludes from timing each choice whose error is too large to be worth trying.

        Such a choice has a local error over the budget, and that error times the site's gain is over `_HOPELESS` times
        the budget. A site with no known gain keeps all its choices. Nothing is excluded unless the budget can be read
        as a relative error.
        """
        tolerance = self.metric.tolerance(self._budget)
        if tolerance.floats is None or tolerance.is_absolute or self.local_errors is None:
            return
        for index, (errors, gain) in enumerate(zip(self.local_errors, self.gains, strict=True)):
            limit = tolerance.floats * max(1, _HOPELESS / gain) if gain else math.inf
            self._hopeless[index] = [choice for choice, error in enumerate(errors) if choice and error > limit]

    def related(self, decision: int) -> Set[int]:
        return self._flow.related(decision)

    def feeding(self, output: int) -> Set[int]:
        """Returns the decisions that can change one entry of `Errors`. The last entry may be for near-ties."""
        if output == self._metric_entries:
            return self._tie_feeders
        return self._flow.reaching(output) if self.metric.is_per_output else set(range(len(self.decisions)))

    def local_error(self, decision: int, choice: int) -> float:
        """Returns a site's local error at one choice, or the level's typical error if `survey` has not run."""
        return self.local_errors[decision][choice] if self.local_errors else self._usual_error(decision, choice)

    def _usual_error(self, decision: int, choice: int) -> float:
        """Returns the typical relative error of a choice's level, or 0 for the site's original precision."""
        level = self._levels[decision][choice]
        return 0.0 if level == self.sites[decision].level else level.nominal_error

    @cached_property
    def _ratings(self) -> Ratings:
        """The sites' gains and the silent sites, from one run with each site at its first lowered choice."""
        lowered = self.plan(tuple(int(len(levels) > 1) for levels in self._levels) + (0,) * len(self._storage))
        if not lowered.choices:
            return Ratings({}, frozenset())
        self.runs += 1
        return rate_sites(self._groups, lowered, self._context, functools.partial(self._checkpoint, "rating sites"))

    @property
    def gains(self) -> Sequence[float | None]:
        """For each decision, the estimated ratio of the outputs' relative error to its local error, or None."""
        return [self._ratings.gains.get(x.key) if x.kind == LEVEL else None for x in self.decisions]

    @cached_property
    def silent(self) -> frozenset[int]:
        """The decisions of the silent sites, whose values have no effect on the outputs of any sample."""
        return frozenset(self._flow.indices[key] for key in self._ratings.silent)

    def assumed(self, setting: Setting) -> dict[int, float]:
        """Returns each output's relative error if the silent sites' local errors reached it in full."""
        if not (silent := self.silent):
            return {}
        flow = self._flow
        errors = {number: self._joint_error(silent & flow.reaching(number), setting) for number in flow.last_sites}
        return {number: error for number, error in errors.items() if error}

    def _joint_error(self, decisions: Set[int], setting: Setting) -> float:
        """Adds these decisions' local errors in quadrature."""
        return math.hypot(*(self.local_error(decision, setting[decision]) for decision in decisions))

    def survey(self, *, keep_results: bool) -> Sequence[Sequence[float]]:
        """Runs op by op at full precision, and returns the local errors, indexed by decision and then by choice.

        `keep_results` stores every product's result on every sample, for `shadow` to compare with.
        """
        errors, iterations = [[0.0] * len(levels) for levels in self._levels], _iteration_counters()

        def visit(sample: Sample, surveyed: Set[Op], op: Op, index: int, result: Array, rerun: Rerun) -> None:
            if keep_results:
                self._baseline[sample, op, next(iterations[sample, op])] = result
            for choice, level in enumerate(self._levels[index] if op in surveyed else ()):
                other = rerun(level)
                error = 0.0 if other is result else relative_error(result, other)
                errors[index][choice] = max(errors[index][choice], error)

        for graph, group in self._groups.items():
            surveyed = {
                op
                for site in self._context.analysis(sites, graph)
                for op in site.executions[:: math.ceil(len(site.executions) / _SURVEYED_EXECUTIONS)]
            }
            # Only a graph's first sample tries every level. The others run just to have their results kept.
            for sample in group if keep_results else group[:1]:
                watch = functools.partial(visit, sample, surveyed if sample is group[0] else set())
                self._shadow_run(graph, sample, Plan(), watch)
        self.runs += 1
        self._runner.release()
        for index in self.silent:
            # Operands that are all zeros show no error at any level.
            errors[index] = [error or self._usual_error(index, choice) for choice, error in enumerate(errors[index])]
        self.local_errors = errors + self._storage_errors
        return self.local_errors

    def shadow(self, setting: Setting, probe: int | None = None) -> Shadow:
        """Runs a setting op by op, and returns each site's worst error against the results that `survey` kept.

        The site of decision `probe` also runs at each of its other choices. Only the latest result is cached.
        """
        if (setting, probe) in self._shadows:
            return self._shadows[setting, probe]
        distance = self._context.metric.distance
        # A shadow run stores values at full width, so only verification shows what storage adds to the sites' errors.
        unmeasured = [[0.0] * len(levels) for levels in self._levels] + self._storage_errors
        errors = [row[choice] for row, choice in zip(unmeasured, setting, strict=True)]
        probed, iterations = [] if probe is None else unmeasured[probe], _iteration_counters()

        def visit(sample: Sample, op: Op, index: int, result: Array, rerun: Rerun) -> None:
            # A lower level may take a loop further, or down another branch, than the survey went.
            if (key := (sample, op, next(iterations[sample, op]))) not in self._baseline:
                return
            if (expected := self._baseline[key]).shape != result.shape:
                return
            errors[index] = max(errors[index], distance(expected, result))
            for choice, level in enumerate(self._levels[index] if index == probe else ()):
                probed[choice] = max(probed[choice], distance(expected, rerun(level)))

        for graph, group in self._groups.items():
            for sample in group:
                self._shadow_run(graph, sample, self.plan(setting), functools.partial(visit, sample))
        self.runs += 1
        self._shadows = {(setting, probe): Shadow(errors, probed)}
        return self._shadows[setting, probe]

    def errors(self, setting: Setting) -> Errors:
        """Verifies a setting: runs it as the compiled program on the samples, and measures the outputs."""
        # Stopping at the first sample over the budget is valid only if later samples cannot bring the error down.
        can_stop = any(setting) and self.metric.pools_worst
        start = time.monotonic()
        errors = self.errors_on(self._samples, setting, self._budget if can_stop else math.inf)
        if any(setting) and errors.worst <= self._budget:
            self.verifying_seconds = time.monotonic() - start
        self.runs += 1
        return errors

    def rough_errors(self, setting: Setting) -> Errors:
        """Like `errors`, but on only the first sample of each graph."""
        self.runs += 1
        return self.errors_on([group[0] for group in self._groups.values()], setting, is_evidence=False)

    def errors_on(
        self, samples: Sequence[Sample], setting: Setting, enough: float = math.inf, is_evidence: bool = True
    ) -> Errors:
        """Runs a setting as the compiled program on these samples, and returns the errors of its outputs.

        It stops after the first sample with an error above `enough`. With `is_evidence`, the scores are kept for
        `pooled_bounds`. In the result, `measured` combines the samples' errors (usually the worst), and `bounds` adds a
        margin for inputs not yet seen.
        """
        metric, scores, observations = self.metric, defaultdict(list), []
        bound = metric.bound
        question = Question(self.plan(setting), metric.tolerance(self._budget), self._noise(setting))
        try:
            with contextlib.closing(self._scores(samples, question)) as rows:
                for row, observation in rows:
                    observations += [observation] if observation else []
                    for output, score in enumerate(row):
                        scores[output].append(score)
                    if any(score.error > enough for score in row):
                        # Adds no margin: over so few samples it would be wide, and would fail outputs that are fine.
                        bound = metric.pool
                        break
        except CheckError:
            figures = (math.inf,) * (self._metric_entries + bool(self._tie_feeders))
            return Errors(figures, figures, metric.power, failed_check=True)
        # One list of the samples' scores per output.
        columns = [scores[output] or [Score(0.0)] for output in range(max(self._metric_entries, len(scores)))]
        if is_evidence:
            self._scored[question.plan].append(columns)
        errors = Errors(tuple(map(metric.pool, columns)), tuple(map(bound, columns)), metric.power)
        if any(setting):
            relative = tuple(max(score.relative or 0 for score in column) for column in columns)
            errors = replace(
                errors, predicted_flips=max(map(metric.predicted_flips, columns), default=0), relative=relative
            )
        return self._with_ties(errors, observations, setting) if self._tie_feeders else errors

    def pooled_bounds(self, setting: Setting) -> list[float]:
        """Returns `Errors.bounds` over all the samples that a setting has run on, without the entry for near-ties."""
        by_output = zip(*self._scored[self.plan(setting)], strict=False)
        return [self.metric.bound([*itertools.chain(*runs)]) for runs in by_output]

    def _noise(self, setting: Setting) -> dict[int, float]:
        """Returns, by output, the relative error to add before scoring, on behalf of the silent sites.

        The most accurate setting gets no such error: any low precision in it is a level that the user has pinned.
        """
        return self.assumed(setting) if any(setting) else {}

    def _with_ties(self, errors: Errors, observations: Sequence[Observation], setting: Setting) -> Errors:
        """Appends to `errors` the entry for near-ties: comparisons or argmaxes whose outcome rounding could flip.

        The entry's measured error is 0, and its bound exceeds the budget in two cases. One is that the expected share
        of flips exceeds the budget, in outputs that must be exact. The other is that more than `MOST_FALLBACKS` of
        calls would be so near a tie that the guard reruns them at full precision.
        """
        # `density` is the share of calls whose distance from a tie is under one standard deviation of the error.
        density = tie_density([each.gap for each in observations])
        density += self._joint_error(self.silent & self._tie_feeders, setting) if any(setting) else 0
        flips = min(1.0, density * _FLIPS_PER_GAP) if any(each.is_exact for each in observations) else 0.0
        # The guard reruns a call that is within `REACH` standard deviations of a tie.
        fallbacks = min(1.0, density * REACH)
        # Converts the share of reruns to the metric's units, such that `MOST_FALLBACKS` equals the budget.
        bound = max(flips, self._budget * (fallbacks / MOST_FALLBACKS) ** (2 / errors.power) if fallbacks else 0)
        errors = replace(errors, measured=(*errors.measured, 0.0), bounds=(*errors.bounds, bound))
        return replace(errors, predicted_flips=max(errors.predicted_flips, flips), fallbacks=fallbacks)

    def _scores(
        self, samples: Sequence[Sample], question: Question
    ) -> Generator[tuple[list[Score], Observation | None]]:
        """Runs the question's plan, and yields each sample's scores and the error model's observation of that call.

        A `Question` is a plan with the terms on which to judge it. Parallel workers run the samples if there are any
        workers, and this thread runs whichever samples they did not finish.
        """
        checkpoint = functools.partial(self._checkpoint, "verifying a plan")
        runs = [(graph, sample) for graph, group in self._by_graph(samples).items() for sample in group]
        done = 0
        if self._parallel:
            with contextlib.closing(self._parallel.run(runs, question, checkpoint)) as results:
                for result in results:
                    done += 1
                    yield result
        # Each sample gets its own call number, so the samples cycle through a stochastic level's roundings.
        call_numbers = itertools.count(done)
        for graph, group in self._by_graph([sample for _, sample in runs[done:]]).items():
            keys = {site.key for site in self._context.analysis(sites, graph)}
            # Whether the plan leaves this graph at full precision, so that earlier scores can be reused.
            is_exact = not (question.assumed or any(x.key in keys or x.kind != LEVEL for x in question.plan.choices))
            if is_exact and question.plan.ranges is None and all(sample in self._exact for sample in group):
                yield from (self._exact[sample] for sample, _ in zip(group, call_numbers, strict=False))
                continue
            checkpoint()
            if graph not in self._latest or self._latest[graph].plan != question.plan:
                self._latest[graph] = Candidate(graph, question.plan, self._context)
            for sample in group:
                checkpoint()
                outputs, observation = question.answer(self._latest[graph], sample.arrays, next(call_numbers))
                answer = self.metric.scores(sample, outputs), observation
                self._exact.update({sample: answer} if is_exact else {})
                yield answer

    def race(self, plans: Sequence[Plan]) -> Array:
        """Times the plans in alternation, and returns each one's seconds per whole call, as a mean over samples."""
        self._settle(functools.partial(self._checkpoint, "timing plans"))
        total = np.zeros(len(plans))
        for graph, group in self._groups.items():
            executables = (compile_for_timing(graph, plan, self._context) for plan in plans)
            resident = [*map(self._context.target.resident, arrays := [*group[0].arrays])]
            timers = [functools.partial(self._time_call, executable, arrays, resident) for executable in executables]
            times = take_turns(timers, self._timing_seconds() / len(self._groups), deadline=self._context.deadline)
            total += times.min(axis=0) * len(group)
        return total / len(self._samples)

    def _settle(self, checkpoint: Callable[[], None]) -> None:
        """Waits for the workers' abandoned tasks, which would disturb a timing."""
        if self._parallel:
            self._parallel.settle(checkpoint)

    def _time_call(self, executable: Executable, arrays: Sequence[Array], resident: Sequence[Array]) -> float:
        """Times one call on `resident`, the copies of `arrays` on the target's device. Mutated arrays are recopied.

        Transfers to and from the device are not timed: they are the same under every plan, and would only hide the
        difference between plans.
        """
        inputs = zip(scratch_inputs(executable.graph, arrays), arrays, resident, strict=True)
        return seconds_of(
            executable, [same if x is old else self._context.target.resident(x) for x, old, same in inputs]
        )

    def _can_narrow(self) -> bool:
        """Whether the program has float64 values, and they fit float32's range on the first sample of each graph."""
        calls = [(graph, group[0].arrays) for graph, group in self._groups.items() if has_wide_values(graph)]
        self.runs += bool(calls)
        return bool(calls) and all(itertools.starmap(fits_narrow_range, calls))

    @property
    def _storage_errors(self) -> list[list[float]]:
        return [[STORAGE_ERRORS[name] for name in decision.choices] for decision in self._storage]

    def _timing_seconds(self) -> float:
        return min(_TIMING_SECONDS, (self._context.deadline - time.monotonic()) / 4)

    def _by_graph(self, samples: Sequence[Sample]) -> dict[Graph, list[Sample]]:
        groups = defaultdict(list)
        for sample in samples:
            groups[sample.graph or self._graph].append(sample)
        return groups

    def _shadow_run(
        self, graph: Graph, sample: Sample, plan: Plan, visit: Callable[[Op, int, Array, Rerun], None]
    ) -> None:
        """Interprets a graph under a plan, and calls `visit(op, decision, result, rerun)` after each product."""
        found = self._context.analysis(sites, graph)
        indices = {op: self._flow.indices[site.key] for site in found for op in site.executions}

        def watch(op: Op, result: Array, rerun: Rerun) -> None:
            self._checkpoint("shadow run")
            visit(op, indices[op], result, rerun)

        self._runner.run(graph, sample.arrays, planned_levels(graph, plan), watch)

    @cached_property
    def _metric_entries(self) -> int:
        """How many values the metric gives: one per output, or one for all."""
        return max(len(graph.outputs) for graph in self._groups) if self.metric.is_per_output else 1

    @cached_property
    def _tie_feeders(self) -> frozenset[int]:
        """The decisions that can change the entry for near-ties. With none, `Errors` has no such entry."""
        return self._flow.tie_feeders()

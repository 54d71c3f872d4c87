"""The evaluator that measures sample commands, by running them under the preloaded library."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace

import networkx as nx

from motune.commands.samples import Measurement, SampleCommand
from motune.export.preload import Choice, Plan, Site
from motune.ir.plan import LEVEL
from motune.levels import BlockedLevel, native_level
from motune.search.evaluator import Cost, Decision, Errors, Profile, Setting, Shadow
from motune.search.metrics import Metric, Score

#: A survey times few executions, so a level must win by this share of the site's time.
_NOISE = 0.05
#: Gains that add up to less than this share of a whole run are not worth the runs that it takes to verify them.
_NEGLIGIBLE = 0.005
#: Outputs past this many share figures, since each is a capacity of the knapsack.
_MOST_FIGURES = 32


class CommandEvaluator:
    """A `ProgramEvaluator` with one decision per site. Only `errors` runs anything: the rest comes from the survey.

    `checkpoint` hears of each run before it starts, and may stop the search by raising an exception.
    """

    def __init__(
        self,
        samples: Sequence[SampleCommand],
        sites: Sequence[Site],
        levels: Sequence[Sequence[BlockedLevel]],
        metric: Metric,
        budget: float,
        checkpoint: Callable[[str], None],
    ) -> None:
        self.samples, self.sites, self.levels, self.metric = samples, sites, levels, metric
        self._budget, self._checkpoint = budget, checkpoint
        self.site_count = len(sites)
        self.decisions = [Decision(LEVEL, x.key, tuple(map(str, y))) for x, y in zip(sites, levels, strict=True)]
        self.local_errors = [[_own_error(x, level) for level in y] for x, y in zip(sites, levels, strict=True)]
        self.profile = self._profile()
        #: Over decisions, with an edge a→b where b read memory that a wrote.
        self.flow = self._flow()
        self._figures = min(max(sample.reference.figures for sample in samples), _MOST_FIGURES)
        #: By setting and then by sample, a score for each figure.
        self._scored: dict[Setting, dict[SampleCommand, list[Score]]] = defaultdict(dict)

    @property
    def runs(self) -> int:
        """Those of the sample that has run most, plain runs and timing included."""
        return max(sample.runs for sample in self.samples)

    @property
    def costs(self) -> Sequence[Sequence[Cost]]:
        return self.profile.costs

    @property
    def gains(self) -> Sequence[float | None]:
        return [None] * self.site_count

    def rule_out_hopeless(self) -> None:
        """The survey has timed every level already."""

    def plan(self, setting: Setting) -> Plan:
        chosen = zip(self.sites, self.levels, setting, strict=True)
        choices = {site.key: Choice(_lowered(site, levels[choice])) for site, levels, choice in chosen}
        modules = (module for sample in self.samples for module in sample.baseline.trace.modules)
        return Plan(choices, tuple(dict.fromkeys(modules)))

    def related(self, decision: int) -> Set[int]:
        return nx.ancestors(self.flow, decision)

    def feeding(self, output: int) -> Set[int]:
        """Code that the library cannot see may carry any site's result to any output."""
        return set(range(self.site_count))

    def own_error(self, decision: int, choice: int) -> float:
        return self.local_errors[decision][choice]

    def survey(self, *, keep_results: bool) -> Sequence[Sequence[float]]:
        return self.local_errors

    def shadow(self, setting: Setting, probe: int | None = None) -> Shadow:
        """Estimates each site's error from its own and those of its related sites, in quadrature."""
        own = [errors[choice] for errors, choice in zip(self.local_errors, setting, strict=True)]
        inherited = [math.hypot(*(own[other] for other in self.related(site))) for site in range(self.site_count)]
        probed = [] if probe is None else [math.hypot(inherited[probe], x) for x in self.local_errors[probe]]
        return Shadow([*map(math.hypot, inherited, own)], probed)

    def errors(self, setting: Setting) -> Errors:
        can_stop = any(setting) and self.metric.pools_worst
        return self.errors_on(self.samples, setting, self._budget if can_stop else math.inf)

    def rough_errors(self, setting: Setting) -> Errors:
        """Any sample may be the only one to reach a site."""
        return self.errors(setting)

    def errors_on(self, samples: Sequence[SampleCommand], setting: Setting, enough: float = math.inf) -> Errors:
        """It stops after the first sample with an error above `enough`."""
        metric, bound, rows = self.metric, self.metric.bound, []
        for sample, measured in zip(samples, self.measurements(samples, setting), strict=True):
            if measured.failure:
                figures = (math.inf,) * self._figures
                return Errors(figures, figures, metric.power, failed_check=True)
            rows.append(self._folded(measured.scores))
            self._scored[setting][sample] = rows[-1]
            if measured.error > enough:
                # The wide margin of so few samples would count against outputs that did nothing wrong.
                bound = metric.pool
                break
        columns = [*zip(*rows, strict=True)] or [(Score(0.0),)] * self._figures
        foretold = max(map(metric.foretold, columns)) if any(setting) else 0.0
        return Errors(tuple(map(metric.pool, columns)), tuple(map(bound, columns)), metric.power, foretold=foretold)

    def measurements(self, samples: Sequence[SampleCommand], setting: Setting) -> Iterator[Measurement]:
        plan = self.plan(setting)
        for sample in samples:
            self._checkpoint("verifying a plan")
            yield sample.measure(plan)

    def pooled_bounds(self, setting: Setting) -> list[float]:
        return [*map(self.metric.bound, zip(*self._scored[setting].values(), strict=True))]

    def _folded(self, scores: Sequence[Score]) -> list[Score]:
        """A figure has the worst error among its outputs, and the widest margin. An absent output is exact."""
        exact, figures = Score(0.0, max(score.count for score in scores)), []
        for group in (scores[figure :: self._figures] for figure in range(self._figures)):
            worst = max(group, key=lambda score: score.error, default=exact)
            figures.append(replace(worst, count=min((x.count for x in group if x.error), default=worst.count)))
        return figures

    def _profile(self) -> Profile:
        """A site's surveyed times are scaled to its mean work over the samples."""
        operations: dict[str, float] = defaultdict(float)
        for sample in self.samples:
            for site in sample.baseline.trace.sites:
                operations[site.key] += site.operations / len(self.samples)
        whole = statistics.fmean(min(sample.plain_seconds) for sample in self.samples)
        costs, in_sites = [], 0.0
        for site, levels in zip(self.sites, self.levels, strict=True):
            scale = operations[site.key] / site.operations if site.operations else 1.0
            own = _seconds(site, native_level(site.real_dtype)) * scale
            noise = max(_NOISE * own, _NEGLIGIBLE * whole / self.site_count)
            costs.append([Cost(_seconds(site, level) * scale, noise) for level in levels])
            in_sites += own
        return Profile(costs, max(whole - in_sites, 0.0))

    def _flow(self) -> nx.DiGraph[int]:
        index = {site.key: number for number, site in enumerate(self.sites)}
        flow: nx.DiGraph[int] = nx.DiGraph()
        flow.add_nodes_from(index.values())
        for site in (site for sample in self.samples for site in sample.baseline.trace.sites):
            flow.add_edges_from((index[key], index[site.key]) for key in sorted(site.reads) if key in index)
        return flow


def _lowered(site: Site, level: BlockedLevel) -> BlockedLevel | None:
    return None if level == native_level(site.real_dtype) else level


def _seconds(site: Site, level: BlockedLevel) -> float:
    """A level that the survey could not run is left to the program's own BLAS."""
    if not site.survey:
        return site.seconds
    return site.survey.trials[level].seconds if level in site.survey.trials else site.survey.own_seconds


def _own_error(site: Site, level: BlockedLevel) -> float:
    """Operands that are all zeros, or small integers, show no error at any level. The level's usual one then stands."""
    if not _lowered(site, level):
        return 0.0
    trial = site.survey.trials.get(level) if site.survey else None
    return trial.error if trial and trial.error else level.nominal_error

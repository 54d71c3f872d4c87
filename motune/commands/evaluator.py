"""Supplies the precision search with the times and errors of an external program, by running sample commands.

The commands run under the `LD_PRELOAD` library that intercepts BLAS calls. A *site* is one BLAS routine called from one
call stack, and a *level* is a precision at which it can run. A *setting* has an index into each site's levels, 0 being
the most accurate. In the protocol's terms, a site's index is a `decision`, and a level's index is a `choice`. Times and
per-site errors come from the *survey*, an earlier run that tried every level on copies of each site's operands.

The search keeps every entry of an error vector within the budget. Such an entry is called a *figure*, and usually
stands for one output. The metric *pools* the samples' scores for a figure into one error, usually the worst. The
figure's *bound* is that error plus a statistical margin for inputs that were not sampled.
"""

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

#: A survey times only a few calls, so a level counts as faster only if it saves this share of the site's time.
_NOISE_SHARE = 0.05
#: Savings that total less than this share of a whole run are not worth the runs that it takes to verify them.
_NEGLIGIBLE_SHARE = 0.005
#: The most figures. Further outputs share figures, since each figure adds a constraint to the knapsack problem by which
#: the search picks the fastest levels within the budget.
_MAX_FIGURES = 32


class CommandEvaluator:
    """Implements the search's `ProgramEvaluator` protocol for commands.

    Only the methods that measure a setting's errors run the program. Everything else is derived from the survey.
    `levels` lists each site's candidates. `checkpoint` is called before each run, and may raise to stop the search.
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
        #: By site and level, the relative error that the site adds to its result when its operands are exact.
        self.local_errors = [[_local_error(x, level) for level in y] for x, y in zip(sites, levels, strict=True)]
        self.profile = self._profile()
        #: The data flow between sites, by index: an edge a→b means that b read memory that a wrote.
        self.flow = self._flow()
        self._figures = min(max(sample.reference.figures for sample in samples), _MAX_FIGURES)
        #: The scores measured so far: for each setting and sample, one score per figure.
        self._scored: dict[Setting, dict[SampleCommand, list[Score]]] = defaultdict(dict)

    @property
    def runs(self) -> int:
        """The run count of the sample that has run most often, including timing runs and runs without the library."""
        return max(sample.runs for sample in self.samples)

    @property
    def costs(self) -> Sequence[Sequence[Cost]]:
        return self.profile.costs

    @property
    def gains(self) -> Sequence[float | None]:
        """The factor by which the program amplifies each site's error. All are None, which means unknown."""
        return [None] * self.site_count

    def rule_out_hopeless(self) -> None:
        """Does nothing. Other evaluators use this to avoid timing hopeless levels, but the survey has timed all."""

    def plan(self, setting: Setting) -> Plan:
        """Converts a setting to the plan that the preloaded library reads, with no run-time error checks."""
        chosen = zip(self.sites, self.levels, setting, strict=True)
        choices = {site.key: Choice(_lowered(site, levels[choice])) for site, levels, choice in chosen}
        modules = (module for sample in self.samples for module in sample.baseline.trace.modules)
        return Plan(choices, tuple(dict.fromkeys(modules)))

    def related(self, decision: int) -> Set[int]:
        """Returns the sites whose results flow into this site, directly or through other sites."""
        return nx.ancestors(self.flow, decision)

    def feeding(self, output: int) -> Set[int]:
        """Returns the sites that can affect an output: all, since code outside the BLAS may carry a result anywhere."""
        return set(range(self.site_count))

    def local_error(self, decision: int, choice: int) -> float:
        return self.local_errors[decision][choice]

    def survey(self, *, keep_results: bool) -> Sequence[Sequence[float]]:
        """Returns the relative error of each site at each of its levels. The survey has already run."""
        return self.local_errors

    def shadow(self, setting: Setting, probe: int | None = None) -> Shadow:
        """Estimates the error of each site's result, as the root sum of squares of its local and upstream errors.

        A traced program measures these errors in an op-by-op "shadow" run, which a command does not allow. `probe` is
        the index of a site for which the estimate is also made at every candidate level.
        """
        own = [errors[choice] for errors, choice in zip(self.local_errors, setting, strict=True)]
        inherited = [math.hypot(*(own[other] for other in self.related(site))) for site in range(self.site_count)]
        probed = [] if probe is None else [math.hypot(inherited[probe], x) for x in self.local_errors[probe]]
        return Shadow([*map(math.hypot, inherited, own)], probed)

    def errors(self, setting: Setting) -> Errors:
        """Measures a setting's errors on the samples, and stops early if one sample is enough to fail the setting."""
        # Only a metric that takes the worst sample can stop early. The most accurate setting runs on every sample.
        can_stop = any(setting) and self.metric.pools_worst
        return self.errors_on(self.samples, setting, self._budget if can_stop else math.inf)

    def rough_errors(self, setting: Setting) -> Errors:
        """Returns `errors` in full. The protocol allows fewer samples, but a site may be reached by only one sample."""
        return self.errors(setting)

    def errors_on(self, samples: Sequence[SampleCommand], setting: Setting, stop_above: float = math.inf) -> Errors:
        """Runs a setting on these samples, and pools their scores. A failed run makes every figure infinite.

        The remaining samples are skipped once a sample has an error above `stop_above`.
        """
        metric, bound, rows = self.metric, self.metric.bound, []
        for sample, measured in zip(samples, self.measurements(samples, setting), strict=True):
            if measured.failure:
                figures = (math.inf,) * self._figures
                return Errors(figures, figures, metric.power, failed_check=True)
            rows.append(self._folded(measured.scores))
            self._scored[setting][sample] = rows[-1]
            if measured.error > stop_above:
                # Drop the statistical margin. With so few samples it is wide, and would fail accurate outputs too.
                bound = metric.pool
                break
        # A column has one figure's scores on all the samples. With no samples, every figure scores 0.
        columns = [*zip(*rows, strict=True)] or [(Score(0.0),)] * self._figures
        # Under `top1`, this is the share of rows whose argmax is expected to change. Under other metrics it is 0.
        predicted_flips = max(map(metric.predicted_flips, columns)) if any(setting) else 0.0
        return Errors(
            tuple(map(metric.pool, columns)), tuple(map(bound, columns)), metric.power, predicted_flips=predicted_flips
        )

    def measurements(self, samples: Sequence[SampleCommand], setting: Setting) -> Iterator[Measurement]:
        """Yields each sample's run under the setting. A sample runs only when its measurement is requested."""
        plan = self.plan(setting)
        for sample in samples:
            self._checkpoint("verifying a plan")
            yield sample.measure(plan)

    def pooled_bounds(self, setting: Setting) -> list[float]:
        """Returns each figure's error bound for new inputs, from all the samples that the setting has run on."""
        return [*map(self.metric.bound, zip(*self._scored[setting].values(), strict=True))]

    def _folded(self, scores: Sequence[Score]) -> list[Score]:
        """Reduces one run's scores to exactly one per figure, by assigning outputs to figures in rotation.

        A figure takes the worst error among its outputs. It takes the smallest element count among the outputs that
        have any error, since fewer elements give a wider margin. A figure with no output has an error of 0.
        """
        exact, figures = Score(0.0, max(score.count for score in scores)), []
        for group in (scores[figure :: self._figures] for figure in range(self._figures)):
            worst = max(group, key=lambda score: score.error, default=exact)
            figures.append(replace(worst, count=min((x.count for x in group if x.error), default=worst.count)))
        return figures

    def _profile(self) -> Profile:
        """Returns the time of each site at each level, and the time spent outside all sites.

        A site's surveyed times are scaled to its mean operation count over the samples.
        """
        operations: dict[str, float] = defaultdict(float)
        for sample in self.samples:
            for site in sample.baseline.trace.sites:
                operations[site.key] += site.operations / len(self.samples)
        # The time of a whole run without the library.
        whole = statistics.fmean(min(sample.plain_seconds) for sample in self.samples)
        costs, in_sites = [], 0.0
        for site, levels in zip(self.sites, self.levels, strict=True):
            scale = operations[site.key] / site.operations if site.operations else 1.0
            own = _seconds(site, native_level(site.real_dtype)) * scale
            noise = max(_NOISE_SHARE * own, _NEGLIGIBLE_SHARE * whole / self.site_count)
            costs.append([Cost(_seconds(site, level) * scale, noise) for level in levels])
            in_sites += own
        return Profile(costs, max(whole - in_sites, 0.0))

    def _flow(self) -> nx.DiGraph[int]:
        """Builds the data-flow graph of the sites, from the reads recorded in the runs that lowered nothing."""
        index = {site.key: number for number, site in enumerate(self.sites)}
        flow: nx.DiGraph[int] = nx.DiGraph()
        flow.add_nodes_from(index.values())
        for site in (site for sample in self.samples for site in sample.baseline.trace.sites):
            flow.add_edges_from((index[key], index[site.key]) for key in sorted(site.reads) if key in index)
        return flow


def _lowered(site: Site, level: BlockedLevel) -> BlockedLevel | None:
    """Returns the level, or None if it equals the site's dtype, in which case the program's BLAS runs the site."""
    return None if level == native_level(site.real_dtype) else level


def _seconds(site: Site, level: BlockedLevel) -> float:
    """Returns the site's surveyed time at a level. An unsurveyed level gets the time of the program's BLAS."""
    if not site.survey:
        return site.seconds
    return site.survey.trials[level].seconds if level in site.survey.trials else site.survey.own_seconds


def _local_error(site: Site, level: BlockedLevel) -> float:
    """Returns the relative error that a level adds to the site's result, as the survey measured it.

    If the survey saw no error, the level's nominal (typical) error is used. The operands may have been all zeros, or
    small integers, which show no error at any level.
    """
    if not _lowered(site, level):
        return 0.0
    trial = site.survey.trials.get(level) if site.survey else None
    return trial.error if trial and trial.error else level.nominal_error

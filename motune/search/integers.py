"""Measures times and errors for an integer-only search, in which each site (matrix product) is int16 or int8.

An integer-only program is quantised statically: every tensor is an integer, at a scale that is fixed by the range of
its values on the samples. The `adjust` pass uses `IntegerEvaluator` for it in place of `MeasuredEvaluator`.

A *decision* lists the widths that one site may take, widest first. A *setting* has one choice index per decision, and a
*plan* is a setting in the form that the compiler takes. A *pin* is a width that the user fixes for a site.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from motune.backends.backend import Executable
from motune.errors import ArgumentError
from motune.ir.analysis.constants import is_constant
from motune.ir.analysis.sites import Site
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Constant, MatMul
from motune.ir.plan import LEVEL, NARROW, STORAGE, WIDE, Choice, Plan, Ranges
from motune.ir.types import Array
from motune.levels import Level
from motune.search.candidates import compile_for_timing
from motune.search.decisions import check_levels
from motune.search.environment import Environment
from motune.search.evaluator import Cost, Decision, Profile, Setting
from motune.search.measured import MeasuredEvaluator
from motune.search.metrics import Sample
from motune.search.parallel import ParallelVerifier
from motune.search.profiler import seconds_by_id
from motune.search.rating import Ratings
from motune.search.shadow import ShadowRunner
from motune.search.timing import take_turns

#: A function that runs each graph on the given inputs, and returns the value ranges of the tensors.
Calibrate = Callable[[Iterable[tuple[Graph, Sequence[Array]]]], tuple[Ranges, ...]]

#: The bytes per value of the two levels, int16 and int8.
_BYTES = {WIDE: 2, NARROW: 1}


class IntegerEvaluator(MeasuredEvaluator):
    """An evaluator that chooses int16 or int8 for each site, and puts the calibrated ranges into every plan.

    A program with no site instead has a single *storage* decision, which sets the width of all its tensors.
    """

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Sample],
        levels: Collection[str] | None,
        pins: Mapping[int, str],
        context: Environment,
        checkpoint: Callable[[str], None],
        budget: float,
        parallel: ParallelVerifier | None,
        calibrate: Calibrate,
    ) -> None:
        if other := next((name for name in (*(levels or ()), *pins.values()) if name not in _BYTES), None):
            raise ArgumentError(f"an integer-only program has no level {other}; choose from {WIDE} and {NARROW}")
        widths = tuple(name for name in _BYTES if not levels or name in levels)

        def decide(found: Sequence[Site]) -> list[Decision]:
            check_levels(found, pins, "pin")
            return [Decision(LEVEL, site.key, (pins[site.id],) if site.id in pins else widths) for site in found]

        self._ranges = calibrate((sample.graph or graph, sample.arrays) for sample in samples)
        super().__init__(graph, samples, decide, context, checkpoint, Decision(STORAGE, "", widths), budget, parallel)
        self._runner = _IntegerRunner(context, calibrate)

    def plan(self, setting: Setting) -> Plan:
        choices = (
            Choice(each.kind, each.key, each.choices[n]) for each, n in zip(self.decisions, setting, strict=True)
        )
        return Plan(tuple(choices), ranges=self._ranges)

    @property
    def costs(self) -> Sequence[Sequence[Cost]]:
        """For each site and width, the site's least measured time multiplied by the width in bytes.

        The factor makes int8 the cheaper choice even where this CPU runs it no faster, since it also saves memory.
        """
        measured = super().costs
        least = (min(cost.seconds for cost in costs) or 1e-9 for costs in measured)
        return [
            [Cost(each * _BYTES[name]) for name in x.choices] for each, x in zip(least, self.decisions, strict=True)
        ]

    def _measure(self, checkpoint: Callable[[], None]) -> Profile:
        """Times each site's products, once with all the sites at their widest and once at their narrowest."""
        plans = [self.plan(tuple(min(n, len(each.choices) - 1) for each in self.decisions)) for n in range(len(_BYTES))]
        seconds = np.zeros((len(plans), len(self.decisions) + 1))
        for graph, group in self._groups.items():
            rows = self._flow.decision_of(graph)
            executables = (compile_for_timing(graph, plan, self._context, bands=False) for plan in plans)
            timers = [functools.partial(self._profile, each, group[0], rows, checkpoint) for each in executables]
            seconds += take_turns(timers, self._timing_seconds()).min(axis=0) * len(group) / len(self._samples)
        costs = [[*map(Cost, seconds[: len(each.choices), n].tolist())] for n, each in enumerate(self.decisions)]
        return Profile(costs, float(seconds[-1, -1]))

    def _profile(
        self, executable: Executable, sample: Sample, rows: Mapping[int, int], checkpoint: Callable[[], None]
    ) -> Array:
        """Runs one call, and returns the seconds of each decision's site, followed by the total of all other ops.

        `rows` maps a site's id to its decision's index.
        """
        checkpoint()
        seconds = np.zeros(len(self.decisions) + 1)
        for id, each in seconds_by_id(executable, sample.arrays).items():
            # The id `3_2` is execution 2 of site 3. Ops other than products have the empty id.
            seconds[rows[int(id.partition("_")[0])] if id else -1] += each
        return seconds

    @property
    def _ratings(self) -> Ratings:
        """Empty: sites' sensitivities come from the run-time error model, which does not cover integer programs."""
        return Ratings({}, frozenset())

    @property
    def _tie_feeders(self) -> frozenset[int]:
        """Empty: finding the comparisons that rounding could change also takes the run-time error model."""
        return frozenset()

    def _can_narrow(self) -> bool:
        """Whether to offer the storage decision, which only a program with no site gets."""
        return not self.sites

    @property
    def _storage_errors(self) -> list[list[float]]:
        return [[2.0 ** (-8 * _BYTES[name]) for name in decision.choices] for decision in self._storage]


class _IntegerRunner(ShadowRunner):
    """Runs one product alone as an integer-only program, calibrated on its operands, to measure its error."""

    def __init__(self, context: Environment, calibrate: Calibrate) -> None:
        super().__init__(context)
        self._calibrate = calibrate

    def product(self, op: Op, operands: Sequence[Array], level: Level) -> Array:
        if level.name not in _BYTES:
            return super().product(op, operands, level)
        builder, inputs = Builder("shadow"), []

        def operand(source: Op, value: Array) -> Op:
            if is_constant(source):
                return builder.add(Constant(value))
            inputs.append(value)
            return builder.input(str(len(inputs)), source.type)

        graph = builder.finish([builder.add(MatMul("site"), *map(operand, op.operands, operands))])
        plan = Plan((Choice(LEVEL, "site", level.name),), ranges=self._calibrate([(graph, inputs)]))
        return self._context.compile(graph, plan)[0](inputs)[0]

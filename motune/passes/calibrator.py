"""The Calibrator sets the guard's limits, by what the probes read when the settled plan runs on the samples."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.errors import CheckError
from motune.ir.constants import view_chain
from motune.ir.graph import Graph, Op
from motune.ir.operators import Input, MatMul
from motune.ir.readings import Readings, sampling_tolerance
from motune.ir.scaling import scale_free
from motune.ir.sites import sites
from motune.ir.types import Array
from motune.passes.context import Context
from motune.passes.finalizer import compile_candidate, is_narrowed, lowered_products
from motune.passes.guard import MANY, glance
from motune.passes.manager import Pass, register
from motune.search.findings import Observed
from motune.search.metrics import Cosine, MaxAbs, Relative, Sample, Top1
from motune.search.plan import ArgumentRange, Guard, SiteLimits
from motune.search.profiler import scratch_inputs

#: A site's error may be this many times the worst that it had on the samples.
_MARGIN = 2.0
#: Where the plan leaves room in the budget, the margin grows up to this, or to the site's share of the budget.
_WIDE_MARGIN = 8.0
#: A magnitude is no error by itself, so it gets this much more.
_MAGNITUDE = 2.0
#: And this much more again, where no later step can tell a product's scale.
_SCALE_FREE = 16.0
#: Float32 storage has a narrower range, so every argument stays within this factor of the samples'.
_NARROW_RANGE = 2.0**12


@register
@dataclass(frozen=True)
class Calibrator(Pass):
    """Adds a guard to `context.plan`, from all the samples. The graph is unchanged."""

    name = "calibrate"
    #: The one that the Adjuster had. Without it, no room is assumed.
    budget: float = 0.0

    def run(self, graph: Graph, context: Context) -> Graph:
        if context.plan.ranges is not None:
            # An integer-only program has its limits already: the ranges.
            context.plan = replace(context.plan, guard=Guard())
            return graph
        samples = [(sample.graph or graph, sample) for sample in (*context.samples, *context.holdout)]
        graphs = dict.fromkeys(each for each, _ in samples)
        if not (is_narrowed(context.plan) or any(lowered_products(each, context.plan) for each in graphs)):
            return graph
        seen, findings = _Seen(context), context.findings
        for each, sample in samples:
            seen.add_arguments(each, sample.arrays)
        for each, observed in findings.readings if findings and context.guarded else _observe(samples, context):
            seen.add_readings(each, observed)
        room = self._room(context)
        share = self.budget / math.sqrt(len(seen.readings) or 1) if isinstance(context.metric, Relative) else 0.0
        guard = Guard(tuple(seen.limits(room, share)), tuple(seen.ranges(_margin(room))))
        context.plan = replace(context.plan, guard=guard)
        return graph

    def _room(self, context: Context) -> float:
        """The factor by which every site's error can grow within the budget."""
        findings, metric = context.findings, context.metric
        if not (findings and isinstance(metric, Relative | MaxAbs | Cosine)):
            return 1.0
        error = max(findings.chosen.errors.worst, findings.holdout_error or 0)
        return float((self.budget / error) ** (metric.power / 2)) if error > 0 else math.inf


def _observe(samples: Sequence[tuple[Graph, Sample]], context: Context) -> list[Observed]:
    """For a plan whose search took no readings, or that had no search."""
    probing = replace(context, guarded=True)
    executables = {graph: compile_candidate(graph, context.plan, probing) for graph in dict(samples)}
    for graph, sample in samples:
        # Levels that were given can fail a check. What came before it still counts.
        with contextlib.suppress(CheckError):
            executables[graph](scratch_inputs(graph, sample.arrays))
    return [(graph, executable.observed) for graph, executable in executables.items()]


def _margin(room: float, most: float = 0) -> float:
    return max(_MARGIN, min(room, max(_WIDE_MARGIN, most)))


class _Seen:
    def __init__(self, context: Context) -> None:
        self._context, self._plan = context, context.plan
        #: By site key: the largest readings, the depths, and the executions whose scale can matter.
        self.readings: dict[str, Array] = {}
        self._depths: dict[str, list[int]] = defaultdict(list)
        self._scale_bound: set[str] = set()
        #: By argument, each sample's whole peak, the peak at a glance, and its number of elements.
        self._peaks: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
        #: The arguments that no lowered product reads as they are.
        self._unprobed: set[str] = set()

    def add_readings(self, graph: Graph, observed: Mapping[str, Array]) -> None:
        context = self._context
        lowered = lowered_products(graph, self._plan)
        is_relative = isinstance(context.metric, Relative | Cosine | Top1)
        free = context.analysis(scale_free, graph) if is_relative else set()
        for site in context.analysis(sites, graph):
            for op in filter(lowered.__contains__, site.executions):
                assert isinstance(op.operator, MatMul)
                readings = observed.get(op.operator.id, np.zeros(len(Readings._fields)))
                self.readings[site.key] = np.maximum(self.readings.get(site.key, 0), readings)
                self._depths[site.key].append(max(op.operands[0].type.shape[-1], 1))
                self._scale_bound |= set() if op in free else {site.key}
        probed = {source for op in lowered for operand in op.operands for source in view_chain(operand)}
        self._unprobed |= {_name(op) for op in graph.inputs if op not in probed}

    def add_arguments(self, graph: Graph, arrays: Sequence[Array]) -> None:
        read = {*graph.outputs, *(operand for op in graph.ops for operand in op.operands)}
        for op, array in zip(graph.inputs, arrays, strict=True):
            if op in read and op.type.dtype.kind == "f" and array.size:
                self._peaks[_name(op)].append((_peak(array), _peak(glance(array.shape).evaluate(array)), array.size))

    def limits(self, room: float, share: float) -> Iterator[SiteLimits]:
        for key, largest in self.readings.items():
            size, error, relative, residual = largest.tolist()
            # Samples that a level holds exactly still leave the rounding of the sketches themselves.
            relative = max(relative, float(np.finfo(np.float32).eps))
            error, residual = max(error, size * float(np.finfo(np.float32).eps)), max(residual, relative)
            margin = _margin(room, share / relative)
            scale = margin * (1 if key in self._scale_bound else _SCALE_FREE)
            limits = Readings(size * scale * _MAGNITUDE, error * scale, relative * margin, residual * margin)
            yield SiteLimits(key, limits, (min(self._depths[key]), max(self._depths[key])))

    def ranges(self, margin: float) -> Iterator[ArgumentRange]:
        narrow = _NARROW_RANGE if is_narrowed(self._plan) else math.inf
        for name, figures in self._peaks.items():
            wholes, glanced, sizes = zip(*figures, strict=True)
            if not np.isfinite(wholes).all() or (name not in self._unprobed and math.isinf(narrow)):
                continue
            above = margin * _MAGNITUDE * sampling_tolerance(min(sizes)) if name in self._unprobed else narrow
            below = above * _MAGNITUDE if min(sizes) >= MANY else narrow
            yield ArgumentRange(name, min(glanced) / below, max(wholes) * above)


def _peak(array: Array) -> float:
    return float(np.maximum(array.max(), -array.min()))


def _name(op: Op) -> str:
    assert isinstance(op.operator, Input)
    return op.operator.name

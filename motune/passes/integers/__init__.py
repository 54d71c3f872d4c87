"""Integer-only programs: a float graph becomes integer operators, between a quantise at each input and a dequantise at
each output.

`rules` decides what each float op is. `calibration` finds the tensors' ranges, `fixed` is the arithmetic on values that
have a scale, and `rewriting` joins the three.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.errors import ArgumentError
from motune.ir.graph import Graph
from motune.ir.sites import sites
from motune.passes.context import Context
from motune.passes.integers.calibration import calibrate
from motune.passes.integers.rewriting import NARROW, WIDE, integerized
from motune.passes.manager import Pass, register
from motune.search.plan import LEVEL, STORAGE, Choice, Plan

__all__ = ["NARROW", "WIDE", "Integerize", "calibrate", "integerized"]


@register
@dataclass(frozen=True)
class Integerize(Pass):
    """Calibrates on the samples, and gives every tensor one width. `adjust{integer_only=true}` searches the widths."""

    name = "integerize"
    level: str = NARROW

    def __post_init__(self) -> None:
        if self.level not in (WIDE, NARROW):
            raise ArgumentError(f"integerize's level is {self.level!r}, and must be {NARROW} or {WIDE}")

    def run(self, graph: Graph, context: Context) -> Graph:
        if not context.samples:
            raise ArgumentError("integerize calibrates on samples, and there are none; give at least one")
        plan = Plan((Choice(STORAGE, "", self.level), *(Choice(LEVEL, site.key, self.level) for site in sites(graph))))
        ranges = calibrate([(graph, sample.arrays) for sample in context.samples if sample.graph is None])
        return integerized(graph, replace(plan, ranges=ranges))

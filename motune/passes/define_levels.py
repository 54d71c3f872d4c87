"""The `define-levels` pass, for a target that computes something else than a CPU does under a level's name."""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.ir.control import rewrite_all
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import MatMul
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class DefineLevels(Pass):
    """Spells each product's level as the target defines it, so that the interpreter computes what the target does."""

    name = "define-levels"
    sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        def define(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
            if not isinstance(op.operator, MatMul) or not op.operator.level:
                return None
            return builder.add(replace(op.operator, level=context.target.spelling(op.operator.level)), *operands)

        return rewrite_all(graph, define)

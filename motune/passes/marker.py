"""The Marker labels each execution of a site."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from motune.ir.graph import Builder, Graph, Op
from motune.ir.operators import MatMul
from motune.ir.sites import execution_ids
from motune.passes.manager import Pass, register

if TYPE_CHECKING:
    from motune.passes.context import Context


@register
@dataclass(frozen=True)
class Marker(Pass):
    """Gives every float product its id, such as `3_2`."""

    name = "mark"

    def run(self, graph: Graph, context: Context) -> Graph:
        ids = context.analysis(execution_ids, graph)

        def mark(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
            if isinstance(op.operator, MatMul) and op in ids:
                return builder.add(replace(op.operator, id=ids[op]), *operands)
            return None

        return graph.rewrite(mark)

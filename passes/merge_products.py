"""Merges the products of one left operand with constant matrices, as in attention's `x @ wq, x @ wk, x @ wv`.

They become `x @ [wq | wk | wv]` and a slice for each. `x` is then packed and quantised once, and the slices copy
nothing. The price is that the products become one site, with one level.

    motune opt model.moir --load passes/merge_products.py --passes simplify,merge-products
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from motune.plugin import Builder, Constant, Context, Graph, MatMul, Op, Pass, Slice, View, register


@register
@dataclass(frozen=True)
class MergeProducts(Pass):
    name = "merge-products"

    def run(self, graph: Graph, context: Context) -> Graph:
        groups = {op: group for group in _groups(graph) for op in group}
        merged: dict[tuple[Op, ...], Op] = {}
        # A loop's iterations have other left operands and the same weights, which are joined only once.
        joined: dict[tuple[Op, ...], Op] = {}

        def merge(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
            if op not in groups:
                return None
            group = groups[op]
            weights = tuple(product.operands[1] for product in group)
            if weights not in joined:
                joined[weights] = builder.add(Constant(np.hstack([_value(weight) for weight in weights])))
            if group not in merged:
                key = "+".join(filter(None, (product.operator.key for product in group)))
                merged[group] = builder.add(MatMul(key=key, level=op.operator.level), operands[0], joined[weights])
            start = sum(weight.type.shape[1] for weight in weights[: group.index(op)])
            starts = (0,) * (op.type.rank - 1) + (start,)
            return builder.add(Slice(starts, op.type.shape, (1,) * op.type.rank), merged[group])

        return graph.rewrite(merge).pruned()


def _groups(graph: Graph) -> list[tuple[Op, ...]]:
    """The sets of two or more products that share a left operand and a level, and have a constant right one."""
    constants: set[Op] = set()
    products = defaultdict(list)
    for op in graph.ops:
        if isinstance(op.operator, Constant) or (isinstance(op.operator, View) and op.operands[0] in constants):
            constants.add(op)
        elif isinstance(op.operator, MatMul) and op.operands[1] in constants and op.operands[1].type.rank == 2:
            products[op.operands[0], op.operator.level].append(op)
    return [tuple(group) for group in products.values() if len(group) > 1]


def _value(op: Op) -> np.ndarray:
    """A constant, or a view of one such as `w.T`."""
    return op.operator.evaluate(*map(_value, op.operands))

"""Computes each chain of products in its cheapest order.

`a @ b @ x` multiplies two matrices before it meets the vector; `a @ (b @ x)` does not. Float sums round differently
in another order, which is why `simplify` leaves this to you.

    motune opt model.moir --load passes/reassociate.py --passes reassociate,simplify
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass

from motune.plugin import Builder, Context, Graph, MatMul, Op, Pass, register


@dataclass(frozen=True)
class Chain:
    factors: tuple[Op, ...]
    #: For each gap between factors, the key of the product that closed it. Its successor inherits the key, so the
    #: products of a loop still share their sites.
    keys: tuple[str, ...] = ()
    #: The multiply-adds of the order in which the graph now has it.
    cost: int = 0

    def best(self) -> tuple[int, dict[tuple[int, int], int]]:
        """The least cost, and for each range of factors the gap to close last."""
        extents = [self.factors[0].type.shape[0], *(factor.type.shape[1] for factor in self.factors)]
        splits = {}

        @functools.cache
        def cost(start: int, stop: int) -> int:
            if stop - start == 1:
                return 0
            least, splits[start, stop] = min(
                (cost(start, split) + cost(split, stop) + extents[start] * extents[split] * extents[stop], split)
                for split in range(start + 1, stop)
            )
            return least

        return cost(0, len(self.factors)), splits

    def build(self, builder: Builder, splits: dict[tuple[int, int], int], start: int, stop: int) -> Op:
        if stop - start == 1:
            return self.factors[start]
        split = splits[start, stop]
        left, right = self.build(builder, splits, start, split), self.build(builder, splits, split, stop)
        return builder.add(MatMul(key=self.keys[split - 1]), left, right)


@register
@dataclass(frozen=True)
class Reassociate(Pass):
    name = "reassociate"
    #: The most factors in one chain. The search for its order takes cubic time.
    longest: int = 12

    def run(self, graph: Graph, context: Context) -> Graph:
        uses = Counter([*(operand for op in graph.ops for operand in op.operands), *graph.outputs])
        chains: dict[Op, Chain] = {}

        def chain_of(old: Op, new: Op) -> Chain:
            # A product that something else reads must be computed anyway.
            return chains[old] if old in chains and uses[old] == 1 else Chain((new,))

        def reorder(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
            # A level is a choice for these very operands, and would not carry over.
            if not isinstance(op.operator, MatMul) or op.operator.level or op.type.rank != 2:
                return None
            left, right = map(chain_of, op.operands, operands)
            if len(left.factors) + len(right.factors) > self.longest:
                left, right = (Chain((operand,)) for operand in operands)
            factors, keys = (*left.factors, *right.factors), (*left.keys, op.operator.key, *right.keys)
            least, splits = Chain(factors).best()
            chains[op] = Chain(factors, keys, least)
            if least == left.cost + right.cost + op.type.size * operands[0].type.shape[1]:
                return None
            return chains[op].build(builder, splits, 0, len(factors))

        # The products that a new order replaced are left without a use.
        return graph.rewrite(reorder).pruned()

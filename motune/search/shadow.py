"""Shadow execution: interprets a program op by op, so that each matrix product can also run at other precisions.

The search uses it to measure the error of each product at each precision *level*. Products run on the real compiled
kernels, and all other ops in NumPy. One small executable per shape and level serves all products, since a kernel's
result does not depend on whether an operand is constant. The exception is the low-bit levels, which quantise a constant
weight matrix ahead of time. A result is compared at once and dropped, so a run needs little more memory than a call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from motune.backends.backend import Executable
from motune.ir.analysis.constants import view_chain
from motune.ir.analysis.sites import at_level, can_take
from motune.ir.graph import Builder, Graph, Op
from motune.ir.interpreter import evaluate_leniently, interpret
from motune.ir.ops import MatMul
from motune.ir.plan import Plan
from motune.ir.types import Array, TensorType
from motune.levels import Level, native_level
from motune.search.environment import Environment

#: A function that runs the current product again, on the same operands, at any level.
Rerun = Callable[[Level], Array]
#: A callback that gets each product's op, its result, and its `Rerun`.
Watcher = Callable[[Op, Array, Rerun], None]

#: How many one-product executables stay built.
_CACHED_EXECUTABLES = 16
#: A loop stops after this many iterations, which is enough to show its products' errors. Compiled runs do the full
#: loop.
SHADOWED_ITERATIONS = 3


class ShadowRunner:
    """Does shadow runs, with a cache of the one-product executables that they need."""

    def __init__(self, context: Environment) -> None:
        @functools.lru_cache(_CACHED_EXECUTABLES)
        def executable(a: TensorType, b: TensorType, level: Level) -> Executable:
            builder = Builder("shadow")
            product = builder.add(MatMul(level=level.name), builder.input("a", a), builder.input("b", b))
            return context.compile(builder.finish([product]), Plan())[0]

        self._executable, self._context = executable, context

    def release(self) -> None:
        """Free the executables' buffers until the next run."""
        self._executable.cache_clear()

    def product(self, op: Op, operands: Sequence[Array], level: Level) -> Array:
        """Computes one product at a level, or at the precision of its dtype if it cannot take that level."""
        if not can_take(op, level):
            level = native_level(op.type.dtype)
        if level.needs_constant:
            return self._low_bit(op, operands, level)
        a, b = map(TensorType.of, operands)
        return self._executable(a, b, level)(operands)[0]

    def _low_bit(self, op: Op, operands: Sequence[Array], level: Level) -> Array:
        """Computes a product at a level that quantises a constant weight matrix ahead of time.

        The executable is built on the program's actual constant, so that later compilations find the packed weights in
        the cache.
        """
        product, builder = at_level(op, level), Builder("shadow")
        side = "ab".index(product.weights)
        constant: list[Op] = []
        # Copies the constant, and the views (such as a transpose) between it and the product, into the new graph.
        for link in reversed([*view_chain(op.operands[side])]):
            constant = [builder.add(link.operator, *constant)]
        pair = [*constant, builder.input("x", TensorType.of(operands[1 - side]))]
        graph = builder.finish([builder.add(product, pair[side], pair[1 - side])])
        return self._context.compile(graph, Plan())[0]([operands[1 - side]])[0]

    def run(self, graph: Graph, inputs: Sequence[Array], levels: Mapping[Op, Level], watch: Watcher) -> None:
        """Interprets a graph with its products at `levels`, and calls `watch` after each of them."""

        def evaluate(op: Op, operands: Sequence[Array]) -> Array:
            if op not in levels:
                return evaluate_leniently(op, operands)
            result = self.product(op, operands, levels[op])
            watch(op, result, lambda level: result if level is levels[op] else self.product(op, operands, level))
            return result

        interpret(graph, inputs, evaluate, SHADOWED_ITERATIONS)

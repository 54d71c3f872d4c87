"""The `split-complex` pass turns each complex value into two real ones, so that later passes see only reals.

Only the graph's own inputs and outputs stay complex, and the operands and results of calls into NumPy. A matrix product
becomes four real ones with the same `key`, so they remain one *site*, the unit for which tuning picks a precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.errors import IRError
from motune.ir.analysis.constants import view_chain
from motune.ir.builder import GraphBuilder, Value, where
from motune.ir.control import Control, in_region
from motune.ir.graph import Graph, Op
from motune.ir.ops import (
    Append,
    Cast,
    Complex,
    Constant,
    Elementwise,
    Extract,
    HostCall,
    MatMul,
    Overwrite,
    Part,
    Reduce,
    Result,
    Scan,
    Select,
    Take,
    View,
)
from motune.ir.types import BOOL, TensorType, real_dtype
from motune.passes.manager import Context, Pass, register

#: The suffix of the key of each real product that is part of a complex one. `three-products` looks for it.
COMPLEX_SITE = ".complex"

#: The real and imaginary parts of a complex value, or the single part of any other value.
Parts = Sequence[Value]


@register
@dataclass(frozen=True)
class SplitComplex(Pass):
    """Rewrites complex ops as real ones on their parts. It raises `IRError` for an op that has no such form."""

    name = "split-complex"
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        ops = (op for op in graph.walk() if not isinstance(op.operator, Part | Complex | Extract | HostCall))
        return not any(x.type.dtype.kind == "c" for op in ops for x in (op, *op.operands))

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.is_done(graph):
            return graph
        splitter = _Splitter(graph, GraphBuilder(graph.name, graph.inputs), {})
        results, writes = [*map(splitter.whole, graph.results)], [(x, splitter.whole(y)) for x, y in graph.writes]
        return replace(splitter.builder.finish(results, writes).pruned(), plan=graph.plan)


def _split_region(region: Graph) -> Graph:
    """Returns the body of a loop or branch with each complex input and result replaced by its two parts."""
    builder = GraphBuilder("")

    def add_input(type: TensorType) -> Value:
        return Value(builder, builder.input(str(len(builder.inputs)), TensorType(real_dtype(type.dtype), type.shape)))

    splitter = _Splitter(
        region, builder, {op: [add_input(op.type) for _ in range(_part_count(op))] for op in region.inputs}
    )
    return builder.finish([x.op for op in region.results for x in splitter.parts[op]]).pruned()


def _part_count(op: Op) -> int:
    return 1 + (op.type.dtype.kind == "c")


class _Splitter:
    """Rebuilds a graph's ops on real parts, as it is constructed. `parts` maps each old op to its new values."""

    def __init__(self, graph: Graph, builder: GraphBuilder, inputs: dict[Op, Parts]) -> None:
        self.builder, self.parts = builder, inputs
        #: `_wholes` has the values that also exist unsplit, and `_results` the parts of each loop's and branch's
        #: results. `_products` counts the complex products, to make up a key for a product that has none.
        self._wholes, self._results, self._products = dict[Op, Op](), dict[Op, list[Parts]](), 0
        for op in (op for op in graph.inputs if op not in inputs):
            self.parts[op] = self._taken_apart(op, op)
        for op in graph.ops:
            builder.location = op.location
            self.parts[op] = self._split(op, [self.parts[x] for x in op.operands])

    def whole(self, op: Op) -> Op:
        """Returns an old op's value in one piece, and joins its parts if it does not exist that way."""
        first, *rest = self.parts[op]
        return self._wholes.get(op) or (first.plus_i(*rest) if rest else first).op

    def _taken_apart(self, old: Op, new: Op) -> Parts:
        """Returns the parts of a value that arrives in one piece: an input, or a result of a multi-result op.

        Adding −0 changes no bit, and gives each part contiguous memory, in which a kernel can read whole vectors.
        """
        self._wholes[old], z = new, Value(self.builder, new)
        return [z.real + -0.0, z.imag + -0.0] if z.dtype.kind == "c" else [z]

    def _split(self, op: Op, operands: Sequence[Parts]) -> Parts:
        """Adds the real ops for one op, given its operands' parts, and returns the parts of its result."""
        b = self.builder
        match op.operator, operands:
            case Control() as control, _:
                return self._control(op, control, operands)
            case Result(number), _:
                return self._results[op.operands[0]][number]
            case HostCall() | Extract(), _:
                return self._taken_apart(op, b.add(op.operator, *map(self.whole, op.operands)))
            # An op that involves no complex value is copied.
            case _ if max(map(_part_count, (op, *op.operands))) == 1:
                return [Value(b, b.append(op.operator, *(x.op for (x,) in operands)))]
            case Constant(value, name), _:
                return [Value(b, b.add(Constant(np.array(x), name))) for x in (value.real, value.imag)]
            case Part(imaginary), (z,):
                return [z[imaginary]]
            case Complex(), ((x,), (y,)):
                return [x.broadcast(op.type.shape), y.broadcast(op.type.shape)]
            case Cast(dtype), ((x, *y),):
                if dtype == BOOL:
                    return [x.cast(BOOL) | y[0].cast(BOOL)]
                # A real operand has no `y`, and its `imag` is 0. A real result keeps only the first part.
                x = x.cast(real_dtype(dtype))
                return [x, y[0].cast(x.dtype) if y else x.imag][: _part_count(op)]
            case Elementwise("multiply" | "divide" | "equal" | "not_equal" as function), (z, w):
                return _arithmetic(function, z, w)
            case MatMul() as product, (z, w):
                self._products += 1
                return _product(replace(product, key=(product.key or f"#{self._products}") + COMPLEX_SITE), z, w)
            case (
                (Elementwise() | Select() | View() | Overwrite() | Take() | Append() | Reduce("add") | Scan("add")),
                _,
            ):
                # These ops act on each part separately. A real operand, such as an index, serves for both parts.
                return [Value(b, b.add(op.operator, *(x[side % len(x)].op for x in operands))) for side in range(2)]
        raise IRError(f"{op.location or b.name}: this `{op.operator.mnemonic}` cannot be compiled for complex values")

    def _control(self, op: Op, control: Control, operands: Sequence[Parts]) -> Parts:
        """Adds a loop or a branch that carries parts. Its results are kept for the `Result` ops that read them."""
        counts = [*map(len, operands[1 : 1 + control.carried])]
        operator = control.with_regions((in_region(region, _split_region) for region in control.regions), sum(counts))
        results = iter(self.builder.add_results(operator, *(x.op for parts in operands for x in parts)))
        self._results[op] = [[Value(self.builder, next(results)) for _ in range(count)] for count in counts]
        return []


def _is_zero(x: Value) -> bool:
    """Returns whether `x` is a view of a scalar constant 0, as the imaginary part of a real value is."""
    op = next(op for op in view_chain(x.op) if isinstance(op.operator, Extract) or not isinstance(op.operator, View))
    return isinstance(op.operator, Constant) and op.type.size == 1 and not op.operator.value.any()


def _product(operator: MatMul, z: Parts, w: Parts) -> Parts:
    """Returns the parts of the matrix product `z @ w`, from four real products, or two if an operand is real."""
    (a, b), (c, d) = z, w
    if _is_zero(b) or _is_zero(d):
        return [a.then(operator, c), a.then(operator, d) if _is_zero(b) else b.then(operator, c)]
    return [a.then(operator, c) - b.then(operator, d), a.then(operator, d) + b.then(operator, c)]


def _arithmetic(function: str, z: Parts, w: Parts) -> Parts:
    """Returns the parts of `z * w` or `z / w`, or the bool result of `z == w` or `z != w`."""
    (a, b), (c, d) = z, w
    if function == "multiply":
        return [a * c - b * d, a * d + b * c]
    if function != "divide":
        real, imaginary = a.apply(function, c), b.apply(function, d)
        return [real & imaginary if function == "equal" else real | imaginary]
    # Division is by Smith's method, as in NumPy. It squares nothing, so it overflows only if the quotient does.
    real_is_larger = abs(c) >= abs(d)
    large, small, x, y = (where(real_is_larger, *pair) for pair in ((c, d), (d, c), (a, b), (b, a)))
    is_pole = large.apply("equal", 0)
    ratio = where(is_pole, 0, small / large)
    scale = 1 / where(is_pole, 0, large + small * ratio)
    return [(x + y * ratio) * scale, where(real_is_larger, y - x * ratio, x * ratio - y) * scale]

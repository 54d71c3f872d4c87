"""The builder that ONNX rules write to. Shapes are data in ONNX, so it must compute with constants as it goes."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass

import numpy as np

from motune.errors import IRError
from motune.frontends.onnx import shape_values
from motune.frontends.onnx.model import Model, Node
from motune.ir.builder import GraphBuilder, Value
from motune.ir.control import Control, OpenRegion, close_regions
from motune.ir.graph import Graph, Op
from motune.ir.limits import MAX_OPS, require_shape
from motune.ir.ops import Cast, Check, Constant, MatMul, Operator, Reshape, SizeValue, View
from motune.ir.sizes import NO_SIZES, Sizes, is_symbolic, varies, within
from motune.ir.types import INDEX, Array, DType, Shape

#: A constant of at most this many bytes goes by its contents.
_SMALL = 256
#: The bytes that one import may compute, besides `_GROWTH` times the model's own tensors. The rest runs in each call.
_ALLOWANCE = 256 << 20
_GROWTH = 8

#: Computed constants, by how they were computed. A model's graphs share it, and so share its rearranged weights.
Folded = MutableMapping[Hashable, Constant]


@dataclass(frozen=True)
class Parts:
    """An ONNX sequence: a tensor cut along one axis. The IR has no such type, so a part is sliced when it is read."""

    whole: Value
    axis: int
    #: The extent of each part, or one extent for all but a shorter last part.
    extents: int | list[int]
    keeps_axis: bool


class Importer(GraphBuilder):
    """Adds ops on behalf of one node at a time, and computes in NumPy those that depend on no input's data."""

    node: Node

    def __init__(self, model: Model, folded: Folded) -> None:
        super().__init__(model.name)
        self._model, self.outputs = model, model.outputs
        #: By name, in the subgraph that is being imported and then in those around it.
        self.values = ChainMap[str, Value | Parts]()
        self._folded, self._allowance, self._emitted = folded, _ALLOWANCE + _GROWTH * model.stored_bytes, 0
        #: The contents of each such op, and a name for them that is the same in all graphs of the model.
        self._known: dict[Op, tuple[Array, Hashable]] = {}
        #: The contents of the ops that hold named sizes.
        self._sizes: dict[Op, Array] = {}
        #: How many regions are open.
        self._depth = 0

    def enter(self, node: Node) -> None:
        self.node, self.location = node, self._model.locate(node)

    def tensor(self, name: str) -> Value:
        if isinstance(value := self.values[name], Parts):
            raise IRError(f"{name!r} is a sequence, which only SequenceAt can read")
        return value

    def known(self, op: Op) -> Array | None:
        return self._known[op][0] if op in self._known else None

    def entries(self, op: Op) -> Array | None:
        """As `known`, and an array of objects if it holds named sizes."""
        return self._sizes.get(op, self.known(op))

    def integers(self, entries: Sequence[int], shape: Shape, dtype: DType = INDEX) -> Value:
        """A constant, unless some of its entries are named sizes."""
        if not is_symbolic(*entries):
            return self.literal(np.array(entries, dtype).reshape(shape))
        op = self._emit(SizeValue(tuple(entries), shape), ())
        op = op if dtype == INDEX else self._emit(Cast(dtype), [op])
        # The number of a turn stays data, since no comparison of it can be decided for all turns.
        if not varies(tuple(entries)):
            self._sizes[op] = np.array(entries, object).reshape(shape)
        return Value(self, op)

    def append(self, operator: Operator, *operands: Op) -> Op:
        if isinstance(operator, Constant):
            op, array = super().append(operator), operator.value
            self._known[op] = array, (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _SMALL else operator
            return op
        if isinstance(operator, SizeValue):
            return self.integers(operator.values, operator.shape).op
        arrays = [array for array in map(self.entries, operands) if array is not None]
        if len(arrays) < len(operands) or is_symbolic(operator) or isinstance(operator, Control):
            return self._emit(operator, operands)
        if self._depth and isinstance(operator, Check) and not arrays[0]:
            # It fails only in a call that comes this way.
            return self._emit(operator, operands)
        if any(x in self._sizes for x in operands):
            type = operator.infer(*(x.type for x in operands))
            if (entries := shape_values.compute(operator, arrays, type)) is not None:
                return self.integers([*entries.flat], type.shape, type.dtype).op
            return self._emit(operator, operands)
        if not self._spend(operator, operands, arrays):
            return self._emit(operator, operands)

        recipe = (operator, *(self._known[x][1] for x in operands))
        if (constant := self._folded.get(recipe)) is None:
            array = operator.evaluate(*arrays)
            if array.nbytes <= _SMALL:
                return self.constant(np.array(array))
            if isinstance(operator, View) and np.may_share_memory(array, arrays[0]):
                # Kernels read a view in place, so tied weights stay one constant.
                self._known[view := self._emit(operator, operands)] = array, recipe
                return view
            constant = self._folded.setdefault(recipe, Constant(array))
        return self.append(constant)

    def _emit(self, operator: Operator, operands: Sequence[Op]) -> Op:
        self.charge(1)
        return super().append(operator, *operands)

    def charge(self, count: int) -> None:
        """Counts work towards the limit on operators."""
        self._emitted += count
        if self._emitted > MAX_OPS:
            raise IRError(f"the model passes {MAX_OPS:,} operators here; cut out a part with onnx.utils.extract_model")

    def _spend(self, operator: Operator, operands: Sequence[Op], arrays: Sequence[Array]) -> bool:
        """Whether to compute an op of constants now. A tiny file can describe a tensor of any size."""
        result = operator.infer(*(op.type for op in operands))
        require_shape(result.shape)
        work = max(result.nbytes, *(array.nbytes for array in arrays))
        may_copy = not isinstance(operator, View) or (isinstance(operator, Reshape) and not arrays[0].flags.contiguous)
        if work <= _SMALL or not may_copy:
            return True
        if work > self._allowance:
            return False
        self._allowance -= result.nbytes
        return True

    @contextlib.contextmanager
    def region(self, sizes: Sizes = NO_SIZES) -> Iterator[OpenRegion]:
        """The ops that are added meanwhile go to a region, whose results the caller sets."""
        outer, self.ops, self._depth = self.ops, [], self._depth + 1
        try:
            with within(sizes):
                yield OpenRegion(self.ops, sizes=sizes)
        finally:
            self.ops, self._depth = outer, self._depth - 1

    def closed(self, regions: Sequence[OpenRegion], carried: Sequence[Op]) -> tuple[list[Graph], list[Op]]:
        """The regions as graphs, and what they read besides `carried`. Constants and sizes are repeated inside."""
        graphs, read = close_regions(regions, carried, lambda op: self.entries(op) is not None)
        return [graph.pruned() for graph in graphs], read

    def matmul(self, a: Value, b: Value, index: int = 0) -> Value:
        """`index` tells apart the sites of one node."""
        return a.then(MatMul(f"node{self.node.number}.{index}"), b)

    def check(self, kind: str, condition: Value, cause: str) -> None:
        """End the call with an error unless every element of the condition is true."""
        if condition.size:
            condition.overall("minimum").then(Check(kind, f"{self.location} ({self.node}): {cause}"))

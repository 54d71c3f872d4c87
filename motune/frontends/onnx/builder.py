"""The graph builder that the ONNX operator rules write to, which folds constants as ops are added.

Folding is needed because ONNX passes shapes as tensors, and a rule (the function that imports one ONNX operator) must
know their contents to infer its result's type. Such a tensor may hold *named sizes*: symbolic integers for the
dimensions that vary between calls. A model is imported once for each set of input shapes, with a new `Importer` each
time.
"""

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

#: A constant of at most this many bytes is keyed by its contents in the cache of folded constants. An op whose operands
#: and result are all this small is always folded.
_SMALL = 256
#: The *allowance*: one import may fold this many bytes of results, plus `_GROWTH` times the size of the tensors stored
#: in the model. Once the allowance is spent, ops on constants stay in the graph, and run in each call.
_ALLOWANCE = 256 << 20
_GROWTH = 8

#: A cache of folded constants, keyed by operator and operands. All graphs of a model use one cache, and so share one
#: copy of each rearranged weight.
Folded = MutableMapping[Hashable, Constant]


@dataclass(frozen=True)
class Parts:
    """An ONNX sequence that is one tensor split along an axis.

    The IR has no sequence type, so a part is sliced from `whole` when it is read.
    """

    whole: Value
    axis: int
    #: The extent of each part, or one extent for all but a shorter last part.
    extents: int | list[int]
    #: Whether a part keeps the split axis. If not, each part has extent 1 there, and that axis is removed.
    keeps_axis: bool


class Importer(GraphBuilder):
    """Builds a model's graph one node at a time, and evaluates in NumPy the ops that depend on no input's data."""

    #: The node that is being imported.
    node: Node

    def __init__(self, model: Model, folded: Folded) -> None:
        super().__init__(model.name)
        self._model, self.outputs = model, model.outputs
        #: The value of each ONNX name. Lookup starts in the current subgraph, and goes on to the enclosing ones.
        self.values = ChainMap[str, Value | Parts]()
        self._folded, self._allowance, self._emitted = folded, _ALLOWANCE + _GROWTH * model.stored_bytes, 0
        #: For each constant, and each view of a constant: its contents, and the key by which `_folded` identifies it.
        self._known: dict[Op, tuple[Array, Hashable]] = {}
        #: The contents of the ops that hold named sizes, as arrays of Python objects.
        self._sizes: dict[Op, Array] = {}
        #: How many regions (loop bodies or branches) enclose the ops that are being added.
        self._depth = 0

    def enter(self, node: Node) -> None:
        """Makes `node` the current node, from which new ops and errors take their location."""
        self.node, self.location = node, self._model.locate(node)

    def tensor(self, name: str) -> Value:
        """Returns the value of an ONNX name, which must not be a sequence."""
        if isinstance(value := self.values[name], Parts):
            raise IRError(f"{name!r} is a sequence, which only SequenceAt can read")
        return value

    def known(self, op: Op) -> Array | None:
        """Returns an op's contents if they are constant, and otherwise None."""
        return self._known[op][0] if op in self._known else None

    def entries(self, op: Op) -> Array | None:
        """Returns an op's contents if they consist of constants and named sizes, and otherwise None.

        Unlike `known`, this accepts named sizes, and then returns an array of Python objects.
        """
        return self._sizes.get(op, self.known(op))

    def integers(self, entries: Sequence[int], shape: Shape, dtype: DType = INDEX) -> Value:
        """Returns an integer tensor with these entries: a constant, or a `SizeValue` op if any of them is symbolic."""
        if not is_symbolic(*entries):
            return self.literal(np.array(entries, dtype).reshape(shape))
        op = self._emit(SizeValue(tuple(entries), shape), ())
        op = op if dtype == INDEX else self._emit(Cast(dtype), [op])
        # Entries that depend on a loop index (`varies`) are not recorded for folding, since a comparison with a loop
        # index may have a different answer in each iteration.
        if not varies(tuple(entries)):
            self._sizes[op] = np.array(entries, object).reshape(shape)
        return Value(self, op)

    def append(self, operator: Operator, *operands: Op) -> Op:
        """Adds an op, or returns its folded result if all its operands are constants or named sizes."""
        if isinstance(operator, Constant):
            op, array = super().append(operator), operator.value
            # A small constant is keyed by its bytes, and a large constant by its `Constant` object.
            self._known[op] = array, (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _SMALL else operator
            return op
        if isinstance(operator, SizeValue):
            return self.integers(operator.values, operator.shape).op
        arrays = [array for array in map(self.entries, operands) if array is not None]
        # No op is folded that reads run-time data, has a named size in its attributes, or is a loop or a branch.
        if len(arrays) < len(operands) or is_symbolic(operator) or isinstance(operator, Control):
            return self._emit(operator, operands)
        if self._depth and isinstance(operator, Check) and not arrays[0]:
            # A failing check inside a region is kept, since it must raise only in calls that run the region.
            return self._emit(operator, operands)
        # Arithmetic on shapes is folded symbolically.
        if any(x in self._sizes for x in operands):
            type = operator.infer(*(x.type for x in operands))
            if (entries := shape_values.compute(operator, arrays, type)) is not None:
                return self.integers([*entries.flat], type.shape, type.dtype).op
            return self._emit(operator, operands)
        if not self._should_fold(operator, operands, arrays):
            return self._emit(operator, operands)

        key = (operator, *(self._known[x][1] for x in operands))
        if (constant := self._folded.get(key)) is None:
            array = operator.evaluate(*arrays)
            if array.nbytes <= _SMALL:
                return self.constant(np.array(array))
            if isinstance(operator, View) and np.may_share_memory(array, arrays[0]):
                # A large view is not copied into a new constant, since kernels can read the view in place. A weight
                # that is used both plain and transposed is then stored only once.
                self._known[view := self._emit(operator, operands)] = array, key
                return view
            constant = self._folded.setdefault(key, Constant(array))
        return self.append(constant)

    def _emit(self, operator: Operator, operands: Sequence[Op]) -> Op:
        """Adds an op to the graph without folding it."""
        self.charge(1)
        return super().append(operator, *operands)

    def charge(self, count: int) -> None:
        """Counts `count` operators towards the limit for one import, and raises an error beyond the limit."""
        self._emitted += count
        if self._emitted > MAX_OPS:
            raise IRError(f"the model passes {MAX_OPS:,} operators here; cut out a part with onnx.utils.extract_model")

    def _should_fold(self, operator: Operator, operands: Sequence[Op], arrays: Sequence[Array]) -> bool:
        """Returns whether to fold an op of constants, and if so deducts a large result from the allowance.

        The allowance exists because a tiny file can describe a tensor of any size. A view that needs no copy is always
        folded.
        """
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
        """Collects the ops that are added inside the `with` block into a new region, whose results the caller sets.

        `sizes` declares the loop index, if the region has one.
        """
        outer, self.ops, self._depth = self.ops, [], self._depth + 1
        try:
            with within(sizes):
                yield OpenRegion(self.ops, sizes=sizes)
        finally:
            self.ops, self._depth = outer, self._depth - 1

    def closed(self, regions: Sequence[OpenRegion], carried: Sequence[Op]) -> tuple[list[Graph], list[Op]]:
        """Returns the regions of a loop or a branch as graphs, and the outer values that the regions read.

        `carried` has the placeholders of the loop-carried values, which are not counted among those outer values.
        Constants and sizes are not counted either, since they are copied into each graph.
        """
        graphs, read = close_regions(regions, carried, lambda op: self.entries(op) is not None)
        return [graph.pruned() for graph in graphs], read

    def matmul(self, a: Value, b: Value, index: int = 0) -> Value:
        """Adds a matrix product as a *site*, a product whose precision the tuner chooses.

        The site's key is the node's number and `index`, which tells apart the products of one node.
        """
        return a.then(MatMul(f"node{self.node.number}.{index}"), b)

    def check(self, kind: str, condition: Value, cause: str) -> None:
        """Adds a run-time check that raises the error of this `kind` unless every element of `condition` is true."""
        if condition.size:
            # The minimum of bools is true only if all are true.
            condition.overall("minimum").then(Check(kind, f"{self.location} ({self.node}): {cause}"))

"""The builder that ONNX rules write to. Shapes are data in ONNX, so it must compute with constants as it goes."""

from __future__ import annotations

from collections.abc import Hashable, MutableMapping, Sequence

import numpy as np

from motune.errors import IRError
from motune.frontends.onnx.model import Node
from motune.ir.builder import GraphBuilder, Value
from motune.ir.graph import Op
from motune.ir.limits import MAX_OPS, require_shape
from motune.ir.ops import Check, Constant, MatMul, Operator, Reshape, View
from motune.ir.types import Array

#: A constant of at most this many bytes goes by its contents.
_SMALL = 256
#: The bytes that one import may compute, besides `_GROWTH` times the model's own tensors. The rest runs in each call.
_ALLOWANCE = 256 << 20
_GROWTH = 8

#: Computed constants, by how they were computed. A model's graphs share it, and so share its rearranged weights.
Folded = MutableMapping[Hashable, Constant]


class Importer(GraphBuilder):
    """Adds ops on behalf of one node at a time, and computes in NumPy those that depend on no input's data."""

    node: Node

    def __init__(self, name: str, folded: Folded, stored_bytes: int) -> None:
        super().__init__(name)
        self._folded, self._allowance, self._emitted = folded, _ALLOWANCE + _GROWTH * stored_bytes, 0
        #: The contents of each such op, and a name for them that is the same in all graphs of the model.
        self._known: dict[Op, tuple[Array, Hashable]] = {}

    def known(self, op: Op) -> Array | None:
        return self._known[op][0] if op in self._known else None

    def append(self, operator: Operator, *operands: Op) -> Op:
        if isinstance(operator, Constant):
            op, array = super().append(operator), operator.value
            self._known[op] = array, (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _SMALL else operator
            return op
        arrays = [self._known[x][0] for x in operands if x in self._known]
        if len(arrays) < len(operands) or not self._spend(operator, operands, arrays):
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
        self._emitted += 1
        if self._emitted > MAX_OPS:
            raise IRError(f"the model passes {MAX_OPS:,} operators here; cut out a part with onnx.utils.extract_model")
        return super().append(operator, *operands)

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

    def matmul(self, a: Value, b: Value, index: int = 0) -> Value:
        """`index` tells apart the sites of one node."""
        return a.then(MatMul(f"node{self.node.number}.{index}"), b)

    def check(self, kind: str, condition: Value, cause: str) -> None:
        """End the call with an error unless every element of the condition is true."""
        if condition.size:
            self.add(Check(kind, f"{self.location} ({self.node}): {cause}"), self.everywhere(condition.op))

"""The graph that a trace has recorded so far."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from motune.errors import CHECK_ERRORS
from motune.frontends.numpy.branches import Branch
from motune.frontends.numpy.sample import SampleValues
from motune.frontends.numpy.stack import Stack
from motune.ir import views
from motune.ir.arrays import bits_of, is_uniform
from motune.ir.graph import Builder, Op
from motune.ir.limits import MAX_OPS, require_shape
from motune.ir.ops.core import Broadcast, Cast, Constant, Elementwise, Operator, View
from motune.ir.ops.effects import BRANCH, Check
from motune.ir.types import Array, DType

#: It is among the errors that the program can see if it would see a `RuntimeWarning`.
WARNING = "warning"

_ONE_WAY = "and only the sample's way is compiled; use np.where, or call the original function on such data"


class Untraceable(Exception):
    """The cause and the way out of a `TraceError`, to which the tracer adds the place."""


class Recorder:
    def __init__(self, name: str, stack: Stack, arguments: Sequence[Array]) -> None:
        self.builder = Builder(name)
        self.stack = stack
        self.sample = SampleValues(self.builder, arguments)
        self.branches: list[Branch] = []
        #: Real memory, by id, whose contents have moved into the graph and which is now out of date.
        self.retired: dict[int, object] = {}
        #: The arguments, by name, that the program allows a library to overwrite.
        self.expendable: set[str] = set()
        #: The floating-point errors and warnings that the program would see of the operation being recorded.
        self.visible_errors: frozenset[str] = frozenset()
        #: How many ops one call of the function may record, and how many the builder may hold by its end.
        self.allowance = self.limit = MAX_OPS
        self._constants: dict[Hashable, Op] = {}

    def add(self, operator: Operator, *operands: Op) -> Op:
        if isinstance(operator, View) and views.is_identity(operator, operands[0].type.shape):
            return operands[0]
        if len(self.builder.ops) >= self.limit:
            loop = self.stack.outermost_loop()
            culprit = f"the loop at {loop} ({loop.code})" if loop else "the program"
            raise Untraceable(
                f"{culprit} unrolls past the limit of {MAX_OPS:,} operators; "
                "write it with operations on whole arrays, or tune its body"
            )
        return self.builder.add(operator, *operands)

    def apply(self, function: str, *operands: Op | float) -> Op:
        """An elementwise function. A Python number takes the dtype of the other operand."""
        dtype = next(x.type.dtype for x in operands if isinstance(x, Op))
        ops = [x if isinstance(x, Op) else self.scalar(x, dtype) for x in operands]
        return self.add(Elementwise(function), *ops)

    def cast(self, x: Op, dtype: DType) -> Op:
        return x if x.type.dtype == dtype else self.add(Cast(dtype), x)

    def scalar(self, value: Any, dtype: DType) -> Op:
        with np.errstate(over="ignore"):
            return self.constant(np.array(value, dtype))

    def constant(self, array: Array) -> Op:
        """The array's present contents. An array that is used again, unchanged, is not copied again."""
        require_shape(array.shape)
        if array.ndim and is_uniform(array):
            return self.add(Broadcast(array.shape), self.constant(np.asarray(array.flat[0])))
        key = fingerprint(array)
        known = self._constants.get(key)
        if not known or not (bits_of(known.operator.evaluate()) == bits_of(array)).all():
            known = self._constants[key] = self.add(Constant(np.array(array)))
        return known

    def check(self, kind: str, condition: Op, cause: str) -> None:
        """Make the program raise the error of this kind, at the user's line, unless a bool scalar is true.

        Where the user's code could catch the error, that is one more way for it to go on, and so a branch.
        """
        if kind == BRANCH or not self.stack.has_handler():
            self.add(Check(kind, self._placed(cause)), condition)
        elif not self.branch(condition, cause):
            raise CHECK_ERRORS[kind](self._placed(cause))

    def branch(self, condition: Op, cause: str = "this condition is false") -> bool:
        """The value of a bool scalar on the sample. The program checks that it has that value in every call.

        `cause` says what it means that the value is false.
        """
        outcome = bool(self.sample.values([condition])[0])
        self.branches.append(Branch(tuple(self.stack.call_path()), self.builder.location, outcome))
        if outcome:
            self.check(BRANCH, condition, f"{cause}, unlike on the sample, {_ONE_WAY}")
        else:
            self.check(BRANCH, self.apply("invert", condition), f"on the sample {cause}, but not now, {_ONE_WAY}")
        return outcome

    def _placed(self, cause: str) -> str:
        return f"{self.builder.location or self.builder.name}: {cause}"

    def site_key(self, origins: Iterable[frozenset[str]], index: int = 0) -> str:
        """The key of a product made here, given the constants that each of its operands comes from.

        `index` tells apart the sites of one call.
        """
        path = self.stack.call_path()
        digest = hashlib.sha256(repr((path, [sorted(names) for names in origins], index)).encode()).hexdigest()
        function = path[-1][0].rpartition(".")[2].strip("<>") if path else "matmul"
        return f"{function}.{digest[:10]}"


def fingerprint(array: Array) -> tuple[Any, ...]:
    """The type and some evenly spaced elements: cheap, equal for equal arrays, and seldom for others."""
    return array.dtype, array.shape, array.flat[:: array.size // 61 + 1].tobytes()

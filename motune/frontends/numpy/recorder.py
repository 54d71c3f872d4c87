"""The graph builder of a trace, which also records checks and the branches that the sample takes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from motune.errors import CHECK_ERRORS
from motune.frontends.dimensions import Extents
from motune.frontends.numpy.branches import Branch
from motune.frontends.numpy.sample import SampleValues
from motune.frontends.numpy.stack import Stack
from motune.ir.arrays import bits_of, is_uniform
from motune.ir.builder import GraphBuilder, Value, all_of
from motune.ir.control import Control, structure
from motune.ir.graph import Location, Op
from motune.ir.limits import MAX_NESTING, MAX_OPS, require_shape
from motune.ir.ops import BRANCH, Broadcast, Check, Constant, Operator, PassThrough, SizeValue, View
from motune.ir.sizes import Size, current, is_symbolic, names_in, pinned, varies
from motune.ir.types import Array, TensorType

#: It is among the errors that the program can see if it would see a `RuntimeWarning`.
WARNING = "warning"

#: A trace of so many ops is worth starting again, to see whether a loop of it should be kept.
LONG_GRAPH = 4096
#: The largest triangle, and the widest panel, that a solver's unblocked step gets, unless the target has its own.
SOLVER_BLOCKS = 64, 32
_MAX_DEPTH = MAX_NESTING * 2 // 3

_ONE_WAY = "and only the sample's way is compiled; use np.where, or call the original function on such data"


class Untraceable(Exception):
    """The cause and the way out of a `TraceError`, to which the tracer adds the place."""


@dataclass(frozen=True, eq=False)
class Placeholder(PassThrough):
    """What a loop carries, at the start of any turn. On the sample it is the first turn's."""

    def infer(self, start: TensorType) -> TensorType:
        return start


class Recorder(GraphBuilder):
    """The builder of a trace. It also knows the values that its ops have on the sample, and the user's call stack."""

    def __init__(
        self, name: str, stack: Stack, arguments: Sequence[Array], sizes: Extents, solver_blocks: tuple[int, int]
    ) -> None:
        super().__init__(name)
        self.stack, self.sizes, self.solver_blocks = stack, sizes, solver_blocks
        self.sample = SampleValues(arguments, {str(size): current(size) for size in sizes.values()})
        #: With named sizes: the ops that depend on no argument's data, and the names that each depends on.
        self._data_free: dict[Op, frozenset[str]] = {}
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
        #: How many ops it has recorded, in any region.
        self.count = 0
        #: Constants and the views of them, which are recorded outside all regions so that each region can use them.
        self.fixed: set[Op] = set()
        self._fixed_views: dict[Hashable, Op] = {}
        #: The ops of the regions around the present one, and those that it takes over from an earlier run.
        self._outer: list[list[Op]] = []
        self._shared: dict[Hashable, Op] = {}
        self.forget_flow()

    def forget_flow(self) -> None:
        #: These hear that data decides something, and that the graph is long. Either may start the trace again.
        self.on_branch: Callable[[], object] = tuple
        self.on_long: Callable[[], object] = tuple
        #: Inside a region, it answers in place of the sample.
        self._fork: Callable[[Op], bool] | None = None
        #: Why each loop that was to be an op is not.
        self.unkept: Mapping[Location | None, str] = {}

    @property
    def is_in_region(self) -> bool:
        return bool(self._outer)

    @property
    def has_sizes(self) -> bool:
        return bool(self.sizes or self._outer)

    def on_sample(self, *ops: Op) -> list[Array]:
        """The values that ops have on the call being traced. Inside a loop, they are those of its first turn."""
        visible = [*itertools.chain(*self._outer, self._shared.values(), self.ops)] if self._outer else self.ops
        return self.sample.values(ops, self.inputs, visible, self.is_in_region)

    @contextlib.contextmanager
    def region(
        self, ops: list[Op], shared: Sequence[Op] = (), fork: Callable[[Op], bool] | None = None
    ) -> Iterator[None]:
        """Records into `ops`, but for an op that is among `shared`."""
        before = self.ops, self._shared, self._fork
        self._outer.append(self.ops)
        self.ops, self._fork = ops, fork or self._fork
        self._shared = self._shared | {(structure(op.operator), op.operands): op for op in shared}
        try:
            yield
        finally:
            self._outer.pop()
            self.ops, self._shared, self._fork = before

    def append(self, operator: Operator, *operands: Op) -> Op:
        self.count += 1
        if self.count == LONG_GRAPH and self.stack.outermost_loop():
            self.on_long()
        if len(self.ops) >= self.limit:
            raise Untraceable(self.too_long(self.stack.outermost_loop()))
        if isinstance(operator, Control) and operator.depth > _MAX_DEPTH:
            raise Untraceable(f"loops and branches nest over {_MAX_DEPTH} deep here; use np.where for some")
        if self._shared and (op := self._shared.get((structure(operator), operands))):
            return op
        is_view = isinstance(operator, View) and operands[0] in self.fixed and not is_symbolic(operator)
        if is_view and (operator, operands) in self._fixed_views:
            return self._fixed_views[operator, operands]
        op = super().append(operator, *operands)
        if is_view or isinstance(operator, Constant):
            self.fixed.add(op)
            self._fixed_views |= {(operator, operands): op} if is_view else {}
            if self._outer:
                self._outer[0].append(self.ops.pop())
        if (
            self.sizes
            and all(x in self._data_free for x in operands)
            and not (varies(operator) or op.regions or isinstance(operator, Placeholder))
        ):
            self._data_free[op] = frozenset(names_in(operator)).union(*map(self._data_free.__getitem__, operands))
        return op

    def too_long(self, loop: Location | None) -> str:
        culprit = f"the loop at {loop} ({loop.code})" if loop else "the program"
        start = f"{culprit} unrolls past the limit of {MAX_OPS:,} operators"
        if loop and loop in self.unkept:
            return f"{start}, and cannot be kept as a loop: {self.unkept[loop]}"
        return f"{start}; write it with operations on whole arrays, or tune its body"

    def is_repeatable(self, op: Op) -> bool:
        """Whether it is a constant or a size. A region computes those itself, so that they stay what they are."""
        return op in self.fixed or isinstance(op.operator, SizeValue)

    def follows_from_sizes(self, op: Op) -> bool:
        return bool(self._data_free.get(op))

    def pin(self, op: Op) -> Array:
        """The value of an op that follows from the named sizes, which keep their present values from here on."""
        pinned(tuple(map(Size.named, sorted(self._data_free[op]))))
        return self.on_sample(op)[0]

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
        elif self._fork:
            self.add(Check(BRANCH, self._placed(f"{cause}; only calls without that are compiled")), condition)
        elif not self.branch(condition, cause):
            raise CHECK_ERRORS[kind](self._placed(cause))

    def require(self, condition: Value, kind: str, cause: str) -> None:
        """As `check`, for a condition of any shape that must hold everywhere."""
        if condition.size:
            self.check(kind, condition.overall("minimum").op, cause)

    def forbid(self, kind: str, cause: str, *conditions: Value) -> None:
        """As `check`, for conditions that must nowhere hold together."""
        self.require(~all_of(conditions), kind, cause)

    def branch(self, condition: Op, cause: str = "this condition is false") -> bool:
        """The value of a bool scalar on the sample. The program checks that it has that value in every call.

        `cause` says what it means that the value is false.
        """
        if self.follows_from_sizes(condition):
            return bool(self.pin(condition))
        if self._fork:
            return self._fork(condition)
        outcome = bool(self.on_sample(condition)[0])
        self.branches.append(Branch(tuple(self.stack.call_path()), self.location, outcome))
        if outcome:
            self.check(BRANCH, condition, f"{cause}, unlike on the sample, {_ONE_WAY}")
        else:
            self.check(BRANCH, (~Value(self, condition)).op, f"on the sample {cause}, but not now, {_ONE_WAY}")
        return outcome

    def decide(self, condition: Op) -> bool:
        """As `branch`, for a choice that the user's own code makes. Both its ways are compiled if they can be."""
        if not self.follows_from_sizes(condition):
            self.on_branch()
        return self.branch(condition)

    def _placed(self, cause: str) -> str:
        return f"{self.location or self.name}: {cause}"

    def site_key(self, origins: Iterable[frozenset[str]], index: int = 0) -> str:
        """The key of a product made here, given the constants that each of its operands comes from.

        `index` tells apart the sites of one call.
        """
        path = self.stack.call_path()
        digest = hashlib.sha256(repr((path, [sorted(names) for names in origins], index)).encode()).hexdigest()
        function = path[-1][0].rpartition(".")[2].strip("<>") if path else "matmul"
        return f"{function}.{digest[:10]}"


def recorder_of(value: Value) -> Recorder:
    return cast(Recorder, value.builder)


def fingerprint(array: Array) -> tuple[Any, ...]:
    """The type and some evenly spaced elements: cheap, equal for equal arrays, and seldom for others."""
    return array.dtype, array.shape, array.flat[:: array.size // 61 + 1].tobytes()

"""`Recorder`, the graph builder into which a trace of a NumPy function records its ops.

Beyond building the graph, it adds run-time checks, resolves branches on traced values, and manages the *regions* that
become the bodies of loop and `if` ops. The *sample* is the call being traced: outside a region, a branch follows the
sample's data, and a check makes sure that later calls take the same path. A call that fails such a check, of the kind
`BRANCH`, runs the original function instead. A *named size* is a symbolic dimension.
"""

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

#: The entry in `Recorder.visible_errors` which says that the program would observe a `RuntimeWarning`.
WARNING = "warning"

#: Once a trace has this many ops inside a Python loop, it starts again to see whether the loop should become an op.
LONG_GRAPH = 4096
#: The default block sizes of the linear solvers: the largest triangular matrix, and the widest panel of columns, that
#: are solved or factorised by a single op and not split further.
SOLVER_BLOCKS = 64, 32
#: How deeply loop and `if` ops may nest in a trace.
_MAX_DEPTH = MAX_NESTING * 2 // 3

_ONE_PATH = "and only the sample's path is compiled; use np.where, or call the original function on such data"


class Untraceable(Exception):
    """An operation cannot be traced. The message gives the cause and a remedy, and the tracer adds the source line."""


@dataclass(frozen=True, eq=False)
class Placeholder(PassThrough):
    """A loop-carried value at the start of an iteration, while the body is being traced.

    Its operand is the value before the loop, so on the sample it evaluates as in the first iteration.
    """

    def infer(self, start: TensorType) -> TensorType:
        return start


class Recorder(GraphBuilder):
    """The graph builder of a trace. It also knows its ops' values on the sample, and the user's call stack."""

    def __init__(
        self, name: str, stack: Stack, arguments: Sequence[Array], sizes: Extents, solver_blocks: tuple[int, int]
    ) -> None:
        super().__init__(name)
        self.stack, self.sizes, self.solver_blocks = stack, sizes, solver_blocks
        self.sample = SampleValues(arguments, {str(size): current(size) for size in sizes.values()})
        #: With named sizes: the ops that depend on no argument's data, and the names that each depends on.
        self._data_free: dict[Op, frozenset[str]] = {}
        #: The data-dependent branches that followed the sample, in order.
        self.branches: list[Branch] = []
        #: By id, the real allocations whose contents have moved into the graph, and which are therefore stale.
        self.retired: dict[int, object] = {}
        #: The arguments, by name, that the program allows a library to overwrite.
        self.overwritable_arguments: set[str] = set()
        #: The floating-point errors and warnings that the program would observe from the operation being recorded.
        self.visible_errors: frozenset[str] = frozenset()
        #: A trace may call the function several times, and each call may record `MAX_OPS` ops. This is the number of
        #: ops that earlier calls recorded.
        self.earlier_ops = 0
        #: The constant ops, by the `fingerprint` of their arrays.
        self._constants: dict[Hashable, Op] = {}
        #: The number of ops that have been requested so far, in all regions.
        self.count = 0
        #: Constants and the views of them, which are recorded outside all regions so that each region can use them.
        self.fixed: set[Op] = set()
        self._fixed_views: dict[Hashable, Op] = {}
        #: `_outer` has the op lists of the enclosing regions, outermost first. A region's code is run once for each
        #: path through it. `_shared` has, by operator and operands, the ops that an earlier run recorded before the
        #: paths parted. This run reuses them.
        self._outer: list[list[Op]] = []
        self._shared: dict[Hashable, Op] = {}
        self.forget_flow()

    def forget_flow(self) -> None:
        """Resets the hooks that `control/` installs, which also breaks the reference cycles through them."""
        #: Callbacks: `on_branch` runs when the user's code branches on data, and `on_long` when a loop may be worth
        #: keeping as an op. Either may restart the trace. The default, `tuple`, does nothing.
        self.on_branch: Callable[[], object] = tuple
        self.on_long: Callable[[], object] = tuple
        #: Inside a region, the callback that decides a branch condition in place of the sample.
        self._fork: Callable[[Op], bool] | None = None
        #: By source line, why a loop could not be kept as an op.
        self.unkept: Mapping[Location | None, str] = {}

    @property
    def is_in_region(self) -> bool:
        return bool(self._outer)

    @property
    def has_sizes(self) -> bool:
        """Whether shapes and indices may be symbolic: there are named sizes, or a region may have a loop index."""
        return bool(self.sizes or self._outer)

    def on_sample(self, *ops: Op) -> list[Array]:
        """Returns the values of ops on the call being traced. Inside a loop, they are those of its first iteration."""
        visible = [*itertools.chain(*self._outer, self._shared.values(), self.ops)] if self._outer else self.ops
        return self.sample.values(ops, self.inputs, visible, self.is_in_region)

    @contextlib.contextmanager
    def region(
        self, ops: list[Op], shared: Sequence[Op] = (), fork: Callable[[Op], bool] | None = None
    ) -> Iterator[None]:
        """Redirects recording into the list `ops`, as a nested region.

        An op that equals one in `shared` is reused and not recorded again. `fork` decides the branches inside.
        """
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
        """Records an op, within the limits on length and nesting, or returns an equal one that can be reused.

        Constants and views of them are hoisted out of all regions.
        """
        self.count += 1
        if self.count == LONG_GRAPH and self.stack.outermost_loop():
            self.on_long()
        if len(self.ops) >= self.earlier_ops + MAX_OPS:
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
                # Move the op from this region to the top-level graph.
                self._outer[0].append(self.ops.pop())
        # Note an op that depends on no argument's data and no loop iteration, with the named sizes that it uses.
        is_free = self.sizes and all(x in self._data_free for x in operands)
        if is_free and not (varies(operator) or op.regions or isinstance(operator, Placeholder)):
            self._data_free[op] = frozenset(names_in(operator)).union(*map(self._data_free.__getitem__, operands))
        return op

    def too_long(self, loop: Location | None) -> str:
        """Returns the error message for a trace that exceeds the op limit, blaming `loop` if there is one."""
        culprit = f"the loop at {loop} ({loop.code})" if loop else "the program"
        start = f"{culprit} unrolls past the limit of {MAX_OPS:,} operators"
        if loop and loop in self.unkept:
            return f"{start}, and cannot be kept as a loop: {self.unkept[loop]}"
        return f"{start}; write it with operations on whole arrays, or tune its body"

    def is_repeatable(self, op: Op) -> bool:
        """Returns whether an op is a constant or a size, which a region recomputes and does not take as an input."""
        return op in self.fixed or isinstance(op.operator, SizeValue)

    def follows_from_sizes(self, op: Op) -> bool:
        """Returns whether an op's value depends on named sizes, and on no argument's data."""
        return bool(self._data_free.get(op))

    def pin(self, op: Op) -> Array:
        """Returns the value of an op that depends only on named sizes, and fixes those sizes at this call's values."""
        pinned(tuple(map(Size.named, sorted(self._data_free[op]))))
        return self.on_sample(op)[0]

    def constant(self, array: Array) -> Op:
        """Returns a constant op with the array's present contents. Arrays with equal contents share one op."""
        require_shape(array.shape)
        if array.ndim and is_uniform(array):
            return self.add(Broadcast(array.shape), self.constant(np.asarray(array.flat[0])))
        key = fingerprint(array)
        known = self._constants.get(key)
        # Unequal arrays may share a fingerprint, so compare the contents too.
        if not known or not (bits_of(known.operator.evaluate()) == bits_of(array)).all():
            known = self._constants[key] = self.add(Constant(np.array(array)))
        return known

    def check(self, kind: str, condition: Op, cause: str) -> None:
        """Records a run-time check: unless a bool scalar is true, the program raises an error of this kind.

        The error names the user's line. If the user's code could catch the error, the failure is another control-flow
        path, so the check is recorded as a branch. `kind` is a key of `CHECK_ERRORS`.
        """
        if kind == BRANCH or not self.stack.has_handler():
            self.add(Check(kind, self._placed(cause)), condition)
        elif self._fork:
            # Inside a region the handler's path is not traced, so a failing call goes to the original function.
            self.add(Check(BRANCH, self._placed(f"{cause}; only calls without that are compiled")), condition)
        elif not self.branch(condition, cause):
            # The sample itself fails the check, so the trace goes on into the user's handler.
            raise CHECK_ERRORS[kind](self._placed(cause))

    def require(self, condition: Value, kind: str, cause: str) -> None:
        """Records a check that a condition of any shape is true in every element."""
        if condition.size:
            self.check(kind, condition.overall("minimum").op, cause)

    def forbid(self, kind: str, cause: str, *conditions: Value) -> None:
        """Records a check that in no element are all the conditions true."""
        self.require(~all_of(conditions), kind, cause)

    def branch(self, condition: Op, cause: str = "this condition is false") -> bool:
        """Returns the Python truth value that the trace takes for a traced bool scalar.

        Outside a region that is its value on the sample, and the graph checks that every call gets the same value.
        Inside a region, the `fork` callback decides. `cause` says, for the error message, what a false value means.
        """
        if self.follows_from_sizes(condition):
            return bool(self.pin(condition))
        if self._fork:
            return self._fork(condition)
        outcome = bool(self.on_sample(condition)[0])
        self.branches.append(Branch(tuple(self.stack.call_path()), self.location, outcome))
        if outcome:
            self.check(BRANCH, condition, f"{cause}, unlike on the sample, {_ONE_PATH}")
        else:
            self.check(BRANCH, (~Value(self, condition)).op, f"on the sample {cause}, but not now, {_ONE_PATH}")
        return outcome

    def decide(self, condition: Op) -> bool:
        """Like `branch`, for a test in the user's own code. Both sides are compiled as an `if` op where possible."""
        if not self.follows_from_sizes(condition):
            self.on_branch()
        return self.branch(condition)

    def _placed(self, cause: str) -> str:
        return f"{self.location or self.name}: {cause}"

    def site_key(self, origins: Iterable[frozenset[str]], index: int = 0) -> str:
        """Returns a key for the matrix product or the loop being recorded, which is the same in every trace of it.

        The precisions that tuning chooses are stored under these keys, and so carry over to other shapes. A key hashes
        the user's call path and `origins`, the names of the constants behind each operand. The names tell apart layers
        that run the same line with different weights. `index` tells apart several products that one NumPy call makes.
        """
        path = self.stack.call_path()
        digest = hashlib.sha256(repr((path, [sorted(names) for names in origins], index)).encode()).hexdigest()
        function = path[-1][0].rpartition(".")[2].strip("<>") if path else "matmul"
        return f"{function}.{digest[:10]}"


def recorder_of(value: Value) -> Recorder:
    return cast(Recorder, value.builder)


def fingerprint(array: Array) -> tuple[Any, ...]:
    """Returns a cheap hash key for an array: its type and some evenly spaced elements. Unequal arrays may share one."""
    return array.dtype, array.shape, array.flat[:: array.size // 61 + 1].tobytes()

"""Orders a graph's ops for execution, and tracks which values are live in which buffers during lowering.

`planner.py` uses this to decide which memory an op may overwrite. An op's *work* (see `work.py`) describes it as the
elementwise loop or the matrix product that a kernel computes. An *update* is the op for `x[region] = value`. A *check*
is a run-time assertion, which ends the call if it fails. The *guard* is the code that measures the error of
low-precision products at run time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from motune.backends.tensors import Buffer, Tensor
from motune.backends.work import ProductWork, Work, work_of
from motune.ir.analysis.constants import overwrites_behind
from motune.ir.control import Control
from motune.ir.graph import Graph, Op
from motune.ir.ops import BRANCH, Cell, Check, Constant, Converged, MatMul, Overwrite, Reshape, Update, View, Windows


@dataclass(frozen=True)
class Node:
    """An op in execution order, with the work that computes it."""

    op: Op
    work: Work
    #: For an update, the work that computes the assigned value, if that work is fused into this node. It can then write
    #: straight into the updated region.
    value: Work | None = None

    @property
    def operands(self) -> tuple[Op, ...]:
        """The values that the node reads, including those that a fused `value` reads."""
        return self.work.operands if self.value is None else (self.op.operands[0], *self.value.operands)

    @property
    def can_restart(self) -> bool:
        """Whether the node has a product that may abort the call, so that the call is rerun at full precision.

        A product does that when its measured error exceeds its `limits`, unless `redo` says to recompute only that
        product.
        """
        operators = (op.operator for op in (self.op if self.value is None else self.op.operands[1]).walk())
        return any(isinstance(x, MatMul) and x.limits and not x.redo for x in operators)


def execution_order(graph: Graph) -> list[Node]:
    """Returns a node for each op, in order, except for values that are fused into the update that assigns them.

    A value is fused if only views, constants and references to the guard's accumulators (`Cell`) come between it and
    its update.
    """
    nodes: dict[Op, Node] = {}
    # The latest op, if its work could be moved into an update that follows.
    fusible: Op | None = None
    for op in graph.ops:
        work = work_of(op)
        if isinstance(op.operator, Update) and fusible is op.operands[1] and fusible is not op.operands[0]:
            nodes[op] = Node(op, work, nodes.pop(op.operands[1]).work)
        else:
            nodes[op] = Node(op, work)
        # Views, constants and cells compute nothing, so they leave `fusible` as it is unless they read it. Any other op
        # becomes the new candidate, if it computes a fresh array and has no side effect.
        if not isinstance(op.operator, View | Constant | Cell) or fusible in op.operands:
            is_fresh = not isinstance(op.operator, View | Overwrite | Control | Converged)
            fusible = op if is_fresh and not op.operator.has_effect else None
    return list(nodes.values())


def bypass_window_reshapes(
    nodes: Sequence[Node], outputs: Sequence[Op], is_supported: Callable[[ProductWork], bool]
) -> list[Node]:
    """Removes the reshape between a sliding-window view and the one product that uses it as its left operand.

    That product then reads the windows directly, which saves a convolution its im2col copy. `is_supported` says whether
    the back end can read windows for a given product.
    """
    uses = Counter([*(operand for node in nodes for operand in node.operands), *outputs])
    result: dict[Op, Node] = {}
    for node in nodes:
        work = node.value or node.work
        if isinstance(work, ProductWork) and uses[work.a] == 1 and _reshapes_windows(work.a) and is_supported(work):
            work = replace(work, a=result.pop(work.a).op.operands[0])
            node = replace(node, value=work) if node.value else replace(node, work=work)
        result[node.op] = node
    return list(result.values())


def _reshapes_windows(op: Op) -> bool:
    """Returns whether the op is a reshape of a `Windows` view, possibly with other views in between."""
    is_reshape = isinstance(op.operator, Reshape)
    while is_reshape and isinstance(op.operator, View) and not isinstance(op.operator, Windows):
        op = op.operands[0]
    return is_reshape and isinstance(op.operator, Windows)


class Placement:
    """Maps each op to the tensor that holds its value, and tracks liveness as the planner iterates over the nodes.

    `is_region` is true for the body of a loop or a branch, and false for a whole program.
    """

    def __init__(self, graph: Graph, nodes: Sequence[Node], inputs: Sequence[Tensor], is_region: bool) -> None:
        self._nodes, self._position = nodes, -1
        # For each value, the position of the last node that reads it. The graph's outputs are live to the end.
        self._last_read = {operand: position for position, node in enumerate(nodes) for operand in node.operands}
        self._last_read |= dict.fromkeys(graph.outputs, len(nodes))
        self._tensors: dict[Op, Tensor] = {}
        # For each buffer, the live values that it holds, as an ordered set.
        self._live: dict[Buffer, dict[Op, None]] = defaultdict(dict)
        for op, tensor in zip(graph.inputs, inputs, strict=True):
            self[op] = tensor

        #: The buffers of all the inputs, and of the inputs that the program mutates.
        self._arguments = {tensor.buffer for tensor in inputs}
        self._mutated = {self[target].buffer for target, _ in graph.writes}
        #: The ops that make up the source program's writes to its arguments, such as `x[1:] += y`. Any other op that is
        #: computed into an argument only borrows the memory for a temporary value.
        self._own_writes = {op for _, value in graph.writes for op in overwrites_behind(value)}
        checks = {n: node.op.operator.kind for n, node in enumerate(nodes) if isinstance(node.op.operator, Check)}
        # A loop or a branch may contain any kind of check, so it counts as the strictest kind, `BRANCH` (see
        # `may_write`). Within a region the position of checks does not matter, since the user never sees the region's
        # inputs.
        checks |= {n: BRANCH for n, node in enumerate(nodes) if isinstance(node.op.operator, Control)}
        self._is_region = is_region
        self._last_check = max(checks, default=-1)
        self._last_branch = max((position for position, kind in checks.items() if kind == BRANCH), default=-1)
        self._last_restart = max((position for position, node in enumerate(nodes) if node.can_restart), default=-1)

    def __iter__(self) -> Iterator[Node]:
        """Yields the nodes in order. An operand stops being live just before the last node that reads it is yielded."""
        for node in self._nodes:
            self._position += 1
            for operand in node.operands:
                if self._last_read[operand] == self._position:
                    self._live[self[operand].buffer].pop(operand, None)
            yield node

    def __getitem__(self, op: Op) -> Tensor:
        return self._tensors[op]

    def __setitem__(self, op: Op, tensor: Tensor) -> None:
        """Records that the op's value is in `tensor`, in place of any earlier location."""
        if op in self._tensors:
            self._live[self[op].buffer].pop(op, None)
        self._tensors[op] = tensor
        if self._last_read.get(op, -1) > self._position:
            self._live[tensor.buffer][op] = None

    def is_argument(self, buffer: Buffer) -> bool:
        return buffer in self._arguments

    def may_write(self, op: Op, tensor: Tensor) -> bool:
        """Returns whether the op may write to this tensor's memory, ignoring any live values there (see `live_in`).

        Constants and broadcast views are never writable. An argument is writable only if the program mutates it, and
        only where a later failure could not expose the write.

        A `BRANCH` check fails when the call leaves the traced control-flow path. The user's original function then
        takes over, and needs the arguments unchanged. A product that restarts the call needs them unchanged too. After
        any other failed check, an argument may hold the source program's writes so far, as it would under NumPy, but
        must not hold a temporary value.
        """
        if tensor.repeats_elements or tensor.buffer.data is not None:
            return False
        if tensor.buffer not in self._arguments:
            return True
        limit = self._last_branch if op in self._own_writes else self._last_check
        return tensor.buffer in self._mutated and (self._is_region or self._position > max(limit, self._last_restart))

    def live_in(self, tensor: Tensor) -> list[Op]:
        """Returns the live values that a write to this tensor would overwrite."""
        return [op for op in self._live[tensor.buffer] if self[op].overlaps(tensor)]

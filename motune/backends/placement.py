"""Where each value lies as a program runs, and so which memory an op may overwrite."""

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
    """An op at its place in the order of execution."""

    op: Op
    work: Work
    #: For an update, the work of its value, where that can be computed straight into the region.
    value: Work | None = None

    @property
    def operands(self) -> tuple[Op, ...]:
        return self.work.operands if self.value is None else (self.op.operands[0], *self.value.operands)

    @property
    def can_restart(self) -> bool:
        """Whether it has a product that stops the call when it passes its limits."""
        operators = (op.operator for op in (self.op if self.value is None else self.op.operands[1]).walk())
        return any(isinstance(x, MatMul) and x.limits and not x.redo for x in operators)


def sequence(graph: Graph) -> list[Node]:
    """The graph's nodes. A value moves into the update that follows it, if only views and constants come between."""
    nodes: dict[Op, Node] = {}
    latest: Op | None = None
    for op in graph.ops:
        work = work_of(op)
        if isinstance(op.operator, Update) and latest is op.operands[1] and latest is not op.operands[0]:
            nodes[op] = Node(op, work, nodes.pop(op.operands[1]).work)
        else:
            nodes[op] = Node(op, work)
        if not isinstance(op.operator, View | Constant | Cell) or latest in op.operands:
            latest = (
                None
                if isinstance(op.operator, View | Overwrite | Control | Converged) or op.operator.has_effect
                else op
            )
    return list(nodes.values())


def reading_windows(nodes: Sequence[Node], outputs: Sequence[Op], can: Callable[[ProductWork], bool]) -> list[Node]:
    """Where A is windows reshaped for one product alone, that product reads the windows, and the reshape goes."""
    uses = Counter([*(operand for node in nodes for operand in node.operands), *outputs])
    result: dict[Op, Node] = {}
    for node in nodes:
        work = node.value or node.work
        if isinstance(work, ProductWork) and uses[work.a] == 1 and _reshapes_windows(work.a) and can(work):
            work = replace(work, a=result.pop(work.a).op.operands[0])
            node = replace(node, value=work) if node.value else replace(node, work=work)
        result[node.op] = node
    return list(result.values())


def _reshapes_windows(op: Op) -> bool:
    is_reshape = isinstance(op.operator, Reshape)
    while is_reshape and isinstance(op.operator, View) and not isinstance(op.operator, Windows):
        op = op.operands[0]
    return is_reshape and isinstance(op.operator, Windows)


class Placement:
    def __init__(self, graph: Graph, nodes: Sequence[Node], inputs: Sequence[Tensor], is_region: bool) -> None:
        self._nodes, self._position = nodes, -1
        self._last_read = {operand: position for position, node in enumerate(nodes) for operand in node.operands}
        self._last_read |= dict.fromkeys(graph.outputs, len(nodes))
        self._tensors: dict[Op, Tensor] = {}
        self._live: dict[Buffer, dict[Op, None]] = defaultdict(dict)
        for op, tensor in zip(graph.inputs, inputs, strict=True):
            self[op] = tensor

        self._arguments = {tensor.buffer for tensor in inputs}
        self._mutated = {self[target].buffer for target, _ in graph.writes}
        self._own_writes = {op for _, value in graph.writes for op in overwrites_behind(value)}
        checks = {n: node.op.operator.kind for n, node in enumerate(nodes) if isinstance(node.op.operator, Check)}
        # A loop or a branch may hold any check. Inside one, the inputs are never the caller's to see.
        checks |= {n: BRANCH for n, node in enumerate(nodes) if isinstance(node.op.operator, Control)}
        self._is_region = is_region
        self._last_check = max(checks, default=-1)
        self._last_branch = max((position for position, kind in checks.items() if kind == BRANCH), default=-1)
        self._last_restart = max((position for position, node in enumerate(nodes) if node.can_restart), default=-1)

    def __iter__(self) -> Iterator[Node]:
        """Run through the nodes. What a node reads last no longer counts as live while it runs."""
        for node in self._nodes:
            self._position += 1
            for operand in node.operands:
                if self._last_read[operand] == self._position:
                    self._live[self[operand].buffer].pop(operand, None)
            yield node

    def __getitem__(self, op: Op) -> Tensor:
        return self._tensors[op]

    def __setitem__(self, op: Op, tensor: Tensor) -> None:
        if op in self._tensors:
            self._live[self[op].buffer].pop(op, None)
        self._tensors[op] = tensor
        if self._last_read.get(op, -1) > self._position:
            self._live[tensor.buffer][op] = None

    def is_argument(self, buffer: Buffer) -> bool:
        return buffer in self._arguments

    def may_write(self, op: Op, tensor: Tensor) -> bool:
        """Whether an op may write to this memory, live values aside.

        A failed branch must leave the arguments as they were, for the original function to take over, and so must a
        product that restarts the call. Any other failure may leave the program's own writes so far, as it would in
        NumPy, but no temporary.
        """
        if tensor.repeats_elements or tensor.buffer.data is not None:
            return False
        if tensor.buffer not in self._arguments:
            return True
        limit = self._last_branch if op in self._own_writes else self._last_check
        return tensor.buffer in self._mutated and (self._is_region or self._position > max(limit, self._last_restart))

    def live_in(self, tensor: Tensor) -> list[Op]:
        """The values that a write to this tensor would damage."""
        return [op for op in self._live[tensor.buffer] if self[op].overlaps(tensor)]

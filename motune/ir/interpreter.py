"""Runs a graph in NumPy. This is the reference that compiled programs are tested against.

Front ends also use it to check a captured graph against the original program, and tuning uses it to observe
intermediate values. An *overwrite* is an op such as `update`, whose result is its first operand (the *base*) with some
elements changed. A *region* is the body of a loop or a branch. An op in a loop may mention the loop's index
symbolically, as in the bounds of a slice, and the interpreter substitutes the iteration number for the index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from motune.errors import CheckError, IRError
from motune.ir.control import Control, broken_condition
from motune.ir.graph import Graph, Op
from motune.ir.limits import require_memory
from motune.ir.ops import Constant, Overwrite, View
from motune.ir.sizes import is_symbolic, substituted
from motune.ir.types import Array

#: A callback that computes one op from the values of its operands.
Evaluate = Callable[[Op, Sequence[Array]], Array]

#: `with_op_limit` allows one evaluation for each op in the graph, plus this many: about a second of overhead.
_EXTRA_OP_BUDGET = 20_000
_MEMORY_ADVICE = "work on smaller parts of the data"


def evaluate_op(op: Op, operands: Sequence[Array]) -> Array:
    return op.operator.evaluate(*operands)


def evaluate_leniently(op: Op, operands: Sequence[Array]) -> Array:
    """Evaluates an op, but returns zeros if it fails a run-time check.

    A trial run at lower precision then still reaches the later ops.
    """
    try:
        return evaluate_op(op, operands)
    except CheckError:
        return np.zeros(op.type.shape, op.type.dtype)


class TooLongError(Exception):
    """A run has evaluated more ops than `with_op_limit` allows."""


def with_op_limit(graph: Graph, evaluate: Evaluate = evaluate_op) -> Evaluate:
    """Wraps `evaluate` so that it raises `TooLongError` after a fixed budget of ops.

    Use it for a graph whose loops may take far too long in the interpreter, or never end.
    """
    left = _EXTRA_OP_BUDGET + sum(1 for _ in graph.walk())

    def counted(op: Op, operands: Sequence[Array]) -> Array:
        nonlocal left
        if (left := left - 1) < 0:
            raise TooLongError
        return evaluate(op, operands)

    return counted


def interpret(
    graph: Graph, inputs: Sequence[Array], evaluate: Evaluate = evaluate_op, max_iterations: int | None = None
) -> list[Array]:
    """Runs the graph, and returns the values of `graph.outputs`.

    The inputs stay unchanged, and an output may be a view of one. `evaluate` computes each op, so a caller can observe
    or replace values. A value is freed after its last use. Only the first of a chain of overwrites copies its base and
    goes through `evaluate`; the rest change that copy in place. `max_iterations` limits the iterations of each loop.
    """
    if graph.sizes:
        raise IRError(f"{graph.name} has named sizes, which the interpreter needs values for; fix them with Graph.at")
    _require_room(graph, (op for op in graph.ops if not isinstance(op.operator, View | Constant)))
    with np.errstate(all="ignore"):
        return _Frame(evaluate, max_iterations, {}).run(graph, inputs)


@dataclass(frozen=True)
class _Frame:
    """The state for running one graph or loop body: the caller's options, and the current loop indices."""

    evaluate: Evaluate
    max_iterations: int | None
    #: The current iteration of each enclosing loop, by the name of its index.
    indices: Mapping[str, int]

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Evaluates the ops in order, and returns the outputs. Overwrites run in place where that saves copying."""
        last_user: dict[Op, Op | None] = {operand: op for op in graph.ops for operand in op.operands}
        # An output's last user is None, so that the output is never freed.
        last_user.update(dict.fromkeys(graph.outputs))
        values = {op: np.asarray(array, op.type.dtype) for op, array in zip(graph.inputs, inputs, strict=True)}
        # An overwrite copies its base, and a later overwrite may change that private copy in place. This maps each live
        # value in such a copy to the set of all the live values that alias the copy. The aliases share one set object.
        sharing: dict[Op, set[Op]] = {}
        for op in graph.ops:
            operands = [values[operand] for operand in op.operands]
            shared = sharing.get(op.operands[0]) if isinstance(op.operator, View | Overwrite) else None
            if isinstance(op.operator, Control):
                # The results of a loop or a branch may be views of any operand, so no copy is known to be private.
                sharing.clear()
            for operand in op.operands:
                if last_user[operand] is op:
                    values.pop(operand, None)
                    sharing.pop(operand, set()).discard(operand)

            if isinstance(op.operator, Overwrite) and shared is not None and _is_reusable(operands[0], shared, values):
                # The other live aliases must keep the old contents, so each gets a copy before the base is changed.
                while shared:
                    other = shared.pop()
                    values[other], sharing[other] = values[other].copy(), {other}
                (substituted(op.operator, self.indices) if self.indices else op.operator).apply(*operands)
                values[op] = operands[0]
            else:
                try:
                    values[op] = self._value(op, operands)
                except MemoryError:
                    cause = f"there is not enough memory to compute {op.type}"
                    raise IRError(f"{op.location or graph.name}: {cause}; {_MEMORY_ADVICE}") from None
                # An overwrite has just made a new private copy. A view joins the aliases of its operand.
                shared = set() if isinstance(op.operator, Overwrite) else shared
            if op not in last_user:
                del values[op]
            elif shared is not None:
                sharing[op] = shared
                shared.add(op)
        return [values[output] for output in graph.outputs]

    def _value(self, op: Op, operands: Sequence[Array]) -> Array:
        """Computes one op. Loops, branches and ops that mention a loop index do not go through `evaluate`.

        The value of a loop or a branch is a list of arrays, which its `Result` ops index.
        """
        if isinstance(op.operator, Control):
            return cast(Array, op.operator.run(operands, self._run_region, self.max_iterations))
        if self.indices and is_symbolic(op.operator):
            return substituted(op.operator, self.indices).evaluate(*operands)
        return self.evaluate(op, operands)

    def _run_region(self, region: Graph, inputs: Sequence[Array], iteration: int) -> list[Array]:
        """Runs a branch, or one iteration of a loop body, after checking the region's conditions on its indices."""
        indices = {**self.indices, **dict.fromkeys(region.sizes.names, iteration)}
        if broken := region.sizes.broken_by(indices):
            raise broken_condition(broken).error()
        return replace(self, indices=indices).run(region, inputs)


def interpret_to_copies(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Runs the graph, and returns copies of its outputs, so that none aliases an input or a constant."""
    require_room_for_outputs(graph)
    return [np.array(output) for output in interpret(graph, inputs)]


def require_room_for_outputs(graph: Graph) -> None:
    """Raises `IRError` if any one output is larger than the memory that the process may use."""
    _require_room(graph, graph.outputs)


def _require_room(graph: Graph, ops: Iterable[Op]) -> None:
    """Raises `IRError` if the largest of these values cannot fit in memory."""
    if largest := max(ops, key=lambda op: op.type.nbytes, default=None):
        require_memory(largest.type.nbytes, f"{largest.location or graph.name}: {largest.type}", _MEMORY_ADVICE)


def _is_reusable(base: Array, others: set[Op], values: Mapping[Op, Array]) -> bool:
    """Whether to overwrite `base` in place: it is writeable, and larger than its live aliases `others` together."""
    return base.flags.writeable and sum(values[other].size for other in others) < base.size

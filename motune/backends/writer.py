"""Collects the steps of a program as a back end lowers its graph, with helpers that emit copies and loops.

A *step* is one unit of the compiled program's schedule, such as a kernel call. Each back end has its own step type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from motune.backends.tensors import Buffer, Tensor
from motune.backends.work import Formula
from motune.ir.graph import Op
from motune.ir.types import Shape

#: The back end's type of step.
Step = TypeVar("Step")


@dataclass(frozen=True)
class Lowered(Generic[Step]):
    """The result of lowering a graph: its steps in execution order, and what is needed to call and profile them."""

    steps: list[Step]
    #: For each step, the op that it helps to compute. A copy into an output belongs to that output's op.
    owners: list[Op]
    #: The buffers that the caller supplies: the inputs, then the results in C order.
    externals: list[Buffer]
    #: The name of each product's kernel.
    kernels: dict[Op, str]

    def kernel(self, id: str) -> str:
        """Returns the name of the kernel for the product with this id, or "unused" if no step computes it."""
        return self._kernels_by_id.get(id, "unused")

    @cached_property
    def _kernels_by_id(self) -> dict[str, str]:
        """Maps product ids to kernel names. Where products share an id, the first one wins.

        Ids repeat in a band, a group of ops that runs on one tile of rows at a time. A band has one copy of a product
        for its full tiles and a second for its shorter last tile, and the kernel for the full tiles is reported.
        """
        return {vars(op.operator)["id"]: name for op, name in reversed(self.kernels.items())}


@dataclass(frozen=True)
class Writer(Generic[Step]):
    """Appends steps to `lowered`. The `op` that each method takes is recorded as the owner of the new steps.

    The back end supplies `plan_copy` and `plan_loop`, which return the steps for a copy and for an elementwise loop.
    """

    instruction_set: str
    plan_copy: Callable[[Tensor, Tensor], list[Step]]
    plan_loop: Callable[[Formula, Tensor, Sequence[Tensor], Shape, str | None], list[Step]]
    lowered: Lowered[Step] = field(default_factory=lambda: Lowered([], [], [], {}))

    def loop(
        self,
        op: Op,
        formula: Formula,
        result: Tensor,
        operands: Sequence[Tensor],
        shape: Shape | None = None,
        reducer: str | None = None,
    ) -> None:
        """Emits a loop that evaluates `formula` at each index of `shape`, which is by default the result's.

        With a `reducer`, such as "add", the values are reduced over the axes along which the result has extent 1.
        """
        self.emit(op, self.plan_loop(formula, result, operands, result.shape if shape is None else shape, reducer))

    def move(self, op: Op, destination: Tensor, source: Tensor) -> None:
        """Emits a copy of `source` to `destination`, unless they are the same view. The two may overlap."""
        if not source.is_same_view(destination):
            self._emit_copy(op, destination, self.copy_if_overlapping(op, source, destination))

    def copy_if_overlapping(self, op: Op, tensor: Tensor, other: Tensor) -> Tensor:
        """Returns the tensor, or a copy of it if it overlaps `other`."""
        return self.copy(op, tensor) if tensor.overlaps(other) else tensor

    def dense(self, op: Op, tensor: Tensor) -> Tensor:
        """Returns the tensor, or a copy of it if it is not contiguous in C order."""
        return tensor if tensor.is_dense else self.copy(op, tensor)

    def copy(self, op: Op, source: Tensor) -> Tensor:
        """Emits a copy of `source` into a new buffer in C order, and returns the new tensor."""
        copy = Tensor.allocate(source.type)
        self._emit_copy(op, copy, source)
        return copy

    def _emit_copy(self, op: Op, destination: Tensor, source: Tensor) -> None:
        self.emit(op, self.plan_copy(destination.as_reals, source.as_reals))

    def emit(self, op: Op, steps: Sequence[Step]) -> None:
        self.lowered.steps.extend(steps)
        self.lowered.owners.extend([op] * len(steps))

"""Collects a program's steps as a back end lowers it, with helpers that emit copies and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from motune.backends.tensors import Buffer, Tensor
from motune.backends.work import Formula
from motune.ir.graph import Op
from motune.ir.types import Shape

#: Whatever a back end runs.
Step = TypeVar("Step")


@dataclass(frozen=True)
class Lowered(Generic[Step]):
    steps: list[Step]
    #: The op that each step works for. Copies that hand over an output belong to that output.
    owners: list[Op]
    #: The buffers that the caller supplies: the inputs, then the results in C order.
    externals: list[Buffer]
    #: The name of each product's kernel.
    kernels: dict[Op, str]

    def kernel(self, id: str) -> str:
        """The name of the kernel for the product with this id."""
        return self._kernels_by_id.get(id, "unused")

    @cached_property
    def _kernels_by_id(self) -> dict[str, str]:
        """A band's whole tiles come before its shorter last one, and their kernel is the one to name."""
        return {vars(op.operator)["id"]: name for op, name in reversed(self.kernels.items())}


@dataclass(frozen=True)
class Writer(Generic[Step]):
    """A back end gives it the functions that plan its copies and its loops."""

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
        """Evaluates a formula over `shape`, by default the result's. A reducer folds the axes that the result lacks."""
        self.emit(op, self.plan_loop(formula, result, operands, result.shape if shape is None else shape, reducer))

    def move(self, op: Op, destination: Tensor, source: Tensor) -> None:
        """Copies unless the value is in place already. `op` owns the steps, here and below."""
        if not source.is_same_view(destination):
            self._emit_copy(op, destination, self.apart(op, source, destination))

    def apart(self, op: Op, tensor: Tensor, other: Tensor) -> Tensor:
        """The tensor, or a copy of it if it overlaps `other`."""
        return self.copy(op, tensor) if tensor.overlaps(other) else tensor

    def dense(self, op: Op, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it if it is not contiguous in C order."""
        return tensor if tensor.is_dense else self.copy(op, tensor)

    def copy(self, op: Op, source: Tensor) -> Tensor:
        copy = Tensor.allocate(source.type)
        self._emit_copy(op, copy, source)
        return copy

    def _emit_copy(self, op: Op, destination: Tensor, source: Tensor) -> None:
        self.emit(op, self.plan_copy(destination.as_reals, source.as_reals))

    def emit(self, op: Op, steps: list[Step]) -> None:
        self.lowered.steps.extend(steps)
        self.lowered.owners.extend([op] * len(steps))

"""Collects a program's steps, and plans the copies that every kind of operator may need."""

from __future__ import annotations

from dataclasses import dataclass

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy
from motune.backends.cpu.schedule import Step
from motune.backends.tensors import Buffer, Tensor
from motune.ir.graph import Op


@dataclass(frozen=True)
class Lowered:
    steps: list[Step]
    #: The op that each step works for. Copies that hand over an output belong to that output.
    owners: list[Op]
    #: The buffers that the caller supplies: the inputs, then the results in C order.
    externals: list[Buffer]
    #: The name of each product's kernel.
    kernels: dict[Op, str]


class Writer:
    def __init__(self, isa: Isa, lowered: Lowered) -> None:
        self.isa, self.lowered = isa, lowered

    def move(self, op: Op, destination: Tensor, source: Tensor) -> None:
        if not source.is_same_view(destination):
            self.emit(op, plan_copy(self.isa, destination, self.apart(op, source, destination)))

    def apart(self, op: Op, tensor: Tensor, other: Tensor) -> Tensor:
        return self.copy(op, tensor) if tensor.overlaps(other) else tensor

    def dense(self, op: Op, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_dense else self.copy(op, tensor)

    def copy(self, op: Op, source: Tensor) -> Tensor:
        copy = Tensor.allocate(source.type)
        self.emit(op, plan_copy(self.isa, copy, source))
        return copy

    def emit(self, op: Op, steps: list[Step]) -> None:
        self.lowered.steps.extend(steps)
        self.lowered.owners.extend([op] * len(steps))

"""Steps that hand control back to the caller: a check that fails, or a call that NumPy must make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.runtime import call_host
from motune.backends.cpu.schedule import CONTEXT, STOP_FLAG, Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64
from motune.backends.tensors import Address, Tensor
from motune.ir.types import BOOL


@dataclass(frozen=True)
class Stop(TaskKernel):
    """Sets a flag unless a condition holds. The record has their addresses."""

    def __str__(self) -> str:
        return "stop"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        flag, condition = record.words(2)
        with e.when(~condition.pointer(BOOL)[0]):
            flag.pointer(I64)[0] = 1


@dataclass(frozen=True)
class Host(TaskKernel):
    """The record is the call's context, and the addresses that Python will need."""

    def __str__(self) -> str:
        return "host"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        (context,) = record.words(1)
        call_host(e, context.pointer(I64), record.rest.address)


def plan_stop(isa: Isa, unless: Tensor, flag: Address = STOP_FLAG) -> Step:
    """With another `flag`, the step only sets that word, and the call goes on."""
    return Step(Stop(isa), 1, 0, (flag, unless.address))


def plan_host_call(isa: Isa, shown: Sequence[Tensor]) -> Step:
    return Step(Host(isa), 1, 0, (CONTEXT, *(tensor.address for tensor in shown)))

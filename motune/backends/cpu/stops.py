"""Steps that hand control back to the caller: a check that fails, or a call that NumPy must make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.schedule import STOP_FLAG, Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64
from motune.backends.tensors import Address, Tensor
from motune.ir.types import BOOL


@dataclass(frozen=True)
class Stop(TaskKernel):
    """The record is the flag's address, a condition's address or 0, and any addresses that the caller will need."""

    def __str__(self) -> str:
        return "stop"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        flag, condition = record.words(2)
        flag.pointer(I64)[0] = 1
        with e.when(condition != 0), e.when(condition.pointer(BOOL)[0]):
            flag.pointer(I64)[0] = 0


def plan_stop(isa: Isa, unless: Tensor | None = None, shown: Sequence[Tensor] = (), flag: Address = STOP_FLAG) -> Step:
    """With another `flag`, the step only sets that word, and the call goes on."""
    return Step(Stop(isa), 1, 0, (flag, unless.address if unless else 0, *(tensor.address for tensor in shown)))

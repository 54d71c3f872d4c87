"""Kernels that hand control from native code back to the caller: for a failed check, or to run a NumPy function.

Lowering plans these kernels for the IR's `Check`, `Warn` and `HostCall` ops. Each is a *step* (a kernel launch) of one
task, whose arguments are its *record*. Setting the stop flag ends the compiled call after the present step.
"""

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
    """Sets a flag unless a condition holds. The record has the addresses of both."""

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        flag, condition = record.words(2)
        with e.when(~condition.pointer(BOOL)[0]):
            flag.pointer(I64)[0] = 1


@dataclass(frozen=True)
class Host(TaskKernel):
    """Calls back into Python. The record has the addresses of the runtime's per-call state and of the arrays."""

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        (context,) = record.words(1)
        call_host(e, context.pointer(I64), record.rest.address)


def plan_stop(isa: Isa, unless: Tensor, flag: Address = STOP_FLAG) -> Step:
    """Returns a step that ends the call unless the bool `unless` is true.

    For a `Warn` op, `flag` is another word than the stop flag. The step then only sets that word, and the call goes on.
    """
    return Step(Stop(isa), 1, 0, (flag, unless.address))


def plan_host_call(isa: Isa, shown: Sequence[Tensor]) -> Step:
    """Returns a step that calls Python with the tensors `shown`: the op's result, and then its operands."""
    return Step(Host(isa), 1, 0, (CONTEXT, *(tensor.address for tensor in shown)))

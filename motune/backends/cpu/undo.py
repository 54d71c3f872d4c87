"""Plans an undo log for a program's writes to its arguments, so that a call can be restarted at full precision.

The *guard*, the run-time accuracy check, may reject a call after it has written to an argument. So lowering emits
*steps* (kernel launches) that save the old data before each such write, and steps that restore it if the check fails.
Only what is about to be overwritten is saved, so a write to one row of a large cache saves one row.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from motune.backends.cpu.indexing import plan_put, plan_take
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.schedule import Step
from motune.backends.tensors import Buffer, Tensor
from motune.backends.work import Formula
from motune.backends.writer import Writer
from motune.ir.graph import Op
from motune.ir.ops import Cast, Elementwise
from motune.ir.sizes import current
from motune.ir.types import INDEX, TensorType


class UndoLog:
    """Emits the saving steps to `out` as a graph is lowered, and keeps the matching restoring steps for later."""

    def __init__(self, isa: Isa, out: Writer[Step], arguments: list[Tensor]) -> None:
        self._isa, self._out = isa, out
        #: The arguments that have not been saved whole.
        self._arguments = {tensor.buffer: tensor for tensor in arguments}
        self._saved_elements = Counter[Buffer]()
        self._restores: list[list[Step]] = []

    def save(self, op: Op, region: Tensor, indices: Tensor | None = None) -> None:
        """Emits steps that save `region`, or its items at `indices`, before a write. Only arguments are saved."""
        if (argument := self._arguments.get(region.buffer)) is None:
            return
        type = region.type if indices is None else region.type.with_shape((indices.size, *region.shape[1:]))
        self._saved_elements[region.buffer] += type.size
        # `current` evaluates a symbolic size at the sizes of the call that is being compiled.
        if current(self._saved_elements[region.buffer] - argument.size) >= 0:
            # The saved parts have reached the argument's size, so save the whole argument. No later write to it then
            # needs saving, which keeps the log within twice the arguments' size.
            region, indices = self._arguments.pop(region.buffer), None
        if indices is None:
            self._restores.append(plan_copy(self._isa, region, self._out.copy(op, region)))
            return
        indices, items = self._out.copy(op, indices), Tensor.allocate(type)
        self._out.emit(op, plan_take(self._isa, items, region, indices))
        self._restores.append(plan_put(self._isa, region, indices, items))

    def restore(self, op: Op, unless: Tensor) -> None:
        """Emits steps that put all saved data back, latest first. They run only if the bool `unless` is false."""
        if self._restores:
            failed = Tensor.allocate(TensorType(INDEX, ()))
            # Computes `failed = int64(not unless)`, since a step's condition must be a 64-bit word.
            negation = Formula(((Elementwise("invert"), (0,)), (Cast(INDEX), (1,))))
            self._out.emit(op, plan_loop(self._isa, negation, failed, [unless], ()))
            for steps in reversed(self._restores):
                self._out.emit(op, [replace(step, condition=failed.address) for step in steps])

"""Converts and sketches the operands of products, each as few times as it can."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from motune.backends.cuda.device import Device, Memory
from motune.backends.cuda.strips import Rounding
from motune.backends.cuda.sweeps import Conversion, Draft, Sweep
from motune.backends.tensors import Buffer, Tensor
from motune.backends.work import Formula
from motune.backends.writer import Writer
from motune.ir.graph import Op

T = TypeVar("T")

#: How many steps back a sweep is sought. This bounds the time of lowering, and the life of a converted operand.
_WINDOW = 256


@dataclass(frozen=True, eq=False)
class Operand:
    conversion: Conversion | None
    #: The sums of its strips, and how many lines those have.
    sums: Tensor | None
    height: int
    #: Where those of a constant lie.
    memory: dict[Buffer, Memory] = field(default_factory=dict)


@dataclass(frozen=True)
class Operands:
    out: Writer[Draft]
    device: Device
    #: The operands that are constants. A program's plans and signatures share them through its cache.
    constants: list[Operand] = field(default_factory=list)

    def prepare(self, op: Op, lines: Tensor, rounding: Rounding | None, side: int | None) -> Operand:
        """With a `rounding` it converts the lines, and with a `side` it sketches them.

        That work joins the sweep that computed the lines, or one that has read them since they were last written.
        """
        lines, steps = lines.distinct, self.out.lowered.steps
        if lines.is_constant:
            self.constants.append(cached(lines, (rounding, side), lambda: self._prepare_now(lines, rounding, side)))
            return self.constants[-1]
        for position in reversed(range(len(steps))[-_WINDOW:]):
            step = steps[position]
            sweep = step.over(lines) if isinstance(step, Sweep) else None
            if sweep and (not rounding or sweep.converting(rounding)):
                steps[position], operand = _extended(sweep, rounding, side)
                return operand
            if any(x.overlaps(lines) for x in step.written):
                break
        sweep, operand = _extended(Sweep(Formula(), (lines,)), rounding, side)
        self.out.emit(op, [sweep])
        return operand

    def _prepare_now(self, lines: Tensor, rounding: Rounding | None, side: int | None) -> Operand:
        source = Tensor.constant(values := lines.array())
        sweep, operand = _extended(Sweep(Formula(), (source,)), rounding, side)
        operand.memory.update({x.buffer: self.device.allocate(x.buffer.nbytes) for x in sweep.written})
        memory = {source.buffer: self.device.upload(values), **operand.memory}
        self.device.run([sweep.launch()], {buffer: x.address for buffer, x in memory.items()})
        return operand


def cached(constant: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """Some form of a constant on the device. Traces share their arrays but not their ops, so the array is the key.

    An entry lives only as long as an executable that uses it, whose graph keeps that array and so its id.
    """
    key = id(constant.buffer.data), constant.address.offset, constant.shape, constant.strides, form
    return constant.buffer.cache.get(key, make) if constant.buffer.cache else make()


def _extended(sweep: Sweep, rounding: Rounding | None, side: int | None) -> tuple[Sweep, Operand]:
    sweep, sums = (rounding and sweep.converting(rounding)) or sweep, None
    if side is not None:
        sweep, sums = sweep.sketching(sweep.last_value, side)
    return sweep, Operand(sweep.conversion if rounding else None, sums, sweep.height)

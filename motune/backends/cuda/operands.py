"""Prepares the operands of GPU matrix products, and reuses that work where several products share an operand.

An operand is given as its *lines*: the rows of A, or the columns of B. To *convert* it is to scale each line and round
it to the product's lower precision. To *sketch* it is to add up each *strip* of neighbouring lines with random signs,
which lets the run-time error check estimate the product's error cheaply. Both jobs are added to a `Sweep`, an
elementwise loop that is still being planned. Where possible that is the loop that computes the operand, which saves a
pass over memory.
"""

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

#: How many of the latest steps are searched for a sweep to join. This bounds the time of lowering, and the lifetime of
#: a converted operand.
_WINDOW = 256


@dataclass(frozen=True, eq=False)
class Operand:
    """The prepared forms of one operand: its conversion, its sketch, or both."""

    conversion: Conversion | None
    #: `sums` is the sketch, with one summed line for each strip. `height` is the number of lines in a strip.
    sums: Tensor | None
    height: int
    #: For a constant, the device memory that holds the conversion and the sketch.
    memory: dict[Buffer, Memory] = field(default_factory=dict)


@dataclass(frozen=True)
class Operands:
    """Plans the preparation of operands for all the products of one graph."""

    out: Writer[Draft]
    device: Device
    #: The operands that are constants. All the compiled variants of a program share them through the program's cache.
    constants: list[Operand] = field(default_factory=list)

    def prepare(self, op: Op, lines: Tensor, rounding: Rounding | None, side: int | None) -> Operand:
        """Converts `lines` if `rounding` is given, and sketches them if `side` is given (0 for A, 1 for B).

        The work joins the sweep that computed the lines, or an earlier sweep that prepares the same lines, if they have
        not been written since. Failing that, the work gets a new sweep. A constant is prepared once, at compile time.
        """
        lines, steps = lines.distinct, self.out.lowered.steps
        if lines.is_constant:
            self.constants.append(
                cached(lines, (rounding, side), lambda: self._prepare_constant(lines, rounding, side))
            )
            return self.constants[-1]
        for position in reversed(range(len(steps))[-_WINDOW:]):
            step = steps[position]
            # `over` gives None unless this sweep's last value is `lines`. `converting` gives None if the sweep already
            # converts that value in another way.
            sweep = step.over(lines) if isinstance(step, Sweep) else None
            if sweep and (not rounding or sweep.converting(rounding)):
                steps[position], operand = _extended(sweep, rounding, side)
                return operand
            if any(x.overlaps(lines) for x in step.written):
                break
        sweep, operand = _extended(Sweep(Formula(), (lines,)), rounding, side)
        self.out.emit(op, [sweep])
        return operand

    def _prepare_constant(self, lines: Tensor, rounding: Rounding | None, side: int | None) -> Operand:
        """Uploads a constant, and queues its preparation on the device at once."""
        source = Tensor.constant(values := lines.array())
        sweep, operand = _extended(Sweep(Formula(), (source,)), rounding, side)
        operand.memory.update({x.buffer: self.device.allocate(x.buffer.nbytes) for x in sweep.written})
        memory = {source.buffer: self.device.upload(values), **operand.memory}
        self.device.run([sweep.launch()], {buffer: x.address for buffer, x in memory.items()})
        return operand


def cached(constant: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """Returns a device form of a constant from the program's cache, or else from `make`. `form` names the kind.

    The key uses the `id` of the constant's array, since different traces of a program share arrays but not ops. The
    `id` cannot be reused meanwhile: an entry lives only as long as an executable that uses it, and that executable's
    graph keeps the array alive.
    """
    key = id(constant.buffer.data), constant.address.offset, constant.shape, constant.strides, form
    return constant.buffer.cache.get(key, make) if constant.buffer.cache else make()


def _extended(sweep: Sweep, rounding: Rounding | None, side: int | None) -> tuple[Sweep, Operand]:
    """Adds a conversion, a sketch or both of the sweep's last value. Returns the new sweep and the prepared operand."""
    sweep, sums = (rounding and sweep.converting(rounding)) or sweep, None
    if side is not None:
        sweep, sums = sweep.sketching(sweep.last_value, side)
    return sweep, Operand(sweep.conversion if rounding else None, sums, sweep.height)

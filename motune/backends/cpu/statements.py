"""Defines the *statements* of compiled loops and branches: their control flow, and all their work on scalars.

Lowering lists a statement like any other *step* (a kernel launch with its *record* of arguments), but it is never
launched. `control.py` inlines all statements of an outermost loop or branch into one kernel, where scalars stay in
registers. A statement gets the words of its record as operands: a pointer for an address, and a value for any other.
"""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter, fold, multiply_add
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Tensor, is_single
from motune.backends.work import Formula
from motune.ir.ops import Tally
from motune.ir.sizes import same
from motune.ir.types import BOOL, DType, Shape

#: The number of loop iterations after which a kernel checks whether Python is due to handle signals.
ITERATIONS_PER_POLL = 1 << 14
#: The number of independent accumulators in a dot product, which hide the latency of the additions.
_SUMS = 4


class Frame(Protocol):
    """What a statement needs of the kernel into which it is inlined."""

    e: Emitter
    #: The value of each loop index, and of each named size (an extent that is known only at run time).
    sizes: dict[str, Value]

    def stop_unless(self, condition: Value) -> None:
        """Emits a check that ends the whole call if the condition is false."""

    def count_iterations(self, iterations: Value) -> None:
        """Adds to the count of iterations, and polls for signals once there have been enough."""


@dataclass(frozen=True)
class Statement(TaskKernel):
    """The base of all statements. It is a `TaskKernel` only so that a step can hold it."""

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        raise AssertionError("a statement is only ever part of a loop's kernel")


@dataclass(frozen=True)
class Simple(Statement):
    """A statement with no nested block."""

    @abstractmethod
    def emit_in(self, frame: Frame, *operands: Any) -> None: ...


@dataclass(frozen=True)
class Compound(Statement):
    """A statement that opens a block, which an `End` closes. The base class runs its block once."""

    @contextlib.contextmanager
    def around(self, frame: Frame, *operands: Any) -> Iterator[None]:
        """Emits the control flow around the block, whose code is emitted at the `yield`."""
        yield


@dataclass(frozen=True)
class End(Statement):
    """Closes the innermost block. Its record lists the buffers that must stay live until here."""


@dataclass(frozen=True)
class When(Compound):
    """Runs its block if a bool equals `outcome`."""

    outcome: bool

    @contextlib.contextmanager
    def around(self, frame: Frame, *operands: Any) -> Iterator[None]:
        flag = operands[0].view(BOOL)[0]
        with frame.e.when(flag if self.outcome else ~flag):
            yield


@dataclass(frozen=True)
class Repeat(Compound):
    """Runs its block while a flag is set, for at most a count of iterations. `index` names the loop index."""

    index: str

    @contextlib.contextmanager
    def around(self, frame: Frame, *operands: Any) -> Iterator[None]:
        e, flag, count = frame.e, operands[0].view(BOOL), operands[1].view(I64)[0]
        iteration = e.variable(0)
        # The iterations run in chunks, with a poll for signals after each chunk. That keeps the call out of the inner
        # loop, so LLVM can keep the loop's values in registers.
        with e.loop(lambda: flag[0] & (iteration.value < count)):
            first = iteration.value
            end = first + (count - first).min(ITERATIONS_PER_POLL)
            with e.loop(lambda: flag[0] & (iteration.value < end)):
                frame.sizes[self.index] = iteration.value
                yield
                iteration.value += 1
            frame.count_iterations(iteration.value - first)


@dataclass(frozen=True)
class Scalar(Simple):
    """Evaluates an elementwise formula on scalars. The first operand is the result's address."""

    formula: Formula
    dtypes: tuple[DType, ...]

    def emit_in(self, frame: Frame, *operands: Any) -> None:
        result, *sources = (pointer.view(dtype) for pointer, dtype in zip(operands, self.dtypes, strict=True))
        result[0] = Arithmetic(frame.e).evaluate(self.formula.steps, [source[0] for source in sources])


@dataclass(frozen=True)
class Set(Simple):
    """Stores a size, which may depend on loop indices, as an int64."""

    def emit_in(self, frame: Frame, *operands: Any) -> None:
        operands[0].view(I64)[0] = operands[1]


@dataclass(frozen=True)
class Require(Simple):
    """Stops the call unless its operand is a flag that is set, or a size that is at least 0."""

    def emit_in(self, frame: Frame, *operands: Any) -> None:
        (x,) = operands
        frame.stop_unless(x.view(BOOL)[0] if isinstance(x, Pointer) else x >= 0)


@dataclass(frozen=True)
class Item(Simple):
    """Reads (`take`) or writes (`put`) one element of an array, at an index that is clamped to its range."""

    dtype: DType
    is_put: bool

    def emit_in(self, frame: Frame, *operands: Any) -> None:
        # `table` is the array, and `selected` is the scalar that is read into or written from.
        table, index, selected, count, stride = operands
        item = table.offset(index.view(I64)[0].min(count - 1).max(0) * stride)
        to, source = (item, selected) if self.is_put else (selected, item)
        to.view(self.dtype)[0] = source.view(self.dtype)[0]


@dataclass(frozen=True)
class Dot(Simple):
    """Computes one dot product at the operands' own precision, in less time than setting up a matrix kernel takes."""

    dtype: DType
    is_contiguous: bool

    def emit_in(self, frame: Frame, *operands: Any) -> None:
        e, (result, a, b, count, *strides) = frame.e, operands
        # With 0 lanes, values are scalars and not SIMD vectors.
        lanes = self.isa.lanes(self.dtype) if self.is_contiguous else 0
        sums, width = [e.variable(e.constant(0, self.dtype, lanes)) for _ in range(_SUMS)], max(lanes, 1)

        def term(index: Value, total: Value, lanes: int) -> Value:
            x, y = (
                start.offset(index * stride).view(self.dtype).load(lanes)
                for start, stride in zip((a, b), strides, strict=True)
            )
            return multiply_add(x, y, total)

        # The main loop takes `_SUMS` vectors at a time. Their sums are then added up, and a scalar loop does the rest.
        whole = count & -(_SUMS * width)
        with e.range(0, whole, _SUMS * width) as index:
            for number, total in enumerate(sums):
                total.value = term(index + number * width, total.value, lanes)
        total = e.variable(fold(functools.reduce(Value.__add__, (x.value for x in sums)).splat(1), Value.__add__))
        with e.range(whole, count) as index:
            total.value = term(index, total.value, 0)
        result.view(self.dtype)[0] = total.value


def statement(kernel: Statement, *record: Any) -> Step:
    """Returns the step that holds a statement and its operands."""
    return Step(kernel, 1, 0, record)


def plan_copy_in_loop(isa: Isa, result: Tensor, source: Tensor) -> list[Step]:
    """Plans a copy inside a loop or a branch: a statement for one element, and the usual kernel for more."""
    if is_single(result.shape):
        return plan_loop_in_loop(isa, Formula(), result, [source], ())
    return plan_copy(isa, result, source)


def plan_loop_in_loop(
    isa: Isa, formula: Formula, result: Tensor, operands: Sequence[Tensor], shape: Shape, reducer: str | None = None
) -> list[Step]:
    """Plans an elementwise formula inside a loop or a branch: a statement for one element, else the usual kernel.

    A formula with a `Tally`, which adds squares to the sums of the run-time error check, always uses the kernel.
    """
    if not is_single(shape) or any(isinstance(step, Tally) for step, _ in formula.steps):
        return plan_loop(isa, formula, result, operands, shape, reducer)
    tensors = (result, *operands)
    return [statement(Scalar(isa, formula, tuple(x.dtype for x in tensors)), *(x.address for x in tensors))]


def plan_item(isa: Isa, table: Tensor, index: Tensor, selected: Tensor, is_put: bool) -> Step:
    """Returns the statement for `selected = table[index]`, or with `is_put` for `table[index] = selected`."""
    addresses = table.address, index.address, selected.address
    return statement(Item(isa, table.dtype, is_put), *addresses, table.shape[0], table.strides[0])


def plan_dot(isa: Isa, result: Tensor, a: Tensor, b: Tensor) -> Step:
    """Returns the statement for `result = a @ b`, where `a` is one row and `b` one column."""
    strides = a.strides[-1], b.strides[-2]
    kernel = Dot(isa, result.dtype, all(same(stride, result.dtype.itemsize) for stride in strides))
    return statement(kernel, result.address, a.address, b.address, a.shape[-1], *strides)

"""Models NumPy's mutable arrays and views on top of the IR's immutable SSA values, while a function is traced.

A `Buffer` is one allocation, and a `Tensor` is a chain of views (its *steps*) onto one. A read applies the chain to the
buffer's current value; a write undoes the chain, and gives the buffer a new value that all its tensors see.

A buffer whose contents depend on no argument is *static*: it is real memory, on which NumPy itself computes. It *enters
the graph*, and stops being static, when a traced value is written to it. A *constant* is a static array from outside
the function, such as a global, and its memory is a read-only copy, a `Snapshot`. A *named size* is a symbolic
dimension.

One graph serves arguments of any memory order, so after `y = x.reshape(-1)` it can be unknown whether `y` is a view or
a copy. `x` and `y` then get *twins*: separate buffers that may alias. A write to a buffer puts its twins *in doubt*,
meaning that their contents are unknown. A program that goes on to use a buffer in doubt is refused, since its result
would depend on the memory order.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from motune.frontends.numpy.indirect import Component, Diagonal, Indirect, Sliding, Window
from motune.frontends.numpy.layout import Layout
from motune.frontends.numpy.recorder import Recorder, Untraceable, fingerprint, recorder_of
from motune.frontends.numpy.snapshot import Snapshot
from motune.ir import views
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.ops import Broadcast, Constant, Reshape, SizeValue, Slice, Transpose, Update, View
from motune.ir.sizes import is_symbolic, surely
from motune.ir.types import INDEX, Array, DType, Shape, TensorType

CONSTANT_ADVICE = "pass it as an argument, or write to a copy"
TWIN_ADVICE = (
    "since a reshape, ravel or ascontiguousarray is a view in some memory orders and a copy in others, "
    "and a loop or a branch may leave a variable as another array; "
    "add .copy() to it, or write to the array that it came from and reshape afterwards"
)

Step = View | Indirect


class Form(enum.Enum):
    """The kind of Python object that holds a value."""

    ARRAY = enum.auto()
    SCALAR = enum.auto()
    #: A Python float, int or bool, which takes the dtype of the array that it meets.
    NUMBER = enum.auto()


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation of the traced program. Its contents are an op of the graph, or real memory if it is static."""

    type: TensorType
    #: The contents in the graph. For a constant, the op that holds its snapshot, once there is one.
    value: Op | None = None
    #: The contents of a static buffer.
    memory: Array | Snapshot | None = None
    #: The strides of a buffer that is not static. None means unknown, as when they depend on an argument's memory
    #: order.
    layout: Layout | None = None
    #: The argument's name, if the buffer is an argument of the function.
    argument: str = ""
    #: The names of the constants that a static buffer was computed from.
    origins: frozenset[str] = frozenset()
    #: Whether the user's code holds the real array, and so would not see a traced write.
    is_foreign: bool = False
    #: The buffers that may or may not be the same memory as this one.
    twins: list[Buffer] = field(default_factory=list)
    #: The source location of a write to a twin, which left these contents unknown. It is empty if there was none.
    doubt: str = ""

    def add_twin(self, other: Buffer) -> None:
        """Marks two buffers as possible aliases.

        It makes new `twins` lists, since the state that a loop or a branch saves refers to the old lists.
        """
        if other is not self and other not in self.twins:
            self.twins, other.twins = [*self.twins, other], [*other.twins, self]

    def enter_graph(self, recorder: Recorder, memory: Array) -> None:
        """Makes a static buffer's contents a value of the graph."""
        self.layout, self.value = _layout_of(memory), recorder.constant(memory)
        self.memory, self.origins = None, frozenset()
        # The real memory misses all later writes, so any other array that views it must be refused from here on.
        recorder.retired[id(_allocation(memory))] = memory


@dataclass(eq=False, slots=True)
class Tensor:
    """An array or a scalar of the traced program: a buffer, seen through a chain of views."""

    recorder: Recorder
    buffer: Buffer
    type: TensorType
    form: Form = Form.ARRAY
    #: The views that lead from the whole buffer to this tensor, in order.
    steps: tuple[Step, ...] = ()
    #: Whether this scalar was converted from a Python number. NumPy refuses to store such a number in an integer type
    #: that it does not fit.
    was_number: bool = False
    #: A cache for `read`: the buffer's value at the last read, and the result of that read.
    _last_read: tuple[Op, Value] | None = field(default=None, init=False)
    #: The op list of the loop or branch region in which that read was recorded. No other region can reuse the read.
    _read_in: list[Op] | None = field(default=None, init=False)

    @classmethod
    def of(cls, recorder: Recorder, buffer: Buffer, form: Form = Form.ARRAY) -> Tensor:
        """Returns a tensor that covers a whole buffer."""
        return cls(recorder, buffer, buffer.type, form)

    @classmethod
    def static(cls, recorder: Recorder, array: Array, origins: frozenset[str] = frozenset()) -> Tensor:
        """Returns a static tensor whose memory is this real array."""
        return cls.of(recorder, Buffer(TensorType(array.dtype, array.shape), memory=array, origins=origins))

    @classmethod
    def fresh(cls, value: Value, like: Iterable[Tensor] = (), form: Form | None = None) -> Tensor:
        """Returns a new array that holds `value`, or a scalar at rank 0.

        NumPy gives a result the memory order of its operands, `like`. So the layout is known only if those are all in C
        order, or the result has at most one axis longer than 1.
        """
        shape = value.shape
        is_contiguous = _is_vector_like(shape) or all(operand.is_c_ordered for operand in like)
        buffer = Buffer(value.op.type, value.op, layout=Layout.contiguous(shape) if is_contiguous else None)
        return cls.of(recorder_of(value), buffer, form or (Form.ARRAY if shape else Form.SCALAR))

    @classmethod
    def of_size(cls, recorder: Recorder, size: int) -> Tensor:
        """Returns a Python int whose value is a size, which may be symbolic."""
        return cls.fresh(recorder.literal(size, INDEX), form=Form.NUMBER)

    @classmethod
    def unordered(cls, value: Value) -> Tensor:
        """Returns a new array, or a scalar at rank 0, whose memory order NumPy does not promise."""
        tensor = cls.fresh(value)
        if not _is_vector_like(tensor.shape):
            tensor.buffer.layout = None
        return tensor

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def is_static(self) -> bool:
        """Whether the tensor is real memory: its buffer is static, and no view depends on a run-time value."""
        if self.buffer.memory is None or any(type(step) is Window for step in self.steps):
            return False
        return not (self.recorder.has_sizes and is_symbolic(self.steps))

    @property
    def is_known(self) -> bool:
        """Whether its value is available while tracing: it is static, or a scalar computed from named sizes alone."""
        if self.form is Form.ARRAY or not self.recorder.sizes:
            return self.is_static
        return self.is_static or self.recorder.follows_from_sizes(self.read().op)

    @property
    def as_size(self) -> int | None:
        """The symbolic `Size`, if this is a Python int computed from named sizes or loop indices, or else None."""
        operator = self.buffer.value and self.buffer.value.operator
        return operator.values[0] if self.form is Form.NUMBER and isinstance(operator, SizeValue) else None

    @property
    def direct_steps(self) -> tuple[View, ...] | None:
        """The chain of views if each is a view operator of the IR, and otherwise None."""
        direct = tuple(step for step in self.steps if isinstance(step, View))
        return direct if len(direct) == len(self.steps) else None

    @property
    def origins(self) -> frozenset[str]:
        """Names for the constants behind this value, stable across shapes and processes.

        They go into the key that identifies a matrix product, which tells apart one line's products with different
        weights. An array that the user's code holds has no name, so a fingerprint of its contents is used.
        """
        if self.buffer.is_foreign and isinstance(base := _allocation(self.buffer.memory), np.ndarray):
            return frozenset([repr(fingerprint(base))])
        return self.buffer.origins

    def __index__(self) -> int:
        if not self.is_known:
            raise Untraceable("an index, axis or size depends on the arguments' data; pass it as a Python int")
        return self.concrete().__index__()

    # Reading and writing

    def concrete(self) -> Array:
        """Returns a static tensor as a real view of its buffer, or a known scalar as an array.

        For a scalar that is computed from named sizes, this fixes those sizes at their present values.
        """
        if self.buffer.memory is None:
            return self.recorder.pin(self.read().op)
        array = self._memory()
        for step in self.steps:
            assert not isinstance(step, Window)
            array = step.evaluate(array)
        return array

    def read(self) -> Value:
        """Returns the present contents as a value of the graph, and records the view ops that this takes."""
        recorder, buffer = self.recorder, self.buffer
        if buffer.doubt:
            raise Untraceable(f"this array may or may not see the write at {buffer.doubt}, {TWIN_ADVICE}")
        if buffer.value is None:
            # Memory that the function made may change again, so each read records its present contents. A snapshot
            # cannot change, so its op is recorded once and kept.
            if not isinstance(buffer.memory, Snapshot):
                if self.is_static:
                    return Value(recorder, recorder.constant(self.concrete()))
                return self._apply_views(recorder.constant(self._memory()), self.steps)[-1]
            buffer.value = recorder.add(Constant(buffer.memory.take(), buffer.memory.name))
        if not self._last_read or self._last_read[0] is not buffer.value or self._read_in is not recorder.ops:
            self._last_read, self._read_in = (
                (buffer.value, self._apply_views(buffer.value, self.steps)[-1]),
                recorder.ops,
            )
        return self._last_read[1]

    def held(self) -> tuple[Op, ...]:
        """Returns the recorded ops that the next `read` would return or start from."""
        value = self.buffer.value
        if self._last_read and self._last_read[0] is value:
            return self._last_read[0], self._last_read[1].op
        return (value,) if value else ()

    def write(self, value: Value) -> None:
        """Replaces the contents with `value`, cast and broadcast to this tensor's type."""
        self._prepare_write()
        assert self.buffer.value
        stored = value = value.cast(self.dtype).broadcast(self.shape)
        # Undo the views from last to first. `whole` is the array that a step views, and each step turns the new
        # contents of its view into the new contents of that array.
        wholes = self._apply_views(self.buffer.value, self.steps[:-1])
        for step, whole in reversed(list(zip(self.steps, wholes, strict=False))):
            if isinstance(step, Slice):
                value = whole.then(Update(step.starts, step.steps), value)
            elif isinstance(step, Diagonal | Window | Component):
                value = step.write(whole, value)
            else:
                value = value.then(views.inverse(step) if isinstance(step, Transpose) else Reshape(whole.shape))
        self.buffer.value = value.op
        self._last_read, self._read_in = (value.op, stored), self.recorder.ops

    def _prepare_write(self) -> None:
        """Refuses a write that cannot be traced. Otherwise moves the buffer into the graph, and puts twins in doubt."""
        buffer = self.buffer
        if self.form is not Form.ARRAY or any(isinstance(step, Broadcast | Sliding) for step in self.steps):
            raise Untraceable(
                "this writes to a scalar, a broadcast or a sliding window, which is read-only; write to a copy"
            )
        if buffer.doubt:
            raise Untraceable(f"this array may or may not see the write at {buffer.doubt}, {TWIN_ADVICE}")
        if buffer.memory is not None:
            self._enter_graph()
        for twin in buffer.twins:
            # The caller can see an argument or real memory after the call, so those cannot be left in doubt.
            if twin.argument or twin.memory is not None:
                target = f"the argument {twin.argument}" if twin.argument else describe_constant(twin.origins)
                raise Untraceable(f"this write may or may not reach {target}, {TWIN_ADVICE}")
            twin.doubt = str(self.recorder.location)
        buffer.twins = []

    def _enter_graph(self) -> None:
        """Makes a static buffer a value of the graph, or refuses if the traced function may not write to it."""
        buffer, memory = self.buffer, self._memory()
        if isinstance(buffer.memory, Snapshot) or not memory.flags.writeable:
            raise Untraceable(f"this writes to {describe_constant(buffer.origins)}; {CONSTANT_ADVICE}")
        if buffer.is_foreign:
            raise Untraceable(
                "this writes a traced value to an array that the trace does not own; pass that array as an "
                "argument, make it with np.zeros_like of a traced array, or assign the result to a new name"
            )
        buffer.enter_graph(self.recorder, memory)

    def _memory(self) -> Array:
        """Returns a static buffer's real array. It refuses memory that went stale when an alias entered the graph."""
        memory = self.buffer.memory
        assert memory is not None
        if isinstance(memory, Snapshot):
            return memory.take()
        if id(_allocation(memory)) in self.recorder.retired:
            raise Untraceable(
                "this array shares memory with one that was given traced values, through a view that motune "
                "cannot follow; take the view with a slice, a reshape or a transpose"
            )
        return memory

    def _apply_views(self, whole: Op, steps: Iterable[Step]) -> list[Value]:
        """Applies the views in order, and returns `whole` followed by the result of each."""
        return [*itertools.accumulate(steps, _apply_view, initial=Value(self.recorder, whole))]

    # Views and copies

    def view(self, step: Step) -> Tensor:
        """Returns this tensor with one more step, which must need no copy in any memory order. A scalar is copied."""
        if self.form is not Form.ARRAY:
            return Tensor.fresh(_apply_view(self.read(), step))
        is_identity = isinstance(step, View) and views.is_identity(step, self.shape)
        steps = self.steps if is_identity else _extend(self.steps, step)
        return Tensor(self.recorder, self.buffer, step.infer(self.type), Form.ARRAY, steps)

    def reshape(self, shape: Shape) -> Tensor:
        """Returns a view of this shape where the strides allow one, and otherwise a copy."""
        if self._layout_or_scattered().after(Reshape(shape)):
            return self.view(Reshape(shape))
        return self._repacked().view(Reshape(shape))

    def contiguous(self) -> Tensor:
        """Returns this tensor if it is contiguous in C order, and otherwise a copy that is."""
        return self if self.is_contiguous else self._repacked()

    @property
    def is_contiguous(self) -> bool:
        """Whether the tensor is contiguous in C order in every call."""
        is_known = self._buffer_layout() is not None or surely(1, self.type.size)
        return is_known and self._layout_or_scattered().is_contiguous

    def element(self) -> Tensor:
        """Returns the present value of a 0-d view as a scalar."""
        return replace(self, form=Form.SCALAR) if self.is_static else Tensor.fresh(self.read())

    @property
    def is_c_ordered(self) -> bool:
        """Whether the axes are known to lie in C order in memory, possibly with gaps."""
        return _is_vector_like(self.shape) or (bool(self._buffer_layout()) and self._layout_or_scattered().is_c_ordered)

    def _repacked(self) -> Tensor:
        """Returns a C-contiguous copy. Where NumPy might have returned a view, the copy is a twin of this buffer."""
        if self.is_static:
            return Tensor.static(self.recorder, self.concrete().copy(), self.origins)
        copy = Tensor.fresh(self.read(), form=Form.ARRAY)
        if not self._buffer_layout() or is_symbolic(self.shape):
            for twin in (self.buffer, *self.buffer.twins):
                copy.buffer.add_twin(twin)
        return copy

    def _buffer_layout(self) -> Layout | None:
        return self.buffer.layout if self.buffer.memory is None else _layout_of(self._memory())

    def _layout_or_scattered(self) -> Layout:
        """Returns this tensor's strides. For a buffer of unknown layout it assumes the worst: no two axes merge."""
        layout = self._buffer_layout() or Layout.scattered(self.buffer.type.shape)
        for step in self.steps:
            after = layout.after(step)
            assert after, "a chain holds only reshapes that are views"
            layout = after
        return layout


def describe_constant(origins: frozenset[str]) -> str:
    """Names a read-only array in an error message, by the constants that it comes from."""
    return f"the constant {' or '.join(sorted(origins))}" if origins else "a read-only array"


def _apply_view(whole: Value, step: Step) -> Value:
    return whole.then(step) if isinstance(step, View) else step.read(whole)


def _extend(steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """Appends a view to a chain, merged with the chain's last view where possible.

    Slices move ahead of transposes, so that a write transposes only the part that it changes.
    """
    if not steps or not isinstance(last := steps[-1], View) or not isinstance(step, View):
        return (*steps, step)
    if both := views.compose(last, step):
        return (*steps[:-1], both)
    if isinstance(last, Transpose) and isinstance(step, Slice):
        axes = views.inverse(last).axes
        parts = (tuple(part[axis] for axis in axes) for part in (step.starts, step.sizes, step.steps))
        return (*_extend(steps[:-1], Slice(*parts)), last)
    return (*steps, step)


def _layout_of(memory: Array) -> Layout:
    return Layout(memory.shape, tuple(stride // memory.itemsize for stride in memory.strides))


def _is_vector_like(shape: Shape) -> bool:
    """Returns whether at most one axis is longer than 1, so that all memory orders are the same."""
    return sum(not surely(1, extent) for extent in shape) <= 1


def _allocation(array: Any) -> Any:
    """Returns the object that owns an array's memory."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array

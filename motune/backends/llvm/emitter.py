"""Functions and their control flow. A Python loop unrolls; a loop opened with `with` iterates at run time.

Every parameter of a kernel is a 64-bit word, so one calling convention serves them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from motune.backends.llvm.machine import Machine
from motune.backends.llvm.values import I32, I64, POINTER, U8, Operand, Pointer, Value, call, constant, llvm_type
from motune.ir.types import DType

CACHE_LINE = 64
OPTIMISE = '"motune-optimise"'
Index = Value | int
#: The type of a parameter or a result.
Kind = DType | type[Pointer]


class Variable:
    """A mutable value in a stack slot, which LLVM turns into phi nodes."""

    def __init__(self, emitter: Emitter, initial: Value) -> None:
        self._builder, self._like = emitter.builder, initial
        self._slot = emitter.stack_slot(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        return Value(self._builder, self._builder.load(self._slot, typ=like.llvm.type), like.dtype, like.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(self._like.like(new).llvm, self._slot)


class Emitter:
    """Emits the body of one function."""

    def __init__(
        self,
        module: ir.Module,
        machine: Machine,
        name: str,
        parameters: Sequence[Kind],
        result: Kind | None = None,
        is_public: bool = False,
    ) -> None:
        self.module, self._machine = module, machine
        self._function = ir.Function(module, _signature(parameters, result), name)
        self._function.linkage = "" if is_public else "internal"
        # llvmlite's own `add` takes no attribute that has a value.
        self._function.attributes.update(["nounwind", machine.attributes])
        entry, body = self._function.append_basic_block("entry"), self._function.append_basic_block("body")
        self._slots = ir.IRBuilder(entry)
        self._slots.position_before(self._slots.branch(body))
        self.builder = ir.IRBuilder(body)
        #: A pointer comes as its address.
        self.parameters = [
            Value(self.builder, x, kind) if isinstance(kind, np.dtype) else Pointer(self.builder, x, U8).address
            for x, kind in zip(self._function.args, parameters, strict=True)
        ]

    @contextmanager
    def function(self, name: str, words: int) -> Iterator[Emitter]:
        """Emit a private function beside this one."""
        emitter = Emitter(self.module, self._machine, name, [I64] * words)
        yield emitter
        emitter.finish()

    def optimise(self) -> None:
        """Asks for LLVM's usual passes on this function, which is written as plain loops."""
        self._function.attributes.update([OPTIMISE])

    def finish(self, result: Value | Pointer | None = None) -> None:
        """Return from the function."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.llvm)

    def constant(self, number: float, dtype: DType = I64, lanes: int = 0) -> Value:
        return constant(self.builder, number, dtype, lanes)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number)

    def iota(self, lanes: int, dtype: DType = I64) -> Value:
        return Value(self.builder, llvm_type(dtype, lanes)(list(range(lanes))), dtype, lanes)

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    def stack_slot(self, type: ir.Type) -> Any:
        slot = self._slots.alloca(type)
        slot.type, slot.align = POINTER, CACHE_LINE
        return slot

    def array(self, dtype: DType, count: int) -> Pointer:
        """Uninitialised elements on the stack."""
        return Pointer(self.builder, self.stack_slot(ir.ArrayType(llvm_type(dtype), count)), dtype)

    def static(self, name: str, words: int) -> Pointer:
        """Words that start at zero and last as long as the code, shared by the module's functions."""
        return self._global(name, ir.ArrayType(llvm_type(I64), words)(None)).view(I64)

    def string(self, text: str) -> Pointer:
        data = bytearray(f"{text}\0".encode(errors="replace"))
        return self._global(self.module.get_unique_name("text"), ir.ArrayType(llvm_type(U8), len(data))(data))

    def external(self, name: str) -> Pointer:
        """Bytes that are defined elsewhere."""
        return self._global(name, None)

    def address_of(self, name: str) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.module.globals[name], llvm_type(I64)), I64)

    def invoke(self, address: Value, *arguments: Index) -> None:
        """Call the emitted function at `address`."""
        callee = self.builder.inttoptr(address.llvm, _signature([I64] * len(arguments), None).as_pointer())
        self.builder.call(callee, [self.index(argument).llvm for argument in arguments])

    def procedure(self, name: str, *arguments: Index | Pointer) -> None:
        """Call a function or an intrinsic by name, for its effect."""
        call(self.builder, name, ir.VoidType(), self._raw(arguments))

    def call(self, name: str, dtype: DType, *arguments: Index | Pointer, lanes: int = 0) -> Value:
        """Call a function or an intrinsic by name, for its result."""
        result = call(self.builder, name, llvm_type(dtype, lanes), self._raw(arguments))
        return Value(self.builder, result, dtype, lanes)

    def assembly(self, text: str, constraints: str, results: Sequence[DType], inputs: Sequence[Value]) -> list[Value]:
        """Inline assembly with several results."""
        signature = ir.FunctionType(ir.LiteralStructType(map(llvm_type, results)), [x.llvm.type for x in inputs])
        outputs = self.builder.asm(signature, text, constraints, [x.llvm for x in inputs], side_effect=True)
        return [Value(self.builder, self.builder.extract_value(outputs, n), dtype) for n, dtype in enumerate(results)]

    def when(self, condition: Value) -> AbstractContextManager[None]:
        branch: AbstractContextManager[None] = self.builder.if_then(condition.llvm)
        return branch

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """Use as `with e.either(c) as (then, otherwise)`, and enter each of the two in turn."""
        branches: AbstractContextManager[tuple[Any, Any]] = self.builder.if_else(condition.llvm)
        return branches

    @contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        body, done = self._function.append_basic_block("loop"), self._function.append_basic_block("done")
        self.builder.cbranch(condition().llvm, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().llvm, body, done)
        self.builder.position_at_end(done)

    @contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            # LLVM runs no pass that would see that there is one round.
            yield self.constant(start)
            return
        counter = self.variable(start)
        with self.loop(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    @contextmanager
    def chunks(self, count: Value, size: Index) -> Iterator[tuple[Value, Value]]:
        """Iterate over the start and the length of each chunk. The last may be short."""
        with self.range(0, count, size) as start:
            yield start, (count - start).min(size)

    def strips(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Cover `count` elements with vectors, as `for start, mask in e.strips(...)`.

        The body is emitted twice: in a loop over whole vectors with no mask, and once under a mask for the rest.
        """
        whole = count & -lanes
        with self.range(0, whole, lanes) as start:
            yield start, None
        with self.when(whole < count):
            yield whole, self.first_lanes(count - whole, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes, for any count that fits 32 bits."""
        narrow = count.cast(I32)
        return self.iota(lanes, I32) < narrow

    def _global(self, name: str, initial: ir.Constant | None) -> Pointer:
        if name not in self.module.globals:
            variable = ir.GlobalVariable(self.module, initial.type if initial else llvm_type(U8), name)
            variable.initializer, variable.linkage = initial, "internal" if initial else "external"
            variable.type, variable.align = POINTER, CACHE_LINE
        return Pointer(self.builder, self.module.globals[name], U8)

    def _raw(self, arguments: tuple[Index | Pointer, ...]) -> list[Any]:
        return [(self.constant(x) if isinstance(x, int) else x).llvm for x in arguments]


def joined(vectors: Sequence[Value]) -> Value:
    """One vector with the lanes of all. Their number is a power of two."""
    while len(vectors) > 1:
        vectors = [x.shuffle(range(2 * x.lanes), y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def parts(vector: Value, lanes: int) -> list[Value]:
    """The inverse of `joined`."""
    return [vector.shuffle(range(first, first + lanes)) for first in range(0, vector.lanes, lanes)]


def halves(vector: Value) -> list[Value]:
    return parts(vector, vector.lanes // 2)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a vector's lanes, half with half."""
    while vector.lanes > 1:
        vector = combine(*halves(vector))
    return vector.lane(0)


def multiply_add(x: Value, y: Operand, addend: Operand) -> Value:
    """`x * y + addend`, in one rounding where the target has the instruction."""
    return x.intrinsic("fmuladd", y, addend)


def _signature(parameters: Sequence[Kind], result: Kind | None) -> ir.FunctionType:
    def lowered(kind: Kind) -> ir.Type:
        return llvm_type(kind) if isinstance(kind, np.dtype) else POINTER

    return ir.FunctionType(ir.VoidType() if result is None else lowered(result), map(lowered, parameters))

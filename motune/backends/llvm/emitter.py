"""Emits LLVM functions and their control flow, through a thin layer over llvmlite's IR builder.

Every kernel is written as Python code that calls an `Emitter`. A Python `for` loop is therefore unrolled, while a loop
opened with `with e.range(...)` iterates at run time. The arithmetic is in `values.py`. Every parameter of a kernel is a
64-bit integer, called a *word*, so one calling convention serves all kernels.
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
#: The function attribute that asks `module.py` to run LLVM's standard optimisations on a function.
OPTIMISE = '"motune-optimise"'
#: An integer that is known either at run time or while emitting.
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
        # This uses `update`, since llvmlite's `add` rejects any attribute that has a value.
        self._function.attributes.update(["nounwind", machine.attributes])
        entry, body = self._function.append_basic_block("entry"), self._function.append_basic_block("body")
        # `_slots` emits every `alloca` into the entry block, where LLVM can promote it to a register.
        self._slots = ir.IRBuilder(entry)
        self._slots.position_before(self._slots.branch(body))
        self.builder = ir.IRBuilder(body)
        #: The function's arguments. A pointer argument is given as its address, a 64-bit integer.
        self.parameters = [
            Value(self.builder, x, kind) if isinstance(kind, np.dtype) else Pointer(self.builder, x, U8).address
            for x, kind in zip(self._function.args, parameters, strict=True)
        ]

    @contextmanager
    def function(self, name: str, words: int) -> Iterator[Emitter]:
        """Yields the emitter of a new internal function in the same module, which takes `words` 64-bit integers."""
        emitter = Emitter(self.module, self._machine, name, [I64] * words)
        yield emitter
        emitter.finish()

    def optimise(self) -> None:
        """Requests LLVM's standard optimisations for this function, for code that is emitted as plain scalar loops."""
        self._function.attributes.update([OPTIMISE])

    def finish(self, result: Value | Pointer | None = None) -> None:
        """Emits the function's return instruction."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.llvm)

    def constant(self, number: float, dtype: DType = I64, lanes: int = 0) -> Value:
        return constant(self.builder, number, dtype, lanes)

    def index(self, number: Index) -> Value:
        """Returns `number` as a `Value`. A Python integer becomes a 64-bit constant."""
        return number if isinstance(number, Value) else self.constant(number)

    def iota(self, lanes: int, dtype: DType = I64) -> Value:
        """Returns the constant vector 0, 1, …, `lanes - 1`."""
        return Value(self.builder, llvm_type(dtype, lanes)(list(range(lanes))), dtype, lanes)

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    def stack_slot(self, type: ir.Type) -> Any:
        """Emits an `alloca` in the entry block, aligned to a cache line, and returns llvmlite's pointer to it."""
        slot = self._slots.alloca(type)
        slot.type, slot.align = POINTER, CACHE_LINE
        return slot

    def array(self, dtype: DType, count: int) -> Pointer:
        """Allocates an uninitialised array on the stack."""
        return Pointer(self.builder, self.stack_slot(ir.ArrayType(llvm_type(dtype), count)), dtype)

    def static(self, name: str, words: int) -> Pointer:
        """Returns a pointer to the module's zero-initialised global array `name`, of `words` 64-bit integers."""
        return self._global(name, ir.ArrayType(llvm_type(I64), words)(None)).view(I64)

    def string(self, text: str) -> Pointer:
        """Returns a pointer to a new global that holds `text` as a C string."""
        data = bytearray(f"{text}\0".encode(errors="replace"))
        return self._global(self.module.get_unique_name("text"), ir.ArrayType(llvm_type(U8), len(data))(data))

    def external(self, name: str) -> Pointer:
        """Declares an external symbol, and returns a byte pointer to it."""
        return self._global(name, None)

    def address_of(self, name: str) -> Value:
        """Returns the address of one of the module's functions or globals, as an integer."""
        return Value(self.builder, self.builder.ptrtoint(self.module.globals[name], llvm_type(I64)), I64)

    def invoke(self, address: Value, *arguments: Index) -> None:
        """Emits an indirect call of the function at `address`, which takes 64-bit integers and returns nothing."""
        callee = self.builder.inttoptr(address.llvm, _signature([I64] * len(arguments), None).as_pointer())
        self.builder.call(callee, [self.index(argument).llvm for argument in arguments])

    def procedure(self, name: str, *arguments: Index | Pointer) -> None:
        """Emits a call, by name, of a function or an intrinsic that returns nothing."""
        call(self.builder, name, ir.VoidType(), self._raw(arguments))

    def call(self, name: str, dtype: DType, *arguments: Index | Pointer, lanes: int = 0) -> Value:
        """Emits a call, by name, of a function or an intrinsic, and returns its result."""
        result = call(self.builder, name, llvm_type(dtype, lanes), self._raw(arguments))
        return Value(self.builder, result, dtype, lanes)

    def assembly(self, text: str, constraints: str, results: Sequence[DType], inputs: Sequence[Value]) -> list[Value]:
        """Emits inline assembly that has several results, and returns them."""
        signature = ir.FunctionType(ir.LiteralStructType(map(llvm_type, results)), [x.llvm.type for x in inputs])
        outputs = self.builder.asm(signature, text, constraints, [x.llvm for x in inputs], side_effect=True)
        return [Value(self.builder, self.builder.extract_value(outputs, n), dtype) for n, dtype in enumerate(results)]

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Emits an `if` with no `else`. Use as `with e.when(condition):`."""
        branch: AbstractContextManager[None] = self.builder.if_then(condition.llvm)
        return branch

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """Emits an `if` with an `else`. Use as `with e.either(c) as (then, otherwise)`, and enter each in turn."""
        branches: AbstractContextManager[tuple[Any, Any]] = self.builder.if_else(condition.llvm)
        return branches

    @contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emits a `while` loop. `condition` is called twice, to emit the test before the body and after it."""
        body, done = self._function.append_basic_block("loop"), self._function.append_basic_block("done")
        self.builder.cbranch(condition().llvm, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().llvm, body, done)
        self.builder.position_at_end(done)

    @contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """Emits a counted loop with a positive step, and yields its index."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            # The loop has exactly one iteration, so only its body is emitted. None of the LLVM passes that motune runs
            # would remove the loop.
            yield self.constant(start)
            return
        counter = self.variable(start)
        with self.loop(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    @contextmanager
    def chunks(self, count: Value, size: Index) -> Iterator[tuple[Value, Value]]:
        """Emits a loop over `count` elements in chunks of `size`, and yields a chunk's start and length."""
        with self.range(0, count, size) as start:
            yield start, (count - start).min(size)

    def strips(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Emits a vectorised loop over `count` elements. Use as `for start, mask in e.strips(...)`.

        The body is emitted twice: in a loop over whole vectors with no mask, and once under a mask for the remainder.
        """
        # This rounds `count` down to a multiple of `lanes`, which is a power of two.
        whole = count & -lanes
        with self.range(0, whole, lanes) as start:
            yield start, None
        with self.when(whole < count):
            yield whole, self.first_lanes(count - whole, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """Returns a mask that is true in the first `count` lanes, for any count that fits 32 bits."""
        narrow = count.cast(I32)
        return self.iota(lanes, I32) < narrow

    def _global(self, name: str, initial: ir.Constant | None) -> Pointer:
        """Returns a pointer to the global `name`, and creates it if needed. With no `initial`, it is external."""
        if name not in self.module.globals:
            variable = ir.GlobalVariable(self.module, initial.type if initial else llvm_type(U8), name)
            variable.initializer, variable.linkage = initial, "internal" if initial else "external"
            variable.type, variable.align = POINTER, CACHE_LINE
        return Pointer(self.builder, self.module.globals[name], U8)

    def _raw(self, arguments: tuple[Index | Pointer, ...]) -> list[Any]:
        return [(self.constant(x) if isinstance(x, int) else x).llvm for x in arguments]


def joined(vectors: Sequence[Value]) -> Value:
    """Concatenates vectors of equal length. The number of vectors must be a power of two."""
    while len(vectors) > 1:
        vectors = [x.shuffle(range(2 * x.lanes), y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def parts(vector: Value, lanes: int) -> list[Value]:
    """Splits a vector into vectors of `lanes` lanes each. This is the inverse of `joined`."""
    return [vector.shuffle(range(first, first + lanes)) for first in range(0, vector.lanes, lanes)]


def halves(vector: Value) -> list[Value]:
    return parts(vector, vector.lanes // 2)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduces a vector's lanes to a scalar, by repeatedly combining its two halves."""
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

"""Wraps LLVM values as typed scalars, vectors and pointers whose Python operators emit instructions.

Kernels write their arithmetic with these, so `x * y + 1` appends a multiplication and an addition to the function being
emitted. Operators mean what they do in NumPy, except that integer `//` and `%` truncate. A Python number takes the
other operand's type, and a scalar that is combined with a vector is broadcast (splatted) to all its lanes. Nothing
carries a fast-math flag.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir

from motune.ir.types import BOOL, DTYPES, DType

I8, I16, I32, I64 = (DTYPES[name] for name in ("i8", "i16", "i32", "i64"))
U8, U16, U32, U64 = (DTYPES[name] for name in ("u8", "u16", "u32", "u64"))
F16, F32, F64 = np.dtype(np.float16), DTYPES["f32"], DTYPES["f64"]
BF16 = np.dtype(ml_dtypes.bfloat16)

POINTER = ir.PointerType()
_FLOATS = {F16: ir.HalfType(), F32: ir.FloatType(), F64: ir.DoubleType()}


# llvmlite formats each type or constant once per object, so reusing the objects saves much of the time to emit IR.
@functools.cache
def llvm_type(dtype: DType, lanes: int = 0) -> ir.Type:
    """Returns the LLVM type of a scalar or, with `lanes`, of a vector. bfloat16 becomes a 16-bit integer."""
    element = _FLOATS[dtype] if dtype in _FLOATS else ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def integer_like(dtype: DType) -> DType:
    """Returns the signed integer type of the same width."""
    return np.dtype(f"i{dtype.itemsize}")


def constant(builder: ir.IRBuilder, number: float, dtype: DType, lanes: int = 0) -> Value:
    number = float(number) if dtype.kind == "f" else int(number)
    return Value(builder, _literal((number,) * lanes or number, dtype, math.copysign(1, number)), dtype, lanes)


@functools.lru_cache(4096)
def _literal(value: float | tuple[float, ...], dtype: DType, sign: float = 1.0) -> ir.Constant:
    """Returns a scalar constant, or a vector for a tuple. `sign` only keeps 0.0 and -0.0 apart in the cache."""
    return llvm_type(dtype, len(value) if isinstance(value, tuple) else 0)(value)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[Any]) -> Any:
    """Emits a call of an intrinsic or an external function, and declares it from the arguments' types if needed."""
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return builder.call(function, arguments)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A scalar or a vector in the function being emitted: an llvmlite value with a NumPy dtype."""

    builder: ir.IRBuilder
    llvm: Any
    dtype: DType
    #: The length of a vector, or 0 for a scalar.
    lanes: int = 0

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the name of an overloaded intrinsic, such as `v8f32`."""
        element = str(llvm_type(self.dtype).intrinsic_name)
        return f"v{self.lanes}{element}" if self.lanes else element

    def like(self, other: Operand) -> Value:
        """Returns `other` as a `Value` of this dtype. A number or a scalar is splatted to this value's lanes."""
        if not isinstance(other, Value):
            return constant(self.builder, other, self.dtype, self.lanes)
        assert other.dtype == self.dtype, f"{other.dtype} beside {self.dtype}"
        return other.splat(self.lanes)

    def splat(self, lanes: int) -> Value:
        """Broadcasts a scalar to a vector of `lanes`. A vector is returned unchanged."""
        if self.lanes or not lanes:
            return self
        vector = self.builder.insert_element(llvm_type(self.dtype, 1)(None), self.llvm, _literal(0, I32))
        return replace(self, llvm=vector, lanes=1).shuffle([0] * lanes)

    def shuffle(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """Returns the vector of the lanes at `indices`, in the concatenation of this vector and `other`."""
        picks = tuple(indices)
        shuffled = self.builder.shuffle_vector(self.llvm, (self if other is None else other).llvm, _literal(picks, I32))
        return replace(self, llvm=shuffled, lanes=len(picks))

    def lane(self, index: Value | int) -> Value:
        number = index.llvm if isinstance(index, Value) else _literal(index, I32)
        return replace(self, llvm=self.builder.extract_element(self.llvm, number), lanes=0)

    def with_lane(self, index: int, scalar: Value) -> Value:
        return replace(self, llvm=self.builder.insert_element(self.llvm, scalar.llvm, _literal(index, I32)))

    def view(self, dtype: DType) -> Value:
        """Reinterprets the bits as another dtype. A vector's number of lanes changes with the element's width."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(self.builder, self.builder.bitcast(self.llvm, llvm_type(dtype, lanes)), dtype, lanes)

    def cast(self, dtype: DType) -> Value:
        """Converts to another dtype as C does. A float must lie within the range of an integer type."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        signed, widens = self.dtype.kind == "i", self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        match self.dtype.kind == "f", dtype.kind == "f":
            case True, True:
                opcode = "fpext" if widens else "fptrunc"
            case True, False:
                opcode = "fptosi" if dtype.kind == "i" else "fptoui"
            case False, True:
                opcode = "sitofp" if signed else "uitofp"
            case _:
                opcode = ("sext" if signed else "zext") if widens else "trunc"
        converted = getattr(self.builder, opcode)(self.llvm, llvm_type(dtype, self.lanes))
        return replace(self, llvm=converted, dtype=dtype)

    def pointer(self, dtype: DType) -> Pointer:
        """Converts this integer address to a pointer."""
        return Pointer(self.builder, self.builder.inttoptr(self.llvm, POINTER), dtype)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Calls `llvm.<name>` on this value and `others`. The operands and the result all have one type."""
        operands = unify(self, *others)
        first = operands[0]
        llvm = call(self.builder, f"llvm.{name}.{first.suffix}", first.llvm.type, [x.llvm for x in operands])
        return replace(first, llvm=llvm)

    def select(self, then: Operand, otherwise: Operand) -> Value:
        """Returns `then` where this condition holds, and `otherwise` elsewhere. One of the two must be a `Value`."""
        x, y = (value.splat(self.lanes) for value in unify(then, otherwise))
        return replace(x, llvm=self.builder.select(self.llvm, x.llvm, y.llvm))

    def min(self, other: Operand) -> Value:
        """Returns the lesser value, or `other` where either is NaN."""
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        """Returns the greater value, or `other` where either is NaN."""
        return (self > other).select(self, other)

    def _binary(self, other: Operand, signed: str, unsigned: str = "", floating: str = "") -> Value:
        """Emits a binary instruction. The strings name the builder's method for each kind of dtype."""
        x, y = unify(self, other)
        opcode = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)
        return replace(x, llvm=getattr(self.builder, opcode)(x.llvm, y.llvm))

    def _compare(self, relation: str, other: Operand) -> Value:
        x, y = unify(self, other)
        # As in NumPy, a comparison with NaN is true for `!=` and false for every other relation.
        floating = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        method = {"f": floating, "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return replace(x, llvm=getattr(self.builder, method)(relation, x.llvm, y.llvm), dtype=BOOL)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "add", floating="fadd")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", floating="fsub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", floating="fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", floating="fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary(other, "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "srem", "urem")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr", "lshr")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return replace(self, llvm=self.builder.fneg(self.llvm)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("!=", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("an emitted value has no truth yet; branch on it with Emitter.when")


#: An operand of the arithmetic above: an emitted value, or a Python number.
Operand = Value | float


def unify(*operands: Operand) -> list[Value]:
    """Returns the operands as `Value`s of one dtype and one number of lanes. At least one must be a `Value`."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    return [widest.like(x) for x in operands]


@dataclass(frozen=True, eq=False, slots=True)
class Pointer:
    """A typed pointer in the function being emitted. `+` and indexing count elements, and `offset` counts bytes.

    Loads and stores assume no more than an element's alignment, unless an unmasked access gives `align`, in bytes.
    """

    builder: ir.IRBuilder
    llvm: Any
    dtype: DType

    def __add__(self, elements: Value | int) -> Pointer:
        return self._advance(elements, self._stored)

    def offset(self, nbytes: Value | int) -> Pointer:
        return self._advance(nbytes, U8)

    def view(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    @property
    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.llvm, llvm_type(I64)), I64)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(value if isinstance(value, Value) else constant(self.builder, value, self.dtype))

    def load(self, lanes: int = 0, mask: Value | None = None, align: int = 0) -> Value:
        """Loads a scalar, or a vector of `lanes`. Lanes outside `mask` touch no memory, and read as zero."""
        zero = constant(self.builder, 0, self._stored, lanes)
        if mask is None:
            llvm = self.builder.load(self.llvm, typ=zero.llvm.type, align=align or self.dtype.itemsize)
        else:
            arguments = [self.llvm, mask.llvm, zero.llvm]
            llvm = call(self.builder, f"llvm.masked.load.{zero.suffix}.p0", zero.llvm.type, arguments)
        return replace(zero, llvm=llvm).cast(self.dtype)

    def store(self, value: Value, mask: Value | None = None, align: int = 0) -> None:
        assert value.dtype == self.dtype, f"storing {value.dtype} to {self.dtype}"
        value = value.cast(self._stored)
        if mask is None:
            self.builder.store(value.llvm, self.llvm, align=align or self.dtype.itemsize)
        else:
            arguments = [value.llvm, self.llvm, mask.llvm]
            call(self.builder, f"llvm.masked.store.{value.suffix}.p0", ir.VoidType(), arguments)

    def store_all(self, values: Iterable[Value]) -> None:
        """Stores the values in consecutive elements."""
        for index, value in enumerate(values):
            self[index] = value

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """Loads one element from each of a vector of byte offsets."""
        zero = constant(self.builder, 0, self._stored, offsets.lanes)
        name = f"llvm.masked.gather.{zero.suffix}.v{offsets.lanes}p0"
        llvm = call(self.builder, name, zero.llvm.type, [*self._lanes_at(offsets, mask), zero.llvm])
        return replace(zero, llvm=llvm).cast(self.dtype)

    def scatter(self, value: Value, offsets: Value, mask: Value | None = None) -> None:
        """Stores each lane of `value` at the byte offset in the same lane of `offsets`."""
        value = value.cast(self._stored)
        name = f"llvm.masked.scatter.{value.suffix}.v{offsets.lanes}p0"
        call(self.builder, name, ir.VoidType(), [value.llvm, *self._lanes_at(offsets, mask)])

    def prefetch(self, cache: int = 1) -> None:
        """Prefetches this address into the given cache level, where 1 is L1. The address need not be valid."""
        read, locality, data = (_literal(n, I32) for n in (0, 4 - cache, 1))
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [self.llvm, read, locality, data])

    def atomic_load(self) -> Value:
        llvm = self.builder.load_atomic(self.llvm, "seq_cst", self.dtype.itemsize, typ=llvm_type(self.dtype))
        return Value(self.builder, llvm, self.dtype)

    def atomic(self, operation: str, operand: Operand) -> Value:
        """Applies `xchg`, `add` or another `atomicrmw` operation, and returns the old value."""
        value = constant(self.builder, 0, self.dtype).like(operand)
        return replace(value, llvm=self.builder.atomic_rmw(operation, self.llvm, value.llvm, "seq_cst"))

    def compare_exchange(self, expected: Operand, desired: Operand) -> Value:
        """Atomically replaces the element with `desired` if it equals `expected`, and returns whether it did."""
        _, old, new = unify(constant(self.builder, 0, self.dtype), expected, desired)
        outcome = self.builder.cmpxchg(self.llvm, old.llvm, new.llvm, "seq_cst")
        return Value(self.builder, self.builder.extract_value(outcome, 1), BOOL)

    @property
    def _stored(self) -> DType:
        """The element type in memory, where a bool takes a byte."""
        return U8 if self.dtype == BOOL else self.dtype

    def _advance(self, count: Value | int, unit: DType) -> Pointer:
        index = count.llvm if isinstance(count, Value) else _literal(count, I64)
        return replace(self, llvm=self.builder.gep(self.llvm, [index], source_etype=llvm_type(unit)))

    def _lanes_at(self, offsets: Value, mask: Value | None) -> list[Any]:
        """Returns the vector of pointers and the mask that the gather and scatter intrinsics take."""
        pointers = self.builder.inttoptr((offsets + self.address).llvm, ir.VectorType(POINTER, offsets.lanes))
        return [pointers, (constant(self.builder, 1, BOOL, offsets.lanes) if mask is None else mask).llvm]

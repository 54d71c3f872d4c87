"""Wraps the SIMD instructions that matrix kernels are made of, for x86-64, for AArch64, and in plain LLVM IR.

`isa.py` assigns them to instruction sets. A `Dot` is the multiply-accumulate in the micro-kernel of C = A·B, where K is
the axis that is summed over. A `Bytewise` has the byte operations for weights of a few bits. A private function that is
named after an instruction emits that instruction.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from llvmlite import ir

from motune.backends.llvm.emitter import halves, multiply_add
from motune.backends.llvm.values import BF16, F16, I8, I16, I32, U8, Value, call
from motune.ir.types import DType

#: The size of the table that a byte shuffle indexes.
TABLE_BYTES = 16


@dataclass(frozen=True)
class Dot:
    """A multiply-accumulate instruction: each lane of the sums gets the dot product of that lane of `a` and of `b`."""

    instruction: str
    #: The element type that the instruction multiplies. Narrower operands are widened to this.
    operands: DType
    #: Emits the instruction, as `(sums, a, b) -> sums`. All three have the element type of the sums: for int8, each
    #: int32 lane of `a` or `b` holds four values.
    emit: Callable[[Value, Value, Value], Value] = field(compare=False)
    #: Whether the instruction takes A's values as unsigned.
    is_unsigned: bool = False
    #: How many times the loop over K is unrolled. It is 1 where LLVM would regroup separate integer additions across
    #: the copies, and so spill registers.
    unroll: int = 4
    #: The number of rows of A that the instruction takes at once. With two, `a` has eight bytes of each row, `b` eight
    #: of each column, and the sums are blocks of 2×2, so `sums` and `b` have twice the lanes.
    rows: int = 1
    #: Whether `b` holds the first value of every lane and then the second of every lane, rather than pairs.
    is_planar: bool = False
    #: The name of the micro-kernel class that issues the instruction, a key of `gemm.tile.TILES`.
    tile: str = "vector"
    #: How many consecutive vectors along K one call of `emit` takes. `a` and `b` hold them one after another.
    steps: int = 1
    #: The most rows that the micro-kernel's tile can have with enough registers left, if that is fewer than usual.
    most_rows: int | None = None


@dataclass(frozen=True)
class Instruction:
    """An instruction on two vectors of bytes."""

    name: str
    emit: Callable[[Value, Value], Value] = field(compare=False)


@dataclass(frozen=True)
class Bytewise:
    """The byte operations that the kernels for low-bit weights need."""

    #: A table look-up, `(tables, indices)`. Each index is under `TABLE_BYTES`, and picks a byte from the same 16-byte
    #: part of `tables` as the index is in.
    look_up: Instruction
    #: `(codes, values)` gives the int16 sums of neighbouring products. The codes are weights of at most four bits.
    multiply: Instruction
    #: Gives the int32 sums of neighbouring int16s.
    add_pairs: Callable[[Value], Value]
    #: An instruction that does `multiply` and `add_pairs` at once, if the CPU has such an instruction.
    dot: Dot | None = None


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _intrinsic(name: str, sums: Value, *arguments: ir.Value) -> Value:
    """Calls an x86 intrinsic whose result has the type of `sums`."""
    return replace(sums, llvm=call(sums.builder, f"llvm.x86.{name}", sums.llvm.type, arguments))


def fma(sums: Value, a: Value, b: Value) -> Value:
    return multiply_add(a, b, sums)


def _pairs(sums: Value, a: Value, b: Value) -> Value:
    """Does what `vpdpwssd` does, in plain IR: adds the products of each pair of int16s to an int32 lane."""
    products = a.view(I16).cast(I32) * b.view(I16).cast(I32)
    even, odd = (products.shuffle(range(first, products.lanes, 2)) for first in (0, 1))
    return sums + (even + odd)


def _vpmaddwd(sums: Value, a: Value, b: Value) -> Value:
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[sums.lanes]
    return sums + _intrinsic(name, sums, a.view(I16).llvm, b.view(I16).llvm)


def _vpdpwssd(sums: Value, a: Value, b: Value) -> Value:
    name = f"avx512.vpdpwssd.{32 * sums.lanes}"
    return _intrinsic(name, sums, sums.llvm, a.view(I16).llvm, b.view(I16).llvm)


def _vpdpbusd(sums: Value, a: Value, b: Value) -> Value:
    return _intrinsic(f"avx512.vpdpbusd.{32 * sums.lanes}", sums, sums.llvm, a.view(U8).llvm, b.view(I8).llvm)


def _vdpbf16ps(sums: Value, a: Value, b: Value) -> Value:
    pairs = ir.VectorType(_BFLOAT, 2 * sums.lanes)
    operands = (sums.builder.bitcast(x.llvm, pairs) for x in (a, b))
    return _intrinsic(f"avx512bf16.dpbf16ps.{32 * sums.lanes}", sums, sums.llvm, *operands)


def _plain_look_up(tables: Value, indices: Value) -> Value:
    """Does a byte table look-up in plain IR, one lane at a time."""
    found = tables
    for lane in range(indices.lanes):
        found = found.with_lane(lane, tables.lane(indices.lane(lane) + (lane & -TABLE_BYTES)))
    return found


def _byte_pairs(unsigned: Value, signed: Value) -> Value:
    """Does what `vpmaddubsw` does, in plain IR and without saturation."""
    x, y = unsigned.view(I16), signed.view(I16)
    return (x & 0xFF) * (y << 8 >> 8) + (x >> 8 & 0xFF) * (y >> 8)


def _vpshufb(tables: Value, indices: Value) -> Value:
    name = {32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[tables.lanes]
    return _intrinsic(name, tables, tables.llvm, indices.llvm)


def _vpmaddubsw(unsigned: Value, signed: Value) -> Value:
    name = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[unsigned.lanes]
    return _intrinsic(name, unsigned.view(I16), unsigned.llvm, signed.llvm)


def _add_pairs(x: Value) -> Value:
    """Adds each two neighbouring int16s into an int32, in plain IR. The shifts sign-extend them."""
    return (x.view(I32) << 16 >> 16) + (x.view(I32) >> 16)


def _add_pairs_by_vpmaddwd(x: Value) -> Value:
    return _vpmaddwd(x.view(I32).like(0), x, x.like(1))


def _small_bytes(sums: Value, a: Value, b: Value) -> Value:
    """Emits an int8 dot product without VNNI, for values so small that four products sum within int16.

    The results of two `vpmaddubsw`s can then be added in int16, and widened once.
    """
    first, second = (_vpmaddubsw(x.view(U8), y.view(I8)) for x, y in zip(halves(a), halves(b), strict=True))
    return sums + _add_pairs_by_vpmaddwd(first + second)


def _neon(name: str, result: Value, *arguments: ir.Value) -> Value:
    """Calls a NEON intrinsic whose result has the type of `result`."""
    return replace(result, llvm=call(result.builder, f"llvm.aarch64.neon.{name}", result.llvm.type, arguments))


def _smlal(sums: Value, a: Value, b: Value) -> Value:
    for number, plane in enumerate(halves(b.view(I16))):
        sums += _neon("smull.v4i32", sums, plane.llvm, a.view(I16).shuffle([number] * plane.lanes).llvm)
    return sums


def _fmlal(sums: Value, a: Value, b: Value) -> Value:
    for number, name in enumerate(("fmlal", "fmlal2")):
        factor = a.view(F16).shuffle([number] * 2 * sums.lanes)
        sums = _neon(f"{name}.v4f32.v8f16", sums, sums.llvm, b.view(F16).llvm, factor.llvm)
    return sums


def _sdot(sums: Value, a: Value, b: Value) -> Value:
    return _neon("sdot.v4i32.v16i8", sums, sums.llvm, b.view(I8).llvm, a.view(I8).llvm)


def _by_blocks(name: str, operands: ir.Type) -> Callable[[Value, Value, Value], Value]:
    """Returns the `emit` function for an AArch64 matrix instruction, which adds to a 2×2 block of sums."""

    def emit(sums: Value, a: Value, b: Value) -> Value:
        low, high = (
            _neon(name, block, block.llvm, *(sums.builder.bitcast(x.llvm, operands) for x in (a, columns)))
            for block, columns in zip(halves(sums), halves(b), strict=True)
        )
        return low.shuffle(range(sums.lanes), high)

    return emit


def _tbl(tables: Value, indices: Value) -> Value:
    return _neon("tbl1.v16i8", tables, tables.llvm, indices.llvm)


PLAIN_PAIRS = Dot("mul+add", I16, _pairs, unroll=1)
PLAIN_BYTES = Bytewise(Instruction("extract", _plain_look_up), Instruction("mul+add", _byte_pairs), _add_pairs)

VPMADDWD = Dot("vpmaddwd", I16, _vpmaddwd, unroll=1)
VPDPWSSD = Dot("vpdpwssd", I16, _vpdpwssd)
VPDPBUSD = Dot("vpdpbusd", I8, _vpdpbusd, is_unsigned=True)
VPMADDUBSW = Dot("vpmaddubsw", I8, _small_bytes, is_unsigned=True, unroll=1, steps=2, most_rows=3)
VDPBF16PS = Dot("vdpbf16ps", BF16, _vdpbf16ps)
AVX_BYTES = Bytewise(Instruction("vpshufb", _vpshufb), Instruction("vpmaddubsw", _vpmaddubsw), _add_pairs_by_vpmaddwd)

SMLAL = Dot("smlal", I16, _smlal, unroll=1, is_planar=True)
FMLAL = Dot("fmlal", F16, _fmlal, unroll=1, is_planar=True)
SDOT = Dot("sdot", I8, _sdot)
SMMLA = Dot("smmla", I8, _by_blocks("smmla.v4i32.v16i8", ir.VectorType(ir.IntType(8), 16)), unroll=1, rows=2)
BFMMLA = Dot("bfmmla", BF16, _by_blocks("bfmmla", ir.VectorType(_BFLOAT, 8)), unroll=1, rows=2)
NEON_BYTES = Bytewise(Instruction("tbl", _tbl), Instruction("mla", _byte_pairs), _add_pairs)

"""Instruction sets, as data: features, vector width, tile shape, and a dot instruction for each level."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
from llvmlite import ir

from motune.backends.llvm.emitter import multiply_add
from motune.backends.llvm.machine import Machine, host_machine
from motune.backends.llvm.values import F16, F32, F64, I8, I16, I32, U8, Value, call
from motune.ir.types import DType
from motune.levels import BlockedLevel

BF16 = np.dtype(ml_dtypes.bfloat16)
TABLE_BYTES = 16


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each lane of the sums the products of the operands that share that lane."""

    instruction: str
    #: What it multiplies. A level's narrower operands are widened to this.
    operands: DType
    #: `(sums, a, b) -> sums`. All three have the type of the sums: a lane of `a` or `b` holds its operands' bits.
    emit: Callable[[Value, Value, Value], Value] = field(compare=False)
    #: Added to A's values, where the instruction takes them as unsigned.
    offset: int = 0
    #: Steps along K per loop iteration. LLVM would regroup separate integer additions across steps, and spill.
    unroll: int = 4


@dataclass(frozen=True)
class Instruction:
    """One on two vectors of bytes."""

    name: str
    emit: Callable[[Value, Value], Value] = field(compare=False)


@dataclass(frozen=True, eq=False)
class Isa:
    name: str
    machine: Machine = field(repr=False)
    vector_bytes: int = field(repr=False)
    #: The tile of sums that stays in registers, as rows by vectors.
    tile: tuple[int, int] = field(repr=False)
    #: How much of packed B to keep in a core's L2 cache, beside the rows of A and C that pass through it.
    cache_bytes: int = field(repr=False)
    #: By the type of a level's operands.
    dots: Mapping[DType, Dot] = field(repr=False)
    #: `(tables, indices)`. Each index is under `TABLE_BYTES`, and picks from the table that covers its own lane.
    look_up: Instruction = field(repr=False)
    #: `(unsigned, signed)`: the int16 sums of neighbouring products, where those fit.
    multiply_bytes: Instruction = field(repr=False)
    converts_fp16: bool = field(default=True, repr=False)

    def dot(self, level: BlockedLevel) -> Dot:
        return self.dots[level.operands]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no such type of its own."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _intrinsic(name: str, sums: Value, *arguments: ir.Value) -> Value:
    return replace(sums, llvm=call(sums.builder, f"llvm.x86.{name}", sums.llvm.type, arguments))


def _fma(sums: Value, a: Value, b: Value) -> Value:
    return multiply_add(a, b, sums)


def _pairs(sums: Value, a: Value, b: Value) -> Value:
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


def _picked(tables: Value, indices: Value) -> Value:
    found = tables
    for lane in range(indices.lanes):
        found = found.with_lane(lane, tables.lane(indices.lane(lane) + (lane & -TABLE_BYTES)))
    return found


def _byte_pairs(unsigned: Value, signed: Value) -> Value:
    x, y = unsigned.view(I16), signed.view(I16)
    return (x & 0xFF) * (y << 8 >> 8) + (x >> 8 & 0xFF) * (y >> 8)


def _vpshufb(tables: Value, indices: Value) -> Value:
    name = {32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[tables.lanes]
    return _intrinsic(name, tables, tables.llvm, indices.llvm)


def _vpmaddubsw(unsigned: Value, signed: Value) -> Value:
    name = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[unsigned.lanes]
    return _intrinsic(name, unsigned.view(I16), unsigned.llvm, signed.llvm)


_PLAIN_BYTES = Instruction("extract", _picked), Instruction("mul+add", _byte_pairs)
_AVX_BYTES = Instruction("vpshufb", _vpshufb), Instruction("vpmaddubsw", _vpmaddubsw)


def _widening_dots(fp64: Dot, fp32: Dot, int16: Dot) -> dict[DType, Dot]:
    # int8 runs as int16 here, since `pmaddubsw` saturates on operands at full scale.
    return {F64: fp64, F32: fp32, F16: fp32, BF16: fp32, I16: int16, I8: int16}


_PLAIN = _widening_dots(Dot("fmuladd", F64, _fma), Dot("fmuladd", F32, _fma), Dot("mul+add", I16, _pairs, unroll=1))
_AVX = _widening_dots(
    Dot("vfmadd231pd", F64, _fma), Dot("vfmadd231ps", F32, _fma), Dot("vpmaddwd", I16, _vpmaddwd, unroll=1)
)
_VNNI = _AVX | {I16: Dot("vpdpwssd", I16, _vpdpwssd), I8: Dot("vpdpbusd", I8, _vpdpbusd, offset=128)}
_BF16 = _VNNI | {BF16: Dot("vdpbf16ps", BF16, _vdpbf16ps)}

_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Without this, LLVM splits `vpdpwssd` in two to shorten a latency that the tile's other sums already hide.
_TUNING = ("fast-dpwssd",)


def _machine(architecture: str, cpu: str, *features: str, tuning: tuple[str, ...] = ()) -> Machine:
    host = host_machine()
    triple = host.triple if host.architecture == architecture else f"{architecture}-unknown-linux-gnu"
    return Machine(triple, cpu, features, tuning)


def _avx2(name: str, dots: Mapping[DType, Dot], *features: str) -> Isa:
    machine = _machine("x86_64", "x86-64-v3", *_V3, *features, tuning=_TUNING)
    return Isa(name, machine, 32, (6, 2), 192 << 10, dots, *_AVX_BYTES)


def _avx512(name: str, dots: Mapping[DType, Dot], *features: str) -> Isa:
    machine = _machine("x86_64", "x86-64-v4", *_V4, *features, tuning=_TUNING)
    return Isa(name, machine, 64, (6, 4), 256 << 10, dots, *_AVX_BYTES)


def portable(machine: Machine) -> Isa:
    """Plain LLVM IR, which every CPU can run."""
    return Isa("portable", machine, 16, (4, 2), 128 << 10, _PLAIN, *_PLAIN_BYTES, converts_fp16=False)


AVX512_BF16 = _avx512("avx512-bf16", _BF16, "avx512vnni", "avx512bf16")
AVX512_VNNI = _avx512("avx512-vnni", _VNNI, "avx512vnni")
AVX512 = _avx512("avx512", _AVX)
AVX2_VNNI = _avx2("avx2-vnni", _VNNI, "avxvnni")
AVX2 = _avx2("avx2", _AVX)
X86_64 = portable(_machine("x86_64", "x86-64"))
AARCH64 = portable(_machine("aarch64", "generic"))

#: Fastest first.
INSTRUCTION_SETS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, X86_64, AARCH64)

"""Instruction sets, as data: features, vector width, tile shape, and a dot instruction for each level."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from motune.backends.cpu import instructions as asm
from motune.backends.cpu.instructions import Bytewise, Dot, fma
from motune.backends.llvm.machine import Machine, host_machine
from motune.backends.llvm.values import BF16, F16, F32, F64, I8, I16
from motune.ir.types import DType
from motune.levels import BlockedLevel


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
    bytewise: Bytewise = field(repr=False)
    converts_fp16: bool = field(default=True, repr=False)
    #: One that is faster than int8's, for levels with short quads.
    small_dot: Dot | None = field(default=None, repr=False)

    def dot(self, level: BlockedLevel) -> Dot:
        return self.small_dot if level.has_short_quads and self.small_dot else self.dots[level.operands]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


def _widening_dots(fp64: Dot, fp32: Dot, int16: Dot) -> dict[DType, Dot]:
    # int8 runs as int16 here, since `pmaddubsw` saturates on operands at full scale.
    return {F64: fp64, F32: fp32, F16: fp32, BF16: fp32, I16: int16, I8: int16}


_PLAIN = _widening_dots(Dot("fmuladd", F64, fma), Dot("fmuladd", F32, fma), asm.PLAIN_PAIRS)
_AVX = _widening_dots(Dot("vfmadd231pd", F64, fma), Dot("vfmadd231ps", F32, fma), asm.VPMADDWD)
_VNNI = _AVX | {I16: asm.VPDPWSSD, I8: asm.VPDPBUSD}
_BF16 = _VNNI | {BF16: asm.VDPBF16PS}
_NEON = _widening_dots(Dot("fmla", F64, fma, unroll=1), Dot("fmla", F32, fma, unroll=1), asm.SMLAL)

_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Without this, LLVM splits `vpdpwssd` in two to shorten a latency that the tile's other sums already hide.
_TUNING = ("fast-dpwssd",)


def _machine(architecture: str, cpu: str, *features: str, tuning: tuple[str, ...] = ()) -> Machine:
    host = host_machine()
    triple = host.triple if host.architecture == architecture else f"{architecture}-unknown-linux-gnu"
    return Machine(triple, cpu, features, tuning)


def _x86_bytes(dots: Mapping[DType, Dot]) -> Bytewise:
    return replace(asm.AVX_BYTES, dot=asm.VPDPBUSD) if dots[I8] is asm.VPDPBUSD else asm.AVX_BYTES


def _x86_small(dots: Mapping[DType, Dot]) -> Dot | None:
    return None if dots[I8] is asm.VPDPBUSD else asm.VPMADDUBSW


def _neon(name: str, dots: dict[DType, Dot], *features: str) -> Isa:
    bytewise = replace(asm.NEON_BYTES, dot=asm.SDOT) if "dotprod" in features else asm.NEON_BYTES
    # The matrix instructions hold twice as much of B, which leaves registers for fewer rows.
    tile = 4 if "i8mm" in features else 6, 4
    return Isa(name, _machine("aarch64", "generic", *features), 16, tile, 192 << 10, _NEON | dots, bytewise)


def _avx2(name: str, dots: Mapping[DType, Dot], *features: str) -> Isa:
    machine = _machine("x86_64", "x86-64-v3", *_V3, *features, tuning=_TUNING)
    return Isa(name, machine, 32, (6, 2), 192 << 10, dots, _x86_bytes(dots), small_dot=_x86_small(dots))


def _avx512(name: str, dots: Mapping[DType, Dot], *features: str) -> Isa:
    machine = _machine("x86_64", "x86-64-v4", *_V4, *features, tuning=_TUNING)
    return Isa(name, machine, 64, (6, 4), 256 << 10, dots, _x86_bytes(dots), small_dot=_x86_small(dots))


def portable(machine: Machine) -> Isa:
    """Plain LLVM IR, which every CPU can run."""
    return Isa("portable", machine, 16, (4, 2), 128 << 10, _PLAIN, asm.PLAIN_BYTES, converts_fp16=False)


AVX512_BF16 = _avx512("avx512-bf16", _BF16, "avx512vnni", "avx512bf16")
AVX512_VNNI = _avx512("avx512-vnni", _VNNI, "avx512vnni")
AVX512 = _avx512("avx512", _AVX)
AVX2_VNNI = _avx2("avx2-vnni", _VNNI, "avxvnni")
AVX2 = _avx2("avx2", _AVX)
X86_64 = portable(_machine("x86_64", "x86-64"))
NEON_I8MM = _neon(
    "neon-i8mm", {I8: asm.SMMLA, F16: asm.FMLAL, BF16: asm.BFMMLA}, "dotprod", "fullfp16", "fp16fml", "i8mm", "bf16"
)
NEON_FHM = _neon("neon-fhm", {I8: asm.SDOT, F16: asm.FMLAL}, "dotprod", "fullfp16", "fp16fml")
NEON_DOT = _neon("neon-dot", {I8: asm.SDOT}, "dotprod")
NEON = _neon("neon", {})

#: Fastest first.
INSTRUCTION_SETS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, X86_64, NEON_I8MM, NEON_FHM, NEON_DOT, NEON)


def missing_features(isa: Isa) -> list[str]:
    """What this machine lacks to run its code."""
    host = host_machine()
    if isa.machine.architecture != host.architecture:
        return [f"the {isa.machine.architecture} instruction set"]
    return [feature for feature in isa.machine.features if feature not in host.features]


@functools.cache
def host_isa() -> Isa:
    """The fastest instruction set that this machine can run."""
    runnable = (isa for isa in INSTRUCTION_SETS if not missing_features(isa))
    return next(runnable, portable(Machine(host_machine().triple, host_machine().cpu)))

"""Describes each supported CPU instruction set as data: its features, vector width, tile shape and dot instructions.

Kernels are generated per `Isa`, not per CPU model; `target.py` maps CPU names to them. A *level* is the precision at
which a matrix product runs, such as int8 or bf16. A *dot instruction* (`Dot`) is the multiply-accumulate that the
product's micro-kernel issues for that level.
"""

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
    """One instruction set, with the tuning parameters of its matrix kernels."""

    name: str
    machine: Machine = field(repr=False)
    vector_bytes: int = field(repr=False)
    #: The micro-kernel's tile of sums, which stays in registers, as (rows, SIMD vectors).
    tile: tuple[int, int] = field(repr=False)
    #: For C = A·B, how many bytes of packed B to keep in a core's L2 cache, beside the rows of A and C that pass
    #: through it.
    cache_bytes: int = field(repr=False)
    #: The dot instruction for each type that a level's operands can have.
    dots: Mapping[DType, Dot] = field(repr=False)
    #: The byte instructions for products with weights of a few bits.
    bytewise: Bytewise = field(repr=False)
    #: Whether the CPU converts between float16 and float32 in hardware.
    converts_fp16: bool = field(default=True, repr=False)
    #: A dot instruction that is faster than int8's, for levels whose sums of four products always fit int16
    #: (`has_short_quads`), such as int7.
    small_dot: Dot | None = field(default=None, repr=False)

    def dot(self, level: BlockedLevel) -> Dot:
        """Returns the dot instruction for a level."""
        return self.small_dot if level.has_short_quads and self.small_dot else self.dots[level.operands]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


def _widening_dots(fp64: Dot, fp32: Dot, int16: Dot) -> dict[DType, Dot]:
    """Returns the dot instructions of a CPU that widens 16-bit floats to float32, and int8 to int16."""
    # int8 runs as int16 here, since `pmaddubsw` saturates on operands at full scale.
    return {F64: fp64, F32: fp32, F16: fp32, BF16: fp32, I16: int16, I8: int16}


_PLAIN = _widening_dots(Dot("fmuladd", F64, fma), Dot("fmuladd", F32, fma), asm.PLAIN_PAIRS)
_AVX = _widening_dots(Dot("vfmadd231pd", F64, fma), Dot("vfmadd231ps", F32, fma), asm.VPMADDWD)
_VNNI = _AVX | {I16: asm.VPDPWSSD, I8: asm.VPDPBUSD}
_BF16 = _VNNI | {BF16: asm.VDPBF16PS}
_NEON = _widening_dots(Dot("fmla", F64, fma, unroll=1), Dot("fmla", F32, fma, unroll=1), asm.SMLAL)

# The features of the x86-64-v3 and x86-64-v4 baselines.
_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Without this, LLVM splits `vpdpwssd` in two to shorten a latency that the tile's other sums already hide.
_TUNING = ("fast-dpwssd",)


def _machine(architecture: str, cpu: str, *features: str, tuning: tuple[str, ...] = ()) -> Machine:
    """Returns LLVM's target description, with the host's triple for the host's architecture, else a Linux triple."""
    host = host_machine()
    triple = host.triple if host.architecture == architecture else f"{architecture}-unknown-linux-gnu"
    return Machine(triple, cpu, features, tuning)


def _x86_bytes(dots: Mapping[DType, Dot]) -> Bytewise:
    """Returns x86's byte instructions, with `vpdpbusd` if there is VNNI."""
    return replace(asm.AVX_BYTES, dot=asm.VPDPBUSD) if dots[I8] is asm.VPDPBUSD else asm.AVX_BYTES


def _x86_small(dots: Mapping[DType, Dot]) -> Dot | None:
    """Returns x86's `small_dot`, or None if there is VNNI, whose int8 instruction is as fast."""
    return None if dots[I8] is asm.VPDPBUSD else asm.VPMADDUBSW


def _neon(name: str, dots: dict[DType, Dot], *features: str) -> Isa:
    bytewise = replace(asm.NEON_BYTES, dot=asm.SDOT) if "dotprod" in features else asm.NEON_BYTES
    # The matrix instructions of i8mm need twice as much of B in registers, which leaves registers for fewer rows.
    tile = 4 if "i8mm" in features else 6, 4
    return Isa(name, _machine("aarch64", "generic", *features), 16, tile, 192 << 10, _NEON | dots, bytewise)


def _avx2(name: str, dots: Mapping[DType, Dot], *features: str) -> Isa:
    machine = _machine("x86_64", "x86-64-v3", *_V3, *features, tuning=_TUNING)
    return Isa(name, machine, 32, (6, 2), 192 << 10, dots, _x86_bytes(dots), small_dot=_x86_small(dots))


def _avx512(name: str, dots: Mapping[DType, Dot], *features: str) -> Isa:
    machine = _machine("x86_64", "x86-64-v4", *_V4, *features, tuning=_TUNING)
    return Isa(name, machine, 64, (6, 4), 256 << 10, dots, _x86_bytes(dots), small_dot=_x86_small(dots))


def portable(machine: Machine) -> Isa:
    """Returns the instruction set that uses only plain LLVM IR, which every CPU can run."""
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

#: All named instruction sets, with each architecture's fastest first.
INSTRUCTION_SETS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, X86_64, NEON_I8MM, NEON_FHM, NEON_DOT, NEON)


def missing_features(isa: Isa) -> list[str]:
    """Returns the features that this machine lacks to run the instruction set's code."""
    host = host_machine()
    if isa.machine.architecture != host.architecture:
        return [f"the {isa.machine.architecture} instruction set"]
    return [feature for feature in isa.machine.features if feature not in host.features]


@functools.cache
def host_isa() -> Isa:
    """Returns the fastest instruction set that this machine can run."""
    runnable = (isa for isa in INSTRUCTION_SETS if not missing_features(isa))
    return next(runnable, portable(Machine(host_machine().triple, host_machine().cpu)))

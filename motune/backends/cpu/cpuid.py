"""Emits run-time CPU feature detection: CPUID and XGETBV on x86-64, and `getauxval` on AArch64.

Exported programs and the preloaded library run this code before any kernel, to refuse a CPU that lacks their
instructions or an operating system that does not save the registers for them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import ARM_FEATURES
from motune.backends.llvm.values import I64, U32, Value

EAX, EBX, ECX, EDX = range(4)
#: The bits of XCR0 that say that the operating system saves these registers.
YMM, ZMM = 0x06, 0xE6
OSXSAVE_BIT = 27

#: For each x86 feature: CPUID's leaf, subleaf, register and bit, and the bits of XCR0 that must be set.
FEATURES = {
    "fma": (1, 0, ECX, 12, YMM),
    "movbe": (1, 0, ECX, 22, 0),
    "avx": (1, 0, ECX, 28, YMM),
    "f16c": (1, 0, ECX, 29, YMM),
    "bmi": (7, 0, EBX, 3, 0),
    "avx2": (7, 0, EBX, 5, YMM),
    "bmi2": (7, 0, EBX, 8, 0),
    "avx512f": (7, 0, EBX, 16, ZMM),
    "avx512dq": (7, 0, EBX, 17, ZMM),
    "avx512cd": (7, 0, EBX, 28, ZMM),
    "avx512bw": (7, 0, EBX, 30, ZMM),
    "avx512vl": (7, 0, EBX, 31, ZMM),
    "avx512vnni": (7, 0, ECX, 11, ZMM),
    "avxvnni": (7, 1, EAX, 4, YMM),
    "avx512bf16": (7, 1, EAX, 5, ZMM),
    "lzcnt": (0x8000_0001, 0, ECX, 5, 0),
}


def supports(e: Emitter, features: Iterable[str]) -> dict[str, Value]:
    """Emits a test for each feature, by its LLVM name, and returns the resulting booleans by name."""

    @functools.cache
    def cpuid(leaf: int, subleaf: int = 0) -> list[Value]:
        arguments = e.constant(leaf, U32), e.constant(subleaf, U32)
        return e.assembly("cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", [U32] * 4, arguments)

    @functools.cache
    def saved_registers() -> Value:
        """Returns XCR0, or 0 if the operating system has not enabled XGETBV."""
        saved = e.variable(e.constant(0, U32))
        with e.when(cpuid(1)[ECX] >> OSXSAVE_BIT & 1 == 1):
            saved.value, _ = e.assembly("xgetbv", "={ax},={dx},{cx}", [U32] * 2, [e.constant(0, U32)])
        return saved.value

    def has(leaf: int, subleaf: int, register: int, bit: int, registers: int) -> Value:
        """Tests one x86 feature. The arguments are a value of `FEATURES`."""
        # A leaf past the last one of its range answers with another leaf's data.
        exists = cpuid(leaf & 0x8000_0000)[EAX] >= leaf
        return exists & (cpuid(leaf, subleaf)[register] >> bit & 1 == 1) & (saved_registers() & registers == registers)

    def has_on_arm(entry: int, bit: int) -> Value:
        """Tests one bit of an entry of Linux's auxiliary vector, such as `AT_HWCAP`."""
        return e.call("getauxval", I64, entry) >> bit & 1 == 1

    return {name: has(*FEATURES[name]) if name in FEATURES else has_on_arm(*ARM_FEATURES[name]) for name in features}

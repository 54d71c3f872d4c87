"""Defines `Target`, the CPU's implementation of the `Backend` protocol, and maps LLVM's CPU names to instruction sets.

The driver asks a target which passes to run last, which *levels* (precisions of a matrix product, such as int8) it
supports, and which levels can be faster on it. The target then builds an executable from the finished graph.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from motune.backends.backend import Backend
from motune.backends.cpu import isa as sets
from motune.backends.cpu.executable import Executable, SizedExecutable
from motune.backends.cpu.isa import Isa
from motune.backends.llvm.machine import host_machine
from motune.cache import Cache
from motune.errors import TargetError
from motune.ir.graph import Graph
from motune.levels import LEVELS, LOW_BIT_LEVELS, STRASSEN_LEVELS, BlockedLevel, Level

_NAMES = {
    sets.AVX512_BF16: "znver4 znver5 cooperlake sapphirerapids emeraldrapids graniterapids diamondrapids",
    sets.AVX512_VNNI: "cascadelake icelake-client icelake-server tigerlake rocketlake",
    sets.AVX512: "x86-64-v4 skylake-avx512 cannonlake",
    sets.AVX2_VNNI: "alderlake raptorlake meteorlake arrowlake lunarlake pantherlake gracemont sierraforest",
    sets.AVX2: "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
    sets.X86_64: "x86-64 x86-64-v2 core2 nehalem westmere sandybridge ivybridge goldmont tremont",
    sets.NEON_I8MM: "neoverse-n2 neoverse-v1 neoverse-v2 cortex-a710 cortex-x2 apple-m2",
    sets.NEON_FHM: "apple-m1",
    sets.NEON_DOT: "cortex-a55 cortex-a76 cortex-a78 neoverse-n1",
    sets.NEON: "cortex-a53 cortex-a72",
}
CPUS = {name: isa for isa, names in _NAMES.items() for name in names.split()}


@dataclass(frozen=True)
class Target(Backend):
    """A CPU to compile for: its LLVM name, and the instruction set that motune uses on it."""

    #: The passes that run just before `build`. They mark the products that are redone alone if their error is too
    #: large, fuse ops, and tile groups of ops for the cache.
    lowering = "choose-retries", "fuse", "band"
    #: This back end compiles sizes that are known only at run time, and compiles loops and branches without unrolling.
    takes_sizes = takes_control = True
    name: str
    isa: Isa

    @staticmethod
    def named(name: str | None) -> Target:
        """Returns the CPU with this LLVM name, or this machine's for None."""
        if name is None:
            return _host()
        if not isinstance(name, str) or name not in CPUS:
            raise TargetError(f"there is no target {name!r}; leave it out for this CPU, or use cuda, {', '.join(CPUS)}")
        return Target(name, CPUS[name])

    @staticmethod
    def using(name: str, instruction_set: str) -> Target:
        """Returns a target called `name` with the named instruction set. Raises `KeyError` if there is no such set."""
        return Target(name, {isa.name: isa for isa in (*sets.INSTRUCTION_SETS, sets.host_isa())}[instruction_set])

    @property
    def instruction_set(self) -> str:
        return self.isa.name

    @property
    def levels(self) -> tuple[str, ...]:
        return (*LEVELS, *STRASSEN_LEVELS, *LOW_BIT_LEVELS)

    def build(self, graph: Graph, threads: int, cache: Cache) -> Executable:
        self.require_runnable()
        return (SizedExecutable if graph.sizes else Executable)(graph, self.isa, threads, cache)

    def require_runnable(self) -> None:
        """Raises `TargetError` if this machine cannot run the target's code."""
        if missing := sets.missing_features(self.isa):
            raise TargetError(
                f"code for {self.name} cannot run here: this {_host().name} CPU lacks {', '.join(missing)}; "
                "leave the target out, or name a weaker one"
            )

    def instruction(self, level: BlockedLevel) -> str:
        """Returns the name of the multiply-accumulate instruction that products at this level use."""
        return self.isa.dot(level).instruction

    def is_native(self, level: BlockedLevel) -> bool:
        """Whether the level's operands are multiplied as they are, and not widened first."""
        return self.isa.dot(level).operands == level.operands

    def can_gain(self, level: Level, streams_constant: bool) -> bool:
        """Whether a level can be faster than all more accurate levels, and so is worth trying when tuning.

        `streams_constant` says that reading a constant operand from memory may bound the product's time. A narrower
        type then helps even if the CPU must widen it to multiply.
        """
        # A level with low-bit weights has separate kernels, and is always worth trying.
        if not isinstance(level, BlockedLevel):
            return True
        if level.has_short_quads:
            # Such a level (int7) takes as many bytes as int8, so it is faster only with the instruction for small
            # values, `small_dot`.
            return self.isa.small_dot is not None
        return streams_constant or self.is_native(level)

    def __reduce__(self) -> tuple[object, ...]:
        # The host's target unpickles as the host of whichever machine loads it.
        return Target.named, (None if self is _host() else self.name,)


@functools.cache
def _host() -> Target:
    return Target(host_machine().cpu, sets.host_isa())

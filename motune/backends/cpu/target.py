"""CPUs by their LLVM names, and the instruction set that motune uses on each."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from motune.backends.cpu import isa as sets
from motune.backends.cpu.isa import Isa
from motune.backends.llvm.machine import Machine, host_machine
from motune.errors import TargetError
from motune.levels import LEVELS, LOW_BIT_LEVELS, BlockedLevel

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
class Target:
    name: str
    isa: Isa

    @staticmethod
    def named(name: str | None) -> Target:
        """The CPU with this LLVM name, or this machine's for None."""
        if name is None:
            return _host()
        if not isinstance(name, str) or name not in CPUS:
            raise TargetError(f"there is no target {name!r}; leave it out for this CPU, or use cuda, {', '.join(CPUS)}")
        return Target(name, CPUS[name])

    @property
    def instruction_set(self) -> str:
        return self.isa.name

    @property
    def levels(self) -> tuple[str, ...]:
        return (*LEVELS, *LOW_BIT_LEVELS)

    def require_runnable(self) -> None:
        if missing := _missing(self.isa):
            raise TargetError(
                f"code for {self.name} cannot run here: this {_host().name} CPU lacks {', '.join(missing)}; "
                "leave the target out, or name a weaker one"
            )

    def instruction(self, level: BlockedLevel) -> str:
        return self.isa.dot(level).instruction

    def is_native(self, level: BlockedLevel) -> bool:
        """Whether the level's operands are multiplied as they are, and not widened first."""
        return self.isa.dot(level).operands == level.operands

    def __reduce__(self) -> tuple[object, ...]:
        # "This CPU" is whichever one the copy finds itself on.
        return Target.named, (None if self is _host() else self.name,)


def _missing(isa: Isa) -> list[str]:
    host = host_machine()
    if isa.machine.architecture != host.architecture:
        return [f"the {isa.machine.architecture} instruction set"]
    return [feature for feature in isa.machine.features if feature not in host.features]


@functools.cache
def _host() -> Target:
    host = host_machine()
    runnable = (isa for isa in sets.INSTRUCTION_SETS if not _missing(isa))
    return Target(host.cpu, next(runnable, sets.portable(Machine(host.triple, host.cpu))))

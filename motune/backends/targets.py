"""Looks up a back end by the target name that the user gives: `cuda`, or an LLVM CPU name."""

from __future__ import annotations

from motune.backends import cpu
from motune.backends.backend import Backend
from motune.backends.cuda import Gpu

#: The targets that are not CPUs. Any other name is looked up as a CPU.
_ACCELERATORS: dict[str, type[Gpu]] = {Gpu.name: Gpu}


def target_named(name: str | None, instruction_set: str | None = None) -> Backend:
    """Returns the back end with this name, or the one for this machine's CPU if `name` is None.

    If `instruction_set` is given with a CPU's name, the instruction set alone selects the code to generate. `name` is
    then only a label, and need not be a known CPU.
    """
    if isinstance(name, str) and name in _ACCELERATORS:
        return _ACCELERATORS[name]()
    return cpu.Target.using(name, instruction_set) if name and instruction_set else cpu.Target.named(name)

"""Finds a back end by its name."""

from __future__ import annotations

from motune.backends import cpu
from motune.backends.backend import Backend
from motune.backends.cuda import Gpu

#: Every other name is a CPU's.
_ACCELERATORS: dict[str, type[Gpu]] = {Gpu.name: Gpu}


def target_named(name: str | None, instruction_set: str | None = None) -> Backend:
    """None is this machine's CPU. With `instruction_set`, the name may be that of another machine's."""
    if isinstance(name, str) and name in _ACCELERATORS:
        return _ACCELERATORS[name]()
    return cpu.Target.using(name, instruction_set) if name and instruction_set else cpu.Target.named(name)

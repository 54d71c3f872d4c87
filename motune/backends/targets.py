"""Every back end behind one name."""

from __future__ import annotations

from motune.backends import cpu, cuda
from motune.errors import TargetError
from motune.ir.graph import Graph
from motune.levels import level_named

Target = cpu.Target | cuda.Gpu
Executable = cpu.Executable | cuda.Executable


def target_named(name: str | None) -> Target:
    """None is this machine's CPU."""
    return cuda.Gpu() if name == cuda.Gpu.name else cpu.Target.named(name)


def build(graph: Graph, target: Target, threads: int) -> Executable:
    if isinstance(target, cuda.Gpu):
        return cuda.Executable(graph, target.device)
    return cpu.Executable(graph, target, threads)


def require_level(target: Target, spelling: str) -> None:
    if (name := level_named(spelling).name) not in target.levels:
        raise TargetError(f"the target {target.name} has no level {name}; choose from {', '.join(target.levels)}")

"""The `motune doctor` subcommand: prints this machine's CPU and GPU, and the CPU's speed at each precision level.

A *level* is a precision at which a matrix product can run, such as `fp32` or `int8`. It is *native* if the CPU has a
multiply instruction for its operand type.
"""

from __future__ import annotations

from importlib.metadata import version

from rich.console import Console
from rich.table import Column, Table

from motune.backends.cpu import Target, peak
from motune.backends.cuda import Gpu
from motune.cli.options import TargetName
from motune.driver import options
from motune.errors import TargetError
from motune.ir.types import DTYPES
from motune.levels import LEVELS, native_level
from motune.system import available_threads


def doctor(target: TargetName = None) -> None:
    """Show the CPU, its native levels and their measured speeds, and the GPU."""
    # The table is always of a CPU, so a GPU target is replaced by the host's CPU.
    _describe(Target.named(None if options.target(target).device else target))


def _describe(target: Target) -> None:
    """Measures each level's peak rate on one thread, and prints the versions, the hardware and a table of the rates."""
    speeds = {level: peak(target, level) for level in LEVELS.values()}
    single = native_level(DTYPES["f32"])

    figures = [Column(header, justify="right") for header in ("peak Gop/s", f"over {single.name}")]
    table = Table("level", "native", "instruction", *figures, box=None, pad_edge=False)
    for level, speed in speeds.items():
        native = "yes" if target.is_native(level) else "no"
        table.add_row(level.name, native, target.instruction(level), f"{speed:.0f}", f"{speed / speeds[single]:.2f}×")

    console = Console(markup=False, highlight=False)
    console.print(", ".join(f"{name} {version(name)}" for name in ("motune", "llvmlite", "numpy")))
    console.print(f"CPU {target.name}, instruction set {target.isa.name}, cores available {available_threads()}")
    try:
        console.print(f"GPU {Gpu().device.description}, levels {', '.join(Gpu.levels)}")
    except TargetError as error:
        console.print(f"No GPU: {error}")
    console.print("", table, "")
    console.print("Peaks are for one thread. Levels that are not native use a wider type.")

"""Turns a return address in native code into a readable source location, with binutils' `addr2line` if installed.

The trace reader uses this to name the callers of a BLAS routine in reports.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
from pathlib import Path

#: Matches the `file:line` at the end of `addr2line`'s location, without the folder. It rejects `??:0` and `file:?`.
_SOURCE = re.compile(r"([^/?]+:[1-9]\d*)(?: \(discriminator \d+\))?$")


@functools.lru_cache(4096)
def describe(module: Path, identity: int, return_address: int) -> str:
    """Returns a location such as "solver.c:12 in main", or "solver+0x11d5 in main" without debug information.

    `module` is the executable or library, and the address is relative to its load base. `identity`, a hash of its
    build, serves only as part of the cache key, so that a rebuilt file is looked up again.
    """
    # One byte back is inside the call instruction. The return address itself may belong to the next line.
    function, source = _look_up(module, return_address - 1)
    place = match[1] if (match := _SOURCE.search(source)) else f"{module.name}+{return_address:#x}"
    place = os.fsencode(place).decode(errors="replace")
    return place if function == "??" else f"{place} in {function}"


def _look_up(module: Path, address: int) -> tuple[str, str]:
    """Returns the function and the `file:line` that `addr2line` prints, or ("??", "") if it cannot be run."""
    command = "addr2line", "--functions", "--demangle", f"--exe={module}", hex(address)
    try:
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
        function, source = run.stdout.decode(errors="replace").splitlines()
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return "??", ""
    return function, source

"""Names a place in native code for people, with binutils' `addr2line` where that is installed."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from pathlib import Path

_SOURCE = re.compile(r"([^/?]+:[1-9]\d*)(?: \(discriminator \d+\))?$")


@functools.lru_cache(4096)
def describe(module: Path, identity: int, return_address: int) -> str:
    """Such as "solver.c:12 in main", or "solver+0x11d5 in main". The identity keeps a rebuilt file's answers apart."""
    function, source = _look_up(module, return_address - 1)
    place = match[1] if (match := _SOURCE.search(source)) else f"{module.name}+{return_address:#x}"
    place = os.fsencode(place).decode(errors="replace")
    return place if function == "??" else f"{place} in {function}"


def _look_up(module: Path, address: int) -> tuple[str, str]:
    command = "addr2line", "--functions", "--demangle", f"--exe={module}", hex(address)
    try:
        run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
        function, source = run.stdout.decode(errors="replace").splitlines()
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return "??", ""
    return function, source

"""Finds the cores and memory that this process may use, within a container's cgroup limits.

On a system that is not POSIX, importing this module raises `ImportError`. The module also has a helper that imports all
of a package's modules.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

if os.name != "posix":
    raise ImportError("motune runs on Linux, on x86-64 or AArch64; on Windows, install it inside WSL 2")

#: Where the control groups are mounted, and the file that names this process's groups.
CGROUPS, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_threads() -> int:
    """Returns the number of cores that this process may use, by its affinity mask and any cgroup CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def available_memory() -> int:
    """Returns the bytes that this process may use: the physical memory, or a cgroup's limit if that is lower."""
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the numbers in these control files, for this process's cgroup and each ancestor that sets a limit.

    `controller` names a hierarchy of cgroups version 1, and is empty for version 2. A group with no limit has `max` or
    −1 in its file, and is skipped.
    """
    with contextlib.suppress(OSError):
        # A line is `id:controllers:path`, as in `4:cpu,cpuacct:/docker/ab12`, or `0::/docker/ab12` for version 2.
        for _, controllers, path in (line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in controllers.split(",") else ():
                with contextlib.suppress(OSError):
                    words = " ".join((CGROUPS / controller / folder / file).read_text() for file in files).split()
                    if words and all(map(str.isdigit, words)):
                        yield [*map(int, words)]


def import_submodules(package: str) -> None:
    """Imports every module of a package, for a package whose modules register themselves in a table on import."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


class AllCores(int):
    """A thread count that defaults to all of this machine's cores, as opposed to a count that the user chose.

    The type tells `save` and `export` not to store the number, so the cores are counted again where the program runs.
    """

    @classmethod
    def here(cls) -> AllCores:
        return cls(available_threads())

"""What this process has: its cores and its memory, within a container's limits, and a package's modules."""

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
    """The number of cores that this process may run on, and has the CPU time for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def available_memory() -> int:
    """The bytes that this process may use without being killed."""
    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def _settings(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's group and each one above it that sets a limit.

    `controller` names a hierarchy of cgroups version 1, and is empty for version 2. No limit is `max` or −1.
    """
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in controllers.split(",") else ():
                with contextlib.suppress(OSError):
                    words = " ".join((CGROUPS / controller / folder / file).read_text() for file in files).split()
                    if words and all(map(str.isdigit, words)):
                        yield [*map(int, words)]


def import_submodules(package: str) -> None:
    """For a package whose modules each add to a table as they are imported."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")


class AllCores(int):
    """A number of threads that is this machine's and not the user's, so a saved or exported program counts anew."""

    @classmethod
    def here(cls) -> AllCores:
        return cls(available_threads())

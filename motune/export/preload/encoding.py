"""Defines the binary layouts that Python shares with the `LD_PRELOAD` BLAS library, and encodes plans in them.

A *plan* tells the library the precision level of each site (one BLAS routine called from one call stack). A *trace* is
the file in which the library records a run. The ctypes structures mirror `c/formats.h`, which documents their fields.
The layouts need not stay compatible, since the bytes are only read by the build that they were made for.

A *module* is an executable or a shared library in a site's stack. A *trial* is the time and error of one level at one
site, in a *survey* run, which tries every level. *Readings* are the five measurements of the run-time error check.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import Structure, c_char, c_double, c_int64, c_uint64

import numpy as np

from motune.errors import ArgumentError
from motune.export.preload.records import Choice, Plan
from motune.levels import BlockedLevel

#: The routines and dtypes, in the order of `enum routine` and `enum type` in the C sources.
ROUTINES = "gemm", "syrk", "trsm", "potrf", "getrf", "posv", "gesv"
DTYPES = {"s": np.dtype("f4"), "d": np.dtype("f8"), "c": np.dtype("c8"), "z": np.dtype("c16")}
MAX_LEVELS = 16
_MAX_SITES, _MAX_MODULES, _MAX_FRAMES, _NAME_BYTES, _TEXT_BYTES, _COUNTERS = 1024, 128, 16, 256, 1024, 64
#: Matches a site's key, such as `dgemm-91f3c2a07be45d18-4.4.5`: dtype letter, routine, stack hash, any size classes.
_KEY = re.compile(rf"([sdcz])({'|'.join(ROUTINES)})-([0-9a-f]{{16}})(?:-(\d\d?)\.(\d\d?)\.(\d\d?))?", re.ASCII)
_Readings = c_double * 5


class RawKey(Structure):
    """A site's identity in binary form. Its `str` is the key that plans use, such as `dgemm-91f3c2a07be45d18`.

    `stack` is a hash of the call stack. Where the stack cannot tell sites apart, as in most interpreters, the shape is
    used too. `classes` then has the size classes of m, n and k, each spanning a factor of four, and they are appended
    to the key, as in `-4.4.5`. Otherwise they are 0.
    """

    _fields_ = ("stack", c_uint64), ("routine", c_int64), ("type", c_int64), ("classes", c_int64 * 3)

    def __str__(self) -> str:
        classes = "-" + ".".join(map(str, self.classes)) if any(self.classes) else ""
        return f"{[*DTYPES][self.type]}{ROUTINES[self.routine]}-{self.stack:016x}{classes}"

    @staticmethod
    def parse(key: str) -> RawKey:
        """The inverse of `str`."""
        if not (match := _KEY.fullmatch(key)):
            raise ArgumentError(f"{key!r} is not the key of a command's site; tune the command again")
        letter, routine, stack, *classes = match.groups("0")
        return RawKey(int(stack, 16), ROUTINES.index(routine), [*DTYPES].index(letter), tuple(map(int, classes)))


class _Choice(Structure):
    _fields_ = ("key", RawKey), ("level", c_int64), ("is_guarded", c_int64), ("limits", _Readings)


class _PlannedModule(Structure):
    _fields_ = ("identity", c_uint64), ("name", c_char * _NAME_BYTES)


class _TracedModule(Structure):
    _fields_ = ("identity", c_uint64), ("is_ready", c_uint64), ("is_rebuilt", c_uint64), ("path", c_char * _TEXT_BYTES)


class _Frame(Structure):
    _fields_ = ("module", c_uint64), ("offset", c_uint64)


class _Trial(Structure):
    _fields_ = ("executions", c_uint64), ("seconds", c_double), ("error", c_double), ("seen", _Readings)


class RawSite(Structure):
    """One site's record in a trace: `struct site`."""

    _fields_ = (
        *((name, c_uint64) for name in ("hash", "order", "calls", "taken_calls", "fired_calls")),
        *((name, c_double) for name in ("operations", "seconds", "most_operations", "surveyed_operations")),
        ("shape", c_int64 * 3),
        ("seen", _Readings),
        ("reads", c_uint64 * (_MAX_SITES // 64)),
        ("trials", _Trial * (MAX_LEVELS + 1)),
        ("key", RawKey),
        ("frames", _Frame * _MAX_FRAMES),
        ("python", c_char * _TEXT_BYTES),
    )


class RawTrace(Structure):
    """A whole trace file: `struct trace`."""

    _fields_ = (
        *((name, c_uint64) for name in ("is_survey", "is_loaded", "has_unknown_blas")),
        *((name, c_uint64) for name in ("site_count", "unrecorded_calls")),
        ("small_calls", c_uint64 * 8 * _COUNTERS),
        ("modules", _TracedModule * _MAX_MODULES),
        ("sites", RawSite * _MAX_SITES),
    )


def empty_trace(is_survey: bool) -> bytes:
    """Returns the initial contents of a trace file, which are zeros after the `is_survey` flag.

    Every byte is written out, since a mapped file with holes would crash the program on a full disk.
    """
    return bytes(c_uint64(is_survey)).ljust(ctypes.sizeof(RawTrace), b"\0")


def encode_plan(plan: Plan, levels: Sequence[BlockedLevel]) -> bytes:
    """Returns the plan as a `struct plan`, for a library that was built with these levels.

    The choices are sorted by their stack hashes, for a binary search.
    """
    choices = sorted((_encode_choice(*item, levels) for item in plan.choices.items()), key=lambda x: x.key.stack)
    try:
        modules = [_PlannedModule(int(x.identity, 16), os.fsencode(x.name)[: _NAME_BYTES - 1]) for x in plan.modules]
    except ValueError:
        raise ArgumentError("the plan's list of modules is damaged; tune the command again") from None
    return b"".join(map(bytes, (c_int64(len(choices)), c_int64(len(modules)), *choices, *modules)))


def _encode_choice(key: str, choice: Choice, levels: Sequence[BlockedLevel]) -> _Choice:
    """Encodes one site's choice. Levels are numbered from 1, and 0 leaves the site to the program's own BLAS."""
    if choice.level is not None and choice.level not in levels:
        raise ArgumentError(f"the library has no kernels at {choice.level}; build it with that level")
    number = 0 if choice.level is None else levels.index(choice.level) + 1
    return _Choice(RawKey.parse(key), number, choice.limits is not None, tuple(choice.limits or ()))

"""Names a kernel's LLVM IR without emitting it, which takes ten times as long as loading its object code.

That IR follows from the kernel's fields and from the code that emits it. A wrong match would run the wrong kernel, so
every field counts, those that `==` and `repr` skip too, and a kernel with a part that is not understood has no name.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import types
from pathlib import Path

import llvmlite
import ml_dtypes
import numpy as np
from llvmlite import ir

from motune.backends.llvm.module import Kernel

PACKAGE = Path(__file__).parents[2]


class _OpaqueError(Exception):
    pass


def fingerprint(kernel: Kernel) -> str | None:
    """Text that is the same, in any process, only for kernels that emit the same IR."""
    try:
        return _EMITTER and f"{_EMITTER} {_spelled(kernel)}"
    except _OpaqueError:
        return None


def emitter_version(package: Path) -> str | None:
    """None for a package that was installed without its source."""
    sources = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(package.rglob("*.py"))]
    libraries = [library.__version__ for library in (llvmlite, ml_dtypes, np)]
    return f"{hashlib.sha256(b''.join(sources)).hexdigest()} {libraries}" if sources else None


def _spelled(part: object) -> object:
    """As nested lists, whose `repr` leaves nothing out."""
    match part:
        case enum.Enum():
            return [_name(type(part)), part.name]
        case None | int() | float() | str() | np.dtype() | ir.Type():
            return [type(part).__name__, str(part)]
        case tuple():
            return [type(part).__name__, *map(_spelled, part)]
        case dict():
            return ["dict", *map(_spelled, part.items())]
        case types.FunctionType():
            cells = tuple(cell.cell_contents for cell in part.__closure__ or ())
            return [_name(part), _spelled((cells, part.__defaults__, part.__kwdefaults__))]
        case _ if dataclasses.is_dataclass(part):
            return [_name(type(part)), *(_spelled(getattr(part, field.name)) for field in dataclasses.fields(part))]
    raise _OpaqueError


def _name(definition: type | types.FunctionType) -> str:
    """Only our own source is part of the version, and lambdas share their names."""
    if not definition.__module__.startswith("motune.") or definition.__name__ == "<lambda>":
        raise _OpaqueError
    return f"{definition.__module__}.{definition.__qualname__}"


# Taken at import, so that an upgrade under a running process does not give the old code the new name.
_EMITTER = emitter_version(PACKAGE)

"""Computes the key of a kernel in the on-disk object cache, without emitting the kernel's LLVM IR.

Emitting the IR takes ten times as long as loading cached object code. A kernel is a frozen dataclass, and its IR is
determined by its fields and by motune's source, so the key, or *fingerprint*, is made of the fields and a hash of the
source. A false match would run the wrong kernel. Therefore every field counts, even a field that `==` and `repr` skip,
and a kernel with a field that cannot be serialised has no fingerprint. `jit.py` then uses the IR itself as the key.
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
    """Raised for a part of a kernel that cannot be serialised reliably."""


def fingerprint(kernel: Kernel) -> str | None:
    """Returns the kernel's fingerprint, or None if it has none. Equal fingerprints mean equal IR, in any process."""
    try:
        return _EMITTER_VERSION and f"{_EMITTER_VERSION} {_serialised(kernel)}"
    except _OpaqueError:
        return None


def emitter_version(package: Path) -> str | None:
    """Returns a hash of the package's source and its libraries' versions, or None if the source is not installed."""
    sources = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(package.rglob("*.py"))]
    libraries = [library.__version__ for library in (llvmlite, ml_dtypes, np)]
    return f"{hashlib.sha256(b''.join(sources)).hexdigest()} {libraries}" if sources else None


def _serialised(part: object) -> object:
    """Serialises a kernel, or one of its fields, as nested lists whose `repr` leaves nothing out."""
    match part:
        case enum.Enum():
            return [_name(type(part)), part.name]
        case None | int() | float() | str() | np.dtype() | ir.Type():
            return [type(part).__name__, str(part)]
        case tuple():
            return [type(part).__name__, *map(_serialised, part)]
        case dict():
            return ["dict", *map(_serialised, part.items())]
        case types.FunctionType():
            # A function is identified by its name, the values that it has captured, and its default arguments.
            cells = tuple(cell.cell_contents for cell in part.__closure__ or ())
            return [_name(part), _serialised((cells, part.__defaults__, part.__kwdefaults__))]
        case _ if dataclasses.is_dataclass(part):
            return [_name(type(part)), *(_serialised(getattr(part, field.name)) for field in dataclasses.fields(part))]
    raise _OpaqueError


def _name(definition: type | types.FunctionType) -> str:
    """Returns the qualified name of one of motune's own classes or functions, and raises `_OpaqueError` otherwise.

    A name identifies code only if the version hash covers that code, which is true only of motune's source. Lambdas are
    refused too, since they all share one name.
    """
    if not definition.__module__.startswith("motune.") or definition.__name__ == "<lambda>":
        raise _OpaqueError
    return f"{definition.__module__}.{definition.__qualname__}"


# This is computed at import, so that an upgrade under a running process does not cache old code under the new hash.
_EMITTER_VERSION = emitter_version(PACKAGE)

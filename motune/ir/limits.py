"""How large a program may be. `docs/limits.md` states these figures."""

from __future__ import annotations

import math
from pathlib import Path

from motune.errors import ArgumentError, IRError
from motune.ir.sizes import Size
from motune.system import available_memory

#: A longer graph would take minutes to compile.
MAX_OPS = 100_000
#: Of the guard's ledger. An op takes a few at most.
MAX_CELLS = 2**22
#: One step of a schedule holds the address of each.
MAX_OPERANDS = 1000
#: Of regions inside regions, and of lists inside a plan. A trace leaves a third of them for the passes to add.
MAX_NESTING = 48
#: NumPy broadcasts no more axes than this.
MAX_RANK = 32
#: No address space holds more elements, and offsets in bytes stay well inside int64.
MAX_SIZE = 2**48
#: Of a `.moir` or `.onnx` file, which is read whole before any of it is checked. Protobuf has the same limit.
MAX_FILE_BYTES = 2**31
#: Linux may grant a larger allocation, and then kill the process that uses it.
MEMORY = available_memory()


def require_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise IRError(f"a tensor has at most {MAX_RANK} axes, and this one has {len(shape)}; merge some of them")
    if math.prod(n for n in shape if type(n) is not Size and n) > MAX_SIZE:
        raise IRError(f"the shape {list(shape)} is too large: a tensor has at most 2^48 elements; use smaller ones")


def require_operands(count: int) -> None:
    if count > MAX_OPERANDS:
        raise IRError(f"an operator takes at most {MAX_OPERANDS:,} arrays, and this one has {count:,}; split the call")


def require_room(nbytes: int, what: str, way_out: str) -> None:
    if nbytes > MEMORY:
        raise IRError(f"{what} takes {_gibibytes(nbytes)}, and this process may use {_gibibytes(MEMORY)}; {way_out}")


def require_small_file(path: Path, way_out: str) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ArgumentError(f"{path} has {_gibibytes(size)}, and the limit is {_gibibytes(MAX_FILE_BYTES)}; {way_out}")


def _gibibytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"

"""Limits on the size of a program, and checks that raise a clear error when one is exceeded.

The graph builder, the parser, the front ends and the file readers apply them. `docs/limits.md` lists them for users.
"""

from __future__ import annotations

import math
from pathlib import Path

from motune.errors import ArgumentError, IRError
from motune.ir.sizes import Size
from motune.system import available_memory

#: The most ops in a graph. A longer graph would take minutes to compile.
MAX_OPS = 100_000
#: The most float64 accumulators (*cells*) that the run-time error check may use. One op needs only a few.
MAX_CELLS = 2**22
#: The most operands of one op. The compiled program passes all their addresses to one kernel call.
MAX_OPERANDS = 1000
#: The deepest nesting of regions (such as loop bodies), and of the lists in a printed tuning plan. The tracer uses at
#: most two thirds of this depth, and leaves the rest for regions that passes add.
MAX_NESTING = 48
#: The most axes of a tensor. NumPy broadcasts no more than this.
MAX_RANK = 32
#: The most elements of a tensor. No address space holds more, and byte offsets stay well inside int64.
MAX_SIZE = 2**48
#: The largest `.moir` or `.onnx` file, since a file is read whole before it is checked. Protobuf has the same limit.
MAX_FILE_BYTES = 2**31
#: The bytes that this process may use. Linux may grant a larger allocation, and then kill the process that uses it.
MEMORY = available_memory()


def require_shape(shape: tuple[int, ...]) -> None:
    """Raises `IRError` if the shape has too many axes or elements. Symbolic and zero extents count as 1."""
    if len(shape) > MAX_RANK:
        raise IRError(f"a tensor has at most {MAX_RANK} axes, and this one has {len(shape)}; merge some of them")
    if math.prod(n for n in shape if type(n) is not Size and n) > MAX_SIZE:
        raise IRError(f"the shape {list(shape)} is too large: a tensor has at most 2^48 elements; use smaller ones")


def require_operands(count: int) -> None:
    if count > MAX_OPERANDS:
        raise IRError(f"an operator takes at most {MAX_OPERANDS:,} arrays, and this one has {count:,}; split the call")


def require_memory(nbytes: int, what: str, advice: str) -> None:
    """Raises `IRError` if `nbytes` exceeds `MEMORY`. In the message, `what` names the data and `advice` a remedy."""
    if nbytes > MEMORY:
        raise IRError(f"{what} takes {_gibibytes(nbytes)}, and this process may use {_gibibytes(MEMORY)}; {advice}")


def require_small_file(path: Path, advice: str) -> None:
    """Raises `ArgumentError` if the file exceeds `MAX_FILE_BYTES`. `advice` ends the message with a remedy."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ArgumentError(f"{path} has {_gibibytes(size)}, and the limit is {_gibibytes(MAX_FILE_BYTES)}; {advice}")


def _gibibytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"

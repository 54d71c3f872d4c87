"""What a program on a GPU consists of: launches of kernels, and calls of NVIDIA's libraries.

Each step says which tensors it writes, so that lowering can tell whether a converted operand is still up to date.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from motune.backends.cuda.kernels import THREADS, Kernel
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.ops import TriangularSolve
from motune.ir.sizes import ceil_div
from motune.ir.types import DType

#: A few times what the largest GPUs run at once. Each thread of a larger loop takes several turns.
_MOST_BLOCKS = 4096

Words = tuple[int | Address, ...]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    words: Words
    written: tuple[Tensor, ...]
    #: Whether it does so little that the launch is nearly all of its cost.
    is_scalar: bool = False


@dataclass(frozen=True)
class InPlace:
    """A call that writes to `target`."""

    target: Tensor

    @property
    def written(self) -> tuple[Tensor, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Clear(InPlace):
    """Sets a dense tensor to zero."""


@dataclass(frozen=True)
class Gemm(InPlace):
    """`target = alpha * (a @ b) + beta * target + bias`, for stacks of matrices. The target has contiguous rows."""

    a: Tensor
    b: Tensor
    #: What the elements of `a` and `b` stand for.
    operands: DType
    is_tf32: bool = False
    alpha: float = 1
    beta: float = 0
    #: A contiguous row.
    bias: Tensor | None = None


@dataclass(frozen=True)
class Trsm(InPlace):
    """Overwrites one matrix of right sides with the solution."""

    triangle: Tensor
    solve: TriangularSolve


@dataclass(frozen=True)
class Factorise(InPlace):
    """cuSOLVER's `potrf` on the lower triangle of one column-major matrix, or with `pivots` its `getrf`."""

    #: An int32 that is 0 after a success.
    info: Tensor
    #: int32, counted from 1.
    pivots: Tensor | None = None


Step = Launch | Clear | Gemm | Trsm | Factorise


class Layout(NamedTuple):
    """A matrix as the libraries take it: column by column, with sizes in elements."""

    rows: int
    columns: int
    leading: int
    #: False for a tensor with contiguous rows, of which the libraries then see the transpose.
    is_column_major: bool


def layout_of(x: Tensor) -> Layout | None:
    """How the libraries can read a tensor's last two axes in place, if they can."""
    for is_column_major, view in ((False, x), (True, x.mT)):
        count, length = view.shape[-2:]
        leading = view.strides[-2] // x.dtype.itemsize if count > 1 else length
        if view.has_contiguous_rows and length <= leading < 2**31:
            return Layout(length, count, leading, is_column_major)
    return None


def stacked(x: Tensor) -> Tensor | None:
    """The same matrices along one batch axis, if they are evenly spaced."""
    return x.reshaped((math.prod(x.shape[:-2]), *x.shape[-2:]))


def blocks_for(threads: int) -> int:
    """For a kernel that loops with `Block.grid`."""
    return min(ceil_div(threads, THREADS), _MOST_BLOCKS)


def buffers_of(step: Step) -> Iterator[Buffer]:
    parts = step.words if isinstance(step, Launch) else vars(step).values()
    return (x.buffer for x in parts if isinstance(x, Address | Tensor))

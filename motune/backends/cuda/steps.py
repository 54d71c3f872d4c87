"""Defines the *steps* that a compiled GPU program consists of: kernel launches, memsets, and NVIDIA library calls.

Lowering creates the steps, and `Device.run` queues them. Each step lists the tensors that it writes, so that lowering
can tell whether a low-precision copy of a product's operand is still up to date. The file also has the helpers that map
a tensor to the libraries' matrix layouts.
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

#: The limit on a grid's thread blocks, a few times as many as the largest GPUs run at once. In a larger loop, each
#: thread runs several iterations.
_MOST_BLOCKS = 4096

#: A kernel's 64-bit arguments. Each `Address` is resolved to a device address when the step is queued.
Words = tuple[int | Address, ...]


@dataclass(frozen=True)
class Launch:
    """A launch of one of motune's own kernels, on a grid of `blocks` thread blocks."""

    kernel: Kernel
    blocks: int
    words: Words
    written: tuple[Tensor, ...]
    #: Whether the kernel does so little that the launch is nearly all of its cost. Such launches may be merged.
    is_scalar: bool = False


@dataclass(frozen=True)
class InPlace:
    """The base class of the steps that write only to `target`, apart from a factorisation's status and pivots."""

    target: Tensor

    @property
    def written(self) -> tuple[Tensor, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Clear(InPlace):
    """Sets a dense tensor to zero."""


@dataclass(frozen=True)
class Gemm(InPlace):
    """A cuBLASLt call: `target = alpha * (a @ b) + beta * target + bias`.

    The three matrices each have one batch axis, and the target has contiguous rows.
    """

    a: Tensor
    b: Tensor
    #: The true element type of `a` and `b`. Tensors of 16-bit floats have an integer dtype that holds their bits.
    operands: DType
    is_tf32: bool = False
    alpha: float = 1
    beta: float = 0
    #: One contiguous row that is added to every row of the result.
    bias: Tensor | None = None


@dataclass(frozen=True)
class Trsm(InPlace):
    """A cuBLAS triangular solve, which overwrites `target`, one matrix of right-hand sides, with the solution."""

    triangle: Tensor
    solve: TriangularSolve


@dataclass(frozen=True)
class Factorise(InPlace):
    """A cuSOLVER factorisation of one column-major matrix, in place.

    It is `potrf` (Cholesky) on the lower triangle or, if `pivots` is given, `getrf` (LU).
    """

    #: Receives cuSOLVER's status, an int32 that is 0 after a success.
    info: Tensor
    #: Receives the pivot rows, as int32 counted from 1.
    pivots: Tensor | None = None


Step = Launch | Clear | Gemm | Trsm | Factorise


class Layout(NamedTuple):
    """A matrix as NVIDIA's libraries take it: column-major, with its extents and leading dimension in elements."""

    rows: int
    columns: int
    leading: int
    #: False for a tensor with contiguous rows. The libraries then see its transpose, and `rows` and `columns` are those
    #: of the transpose.
    is_column_major: bool


def layout_of(x: Tensor) -> Layout | None:
    """Returns the layout in which the libraries can read a tensor's last two axes in place, or None."""
    for is_column_major, view in ((False, x), (True, x.mT)):
        count, length = view.shape[-2:]
        leading = view.strides[-2] // x.dtype.itemsize if count > 1 else length
        if view.has_contiguous_rows and length <= leading < 2**31:
            return Layout(length, count, leading, is_column_major)
    return None


def stacked(x: Tensor) -> Tensor | None:
    """Returns the view with all batch axes merged into one, or None if the matrices are not evenly spaced."""
    return x.reshaped((math.prod(x.shape[:-2]), *x.shape[-2:]))


def blocks_for(threads: int) -> int:
    """Returns the grid size for a kernel that has work for `threads` threads and loops with `Block.grid`."""
    return min(ceil_div(threads, THREADS), _MOST_BLOCKS)


def buffers_of(step: Step) -> Iterator[Buffer]:
    """Yields the buffers that a step reads or writes, possibly with repeats."""
    parts = step.words if isinstance(step, Launch) else vars(step).values()
    return (x.buffer for x in parts if isinstance(x, Address | Tensor))

"""What a program on a GPU consists of. The host goes through these in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from motune.backends.cuda.device import Gemm
from motune.backends.cuda.kernels import GridKernel
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.ops import MatMul


@dataclass(frozen=True)
class Launch:
    kernel: GridKernel
    #: The number of threads, and then what the kernel takes.
    words: tuple[int | Address, ...]


@dataclass(frozen=True)
class Verify:
    """Reads a check's condition back."""

    condition: Tensor


@dataclass(frozen=True)
class CompareSketches:
    """Reads back the sketch that a guarded product should have, and the one that it has."""

    product: MatMul
    expected: Tensor
    found: Tensor
    #: U·A and B·V, whose norms estimate the operands'.
    operands: tuple[Tensor, Tensor]
    #: M, K and N.
    extents: tuple[int, int, int]


@dataclass(frozen=True)
class Record:
    """Reads a sum of squares back, and adds it to a cell of the ledger, which the host keeps."""

    total: Tensor
    cell: int


@dataclass(frozen=True)
class Evaluate:
    """Applies an estimate's terms on the host, and sends its value to the device."""

    result: Tensor


Step = Launch | Gemm[Address] | Verify | CompareSketches | Record | Evaluate


def buffers_of(step: Step) -> Iterator[Buffer]:
    match step:
        case Launch(_, words):
            yield from (word.buffer for word in words if isinstance(word, Address))
        case Verify(tensor) | Record(tensor) | Evaluate(tensor):
            yield tensor.buffer
        case CompareSketches(_, expected, found, operands):
            yield from (tensor.buffer for tensor in (expected, found, *operands))
        case _:
            yield from (matrix.data.buffer for matrix in (step.a, step.b, step.c))

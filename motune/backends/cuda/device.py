"""The few calls that motune makes to a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from motune.backends.cuda.kernels import GridKernel
from motune.ir.types import DType, Shape

A = TypeVar("A")


class Matrix(NamedTuple, Generic[A]):
    """As cuBLAS takes one: column by column, with sizes in elements."""

    data: A
    dtype: DType
    is_transposed: bool
    leading: int
    #: From one matrix of the batch to the next.
    stride: int


class Gemm(NamedTuple, Generic[A]):
    """`c = op(a) @ op(b)`, of m×k and k×n, summed in the type of `c`."""

    m: int
    n: int
    k: int
    a: Matrix[A]
    b: Matrix[A]
    c: Matrix[A]
    batch: int
    is_tf32: bool


class Device(Protocol):
    """All work goes to one stream, in order. An *array* is whatever the device's own library makes."""

    @property
    def description(self) -> str: ...

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """Raises `MemoryError` if there is no room."""

    def borrow(self, array: Any) -> Any:
        """The same memory as any array that has `__dlpack__`."""

    def address(self, array: Any) -> int: ...

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Either address may be the host's."""

    def launch(self, kernel: GridKernel, words: Sequence[int]) -> None:
        """The first word is the number of threads."""

    def gemm(self, call: Gemm[int]) -> None: ...

    def event(self) -> Any:
        """Recorded after all work so far."""

    def seconds(self, start: Any, end: Any) -> float:
        """Waits for the second event."""

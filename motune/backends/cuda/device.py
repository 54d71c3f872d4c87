"""The few calls that motune makes to a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from motune.backends.cuda.kernels import GridKernel
from motune.errors import TargetError
from motune.ir.types import DType, Shape
from motune.levels import TENSOR_LEVELS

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


@dataclass(frozen=True)
class Gpu:
    """The target: this process's current GPU."""

    name: ClassVar[str] = "cuda"
    instruction_set: ClassVar[str] = "ptx"
    levels: ClassVar[tuple[str, ...]] = tuple(TENSOR_LEVELS)

    @property
    def device(self) -> Device:
        return open_device()

    def require_runnable(self) -> None:
        open_device()


@functools.cache
def open_device() -> Device:
    try:
        from motune.backends.cuda.cupy_device import CupyDevice
    except ImportError as error:
        cause = str(error).strip("=\n ").partition("\n")[0]
        raise TargetError(
            f"the target cuda needs CuPy ({cause}); in motune's folder, run pip install '.[cuda]'"
        ) from None
    return CupyDevice()

"""The complex arrays that `eig` and `eigvals` return, in the uses that need no complex arithmetic."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import numpy as np

from motune.frontends.numpy.proxies import ArrayProxy, Interceptor
from motune.frontends.numpy.rules.table import attribute
from motune.ir.types import DType, Shape

_ADVICE = "complex values can only be indexed, returned, or taken apart; use .real, .imag or np.abs first"


class ComplexResult(ArrayProxy):
    __slots__ = ("pairs",)

    def __init__(self, tracer: Interceptor, pairs: Any) -> None:
        """The last axis of `pairs` holds the real and the imaginary part."""
        self._tracer, self.pairs = tracer, pairs

    @property
    def _tensor(self) -> NoReturn:  # type: ignore[override]
        raise self._tracer.refuse(_ADVICE)

    @property
    def dtype(self) -> DType:
        return np.result_type(self.pairs.dtype, np.complex64)

    @property
    def shape(self) -> Shape:
        return tuple(self.pairs.shape[:-1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.pairs.size) // 2


def call_on_complex(tracer: Interceptor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args[0]` is a `ComplexResult`."""
    pairs = args[0].pairs
    real, imaginary = (pairs[..., part][()] for part in (0, 1))
    if function is operator.getitem:
        return ComplexResult(tracer, np.stack([real[args[1]], imaginary[args[1]]], -1))
    if function == attribute("T"):
        return ComplexResult(tracer, np.stack([real.T, imaginary.T], -1))
    if len(args) == 1 and not kwargs:
        if function in (np.real, attribute("real"), np.imag, attribute("imag")):
            return real if function in (np.real, attribute("real")) else imaginary
        if function in (np.absolute, np.angle):
            return np.hypot(real, imaginary) if function is np.absolute else np.arctan2(imaginary, real)
    raise tracer.refuse(_ADVICE)

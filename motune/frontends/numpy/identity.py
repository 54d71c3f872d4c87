"""Answers `a is b` and `id(a)` as the real values would, and records what the answer depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.errors import BranchError
from motune.frontends.numpy.proxies import ArrayProxy, Proxy
from motune.frontends.numpy.tensor import TWIN_ADVICE
from motune.frontends.numpy.tracer import Tracer
from motune.frontends.program import Call
from motune.ir.types import Array


@dataclass(frozen=True, eq=False)
class Identity:
    """A condition of a trace: whether an array argument is the same object as another array."""

    #: The index of an input.
    argument: int
    #: That of another input, or a constant. None stands for a constant that is gone, as in a loaded program.
    other: int | Array | None
    holds: bool
    place: str

    def require(self, call: Call) -> None:
        other = call.arrays[self.other] if isinstance(self.other, int) else self.other
        if (call.arrays[self.argument] is other) != self.holds:
            now = "two objects" if self.holds else "one object"
            raise BranchError(
                f"{self.place}: the arrays that this compares are {now}, unlike on the sample, and only the sample's "
                "way is compiled; tune on such a call, or call the original function"
            )


class Identities:
    """`(a, b) in identities` is `a is b`, for the code that one trace runs."""

    def __init__(self, tracer: Tracer, call: Call) -> None:
        self._tracer, self._call = tracer, call
        #: By the id of a proxy that exists before the call, the proxy and its input's index or its constant.
        self._origins: dict[int, tuple[Proxy, int | Array]] = {}
        self._numbered: list[Proxy] = []
        self.conditions: dict[tuple[int, int], Identity] = {}

    def add(self, proxy: Proxy, origin: int | Array) -> Proxy:
        self._origins[id(proxy)] = proxy, origin
        return proxy

    def forget(self) -> None:
        """Drops all that it holds. Code objects hold this hook, and the collector does not see into those."""
        vars(self).clear()

    def __contains__(self, pair: Any) -> bool:
        a, b = pair if isinstance(pair[0], Proxy) else pair[::-1]
        if a is b or not isinstance(a, Proxy) or not isinstance(b, a.__class__):
            return a is b
        return self._of_arrays(a, b) if isinstance(a, ArrayProxy) else self._of_scalars(a, b)

    def id(self, value: Any) -> int:
        """Python's `id`, which is equal for two proxies of one array."""
        if not isinstance(value, ArrayProxy) or id(value) not in self._origins:
            return id(value)
        self._numbered.append(value)
        return id(next(other for other in self._numbered if (other, value) in self))

    def _of_scalars(self, a: Proxy, b: Any) -> bool:
        """Numbers that differ are two objects. Equal bools are one, and for other types nothing says."""
        if a.__class__ is not b.__class__ or not ((a == b) | ((a != a) & (b != b))):
            return False
        if a.__class__ in (bool, np.bool_):
            return True
        raise self._tracer.refuse("whether two equal numbers are one object is up to Python; compare them with ==")

    def _of_arrays(self, a: Proxy, b: Any) -> bool:
        if isinstance(b, Proxy) and a._tensor.type == b._tensor.type and a._tensor.buffer in b._tensor.buffer.twins:
            raise self._tracer.refuse(f"these arrays may or may not be one object, {TWIN_ADVICE}")
        first, second = (self._origins.get(id(x), (x, x))[1] for x in (a, b))
        if not isinstance(first, int):
            first, second = second, first
        if not isinstance(first, int) or isinstance(second, Proxy) or (a.dtype, a.shape) != (b.dtype, b.shape):  # type: ignore[attr-defined]
            return first is second
        holds = self._call.arrays[first] is (self._call.arrays[second] if isinstance(second, int) else second)
        place = str(self._tracer.recorder.stack.location())
        self.conditions.setdefault((id(a), id(b)), Identity(first, second, holds, place))
        if holds:
            # An export has no objects to compare, so there the contents must be equal.
            bool(((a == b) | ((a != a) & (b != b))).all())
        return holds

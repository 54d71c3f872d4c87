"""Evaluates `a is b` and `id(a)` during a trace as they would come out on the real values.

The traced function holds proxies in place of arrays, and two proxies may stand for one array, as when it is passed
twice. So its bytecode is rewritten to ask `Identities`. An answer that depends on which arrays the caller passed is
recorded as an `Identity`, which every later call is checked against.
"""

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
    """A condition for a trace to be valid: an array argument is, or is not, the same object as another array."""

    #: The index of the argument among the graph's inputs.
    argument: int
    #: The index of another input, or a constant array. None stands for a constant that is gone, as in a loaded program.
    other: int | Array | None
    #: Whether the two were one object in the traced call.
    holds: bool
    #: The source location of the comparison.
    place: str

    def require(self, call: Call) -> None:
        """Raises `BranchError` if the comparison comes out differently for this call."""
        other = call.arrays[self.other] if isinstance(self.other, int) else self.other
        if (call.arrays[self.argument] is other) != self.holds:
            now = "two objects" if self.holds else "one object"
            raise BranchError(
                f"{self.place}: the arrays that this compares are {now}, unlike on the sample, and only the sample's "
                "path is compiled; tune on such a call, or call the original function"
            )


class Identities:
    """Answers the identity tests of one trace. The rewritten code evaluates `a is b` as `(a, b) in identities`."""

    def __init__(self, tracer: Tracer, call: Call) -> None:
        self._tracer, self._call = tracer, call
        #: Each proxy for an argument or a constant, by its id, with its origin: the input's index, or the real array.
        self._origins: dict[int, tuple[Proxy, int | Array]] = {}
        #: The proxies that `id` has been called on, in order.
        self._numbered: list[Proxy] = []
        #: The conditions found so far, by the ids of the two proxies that were compared.
        self.conditions: dict[tuple[int, int], Identity] = {}

    def add(self, proxy: Proxy, origin: int | Array) -> Proxy:
        """Notes that a proxy stands for an input, given by its index, or for a constant. Returns the proxy."""
        self._origins[id(proxy)] = proxy, origin
        return proxy

    def forget(self) -> None:
        """Drops every reference. Rewritten code objects hold this object, and the garbage collector cannot see that."""
        vars(self).clear()

    def __contains__(self, pair: Any) -> bool:
        # Put a proxy first. Its `__class__` is the class that it stands for.
        a, b = pair if isinstance(pair[0], Proxy) else pair[::-1]
        if a is b or not isinstance(a, Proxy) or not isinstance(b, a.__class__):
            return a is b
        return self._of_arrays(a, b) if isinstance(a, ArrayProxy) else self._of_scalars(a, b)

    def id(self, value: Any) -> int:
        """Replaces Python's `id`, so that two proxies for one real array get the same number."""
        if not isinstance(value, ArrayProxy) or id(value) not in self._origins:
            return id(value)
        self._numbered.append(value)
        # Use the id of the first numbered proxy that stands for the same array.
        return id(next(other for other in self._numbered if (other, value) in self))

    def _of_scalars(self, a: Proxy, b: Any) -> bool:
        """Returns `a is b` for scalars: false if they differ, and true for equal bools.

        Python leaves unspecified whether other equal numbers are one object, so such a test ends the trace.
        """
        if a.__class__ is not b.__class__ or not ((a == b) | ((a != a) & (b != b))):
            return False
        if a.__class__ in (bool, np.bool_):
            return True
        raise self._tracer.refuse("whether two equal numbers are one object is up to Python; compare them with ==")

    def _of_arrays(self, a: Proxy, b: Any) -> bool:
        """Returns `a is b` for arrays, and records a condition if the answer depends on the call's arguments."""
        # Twins are buffers for which the trace cannot tell whether they are the same memory.
        if isinstance(b, Proxy) and a._tensor.type == b._tensor.type and a._tensor.buffer in b._tensor.buffer.twins:
            raise self._tracer.refuse(f"these arrays may or may not be one object, {TWIN_ADVICE}")
        # Each side becomes an input's index, a real array, or else stays a proxy for a computed array.
        first, second = (self._origins.get(id(x), (x, x))[1] for x in (a, b))
        if not isinstance(first, int):
            first, second = second, first
        # The answer can vary between calls only for an argument and another argument or real array of its type.
        if not isinstance(first, int) or isinstance(second, Proxy) or (a.dtype, a.shape) != (b.dtype, b.shape):  # type: ignore[attr-defined]
            return first is second
        holds = self._call.arrays[first] is (self._call.arrays[second] if isinstance(second, int) else second)
        place = str(self._tracer.recorder.stack.location())
        self.conditions.setdefault((id(a), id(b)), Identity(first, second, holds, place))
        if holds:
            # Exported code cannot compare Python objects. Taking this `bool` records, in the graph itself, a check that
            # the contents are equal.
            bool(((a == b) | ((a != a) & (b != b))).all())
        return holds

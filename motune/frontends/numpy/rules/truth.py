"""`bool(x)`, which Python calls for `if`, `while`, `assert`, `and`, `or`, `not`, `min` and `max`."""

from __future__ import annotations

import operator

from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.types import BOOL


@rule(operator.truth)
def truth(a: Tensor) -> bool:
    if a.type.size != 1:
        raise Untraceable(f"the truth of an array with {a.type.size} elements is ambiguous; use .any() or .all()")
    return a.recorder.decide(a.read().cast(BOOL).reshape(()).op)

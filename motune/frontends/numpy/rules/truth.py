"""The tracing rule for `bool(x)`, which is how the tracer sees a branch on a traced value.

Python calls `bool` for `if`, `while`, `assert`, `and`, `or`, `not`, `min` and `max`.
"""

from __future__ import annotations

import operator

from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.types import BOOL


@rule(operator.truth)
def truth(a: Tensor) -> bool:
    """Records a data-dependent branch on a one-element array, and returns the outcome that this trace follows.

    The recorder, which builds the graph, compiles both outcomes if it can. Otherwise the recorder follows the outcome
    for the sample, the input that is being traced, and adds a run-time check that later calls have the same outcome.
    """
    if a.type.size != 1:
        raise Untraceable(f"the truth of an array with {a.type.size} elements is ambiguous; use .any() or .all()")
    return a.recorder.decide(a.read().cast(BOOL).reshape(()).op)

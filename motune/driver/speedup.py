"""Times the tuned program against the user's original, each called as the user would call it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from motune.backends.backend import Backend
from motune.driver.captures import Example
from motune.frontends.nesting import map_leaves
from motune.frontends.program import Call, Program
from motune.search.timing import seconds_of, take_turns

#: A BLAS's threads spin for up to this many seconds after a call, on cores that the tuned program needs.
_BLAS_SPIN = 0.12
_ROUNDS = 5


def measure_speedup(
    program: Program,
    tuned: Callable[..., Any],
    rival: Callable[..., Any],
    examples: Sequence[Example],
    threads: int | None,
    timing_seconds: float,
    target: Backend,
) -> float:
    """The ratio of their total times on the examples. With `threads`, the rival's BLAS is held to as many.

    If an example came on a device, the tuned program gets it there. The rival runs on the host in any case.
    """

    def timer(function: Callable[..., Any], call: Call, is_on_device: bool) -> float:
        copy = program.copy(call)
        args, kwargs = map_leaves(
            lambda x, _: target.resident(x) if is_on_device and isinstance(x, np.ndarray) else x,
            (copy.args, dict(copy.kwargs)),
        )
        return seconds_of(function, *args, **kwargs)

    counts = Counter(example.signature for example in examples)
    rest, total = 0 if threads == 1 else _BLAS_SPIN, np.zeros(2)
    with threadpool_limits(threads), np.errstate(all="ignore"):
        for signature, example in {example.signature: example for example in examples}.items():
            call = example.call()
            timers = [partial(timer, tuned, call, example.is_on_device), partial(timer, rival, call, False)]
            # Both have run before, and no choice rests on this figure.
            times = take_turns(timers, timing_seconds / len(counts), _ROUNDS, rest, long_rounds=1)
            total += times.min(axis=0) * counts[signature]
    return float(total[1] / total[0])

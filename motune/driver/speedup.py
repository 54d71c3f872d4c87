"""Times the tuned program against the user's original, for the speedup in the tuning report.

Each is called as the user would call it, so the time includes the handling of arguments and results.
"""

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
    """Returns the total time of `rival`, the original, over that of `tuned`, on the sample calls in `examples`.

    One example of each signature (shapes and types) is timed, and weighted by how many share it. With `threads`, the
    rival's BLAS is limited to that many. If the user gave an example's arrays on a device such as a GPU, the tuned
    program is timed on device arrays. The rival always runs on the host.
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
            # The last argument is `is_on_device`.
            timers = [partial(timer, tuned, call, example.is_on_device), partial(timer, rival, call, False)]
            # One round is enough for a long call: both programs are warm, and only the report uses this time.
            times = take_turns(timers, timing_seconds / len(counts), _ROUNDS, rest, long_rounds=1)
            total += times.min(axis=0) * counts[signature]
    return float(total[1] / total[0])

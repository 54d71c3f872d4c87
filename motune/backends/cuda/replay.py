"""Captures a GPU call's steps as CUDA graphs and replays them, which spares the host a launch for each step.

A *step* is a kernel launch, a memset or a library call. `Executable` asks `Replay` for the functions that queue a call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from motune.backends.cuda.device import Device
from motune.backends.cuda.steps import Factorise, Step
from motune.backends.tensors import Buffer
from motune.ir.graph import Op

#: How many keys are remembered. A key identifies the addresses that a call uses. The least recently used is dropped.
_MOST_KEYS = 8

#: A call's steps, each with the op that a profile charges it to (or None), and the address of each buffer.
Plan = tuple[Sequence[tuple[Op | None, Step]], Mapping[Buffer, int]]
#: A run of consecutive steps: the op that they are charged to, and the function that queues them.
Part = tuple[Op | None, Callable[[], None]]


class Replay:
    """A cache of captured CUDA graphs. A graph has addresses built in, and serves only calls that use them.

    A call is captured the second time that its addresses occur. Kernels cannot be loaded during a capture, and by then
    the first call has loaded them all. cuSOLVER does not promise that its calls can be captured, so they are queued
    directly, between the graphs.
    """

    def __init__(self, device: Device) -> None:
        # `_known` maps each key to its captured parts, or to None if the key has occurred only once.
        self._device, self._known = device, OrderedDict[Hashable, list[Part] | None]()

    @contextlib.contextmanager
    def parts(self, key: Hashable, plan: Callable[[], Plan]) -> Iterator[list[Part]]:
        """Yields the parts that the caller must queue, in order, for one call. It calls `plan` if none are cached.

        Calls with equal keys must have equal plans. If the `with` block raises, the key is forgotten.
        """
        was_seen = key in self._known
        parts = self._known.pop(key, None) or self._split(*plan(), captures=was_seen)
        yield parts
        self._known[key] = parts if was_seen else None
        if len(self._known) > _MOST_KEYS:
            self._known.popitem(last=False)

    def _split(
        self, steps: Sequence[tuple[Op | None, Step]], starts: Mapping[Buffer, int], captures: bool
    ) -> list[Part]:
        """Groups consecutive steps into parts. With `captures`, each part but cuSOLVER's becomes a CUDA graph."""
        parts = list[Part]()
        for (op, is_solver), run in itertools.groupby(steps, lambda pair: (pair[0], isinstance(pair[1], Factorise))):
            queue = functools.partial(self._device.run, [step for _, step in run], starts)
            parts.append((op, self._device.record(queue) if captures and not is_solver else queue))
        return parts

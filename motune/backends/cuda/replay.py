"""Queues a call's steps as CUDA graphs, so that the host's work no longer grows with their number."""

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

#: For how many calls the graphs are kept.
_KEPT = 8

#: A call's steps, each with the op that it is timed under, and the address of each buffer.
Plan = tuple[Sequence[tuple[Op | None, Step]], Mapping[Buffer, int]]
#: Neighbouring steps of one such op, and the function that queues them.
Part = tuple[Op | None, Callable[[], None]]


class Replay:
    """A graph holds its addresses, so it serves only the calls that have the same ones.

    Those are captured the second time that they come. The first has then loaded every kernel, which a capture cannot.
    cuSOLVER does not promise that its calls can be captured, so they stay between the graphs.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._known = device, OrderedDict[Hashable, list[Part] | None]()

    @contextlib.contextmanager
    def parts(self, key: Hashable, plan: Callable[[], Plan]) -> Iterator[list[Part]]:
        """Calls with equal keys must have equal plans. A call that fails to queue them all does not count."""
        has_come = key in self._known
        parts = self._known.pop(key, None) or self._split(*plan(), captures=has_come)
        yield parts
        self._known[key] = parts if has_come else None
        if len(self._known) > _KEPT:
            self._known.popitem(last=False)

    def _split(
        self, steps: Sequence[tuple[Op | None, Step]], starts: Mapping[Buffer, int], captures: bool
    ) -> list[Part]:
        parts = list[Part]()
        for (op, is_solver), run in itertools.groupby(steps, lambda pair: (pair[0], isinstance(pair[1], Factorise))):
            queue = functools.partial(self._device.run, [step for _, step in run], starts)
            parts.append((op, self._device.record(queue) if captures and not is_solver else queue))
        return parts

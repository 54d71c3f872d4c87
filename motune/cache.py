"""Caches the data that one tuned program derives from its constants, such as packed or lower-precision weights.

A search compiles the program at many precisions, and a tuned program is compiled for many shapes. All those versions
share one `Cache`, so that a weight is neither converted twice nor held twice.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")


class Cache:
    """A weak-valued cache: an entry lives as long as something else refers to it.

    The latest entries that `get` was given a `keep_bytes` for are also held strongly, up to `max_bytes` in all. A
    pickled cache comes back empty.
    """

    def __init__(self, max_bytes: int = 0) -> None:
        self._entries = WeakValueDictionary[Hashable, Any]()
        self._kept, self._max_bytes = deque[tuple[object, int]](), max_bytes
        # A search's workers may be threads that share the cache.
        self._kept_bytes, self._lock = 0, threading.Lock()
        #: A free list of working-memory blocks that no call is using. All compiled versions of the program share it.
        self.memory: list[Any] = []

    def get(self, key: Hashable, make: Callable[[], T], keep_bytes: int = 0) -> T:
        """Returns the entry for `key`, and calls `make` if there is no such entry.

        For an entry that is slow to make, pass its size as `keep_bytes`. It is then held strongly for a while.
        """
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = make()
            if keep_bytes and self._max_bytes:
                self._keep(entry, keep_bytes)
        return cast(T, entry)

    def _keep(self, entry: object, nbytes: int) -> None:
        with self._lock:
            self._kept.append((entry, nbytes))
            self._kept_bytes += nbytes
            while self._kept_bytes > self._max_bytes:
                self._kept_bytes -= self._kept.popleft()[1]

    def release(self) -> None:
        """Drops the strongly held entries and the idle working memory. From then on, entries are only held weakly."""
        with self._lock:
            self._kept, self._kept_bytes, self._max_bytes = deque(), 0, 0
        self.memory.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

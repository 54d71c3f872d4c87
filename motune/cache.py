"""The cache that one tuned program owns, for what is derived from its constants: packed, narrowed or sketched forms.

A search compiles many plans, and a program many signatures. With this they share those forms, so that a weight is
neither converted twice nor held twice.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")


class Cache:
    """An entry lives while something uses it. Unused entries that were slow to make stay too, up to `room` bytes."""

    def __init__(self, room: int = 0) -> None:
        self._entries = WeakValueDictionary[Hashable, Any]()
        self._kept, self._room = deque[tuple[object, int]](), room
        #: The blocks of working memory that no call is using. All the program's variants share them.
        self.memory: list[Any] = []

    def get(self, key: Hashable, make: Callable[[], T], keep_bytes: int = 0) -> T:
        """The entry for `key`, from `make` if there is none. `keep_bytes` is its size if it is slow to make."""
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = make()
            if keep_bytes and self._room:
                self._kept.append((entry, keep_bytes))
                while sum(nbytes for _, nbytes in [*self._kept]) > self._room:
                    self._kept.popleft()
        return cast(T, entry)

    def release(self) -> None:
        """Frees the unused entries, and keeps no more of them."""
        self._kept, self._room = deque(), 0
        self.memory.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

"""Saves, compares and restores the Python state that the body of a loop or a branch can change.

To record such a body (a *block*) as a control-flow op, a trace runs it several times from the same state. So it must
see what each run changed, and undo that. The state is the block's variables, the containers and objects that it can
reach, and the contents of every array that the program holds. An array's allocation is a `Buffer`. Its contents are an
op of the graph or, if the buffer is *static*, real memory.
"""

from __future__ import annotations

import functools
import io
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from motune.frontends.numpy.proxies import Proxy
from motune.frontends.numpy.surroundings import ATOMS, mentioned_names
from motune.frontends.numpy.tensor import Buffer
from motune.frontends.numpy.tracer import Tracer
from motune.ir.graph import Op

#: What a variable holds before it is set.
UNBOUND = object()
#: Objects of these types change as they are used, in a way that only a comparison of their whole state shows.
_STATEFUL = (Iterator, np.random.Generator, np.random.RandomState, random.Random, np.ndarray, bytearray)


class NotKept(Exception):
    """A loop or a branch cannot be recorded as an op. The message gives the cause and a remedy."""


class StaticWrite(Exception):
    """A block wrote to a static array, one that was held as real memory and not as a value of the graph.

    The array has been restored and moved into the graph, and all runs of the block must start again.
    """


@dataclass(frozen=True, eq=False)
class Holder:
    """A mutable container, read and written as a dict: a closure cell, a list, or a dict of entries or attributes.

    A cell's one key is None. `name` is for error messages.
    """

    container: Any
    name: str

    def read(self) -> dict[Any, Any]:
        if type(self.container) is CellType:
            # An empty cell, which equals a new one, is an unbound variable.
            return {} if self.container == CellType() else {None: self.container.cell_contents}
        return dict(enumerate(self.container) if isinstance(self.container, list) else dict.items(self.container))

    def write(self, contents: dict[Any, Any]) -> None:
        if type(self.container) is CellType:
            self.container.cell_contents = contents.get(None)
            if not contents:
                del self.container.cell_contents
        elif isinstance(self.container, list):
            self.container[:] = contents.values()
        else:
            self.container.clear()
            self.container.update(contents)


@dataclass(frozen=True)
class Slot:
    """An lvalue: one variable, container entry or attribute."""

    #: The id of the holder's container.
    address: int
    key: Any
    holder: Holder = field(compare=False)

    def __str__(self) -> str:
        return self.holder.name if self.key is None else f"{self.holder.name}[{self.key!r}]"

    def set(self, value: Any) -> None:
        contents = self.holder.read() | {self.key: value}
        self.holder.write({key: each for key, each in contents.items() if each is not UNBOUND})


class Contents(NamedTuple):
    """The saved fields of a `Buffer`."""

    #: The op that holds the contents, or None for a static buffer.
    value: Op | None
    #: `twins` are the buffers that may be the same memory. `doubt` is the source location of a write to a twin, which
    #: left these contents unknown, or "" if there was none.
    doubt: str
    twins: list[Buffer]


@dataclass(frozen=True)
class State:
    """A snapshot of the contents of some containers and buffers."""

    #: By the id of its container, each holder and its saved contents.
    holders: dict[int, tuple[Holder, dict[Any, Any]]]
    buffers: dict[Buffer, Contents]

    def __getitem__(self, slot: Slot) -> Any:
        return self.holders[slot.address][1].get(slot.key, UNBOUND)

    def now(self) -> State:
        """Takes a new snapshot of the same containers and buffers."""
        holders = {address: (holder, holder.read()) for address, (holder, _) in self.holders.items()}
        return State(holders, {buffer: _contents(buffer) for buffer in self.buffers})

    def restore(self) -> None:
        """Writes the saved contents back into the containers and buffers."""
        for holder, contents in self.holders.values():
            if _differences(contents, holder.read()):
                holder.write(contents)
        for buffer, (value, doubt, twins) in self.buffers.items():
            # A buffer that was static when saved keeps any op that it has gained since.
            buffer.value, buffer.doubt, buffer.twins = value or buffer.value, doubt, twins

    def changed(self, later: State) -> Iterator[Slot]:
        """Yields the slots that hold another object in `later`. A list whose length differs raises `NotKept`."""
        for address, (holder, before) in self.holders.items():
            after = later.holders[address][1]
            if isinstance(holder.container, list) and len(before) != len(after):
                raise NotKept(f"it changes the length of the list {holder.name}; write to an array of fixed length")
            yield from (Slot(address, key, holder) for key in _differences(before, after))

    def written(self, later: State) -> Iterator[Buffer]:
        """Yields the buffers in the graph whose contents differ in `later`."""
        return (x for x, before in self.buffers.items() if before.value and before.value is not later.buffers[x].value)


class Checkpoint:
    """Finds and saves everything that some blocks can reach, before they run, so that each run can be undone."""

    def __init__(self, tracer: Tracer, blocks: Iterable[Any]) -> None:
        self._recorder, self._owns = tracer.recorder, tracer.recorder.stack.user_code
        self._holders, self._seen = dict[int, Holder](), set[int]()
        #: The objects that cannot be restored, each with its name and a fingerprint by which to detect a change.
        self._opaque: list[tuple[Any, str, object]] = []
        for block in blocks:
            self._visit(block, "")
        buffers = dict.fromkeys(proxy._tensor.buffer for proxy in [*tracer.alive.values()])
        memories = ((x, x.memory) for x in buffers if isinstance(x.memory, np.ndarray) and x.memory.flags.writeable)
        #: Each writable static buffer's real array, and a copy of it from before the blocks run.
        self._static = {buffer: (memory, memory.copy("K")) for buffer, memory in memories}
        holders = {address: (holder, holder.read()) for address, holder in self._holders.items()}
        self.state = State(holders, {buffer: _contents(buffer) for buffer in buffers})

    def rewind(self) -> State:
        """Restores the saved state, and returns the state that the run had left.

        It raises `NotKept` if the run changed an object that cannot be restored, and `StaticWrite` if it wrote to a
        static array.
        """
        found = self.state.now()
        self.state.restore()
        for value, name, before in self._opaque:
            if _fingerprint(value) != before:
                raise NotKept(f"it changes {name}, a {type(value).__name__}; use an array that the function is given")
        # A traced write moves a static buffer into the graph and clears `memory`. NumPy's writes change the bytes.
        written = [x for x, (now, then) in self._static.items() if x.memory is None or now.tobytes() != then.tobytes()]
        for buffer in written:
            memory, saved = self._static[buffer]
            memory[...] = saved
            buffer.enter_graph(self._recorder, memory)
        if written:
            raise StaticWrite
        return found

    def _visit(self, value: Any, name: str) -> None:
        """Collects the mutable containers, and the objects that cannot be restored, that are reachable from a value."""
        kind: Any = type(value)
        if kind in ATOMS or id(value) in self._seen or issubclass(kind, Proxy):
            return
        self._seen.add(id(value))
        if kind is FunctionType:
            self._visit_function(value)
        elif kind in (MethodType, functools.partial, staticmethod, classmethod, property):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
            self._visit_all((getattr(value, part, None) for part in parts), name)
        elif issubclass(kind, tuple | frozenset):
            self._visit_all(value, name)
        elif issubclass(kind, (set, deque, *_STATEFUL)) and not issubclass(kind, io.IOBase):
            if not str(kind.__module__).startswith("motune."):
                self._opaque.append((value, name, _fingerprint(value)))
        elif issubclass(kind, list | dict) or kind is CellType:
            self._visit_container(value, name)
        elif issubclass(kind, type):
            self._visit_all(vars(value).values() if self._owns.owns_class(value) else (), name)
        elif kind is ModuleType and self._owns.owns(vars(value)):
            self._visit_container(vars(value), name)
        elif kind is SimpleNamespace or self._owns.owns_class(kind):
            self._visit_all(kind.__mro__, name)
            # Attributes in `__slots__` are not in a dict, so they are only watched for changes.
            if hasattr(kind, "__slots__"):
                self._opaque.append((value, name, _fingerprint(value)))
            self._visit_container(getattr(value, "__dict__", {}), f"vars({name})")

    def _visit_function(self, function: FunctionType) -> None:
        """Visits a function's closure, and for a user's function also its defaults and the globals that it mentions."""
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._visit(cell, name)
        if self._owns.owns(namespace := function.__globals__):
            self._holders.setdefault(id(namespace), Holder(namespace, "globals()"))
            self._visit_all([function.__defaults__, function.__kwdefaults__], function.__name__)
            for name in mentioned_names(function.__code__):
                self._visit(namespace.get(name), name)

    def _visit_container(self, container: Any, name: str) -> None:
        """Registers a container to be saved, and visits its contents."""
        holder = self._holders.setdefault(id(container), Holder(container, name))
        for key, item in holder.read().items():
            if type(item) not in ATOMS and key != "__builtins__":
                # The slot is made only to format the item's name, such as `params['w']`.
                self._visit(item, str(Slot(0, key, holder)))

    def _visit_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            self._visit(value, name)


def _contents(buffer: Buffer) -> Contents:
    return Contents(buffer.value if buffer.memory is None else None, buffer.doubt, buffer.twins)


def _differences(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    """Returns the keys that were added, removed or bound to another object."""
    return [key for key in before | after if before.get(key, UNBOUND) is not after.get(key, UNBOUND)]


def _fingerprint(value: Any) -> object:
    """Returns a value that compares unequal once an object has changed."""
    if isinstance(value, set | deque):
        return [*map(id, value)]
    if not isinstance(value, _STATEFUL):
        return [id(getattr(value, name, None)) for name in value.__slots__]
    try:
        return pickle.dumps(value)
    except (TypeError, AttributeError, pickle.PicklingError):
        # An object that cannot be pickled, such as a generator, is assumed to have changed.
        return object()

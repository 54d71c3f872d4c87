"""Traces one turn of a loop for all its turns.

The turn starts from placeholders for what the loop carries. That is found by trial: whatever a turn changes is carried
in the next trial, until one changes nothing more.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from motune.frontends.nesting import leaves
from motune.frontends.numpy.control.joins import (
    Kind,
    buffers_of,
    common_kind,
    enter_graph,
    entwine,
    kind_of,
    live_slots,
    parts,
    read,
    rebuilt,
)
from motune.frontends.numpy.control.jumps import BREAK, CONTINUE, Block, Ending, Jump, Site
from motune.frontends.numpy.control.state import UNBOUND, Checkpoint, NotKept, Slot, State, StaticWrite
from motune.frontends.numpy.control.ways import Explorer, Way, record
from motune.frontends.numpy.recorder import Placeholder
from motune.frontends.numpy.tensor import Buffer, Form
from motune.frontends.numpy.tracer import Tracer
from motune.ir.builder import Value
from motune.ir.control import FLAG, For, OpenRegion, While, close_regions, loop_index, zeros
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, SizeValue
from motune.ir.sizes import NO_SIZES, Size, Sizes, names_in, within
from motune.ir.types import BOOL, INDEX

#: The jump of a turn after which a `while` finds its test false.
DONE = Jump("done")


@dataclass(eq=False)
class _Leaf:
    """An array or a number in a variable that the loop sets."""

    slot: Slot
    path: str
    kind: Kind
    #: The memory from outside the loop that it may be in, and the other leaves that may share its own.
    outer: dict[Buffer, None] = field(default_factory=dict)
    mates: set[_Leaf] = field(default_factory=set)


@dataclass(frozen=True)
class Turn:
    """A loop's code."""

    site: Site
    blocks: Sequence[Block]
    #: Runs a turn, given its number.
    run: Callable[[Any], Jump | None]
    ending: Ending


class LoopTracer:
    def __init__(self, tracer: Tracer, turn: Turn, head: Op) -> None:
        """`head` is the count of a `for`, or the first test of a `while`."""
        self._tracer, self._r, self._turn, self._head = tracer, tracer.recorder, turn, head
        self._location, self._key = self._r.location, self._r.site_key([], turn.site.line)
        self._index = loop_index(self._count(), str(self._location or "")) if head.type.dtype == INDEX else NO_SIZES
        #: What is carried: a value like each variable's, its leaves, and the arrays.
        self._templates: dict[Slot, Any] = {}
        self._leaves: dict[tuple[Slot, str], _Leaf] = {}
        self._buffers: dict[Buffer, None] = {}
        #: The arrays from outside that a turn may or may not write to, each with the place of the write.
        self._doubts: dict[Buffer, str] = {}
        #: The ways out, by their numbers. The first is that the loop runs out.
        self._exits: dict[Any, Jump | None] = {None: None}
        self._results: list[Op] = []

    def trace(self) -> None:
        """Records the loop, and gives the variables their values after it."""
        while not self._results:
            with contextlib.suppress(StaticWrite):
                self._results = self._trial() or []
        if not self._can_run_out and len(self._exits) == 1:
            raise NotKept("it never ends; give it a way out")
        self._install(self._results, [*self._templates])

    def _trial(self) -> list[Op] | None:
        """The loop's results, unless the turn shows that there is more to carry."""
        r, weight = self._r, self._weight()
        for leaf in self._leaves.values():
            enter_graph(r, leaf.outer)
        self._outer = outer = Checkpoint(self._tracer, self._turn.blocks).state
        # Any array may be written in place. Those that turn out not to be are only read.
        arrays = (x._tensor.buffer for x in [*self._tracer.alive.values()] if x._tensor.form is Form.ARRAY)
        self._buffers = dict.fromkeys(buffer for buffer in arrays if buffer.memory is None)
        sizes, starts = self._index, self._starts()
        try:
            with r.region([]), within(sizes):
                placeholders = [r.add(Placeholder(), start) for start in starts]
                self._install(placeholders, [slot for slot in self._templates if outer[slot] is not UNBOUND])
                checkpoint = Checkpoint(self._tracer, self._turn.blocks)
                index = Size.named(*sizes.names) if sizes else 0
                explorer = Explorer(self._tracer, checkpoint, lambda: self._turn.run(self._tracer.number(index)))
                if not explorer.ways:
                    raise NotKept(str(explorer.error))
                self._learn(checkpoint.state, explorer.ways)
                body = None if self._weight() != weight else self._body(explorer, placeholders, sizes)
        finally:
            outer.restore()
        if body is None:
            return None
        return self._record(body, dict(zip(placeholders, starts, strict=True)))

    def _record(self, body: OpenRegion, starts: dict[Op, Op]) -> list[Op]:
        r, (goes_on, *ends) = self._r, body.results
        carried = {placeholder: end for placeholder, end in zip(starts, ends, strict=True) if end is not placeholder}
        body, r.location = replace(body, results=[goes_on, *carried.values()]), self._location
        (graph,), others = close_regions([body], [*carried], r.is_repeatable)
        loop = (For if self._head.type.dtype == INDEX else While)(len(carried), graph, self._key)
        results = r.add_results(loop, self._head, *(starts.get(op, op) for op in (*carried, *others)))
        return [*(starts | dict(zip(carried, results, strict=True))).values()]

    def _count(self) -> int | None:
        if isinstance(self._head.operator, SizeValue):
            return self._head.operator.values[0]
        return None if (known := self._r.known(self._head)) is None else int(known)

    def _unset(self) -> list[Slot]:
        """The variables that have no value before the loop. Each carries a flag that says whether it has one."""
        return [slot for slot in self._templates if self._outer[slot] is UNBOUND]

    def _starts(self) -> list[Op]:
        r = self._r
        return [
            r.scalar(0, INDEX),
            *(self._value(leaf, self._outer) or zeros(r, leaf.kind.type) for leaf in self._leaves.values()),
            *filter(None, (buffer.value for buffer in self._buffers)),
            *(r.scalar(False, BOOL) for _ in self._unset()),
        ]

    def _value(self, leaf: _Leaf, state: State) -> Op | None:
        value = state[leaf.slot]
        return None if value is UNBOUND else read(self._r, leaves(value, str(leaf.slot))[leaf.path], leaf.kind)

    def _install(self, values: Sequence[Op], slots: Sequence[Slot]) -> None:
        """Gives these variables, and the arrays, the carried values."""
        pairs = zip(self._leaves.values(), values[1:], strict=False)
        tensors = {leaf: leaf.kind.tensor(self._r, value) for leaf, value in pairs if leaf.slot in slots}
        for buffer, doubt in self._doubts.items():
            buffer.doubt = doubt
        for buffer, value in zip(self._buffers, values[1 + len(self._leaves) :], strict=False):
            buffer.value = value
        for leaf, tensor in tensors.items():
            entwine(self._r, tensor.buffer, [*leaf.outer, *(tensors[x].buffer for x in leaf.mates if x in tensors)])
        for slot in slots:
            new = {leaf.path: self._tracer.proxy(tensor) for leaf, tensor in tensors.items() if leaf.slot == slot}
            slot.set(rebuilt(self._templates[slot], str(slot), new))

    def _learn(self, start: State, ways: Sequence[Way]) -> None:
        """Adds what these ways change to what is carried."""
        r, outer, states = self._r, self._outer, [way.state for way in ways if way.state]
        for slot in live_slots(start, ways, self._turn.blocks, self._turn.site):
            if slot.address not in outer.holders:
                raise NotKept(f"it both replaces and changes {slot.holder.name}; do only one")
            values = [x for x in (outer[slot], *(state[slot] for state in states)) if x is not UNBOUND]
            self._templates.setdefault(slot, values[0])
            for path, column in parts(values, str(slot), outer).items():
                leaf = self._leaves.setdefault((slot, path), _Leaf(slot, path, kind_of(r, column[0], path)))
                for value in column:
                    leaf.kind = common_kind(leaf.kind, kind_of(r, value, path), path, widens=True)
                if not {*names_in(leaf.kind.type)}.isdisjoint(self._index.names):
                    raise NotKept(f"{path} changes its shape in each turn; write to part of an array of fixed shape")
        for state in (outer, *states):
            self._learn_sharing(state)
        start.restore()
        doubts = ((buffer, state.buffers[buffer].doubt) for state in states for buffer in outer.buffers)
        self._doubts |= {buffer: doubt for buffer, doubt in doubts if doubt}

    def _learn_sharing(self, state: State) -> None:
        state.restore()
        values = ((x, leaves(state[x.slot], str(x.slot)).get(x.path)) for x in self._leaves.values())
        memory = {leaf: buffers_of(self._r, value) for leaf, value in values}
        for leaf, buffers in memory.items():
            leaf.outer |= dict.fromkeys(x for x in buffers if x in self._outer.buffers)
            leaf.mates |= {other for other in memory if other is not leaf and {*buffers[:1]} & {*memory[other]}}

    def _weight(self) -> object:
        return (
            len(self._templates),
            len(self._doubts),
            [(x.kind, len(x.outer), len(x.mates)) for x in self._leaves.values()],
        )

    def _body(self, explorer: Explorer, placeholders: Sequence[Op], sizes: Sizes) -> OpenRegion:
        r, unset = self._r, self._unset()
        flags = placeholders[len(placeholders) - len(unset) :]
        for way in explorer.ways:
            with way.resumed(r) as state:
                kept = zip(self._leaves.values(), placeholders[1:], strict=False)
                way.values = [
                    r.scalar(way.jump in (None, CONTINUE), BOOL),
                    r.scalar(self._exit(way.jump), INDEX),
                    *(self._value(leaf, state) or placeholder for leaf, placeholder in kept),
                    *filter(None, (state.buffers[buffer].value for buffer in self._buffers)),
                    *(
                        x if state[slot] is UNBOUND else r.scalar(True, BOOL)
                        for slot, x in zip(unset, flags, strict=True)
                    ),
                ]
        self._can_run_out = self._head.type.dtype == INDEX or r.known(self._head) is None
        self._can_run_out |= any(way.jump is DONE for way in explorer.ways)
        with r.region(ops := list[Op]()):
            return OpenRegion(ops, record(r, explorer.tree, [FLAG, *placeholders]), sizes)

    def _exit(self, jump: Jump | None) -> int:
        if jump is None or jump in (CONTINUE, DONE):
            return 0
        if jump.kind == "return":
            raise NotKept("it returns from inside a `try` or a `with`; move that around the loop")
        key = jump.value.__code__ if jump.kind == "defer" else jump.kind
        self._exits.setdefault(key, jump)
        return [*self._exits].index(key)

    def leave(self) -> Jump | None:
        """How the loop ended. If there are several ways out, that is a branch."""
        r, unset, results = self._r, self._unset(), self._results
        # Only an `else` can tell a `break` from the end, and the two need no branch without one.
        exits = [(number, x) for number, x in enumerate(self._exits.values()) if number or self._can_run_out]
        *tested, (_, jump) = [
            x for x in exits[::-1] if x[1] is not BREAK or self._turn.ending.has_else or not self._can_run_out
        ]
        jump = next((x for number, x in tested if r.decide(Value(r, results[0]).apply("equal", number).op)), jump)
        names = jump.value.__code__.co_freevars if jump and jump.kind == "defer" else self._turn.ending.live
        for slot, flag in zip(unset, results[len(results) - len(unset) :], strict=True):
            if slot.key is not None or slot.holder.name in names:
                r.check(BRANCH, flag, f"the loop leaves {slot} without a value; give it one before")
        return jump

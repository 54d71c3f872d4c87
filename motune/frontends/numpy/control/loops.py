"""Records a Python loop as a `for` or `while` op, by tracing one symbolic iteration.

`Flow`, in `flow.py`, decides whether to unroll each loop or keep it as an op, and calls this for those that it keeps.
The iteration starts from placeholders for the loop-carried values. Which values to carry is found as a fixed point:
whatever one trial iteration changes is carried in the next trial, until a trial finds nothing more. A `ControlPath` is
one path through the body, and a `Jump` is the `break`, `continue` or `return` that ends it.

A `Slot` is a variable, a container's entry or an attribute, and its *leaves* are the arrays and numbers nested in its
value. A `Buffer` is an array's allocation. *Twins* are buffers that may alias, and a write to a buffer leaves its twins
*in doubt*, with unknown contents. A `State` is a snapshot of the slots and buffers. `NotKept` says that the loop cannot
become an op.

The carried values are always in this order: the number of the exit taken, the variables' leaves, the contents of the
buffers of all traced arrays that are still alive, and an "is set" flag for each variable that is unset before the loop.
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
    kind_of,
    leaves_to_merge,
    live_slots,
    make_twins,
    read,
    rebuilt,
)
from motune.frontends.numpy.control.jumps import BREAK, CONTINUE, Block, Ending, Jump, Statement
from motune.frontends.numpy.control.paths import ControlPath, Explorer, record
from motune.frontends.numpy.control.state import UNBOUND, Checkpoint, NotKept, Slot, State, StaticWrite
from motune.frontends.numpy.recorder import Placeholder
from motune.frontends.numpy.tensor import Buffer, Form
from motune.frontends.numpy.tracer import Tracer
from motune.ir.builder import Value
from motune.ir.control import FLAG, For, OpenRegion, While, close_regions, loop_index, zeros
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, SizeValue
from motune.ir.sizes import NO_SIZES, Size, Sizes, names_in, within
from motune.ir.types import BOOL, INDEX

#: The jump that ends an iteration after which a `while` finds its test false.
DONE = Jump("done")


@dataclass(eq=False)
class _Leaf:
    """One loop-carried array or number. `name` is its place in its variable, which may hold nested containers."""

    slot: Slot
    name: str
    #: Its dtype, shape, contiguity and Python form (array, NumPy scalar or number), the same in every iteration.
    kind: Kind
    #: The buffers from outside the loop that the leaf may alias.
    outer: dict[Buffer, None] = field(default_factory=dict)
    #: The other leaves that it may alias.
    aliases: set[_Leaf] = field(default_factory=set)


@dataclass(frozen=True)
class LoopCode:
    """The code of a loop, as `Flow` hands it to the `LoopTracer`."""

    statement: Statement
    #: The nested functions that hold the body and any test. Their closures lead to the state that they can change.
    blocks: Sequence[Block]
    #: Runs one iteration, given its index.
    run: Callable[[Any], Jump | None]
    #: Facts about the code after the loop: the variables that it reads, and whether the loop has an `else` clause.
    ending: Ending


class LoopTracer:
    """Traces one loop into an op. Call `trace`, and then `leave` to learn how control goes on."""

    def __init__(self, tracer: Tracer, code: LoopCode, head: Op) -> None:
        """`head` is the trip count of a `for`, or the result of a `while` loop's first test."""
        self._tracer, self._r, self._code, self._head = tracer, tracer.recorder, code, head
        #: The key identifies this loop across traces of the program.
        self._location, self._key = self._r.location, self._r.site_key([], code.statement.line)
        #: Declares the symbolic index of a `for`, with its bound. It is empty for a `while`, whose head is a bool.
        self._index = loop_index(self._count(), str(self._location or "")) if head.type.dtype == INDEX else NO_SIZES
        #: What is carried. `_templates` has a value of each variable, which gives its nesting of containers. `_leaves`
        #: has the changing leaves in those values, and `_buffers` the buffers of the traced arrays that are alive.
        self._templates: dict[Slot, Any] = {}
        self._leaves: dict[tuple[Slot, str], _Leaf] = {}
        self._buffers: dict[Buffer, None] = {}
        #: The outside buffers that an iteration may or may not write to through an alias, with that write's location.
        self._doubts: dict[Buffer, str] = {}
        #: The loop's distinct exits. An exit's number is its position here, and 0 means that the loop ran to its end.
        self._exits: dict[Any, Jump | None] = {None: None}
        self._results: list[Op] = []

    def trace(self) -> None:
        """Records the loop, and gives the variables their values after it."""
        while not self._results:
            # `StaticWrite` means that the body wrote to a plain NumPy array, which the trace held as real memory. The
            # write has been undone and the array moved into the graph, so the next trial can carry it.
            with contextlib.suppress(StaticWrite):
                self._results = self._trial() or []
        if not self._can_run_out and len(self._exits) == 1:
            raise NotKept("it never ends; give it a way out")
        self._install(self._results, [*self._templates])

    def _trial(self) -> list[Op] | None:
        """Traces one iteration. Returns None if that finds more to carry, or else the recorded loop's results."""
        r, summary = self._r, self._carried_summary()
        # A buffer that a leaf may alias must be a graph value and not real memory, so that its writes are tracked.
        for leaf in self._leaves.values():
            enter_graph(r, leaf.outer)
        #: The variables and buffers as they are before the loop.
        self._before_loop = before_loop = Checkpoint(self._tracer, self._code.blocks).state
        # The body may write to any array in place, so all start as carried. `_record` drops those left unchanged.
        arrays = (x._tensor.buffer for x in [*self._tracer.alive.values()] if x._tensor.form is Form.ARRAY)
        self._buffers = dict.fromkeys(buffer for buffer in arrays if buffer.memory is None)
        sizes, starts = self._index, self._starts()
        try:
            with r.region([]), within(sizes):
                placeholders = [r.add(Placeholder(), start) for start in starts]
                self._install(placeholders, [slot for slot in self._templates if before_loop[slot] is not UNBOUND])
                checkpoint = Checkpoint(self._tracer, self._code.blocks)
                index = Size.named(*sizes.names) if sizes else 0
                explorer = Explorer(self._tracer, checkpoint, lambda: self._code.run(self._tracer.number(index)))
                if not explorer.paths:
                    raise NotKept(str(explorer.error))
                self._extend_carried(checkpoint.state, explorer.paths)
                body = None if self._carried_summary() != summary else self._body(explorer, placeholders, sizes)
        finally:
            before_loop.restore()
        if body is None:
            return None
        return self._record(body, dict(zip(placeholders, starts, strict=True)))

    def _record(self, body: OpenRegion, starts: dict[Op, Op]) -> list[Op]:
        """Adds the loop op, and returns the final value for each placeholder.

        `starts` maps each placeholder to its initial value. A placeholder that the body leaves unchanged becomes a
        read-only operand of the loop, and is not carried.
        """
        r, (goes_on, *ends) = self._r, body.results
        carried = {placeholder: end for placeholder, end in zip(starts, ends, strict=True) if end is not placeholder}
        body, r.location = replace(body, results=[goes_on, *carried.values()]), self._location
        # `others` are the outside values that the body only reads. Constants and sizes (`is_repeatable`) are not among
        # them, since the body recomputes those.
        (graph,), others = close_regions([body], [*carried], r.is_repeatable)
        loop = (For if self._head.type.dtype == INDEX else While)(len(carried), graph, self._key)
        results = r.add_results(loop, self._head, *(starts.get(op, op) for op in (*carried, *others)))
        return [*(starts | dict(zip(carried, results, strict=True))).values()]

    def _count(self) -> int | None:
        """Returns a `for` loop's trip count if it is a constant or a symbolic size, and None if it depends on data."""
        if isinstance(self._head.operator, SizeValue):
            return self._head.operator.values[0]
        return None if (known := self._r.known(self._head)) is None else int(known)

    def _unset(self) -> list[Slot]:
        """Returns the carried variables that have no value before the loop. Each gets a flag for whether it is set."""
        return [slot for slot in self._templates if self._before_loop[slot] is UNBOUND]

    def _starts(self) -> list[Op]:
        """Returns the initial carried values. An unset variable starts as zeros."""
        r = self._r
        return [
            r.scalar(0, INDEX),
            *(self._value(leaf, self._before_loop) or zeros(r, leaf.kind.type) for leaf in self._leaves.values()),
            *filter(None, (buffer.value for buffer in self._buffers)),
            *(r.scalar(False, BOOL) for _ in self._unset()),
        ]

    def _value(self, leaf: _Leaf, state: State) -> Op | None:
        """Returns a leaf's value in a state as an op, or None if its variable is unset there."""
        value = state[leaf.slot]
        return None if value is UNBOUND else read(self._r, leaves(value, str(leaf.slot))[leaf.name], leaf.kind)

    def _install(self, values: Sequence[Op], slots: Sequence[Slot]) -> None:
        """Binds the variables in `slots`, and the live arrays, to placeholders or to the loop's results."""
        # `values` are in the order of the carried values, so the first is the exit number.
        pairs = zip(self._leaves.values(), values[1:], strict=False)
        tensors = {leaf: leaf.kind.tensor(self._r, value) for leaf, value in pairs if leaf.slot in slots}
        for buffer, doubt in self._doubts.items():
            buffer.doubt = doubt
        for buffer, value in zip(self._buffers, values[1 + len(self._leaves) :], strict=False):
            buffer.value = value
        for leaf, tensor in tensors.items():
            make_twins(
                self._r, tensor.buffer, [*leaf.outer, *(tensors[x].buffer for x in leaf.aliases if x in tensors)]
            )
        for slot in slots:
            new = {leaf.name: self._tracer.proxy(tensor) for leaf, tensor in tensors.items() if leaf.slot == slot}
            slot.set(rebuilt(self._templates[slot], str(slot), new))

    def _extend_carried(self, start: State, paths: Sequence[ControlPath]) -> None:
        """Adds whatever these paths changed since `start` to what is carried, and widens the leaves' types to fit."""
        r, before_loop, states = self._r, self._before_loop, [path.state for path in paths if path.state]
        for slot in live_slots(start, paths, self._code.blocks, self._code.statement):
            # A container that did not exist before the loop is the copy that `_install` built for a variable that the
            # body rebinds. A change to that copy would not reach the real container, so the loop is refused.
            if slot.address not in before_loop.holders:
                raise NotKept(f"it both replaces and changes {slot.holder.name}; do only one")
            values = [x for x in (before_loop[slot], *(state[slot] for state in states)) if x is not UNBOUND]
            self._templates.setdefault(slot, values[0])
            # A leaf's `alternatives` are its values before the loop and at the end of each path.
            for name, alternatives in leaves_to_merge(values, str(slot), before_loop).items():
                leaf = self._leaves.setdefault((slot, name), _Leaf(slot, name, kind_of(r, alternatives[0], name)))
                for value in alternatives:
                    leaf.kind = common_kind(leaf.kind, kind_of(r, value, name), name, widens=True)
                if not {*names_in(leaf.kind.type)}.isdisjoint(self._index.names):
                    raise NotKept(
                        f"{name} changes its shape in each iteration; write to part of an array of fixed shape"
                    )
        for state in (before_loop, *states):
            self._note_aliases(state)
        start.restore()
        doubts = ((buffer, state.buffers[buffer].doubt) for state in states for buffer in before_loop.buffers)
        self._doubts |= {buffer: doubt for buffer, doubt in doubts if doubt}

    def _note_aliases(self, state: State) -> None:
        """Notes which outside buffers, and which other leaves, each leaf may alias in this state."""
        state.restore()
        values = ((x, leaves(state[x.slot], str(x.slot)).get(x.name)) for x in self._leaves.values())
        memory = {leaf: buffers_of(self._r, value) for leaf, value in values}
        for leaf, buffers in memory.items():
            leaf.outer |= dict.fromkeys(x for x in buffers if x in self._before_loop.buffers)
            # `buffers[0]` is the leaf's own buffer, and the rest are its twins.
            leaf.aliases |= {other for other in memory if other is not leaf and {*buffers[:1]} & {*memory[other]}}

    def _carried_summary(self) -> object:
        """Returns a summary of what is carried. The fixed point is reached when a trial leaves it unchanged."""
        return (
            len(self._templates),
            len(self._doubts),
            [(x.kind, len(x.outer), len(x.aliases)) for x in self._leaves.values()],
        )

    def _body(self, explorer: Explorer, placeholders: Sequence[Op], sizes: Sizes) -> OpenRegion:
        """Builds the body's region from the explored paths. Its results are a "go on" flag and the carried values."""
        r, unset = self._r, self._unset()
        flags = placeholders[len(placeholders) - len(unset) :]
        for path in explorer.paths:
            with path.resumed(r) as state:
                kept = zip(self._leaves.values(), placeholders[1:], strict=False)
                path.values = [
                    r.scalar(path.jump in (None, CONTINUE), BOOL),
                    r.scalar(self._exit(path.jump), INDEX),
                    *(self._value(leaf, state) or placeholder for leaf, placeholder in kept),
                    *filter(None, (state.buffers[buffer].value for buffer in self._buffers)),
                    *(
                        x if state[slot] is UNBOUND else r.scalar(True, BOOL)
                        for slot, x in zip(unset, flags, strict=True)
                    ),
                ]
        # Whether the loop can end normally, with no `break` or `return`: it is a `for`, or its test can be false.
        self._can_run_out = self._head.type.dtype == INDEX or r.known(self._head) is None
        self._can_run_out |= any(path.jump is DONE for path in explorer.paths)
        with r.region(ops := list[Op]()):
            return OpenRegion(ops, record(r, explorer.tree, [FLAG, *placeholders]), sizes)

    def _exit(self, jump: Jump | None) -> int:
        """Returns the number of the exit that a jump takes, and registers a new one. It is 0 for no early exit."""
        if jump is None or jump in (CONTINUE, DONE):
            return 0
        # `syntax.py` rewrites every `return` in a loop as a "defer", except inside a `try` or a `with`, where its
        # expression must run in place.
        if jump.kind == "return":
            raise NotKept("it returns from inside a `try` or a `with`; move that around the loop")
        # A "defer" is a `return` whose expression, a nested function, is evaluated after the loop. Each such statement
        # is a separate exit, and all `break` statements share one.
        key = jump.value.__code__ if jump.kind == "defer" else jump.kind
        self._exits.setdefault(key, jump)
        return [*self._exits].index(key)

    def leave(self) -> Jump | None:
        """Returns the jump by which the loop ended, or None if it ran to its end.

        With several exits, this branches on the exit number that the loop op returns. It also records a check that each
        variable that is needed afterwards has been set.
        """
        r, unset, results = self._r, self._unset(), self._results
        # Exit 0, the normal end, counts only if the loop can reach it.
        exits = [(number, x) for number, x in enumerate(self._exits.values()) if number or self._can_run_out]
        # Only an `else` clause can tell a `break` from the normal end, so without that clause the two need no branch.
        if self._can_run_out and not self._code.ending.has_else:
            exits = [(number, x) for number, x in exits if x is not BREAK]
        # The lowest-numbered exit is the default, and each of the others is tested for. `decide` branches on a run-time
        # bool as an `if` in the user's code would, so both outcomes are compiled where possible.
        *tested, (_, jump) = exits[::-1]
        jump = next((x for number, x in tested if r.decide(Value(r, results[0]).apply("equal", number).op)), jump)
        # The variables needed afterwards are those that a deferred `return` reads, or else those live after the loop.
        # An entry or an attribute, whose slot has a key, always counts as needed.
        names = jump.value.__code__.co_freevars if jump and jump.kind == "defer" else self._code.ending.live
        for slot, flag in zip(unset, results[len(results) - len(unset) :], strict=True):
            if slot.key is not None or slot.holder.name in names:
                r.check(BRANCH, flag, f"the loop leaves {slot} without a value; give it one before")
        return jump

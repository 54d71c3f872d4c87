"""Loops and branches: operators that decide whether, and how often, their regions run.

After the operand that decides, each takes some *carried* values and then some that it only reads. A region has those
as its inputs, and returns the carried ones anew. Their last values are the op's results.
"""

from __future__ import annotations

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from motune.errors import IRError
from motune.ir.builder import GraphBuilder
from motune.ir.graph import Builder, Graph, Location, Op
from motune.ir.ops import BRANCH, Broadcast, Bundled, Check, Constant, Extract, Operator, Result, require
from motune.ir.ops.bundles import BYTE
from motune.ir.sizes import NO_SIZES, Condition, Size, Sizes, current, is_known, within
from motune.ir.types import BOOL, INDEX, Array, TensorType

FLAG, COUNT = TensorType(BOOL, ()), TensorType(INDEX, ())

#: Runs a region on its inputs, in the turn with this number.
RunRegion = Callable[[Graph, Sequence[Array], int], list[Array]]


@dataclass(frozen=True)
class Control(Bundled):
    #: The type of the first operand, and of the results that a region has before the carried ones.
    head: ClassVar[TensorType]
    flags: ClassVar[tuple[TensorType, ...]] = ()
    carried: int

    @functools.cached_property
    def has_effect(self) -> bool:  # type: ignore[override]
        return any(op.operator.has_effect for region in self.regions for op in region.ops)

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((inner.depth for region in self.regions for _, inner in controls(region)), default=0)

    @property
    def regions(self) -> list[Graph]:
        return [getattr(self, name) for name in self.region_names]

    def with_regions(self, regions: Iterable[Graph], carried: int | None = None) -> Control:
        named = dict(zip(self.region_names, regions, strict=True))
        return replace(self, carried=self.carried if carried is None else carried, **named)

    def result_types(self, *operands: TensorType) -> Sequence[TensorType]:
        inputs = operands[1:]
        require(operands[:1] == (self.head,), f"the first operand must be {self.head}")
        require(0 <= self.carried <= len(inputs), f"it cannot carry {self.carried} of {len(inputs)} values")
        for region in self.regions:
            require(tuple(op.type for op in region.inputs) == inputs, "a region's inputs must be like the operands")
            returned = (*self.flags, *inputs[: self.carried])
            fits = tuple(op.type for op in region.results) == returned and not region.writes
            require(fits, f"a region must write to no input, and return ({', '.join(map(str, returned))})")
            require(all(x.relation == ">=" for x in region.sizes.conditions), "a region's conditions must use >=")
            require(len(region.sizes.values) <= isinstance(self, For), "only a `for` declares a size, its index")
        return inputs[: self.carried]

    def infer(self, *operands: TensorType) -> TensorType:
        self.result_types(*operands)
        return TensorType(BYTE, (0,))

    def extracts(self, *operands: TensorType) -> list[Extract]:
        return [Result(number, x.dtype, x.shape) for number, x in enumerate(self.result_types(*operands))]

    def results(self, *operands: Array) -> Sequence[Array]:
        raise IRError(f"only the interpreter can evaluate a `{self.mnemonic}`; call it on the whole graph")

    @abstractmethod
    def run(self, operands: Sequence[Array], run_region: RunRegion, most_turns: int | None) -> list[Array]:
        """The operator's meaning. A loop is cut short after `most_turns`."""


@dataclass(frozen=True)
class If(Control):
    """Runs one of two regions, by its first operand."""

    mnemonic = "if"
    region_names = "then", "otherwise"
    head = FLAG
    then: Graph
    otherwise: Graph

    def run(self, operands: Sequence[Array], run_region: RunRegion, most_turns: int | None) -> list[Array]:
        return run_region(self.then if operands[0] else self.otherwise, operands[1:], 0)


@dataclass(frozen=True)
class Loop(Control):
    """The body's first result says whether the loop goes on."""

    region_names = ("body",)
    flags = (FLAG,)
    body: Graph
    #: Names the loop in a plan.
    key: str = field(default="", compare=False)
    #: Set once it watches its own progress: "converging" if it has a measure of that, and else "capped".
    watch: str = ""

    def run(self, operands: Sequence[Array], run_region: RunRegion, most_turns: int | None) -> list[Array]:
        first, *values = operands
        turns = itertools.count() if first.dtype == BOOL and first else range(int(first))
        for turn in itertools.islice(turns, most_turns):
            goes_on, *values[: self.carried] = run_region(self.body, values, turn)
            if not goes_on:
                break
        return values[: self.carried]


@dataclass(frozen=True)
class While(Loop):
    """Its first operand says whether it runs at all."""

    mnemonic = "while"
    head = FLAG


@dataclass(frozen=True)
class For(Loop):
    """Its first operand is the most turns. A size that the body declares is the number of the turn, from 0."""

    mnemonic = "for"
    head = COUNT


CONVERGING, CAPPED = "converging", "capped"


def controls(graph: Graph) -> list[tuple[Op, Control]]:
    """The graph's own, and not those in its regions."""
    return [(op, op.operator) for op in graph.ops if isinstance(op.operator, Control)]


def in_region(region: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Transforms a region with its indices comparable. What that assumes of them joins the region's conditions."""
    with within(region.sizes) as scope:
        return replace(transform(region), sizes=scope.sizes)


def map_regions(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """The graph with each region of its own loops and branches transformed."""

    return _rewrite(graph, transform, lambda *_: None) if controls(graph) else graph


def rewrite_all(graph: Graph, rule: Callable[[Builder, Op, tuple[Op, ...]], Op | None]) -> Graph:
    """As `Graph.rewrite`, but the rule sees the ops inside loops and branches, in their place."""
    return _rewrite(graph, lambda region: rewrite_all(region, rule), rule)


def _rewrite(graph: Graph, transform: Callable[[Graph], Graph], rule: Callable[..., Op | None]) -> Graph:
    """Transforms the regions of loops and branches, and applies the rule to the other ops."""

    def dispatch(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if not isinstance(op.operator, Control):
            return rule(builder, op, operands)
        return builder.add(op.operator.with_regions(in_region(x, transform) for x in op.operator.regions), *operands)

    return graph.rewrite(dispatch)


def replace_controls(graph: Graph, rule: Callable[[Builder, Op, tuple[Op, ...]], Sequence[Op | None] | None]) -> Graph:
    """The rule gets each of the graph's loops and branches, and returns the values for its results, or None."""
    replaced: dict[Op, Sequence[Op | None]] = {}

    def dispatch(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if isinstance(op.operator, Control) and (results := rule(builder, op, operands)) is not None:
            replaced[op] = results
            return op
        is_replaced = isinstance(op.operator, Result) and op.operands[0] in replaced
        return replaced[op.operands[0]][vars(op.operator)["offset"]] if is_replaced else None

    return graph.rewrite(dispatch) if controls(graph) else graph


def inline(builder: Builder, region: Graph, operands: Sequence[Op]) -> list[Op]:
    """Appends a copy of a region's ops, on these operands, and gives its results."""
    region = replace(region, sizes=NO_SIZES).region_at({})
    new, location = dict(zip(region.inputs, operands, strict=True)), builder.location
    for op in region.ops:
        builder.location = op.location
        new[op] = builder.add(op.operator, *map(new.__getitem__, op.operands))
    builder.location = location
    return [new[op] for op in region.results]


def new_region(like: Sequence[Op], location: Location | None) -> GraphBuilder:
    """A builder with an input like each of these values."""
    builder = GraphBuilder("")
    builder.location = location
    for number, op in enumerate(like):
        builder.input(str(number), op.type)
    return builder


@dataclass
class OpenRegion:
    """The ops of a region that is not a graph yet: they may still read any op before them."""

    ops: Sequence[Op]
    results: Sequence[Op] = ()
    sizes: Sizes = NO_SIZES

    def free(self) -> list[Op]:
        """The values that it reads from outside, each once."""
        own, read = {*self.ops}, (*(x for op in self.ops for x in op.operands), *self.results)
        return [*dict.fromkeys(x for x in read if x not in own)]

    def closed(self, inputs: Sequence[Op], is_repeated: Callable[[Op], bool] = lambda op: False) -> Graph:
        """The graph with an input for each of these values. Anything else that it reads is computed again inside.

        So is an input that `is_repeated`: a constant then stays a constant there, and is packed once.
        """
        builder = new_region(inputs, None)
        # Of two inputs for one value, the first is read.
        new = {op: input for op, input in reversed([*zip(inputs, builder.inputs, strict=True)]) if not is_repeated(op)}

        def copied(op: Op) -> Op:
            if op not in new:
                new[op] = Op(op.operator, tuple(map(copied, op.operands)), op.type, op.location)
                builder.ops.append(new[op])
            return new[op]

        for op in self.ops:
            copied(op)
        results = tuple(map(copied, self.results))
        return Graph("", tuple(builder.inputs), tuple(builder.ops), results, sizes=self.sizes)


def close_regions(
    regions: Sequence[OpenRegion], carried: Sequence[Op], is_repeated: Callable[[Op], bool]
) -> tuple[list[Graph], list[Op]]:
    """The regions of one loop or branch as graphs, and the values that it must read besides the carried ones."""
    free = dict.fromkeys(op for region in regions for op in region.free())
    read = [op for op in free if op not in carried and not is_repeated(op)]
    return [region.closed([*carried, *read], is_repeated) for region in regions], read


def loop_index(count: int | None, place: str) -> Sizes:
    """Declares the index of a `for` under a name that is free, with its bounds if the count of turns is known."""
    name = next(name for number in itertools.count() if not is_known(Size.named(name := f"i{number}")))
    if count is None:
        return Sizes(((name, 0),))
    bounds = [count - 1 - Size.named(name), *[count - 1] * (type(count) is Size)]
    return Sizes(((name, max(current(count) // 2, 0)),), tuple(Condition(x, ">=", place) for x in bounds))


def add_if(
    builder: Builder,
    condition: Op,
    carried: Sequence[Op],
    read: Sequence[Op],
    *ways: Callable[[GraphBuilder, Sequence[Op]], Iterable[Op]] | None,
) -> list[Op]:
    """Each of the two ways gets a builder and its inputs, and returns the carried values. None leaves them."""
    builders = [new_region([*carried, *read], builder.location) for _ in ways]
    regions = (
        x.finish(way(x, x.inputs) if way else x.inputs[: len(carried)]) for x, way in zip(builders, ways, strict=True)
    )
    return builder.add_results(If(len(carried), *regions), condition, *carried, *read)


def trimmed(graph: Graph) -> Graph:
    """Pruned, and with no loop or branch carrying or reading a value that it has no use for."""
    weight = None
    while controls(graph := graph.pruned()) and weight != (weight := _weight(graph)):
        graph = _trimmed_once(graph)
    return graph


def _trimmed_once(graph: Graph) -> Graph:
    return _trim_operands(map_regions(graph, _trimmed_once)).pruned()


def _weight(graph: Graph) -> int:
    return sum(len(op.operands) + vars(op.operator).get("carried", 0) for op in graph.walk())


def _trim_operands(graph: Graph) -> Graph:
    used = {(op.operands[0], op.operator.offset) for op in graph.ops if isinstance(op.operator, Result)}

    def trim(builder: Builder, op: Op, operands: tuple[Op, ...]) -> list[Op | None]:
        control = op.operator
        assert isinstance(control, Control)
        regions, flags, given = control.regions, len(control.flags), operands[1:]
        changed = {n for x in regions for n in range(control.carried) if x.results[flags + n] is not x.inputs[n]}
        kept, read = {n for n in changed if (op, n) in used}, set[int]()
        while True:
            results = [(*x.results[:flags], *(x.results[flags + n] for n in sorted(kept))) for x in regions]
            pruned = [replace(x, results=each).pruned() for x, each in zip(regions, results, strict=True)]
            live = {y for x in pruned for each in (x.results, *(z.operands for z in x.ops)) for y in each}
            read = {n for x in regions for n, input in enumerate(x.inputs) if input in live}
            if not flags or read & changed <= kept:
                break
            kept |= read & changed
        order = [*sorted(kept), *sorted(read - kept)]
        slim = control.with_regions((replace(x, inputs=tuple(x.inputs[n] for n in order)) for x in pruned), len(kept))
        new = builder.add_results(slim, operands[0], *(given[n] for n in order))
        return [new[order.index(n)] if n in kept else given[n] for n in range(control.carried)]

    return replace_controls(graph, trim)


def zeros(builder: Builder, type: TensorType) -> Op:
    """For a carried value that nothing reads before it is first set."""
    zero = builder.add(Constant(np.zeros((), type.dtype)))
    return builder.add(Broadcast(type.shape), zero) if type.rank else zero


def broken_condition(condition: Condition) -> Check:
    """What fails where a region is entered against one of its conditions."""
    cause = "an index leaves the range that the loop was compiled for; call the original function on such data"
    return Check(BRANCH, f"{condition.place or 'a loop'}: {cause}")


def structure(operator: Operator) -> Hashable:
    """Equal for operators that compute the same. A region itself is equal only to itself."""
    if not isinstance(operator, Control):
        return operator

    def spelled(region: Graph) -> Hashable:
        numbers = {op: number for number, op in enumerate((*region.inputs, *region.ops))}
        ops = tuple((structure(op.operator), *map(numbers.get, op.operands)) for op in region.ops)
        return region.sizes, ops, *map(numbers.get, region.results)

    return operator.mnemonic, operator.carried, *map(spelled, operator.regions)

"""The IR's structured control flow (`if`, `while` and `for`), and helpers that build, rewrite and clean it up.

Each operator holds its bodies as *regions*: nested graphs that see only their own inputs. The operator's first operand
is the condition or the trip count. Next come the *carried* values (a loop's loop-carried variables, or what an `if` may
change), and then the values that the regions only read. A region takes both kinds as inputs, and returns new carried
values. The final carried values are the op's results, and a separate `Result` op stands for each.

A `for` may declare its index as a *named size*, a symbolic integer that shapes and slice bounds can use. A region's
`sizes` holds that index, and the *conditions* that the region was compiled under: inequalities such as `n-1-i0 >= 0`,
which are checked when the region is entered.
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

#: The types of a condition and of a trip count: a bool scalar and an i64 scalar.
FLAG, COUNT = TensorType(BOOL, ()), TensorType(INDEX, ())

#: A callback that runs a region on its inputs. The last argument is the iteration number.
RunRegion = Callable[[Graph, Sequence[Array], int], list[Array]]


@dataclass(frozen=True)
class Control(Bundled):
    """The base class of loops and branches. `Bundled` is the base class of all operators with several results."""

    #: The type of the first operand: a condition or a trip count.
    head: ClassVar[TensorType]
    #: The types that a region returns before the carried values. A loop's body returns whether to continue.
    flags: ClassVar[tuple[TensorType, ...]] = ()
    #: How many of the operands after the first are carried.
    carried: int

    @functools.cached_property
    def has_effect(self) -> bool:  # type: ignore[override]
        return any(op.operator.has_effect for region in self.regions for op in region.ops)

    @functools.cached_property
    def depth(self) -> int:
        """How deep loops and branches nest here, counting this one."""
        return 1 + max((inner.depth for region in self.regions for _, inner in controls(region)), default=0)

    @property
    def regions(self) -> list[Graph]:
        return [getattr(self, name) for name in self.region_names]

    def with_regions(self, regions: Iterable[Graph], carried: int | None = None) -> Control:
        """Returns a copy with other regions, and optionally another number of carried values."""
        named = dict(zip(self.region_names, regions, strict=True))
        return replace(self, carried=self.carried if carried is None else carried, **named)

    def result_types(self, *operands: TensorType) -> Sequence[TensorType]:
        """Returns the types of the carried values, after checking that the operands and the regions agree."""
        inputs = operands[1:]
        require(operands[:1] == (self.head,), f"the first operand must be {self.head}")
        require(0 <= self.carried <= len(inputs), f"it cannot carry {self.carried} of {len(inputs)} values")
        for region in self.regions:
            require(tuple(op.type for op in region.inputs) == inputs, "a region's inputs must be like the operands")
            returned = (*self.flags, *inputs[: self.carried])
            fits = tuple(op.type for op in region.results) == returned and not region.writes
            require(fits, f"a region must write to no input, and return ({', '.join(map(str, returned))})")
            require(all(x.relation == ">=" for x in region.sizes.conditions), "a region's conditions must use >=")
            # A `for` may declare one named size, and a `while` or an `if` none.
            require(len(region.sizes.values) <= isinstance(self, For), "only a `for` declares a size, its index")
        return inputs[: self.carried]

    def infer(self, *operands: TensorType) -> TensorType:
        """Checks the operands and regions, and returns an empty placeholder type. `Result` ops give the values."""
        self.result_types(*operands)
        return TensorType(BYTE, (0,))

    def extracts(self, *operands: TensorType) -> list[Extract]:
        return [Result(number, x.dtype, x.shape) for number, x in enumerate(self.result_types(*operands))]

    def results(self, *operands: Array) -> Sequence[Array]:
        raise IRError(f"only the interpreter can evaluate a `{self.mnemonic}`; call it on the whole graph")

    @abstractmethod
    def run(self, operands: Sequence[Array], run_region: RunRegion, max_iterations: int | None) -> list[Array]:
        """Executes the operator for the interpreter, and returns the final carried values.

        A loop stops after at most `max_iterations` iterations, unless that is None.
        """


@dataclass(frozen=True)
class If(Control):
    """Runs `then` if its first operand is true, and else `otherwise`."""

    mnemonic = "if"
    region_names = "then", "otherwise"
    head = FLAG
    then: Graph
    otherwise: Graph

    def run(self, operands: Sequence[Array], run_region: RunRegion, max_iterations: int | None) -> list[Array]:
        return run_region(self.then if operands[0] else self.otherwise, operands[1:], 0)


@dataclass(frozen=True)
class Loop(Control):
    """The base class of `While` and `For`. The body's first result says whether the loop continues."""

    region_names = ("body",)
    flags = (FLAG,)
    body: Graph
    #: Identifies the loop in the record of what tuning chose (`Plan`), which may list precisions for its iterations.
    key: str = field(default="", compare=False)
    #: How the `stage-loops` pass made sure that the loop still ends at lower precision: `CONVERGING` if the loop
    #: monitors the value in its stopping test, or `CAPPED` if it only has a limit on iterations. It is empty for a loop
    #: that the pass has not changed.
    watch: str = ""

    def run(self, operands: Sequence[Array], run_region: RunRegion, max_iterations: int | None) -> list[Array]:
        first, *values = operands
        # A `while` whose condition is true has no bound. A false condition counts as a trip count of 0.
        iterations = itertools.count() if first.dtype == BOOL and first else range(int(first))
        for iteration in itertools.islice(iterations, max_iterations):
            continues, *values[: self.carried] = run_region(self.body, values, iteration)
            if not continues:
                break
        return values[: self.carried]


@dataclass(frozen=True)
class While(Loop):
    """A loop that repeats until its body returns false. Its first operand says whether it runs at all."""

    mnemonic = "while"
    head = FLAG


@dataclass(frozen=True)
class For(Loop):
    """A counted loop, whose first operand is the maximum trip count.

    If the body declares a named size, that is the iteration number, from 0.
    """

    mnemonic = "for"
    head = COUNT


#: The values of `Loop.watch`.
CONVERGING, CAPPED = "converging", "capped"


def controls(graph: Graph) -> list[tuple[Op, Control]]:
    """Returns the graph's top-level loops and branches, each as its op and its operator."""
    return [(op, op.operator) for op in graph.ops if isinstance(op.operator, Control)]


def in_region(region: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Applies `transform` to a region, with the region's loop index and conditions in scope.

    If the transform makes a comparison on the index that cannot be proved, the outcome that it relied on is added to
    the region's conditions.
    """
    with within(region.sizes) as scope:
        return replace(transform(region), sizes=scope.sizes)


def map_regions(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Applies `transform` to each region of the graph's top-level loops and branches."""
    return _rewrite(graph, transform, lambda *_: None) if controls(graph) else graph


def rewrite_all(graph: Graph, rule: Callable[[Builder, Op, tuple[Op, ...]], Op | None]) -> Graph:
    """As `Graph.rewrite`, but recursive: `rule` also sees the ops inside loops and branches.

    `rule` is not called on the loops and branches themselves.
    """
    return _rewrite(graph, lambda region: rewrite_all(region, rule), rule)


def _rewrite(graph: Graph, transform: Callable[[Graph], Graph], rule: Callable[..., Op | None]) -> Graph:
    """Transforms the regions of loops and branches, and applies the rule to the other ops."""

    def dispatch(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if not isinstance(op.operator, Control):
            return rule(builder, op, operands)
        return builder.add(op.operator.with_regions(in_region(x, transform) for x in op.operator.regions), *operands)

    return graph.rewrite(dispatch)


def replace_controls(graph: Graph, rule: Callable[[Builder, Op, tuple[Op, ...]], Sequence[Op | None] | None]) -> Graph:
    """Rewrites the graph's top-level loops and branches.

    `rule` is called as in `Graph.rewrite`. It returns a replacement for each of the op's results, or None to keep the
    op.
    """
    replaced: dict[Op, Sequence[Op | None]] = {}

    def dispatch(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if isinstance(op.operator, Control) and (results := rule(builder, op, operands)) is not None:
            replaced[op] = results
            return op
        # Each `Result` op of a replaced loop or branch becomes the replacement with its index, which is `offset`.
        is_replaced = isinstance(op.operator, Result) and op.operands[0] in replaced
        return replaced[op.operands[0]][vars(op.operator)["offset"]] if is_replaced else None

    return graph.rewrite(dispatch) if controls(graph) else graph


def inline(builder: Builder, region: Graph, operands: Sequence[Op]) -> list[Op]:
    """Appends a copy of a region's ops, with `operands` in place of its inputs, and returns its results."""
    # This drops the region's index and conditions, and `region_at` makes a fresh copy of each op.
    region = replace(region, sizes=NO_SIZES).region_at({})
    new, location = dict(zip(region.inputs, operands, strict=True)), builder.location
    for op in region.ops:
        builder.location = op.location
        new[op] = builder.add(op.operator, *map(new.__getitem__, op.operands))
    builder.location = location
    return [new[op] for op in region.results]


def new_region(like: Sequence[Op], location: Location | None) -> GraphBuilder:
    """Returns a builder for a region, with one input for each op in `like`, of the same type."""
    builder = GraphBuilder("")
    builder.location = location
    for number, op in enumerate(like):
        builder.input(str(number), op.type)
    return builder


@dataclass
class OpenRegion:
    """A region under construction, whose ops may still read values of the enclosing graph directly."""

    ops: Sequence[Op]
    results: Sequence[Op] = ()
    sizes: Sizes = NO_SIZES

    def free(self) -> list[Op]:
        """Returns the free variables: the values that it reads from outside, each once."""
        own, read = {*self.ops}, (*(x for op in self.ops for x in op.operands), *self.results)
        return [*dict.fromkeys(x for x in read if x not in own)]

    def closed(self, inputs: Sequence[Op], is_repeated: Callable[[Op], bool] = lambda op: False) -> Graph:
        """Returns the region as a self-contained graph, with an input for each value in `inputs`.

        Any other outside value that the region reads is recomputed inside it. A value in `inputs` is also recomputed if
        `is_repeated` is true for it. That keeps a constant a constant in the region, so that a back end can pack it for
        a matrix product once, and not in each iteration.
        """
        builder = new_region(inputs, None)
        # If a value appears twice in `inputs`, the region reads the first of its two inputs.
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
    """Turns the open regions of one loop or branch into graphs that all have the same inputs.

    Returns the graphs, and the outside values that the op must take as operands after the carried ones. Values for
    which `is_repeated` is true are recomputed inside instead.
    """
    free = dict.fromkeys(op for region in regions for op in region.free())
    read = [op for op in free if op not in carried and not is_repeated(op)]
    return [region.closed([*carried, *read], is_repeated) for region in regions], read


def loop_index(count: int | None, place: str) -> Sizes:
    """Returns the `Sizes` that declare the index of a `for`, under an unused name such as `i0`.

    If the trip count `count` is given, they include the bound `index < count`, attributed to the source line `place`.
    """
    name = next(name for number in itertools.count() if not is_known(Size.named(name := f"i{number}")))
    if count is None:
        return Sizes(((name, 0),))
    # Each bound is at least 0. A symbolic count also gets `count >= 1`, which holds whenever the body runs.
    bounds = [count - 1 - Size.named(name)]
    if type(count) is Size:
        bounds.append(count - 1)
    # The index's example value, which heuristics use, is the middle iteration of the call being compiled.
    return Sizes(((name, max(current(count) // 2, 0)),), tuple(Condition(x, ">=", place) for x in bounds))


def add_if(
    builder: Builder,
    condition: Op,
    carried: Sequence[Op],
    read: Sequence[Op],
    *branches: Callable[[GraphBuilder, Sequence[Op]], Iterable[Op]] | None,
) -> list[Op]:
    """Appends an `if`, and returns its results.

    `branches` are two callbacks, for `then` and `otherwise`. Each gets the region's builder and its inputs (`carried`,
    then `read`), and returns the new carried values. None in place of a callback leaves them unchanged.
    """
    builders = [new_region([*carried, *read], builder.location) for _ in branches]
    regions = (
        x.finish(branch(x, x.inputs) if branch else x.inputs[: len(carried)])
        for x, branch in zip(builders, branches, strict=True)
    )
    return builder.add_results(If(len(carried), *regions), condition, *carried, *read)


def trimmed(graph: Graph) -> Graph:
    """Removes dead ops, and the values that loops and branches carry or read needlessly, until nothing changes."""
    count = None
    while controls(graph := graph.pruned()) and count != (count := _operand_count(graph)):
        graph = _trimmed_once(graph)
    return graph


def _trimmed_once(graph: Graph) -> Graph:
    return _trim_operands(map_regions(graph, _trimmed_once)).pruned()


def _operand_count(graph: Graph) -> int:
    """Counts operands and carried values, inside regions too. `trimmed` stops when the count stays the same."""
    return sum(len(op.operands) + vars(op.operator).get("carried", 0) for op in graph.walk())


def _trim_operands(graph: Graph) -> Graph:
    """Drops the unneeded operands of the graph's top-level loops and branches.

    A value stays carried only if a region changes it, and its result is used or a later iteration reads it.
    """
    # Each pair is a loop or a branch, and the index of a result of it that the graph uses.
    used = {(op.operands[0], op.operator.offset) for op in graph.ops if isinstance(op.operator, Result)}

    def trim(builder: Builder, op: Op, operands: tuple[Op, ...]) -> list[Op | None]:
        control = op.operator
        assert isinstance(control, Control)
        regions, flags, given = control.regions, len(control.flags), operands[1:]
        # `changed`, `kept` and `read` hold indices into `given`: the values that a region changes, the values that stay
        # carried, and the values that the regions still read.
        changed = {n for x in regions for n in range(control.carried) if x.results[flags + n] is not x.inputs[n]}
        kept, read = {n for n in changed if (op, n) in used}, set[int]()
        while True:
            results = [(*x.results[:flags], *(x.results[flags + n] for n in sorted(kept))) for x in regions]
            pruned = [replace(x, results=each).pruned() for x, each in zip(regions, results, strict=True)]
            live = {y for x in pruned for each in (x.results, *(z.operands for z in x.ops)) for y in each}
            read = {n for x in regions for n, input in enumerate(x.inputs) if input in live}
            # In a loop (`flags` is not empty), a changed value that the body reads must stay carried. Carrying it can
            # make the body read more values, so this repeats until nothing is added.
            if not flags or read & changed <= kept:
                break
            kept |= read & changed
        order = [*sorted(kept), *sorted(read - kept)]
        smaller = control.with_regions(
            (replace(x, inputs=tuple(x.inputs[n] for n in order)) for x in pruned), len(kept)
        )
        new = builder.add_results(smaller, operands[0], *(given[n] for n in order))
        # A value that is not kept is either unchanged or unused, so its initial value can replace its result.
        return [new[order.index(n)] if n in kept else given[n] for n in range(control.carried)]

    return replace_controls(graph, trim)


def zeros(builder: Builder, type: TensorType) -> Op:
    """Appends a tensor of zeros, as the initial value of a carried variable that is set before it is read."""
    zero = builder.add(Constant(np.zeros((), type.dtype)))
    return builder.add(Broadcast(type.shape), zero) if type.rank else zero


def broken_condition(condition: Condition) -> Check:
    """Returns a `Check` operator with the error to raise if a region is entered while `condition` is false."""
    cause = "an index leaves the range that the loop was compiled for; call the original function on such data"
    return Check(BRANCH, f"{condition.place or 'a loop'}: {cause}")


def structure(operator: Operator) -> Hashable:
    """Returns a hashable key that is equal for operators that compute the same thing.

    An operator is usually its own key. Graphs compare by identity, so the key of a loop or a branch lists the ops of
    its regions instead.
    """
    if not isinstance(operator, Control):
        return operator

    def region_key(region: Graph) -> Hashable:
        numbers = {op: number for number, op in enumerate((*region.inputs, *region.ops))}
        ops = tuple((structure(op.operator), *map(numbers.get, op.operands)) for op in region.ops)
        return region.sizes, ops, *map(numbers.get, region.results)

    return operator.mnemonic, operator.carried, *map(region_key, operator.regions)

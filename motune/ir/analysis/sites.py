"""Sites, and the flow of data between them.

A site is the set of float products that share a key, so one line in a loop is one site with many executions.
Sites are numbered from 1 by first execution, and execution 2 of site 3 is `3_2`.

The flow is found in one walk that gives each value the set of sites it was made from, as a bit mask.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import networkx as nx

from motune.ir.analysis.constants import constant_sides
from motune.ir.control import Control, Loop, rewrite_all
from motune.ir.graph import Builder, Graph, Location, Op
from motune.ir.op import Block
from motune.ir.ops import MatMul, Result, Slice, Update
from motune.ir.plan import LEVEL, Plan
from motune.ir.sizes import is_known, is_symbolic, substituted
from motune.levels import Level, level_named, native_level

Node = TypeVar("Node", bound=Hashable)

#: The key of the guard's own products, which are no sites.
PROBE_KEY = "(guard)"
_FEW_ROWS = 16

#: How many written regions of one value are told apart. It keeps the walk linear; older ones blur together.
_MAX_PATCHES = 256


@dataclass(frozen=True)
class Site:
    id: int
    #: Equal in every graph of one program, whatever the input shapes.
    key: str
    executions: tuple[Op, ...]
    #: For an execution in a loop, the indices of a typical turn.
    indices: Mapping[Op, Mapping[str, int]] = field(default_factory=dict, compare=False)

    def extents(self, execution: Op) -> tuple[int, ...]:
        """The batch extents, then M, K and N."""
        *batch, m, n = execution.type.shape
        extents = (*batch, m, execution.operands[0].type.shape[-1], n)
        return substituted(extents, self.indices.get(execution, {}))

    @property
    def location(self) -> Location | None:
        return self.executions[0].location

    @property
    def level(self) -> Level:
        """The level at which the graph has the site: the most accurate, where its executions differ."""
        return min(map(level_of, self.executions), key=lambda level: level.nominal_error)


def is_float_product(op: Op) -> bool:
    return isinstance(op.operator, MatMul) and op.type.dtype.kind == "f"


def level_of(product: Op) -> Level:
    assert isinstance(product.operator, MatMul)
    return level_named(product.operator.level) if product.operator.level else native_level(product.type.dtype)


def needs_constant(op: Op) -> bool:
    """Whether the op is a product at a level that rounds a constant operand ahead of time."""
    return isinstance(op.operator, MatMul) and bool(op.operator.level) and level_of(op).needs_constant


def can_take(product: Op, level: Level) -> bool:
    return level.accepts(native_level(product.type.dtype), has_constant_matrix=bool(constant_sides(product)))


def has_few_rows(product: Op) -> bool:
    """Whether it multiplies a constant by a few vectors, or another matrix by one."""
    for side in constant_sides(product)[:1]:
        other = product.operands[side == "a"]
        if not is_known(other.type):
            return False
        return other.type.size // product.operands[0].type.shape[-1] <= _FEW_ROWS
    return product.type.shape[-2] == 1


def planned_levels(graph: Graph, plan: Plan) -> dict[Op, Level]:
    """The level of each execution. It keeps its own where the plan names none that it can take."""
    names = plan.of_kind(LEVEL)

    def level(key: str, op: Op) -> Level:
        planned = level_named(names[key]) if key in names else None
        return planned if planned and can_take(op, planned) else level_of(op)

    return {op: level(site.key, op) for site in sites(graph) for op in site.executions}


def at_level(product: Op, level: Level) -> MatMul:
    """The product's operator, at a level that it can take."""
    assert isinstance(product.operator, MatMul)
    operator = replace(product.operator, level=str(level))
    sides = constant_sides(product) if level.needs_constant else ["b"]
    return operator if operator.weights in sides else replace(operator, weights=sides[0])


def update_products(graph: Graph, change: Callable[[Op, MatMul], MatMul | None]) -> Graph:
    """The graph with a new operator for each product, in loops and branches too. None leaves one as it is."""

    def rule(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        changed = change(op, op.operator) if isinstance(op.operator, MatMul) else None
        return builder.add(changed, *operands) if changed else None

    return rewrite_all(graph, rule)


def with_level(graph: Graph, level: Level | None) -> Graph:
    """The graph with each product at a level, or else at its own, and not under the guard."""

    def assign(op: Op, _: MatMul) -> MatMul | None:
        if op.type.dtype.kind != "f":
            return None
        product = at_level(op, level if level and can_take(op, level) else native_level(op.type.dtype))
        return replace(product, limits=(), cell=-1)

    return update_products(graph, assign)


def sites(graph: Graph) -> tuple[Site, ...]:
    """The graph's sites, in the order of their ids."""
    groups: dict[str | Op, list[Op]] = {}
    indices: dict[Op, Mapping[str, int]] = {}

    def collect(block: Block, turn: Mapping[str, int]) -> None:
        for op in block.ops:
            if isinstance(op.operator, MatMul) and op.type.dtype.kind == "f" and op.operator.key != PROBE_KEY:
                groups.setdefault(op.operator.key or op, []).append(op)
                indices[op] = turn
            for region in op.regions if isinstance(op.operator, Control) else ():
                collect(region, {**turn, **dict(region.sizes.values)})

    collect(graph, {})

    def spare_key(id: int) -> str:
        key = f"#{id}"
        while key in groups:
            key = f"#{key}"
        return key

    return tuple(
        Site(id, key if isinstance(key, str) else spare_key(id), tuple(executions), indices)
        for id, (key, executions) in enumerate(groups.items(), 1)
    )


def execution_ids(graph: Graph) -> dict[Op, str]:
    """Each execution's id, in the order in which they run."""
    ids = {op: f"{site.id}_{n}" for site in sites(graph) for n, op in enumerate(site.executions, 1)}
    return {op: ids[op] for op in graph.walk() if op in ids}


def related(graph: Graph) -> nx.DiGraph[int]:
    """Site ids, with an edge a→b where b reads what a wrote, directly or through ops that are no sites."""
    return _flow(graph, _site_ids(graph))[0]


def related_executions(graph: Graph) -> nx.DiGraph[str]:
    """The same relation between single executions. It follows one turn of each loop, so it has no cycles."""
    return _flow(graph, execution_ids(graph), one_turn=True)[0]


def output_sites(graph: Graph) -> list[set[int]]:
    """For each of `graph.outputs`, the sites whose results reach it without passing through another site."""
    return _flow(graph, _site_ids(graph))[1]


def _site_ids(graph: Graph) -> dict[Op, int]:
    return {op: site.id for site in sites(graph) for op in site.executions}


@dataclass(frozen=True, slots=True)
class _Box:
    """The first and last index of a region along each axis."""

    bounds: tuple[tuple[int, int], ...]
    #: Whether the region holds every element between its bounds.
    is_dense: bool

    @classmethod
    def around(cls, region: Slice) -> _Box:
        axes = list(zip(region.starts, region.sizes, region.steps, strict=True))
        ends = [(start, start + (size - 1) * step) for start, size, step in axes]
        is_dense = all(abs(step) == 1 or size == 1 for _, size, step in axes)
        return cls(tuple((min(end), max(end)) for end in ends), is_dense)

    def overlaps(self, other: _Box) -> bool:
        return all(a <= z and y <= b for (a, b), (y, z) in zip(self.bounds, other.bounds, strict=True))

    def covers(self, other: _Box) -> bool:
        pairs = zip(self.bounds, other.bounds, strict=True)
        return self.is_dense and all(a <= y and z <= b for (a, b), (y, z) in pairs)


@dataclass(frozen=True, slots=True)
class _Origin:
    """What a value was made from: a mask per region written into it, newest first, and one for the rest."""

    rest: int = 0
    patches: tuple[tuple[_Box, int], ...] = ()

    def whole(self) -> int:
        mask = self.rest
        for _, written in self.patches:
            mask |= written
        return mask

    def read(self, box: _Box) -> int:
        mask = 0
        for patch, written in self.patches:
            if patch.overlaps(box):
                mask |= written
                if patch.covers(box):
                    return mask
        return mask | self.rest

    def write(self, box: _Box, mask: int) -> _Origin:
        patches = ((box, mask), *(patch for patch in self.patches if not box.covers(patch[0])))
        return _Origin(_Origin(self.rest, patches[_MAX_PATCHES:]).whole(), patches[:_MAX_PATCHES])


def _flow(graph: Graph, labels: Mapping[Op, Node], one_turn: bool = False) -> tuple[nx.DiGraph[Node], list[set[Node]]]:
    """The edges between the labels of products, and the labels that reach each output."""
    nodes = list(dict.fromkeys(labels.values()))
    bits = {node: 1 << index for index, node in enumerate(nodes)}
    reads = dict.fromkeys(nodes, 0)

    def follow(block: Graph, inputs: Sequence[int]) -> list[int]:
        origins, carried = dict(zip(block.inputs, map(_Origin, inputs), strict=True)), dict[Op, list[int]]()
        for op in block.ops:
            operands = [origins[operand] for operand in op.operands]
            origins[op] = _origin(op, operands)
            if isinstance(op.operator, Control):
                carried[op] = through(op.operator, [each.whole() for each in operands])
            elif isinstance(op.operator, Result):
                origins[op] = _Origin(carried[op.operands[0]][op.operator.offset])
            elif op in labels:
                reads[labels[op]] |= origins[op].rest
                origins[op] = _Origin(bits[labels[op]])
        return [origins[output].whole() for output in block.outputs]

    def through(control: Control, operands: Sequence[int]) -> list[int]:
        """What decides whether a region runs reaches all that it carries."""
        deciding, masks = operands[0], [*operands[1:]]
        while True:
            before = [*masks]
            for results in [follow(region, before) for region in control.regions]:
                deciding |= sum(results[: len(control.flags)])
                for number, mask in enumerate(results[len(control.flags) :]):
                    masks[number] |= mask
            if one_turn or masks == before or not isinstance(control, Loop):
                return [mask | deciding for mask in masks]

    outputs = follow(graph, [0] * len(graph.inputs))
    flow: nx.DiGraph[Node] = nx.DiGraph()
    flow.add_nodes_from(nodes)
    flow.add_edges_from((source, node) for node, mask in reads.items() for source in _members(mask, nodes))
    return flow, [set(_members(mask, nodes)) for mask in outputs]


def _origin(op: Op, operands: Sequence[_Origin]) -> _Origin:
    if op.type.size == 0:
        return _Origin()
    is_fixed = isinstance(op.operator, Slice | Update) and not is_symbolic(op.operator, op.operands[-1].type)
    if is_fixed and isinstance(op.operator, Slice):
        return _Origin(operands[0].read(_Box.around(op.operator)))
    if is_fixed and isinstance(op.operator, Update):
        (base, value), written = operands, op.operands[1].type
        box = _Box.around(op.operator.region(written.shape))
        if written.size == op.type.size:
            return _Origin(value.whole())
        return base.write(box, value.whole()) if written.size else base
    mask = 0
    for operand in operands:
        mask |= operand.whole()
    return _Origin(mask)


def _members(mask: int, nodes: Sequence[Node]) -> Iterator[Node]:
    while mask:
        index = mask.bit_length() - 1
        yield nodes[index]
        mask ^= 1 << index

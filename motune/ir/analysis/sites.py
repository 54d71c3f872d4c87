"""Finds a graph's sites, sets their precision levels, and computes the data flow between them.

A *site* is the unit for which tuning picks a *level*, a precision such as `bf16` or `int8`. It is the set of float
matrix products that share a *key*, a string that the front end derives from their place in the source. One source line
in an unrolled loop is thus one site with many *executions*. Sites are numbered from 1 by first execution, and execution
2 of site 3 has the id `3_2`. A `Plan` records the level that tuning chose for each key.

The data flow is found in one forward walk. It gives each value a *provenance*: the nearest sites that the value was
computed from, as a bit mask.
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

#: The key of the products that the compiler adds itself, for the run-time error check (the *guard*) or for iterative
#: refinement. These products are not sites.
HELPER_KEY = "(guard)"
#: A product of a constant matrix with at most this many vectors has "few rows".
_FEW_ROWS = 16

#: How many separately written slices of one value keep their own provenance. Older slices are merged with the rest of
#: the value, which keeps the walk's time linear.
_MAX_PATCHES = 256


@dataclass(frozen=True)
class Site:
    """One site: its number, its key, and the `matmul` ops that execute it."""

    id: int
    #: Identifies the site in every graph of one program, whatever the input shapes.
    key: str
    executions: tuple[Op, ...]
    #: For each execution inside a loop, the values of the loop indices in a typical iteration.
    indices: Mapping[Op, Mapping[str, int]] = field(default_factory=dict, compare=False)

    def extents(self, execution: Op) -> tuple[int, ...]:
        """Returns an execution's batch extents, followed by its M, K and N."""
        *batch, m, n = execution.type.shape
        extents = (*batch, m, execution.operands[0].type.shape[-1], n)
        return substituted(extents, self.indices.get(execution, {}))

    @property
    def location(self) -> Location | None:
        return self.executions[0].location

    @property
    def level(self) -> Level:
        """The site's level in this graph. If its executions differ, this is the most accurate of their levels."""
        return min(map(level_of, self.executions), key=lambda level: level.nominal_error)


def is_float_product(op: Op) -> bool:
    return isinstance(op.operator, MatMul) and op.type.dtype.kind == "f"


def level_of(product: Op) -> Level:
    """Returns the level that a product is set to, or else the native precision of its dtype."""
    assert isinstance(product.operator, MatMul)
    return level_named(product.operator.level) if product.operator.level else native_level(product.type.dtype)


def needs_constant(op: Op) -> bool:
    """Whether the op is a product at a level that rounds a constant operand ahead of time."""
    return isinstance(op.operator, MatMul) and bool(op.operator.level) and level_of(op).needs_constant


def can_take(product: Op, level: Level) -> bool:
    """Whether the product can run at this level, given its dtype and whether an operand is constant."""
    return level.accepts(native_level(product.type.dtype), has_constant_matrix=bool(constant_sides(product)))


def has_few_rows(product: Op) -> bool:
    """Whether the product multiplies a constant matrix by a few vectors or, with no constant, has a single row.

    Such a product wants different kernels, and often a different level, than the same site with many rows.
    """
    for side in constant_sides(product)[:1]:
        # `other` is the operand that is not the constant matrix. Its elements form vectors of length K.
        other = product.operands[side == "a"]
        # The shape mentions a symbolic size that is not in scope, such as the index of a loop.
        if not is_known(other.type):
            return False
        return other.type.size // product.operands[0].type.shape[-1] <= _FEW_ROWS
    return product.type.shape[-2] == 1


def planned_levels(graph: Graph, plan: Plan) -> dict[Op, Level]:
    """Returns the level that `plan` gives each execution.

    An execution keeps its current level if the plan has no level for its site, or if it cannot run at the planned
    level.
    """
    names = plan.of_kind(LEVEL)

    def level(key: str, op: Op) -> Level:
        planned = level_named(names[key]) if key in names else None
        return planned if planned and can_take(op, planned) else level_of(op)

    return {op: level(site.key, op) for site in sites(graph) for op in site.executions}


def at_level(product: Op, level: Level) -> MatMul:
    """Returns the product's operator set to `level`. The product must be able to run at that level.

    If the level rounds a constant operand ahead of time, the operator's `weights` ("a" or "b") is set to name an
    operand that is constant. For any other level, `weights` is reset to its default, "b".
    """
    assert isinstance(product.operator, MatMul)
    operator = replace(product.operator, level=str(level))
    sides = constant_sides(product) if level.needs_constant else ["b"]
    return operator if operator.weights in sides else replace(operator, weights=sides[0])


def update_products(graph: Graph, change: Callable[[Op, MatMul], MatMul | None]) -> Graph:
    """Replaces the operator of each product, in loops and branches too, by what `change` returns. None keeps it."""

    def rule(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        changed = change(op, op.operator) if isinstance(op.operator, MatMul) else None
        return builder.add(changed, *operands) if changed else None

    return rewrite_all(graph, rule)


def with_level(graph: Graph, level: Level | None) -> Graph:
    """Returns the graph with every float product at `level`, and with the guard's error checks on them removed.

    A product runs at its native precision if `level` is None, or if the product cannot run at `level`.
    """

    def assign(op: Op, _: MatMul) -> MatMul | None:
        if op.type.dtype.kind != "f":
            return None
        product = at_level(op, level if level and can_take(op, level) else native_level(op.type.dtype))
        # With no limits and no accumulator (`cell`), the guard does not measure the product.
        return replace(product, limits=(), cell=-1)

    return update_products(graph, assign)


def sites(graph: Graph) -> tuple[Site, ...]:
    """The graph's sites, in the order of their ids."""
    groups: dict[str | Op, list[Op]] = {}
    indices: dict[Op, Mapping[str, int]] = {}

    def collect(block: Block, loop_indices: Mapping[str, int]) -> None:
        for op in block.ops:
            if isinstance(op.operator, MatMul) and op.type.dtype.kind == "f" and op.operator.key != HELPER_KEY:
                # A product without a key forms a site by itself.
                groups.setdefault(op.operator.key or op, []).append(op)
                indices[op] = loop_indices
            for region in op.regions if isinstance(op.operator, Control) else ():
                collect(region, {**loop_indices, **dict(region.sizes.values)})

    collect(graph, {})

    def spare_key(id: int) -> str:
        """Returns an unused key, such as `#3`, for a product that has none."""
        key = f"#{id}"
        while key in groups:
            key = f"#{key}"
        return key

    return tuple(
        Site(id, key if isinstance(key, str) else spare_key(id), tuple(executions), indices)
        for id, (key, executions) in enumerate(groups.items(), 1)
    )


def execution_ids(graph: Graph) -> dict[Op, str]:
    """Returns each execution's id, such as `3_2`, in the order in which they run."""
    ids = {op: f"{site.id}_{n}" for site in sites(graph) for n, op in enumerate(site.executions, 1)}
    return {op: ids[op] for op in graph.walk() if op in ids}


def related(graph: Graph) -> nx.DiGraph[int]:
    """Returns a graph of site ids, with an edge a→b where b reads a's result, directly or through non-site ops."""
    return _data_flow(graph, _site_ids(graph))[0]


def related_executions(graph: Graph) -> nx.DiGraph[str]:
    """As `related`, but between execution ids. It follows one iteration of each loop, so it has no cycles."""
    return _data_flow(graph, execution_ids(graph), one_iteration=True)[0]


def output_sites(graph: Graph) -> list[set[int]]:
    """For each of `graph.outputs`, the sites whose results reach it without passing through another site."""
    return _data_flow(graph, _site_ids(graph))[1]


def _site_ids(graph: Graph) -> dict[Op, int]:
    return {op: site.id for site in sites(graph) for op in site.executions}


@dataclass(frozen=True, slots=True)
class _Box:
    """The bounding box of a slice: its lowest and highest index along each axis."""

    bounds: tuple[tuple[int, int], ...]
    #: Whether the slice includes every element between its bounds.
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
class _Provenance:
    """The sites that a value was computed from, as bit masks, tracked separately for each slice written into it.

    `patches` has the box and the mask of each written slice, newest first. `rest` is the mask of all other elements.
    After `x[:4] = a @ b`, a read of `x[4:]` therefore does not depend on that product.
    """

    rest: int = 0
    patches: tuple[tuple[_Box, int], ...] = ()

    def whole(self) -> int:
        """Returns the mask for the entire value."""
        mask = self.rest
        for _, written in self.patches:
            mask |= written
        return mask

    def read(self, box: _Box) -> int:
        """Returns the mask for the elements in `box`."""
        mask = 0
        for patch, written in self.patches:
            if patch.overlaps(box):
                mask |= written
                if patch.covers(box):
                    return mask
        return mask | self.rest

    def write(self, box: _Box, mask: int) -> _Provenance:
        """Returns the provenance after `box` is overwritten by data with this mask."""
        patches = ((box, mask), *(patch for patch in self.patches if not box.covers(patch[0])))
        return _Provenance(_Provenance(self.rest, patches[_MAX_PATCHES:]).whole(), patches[:_MAX_PATCHES])


def _data_flow(
    graph: Graph, labels: Mapping[Op, Node], one_iteration: bool = False
) -> tuple[nx.DiGraph[Node], list[set[Node]]]:
    """Returns the data-flow graph between labelled products, and the set of labels that reach each output.

    `labels` maps each product to its node: a site id or an execution id. Loops are followed to a fixed point, or only
    once with `one_iteration`.
    """
    nodes = list(dict.fromkeys(labels.values()))
    bits = {node: 1 << index for index, node in enumerate(nodes)}
    # For each node, the mask of the nodes whose results it reads.
    reads = dict.fromkeys(nodes, 0)

    def walk_block(block: Graph, inputs: Sequence[int]) -> list[int]:
        """Propagates masks from a block's inputs to its outputs, and records in `reads` what each product reads."""
        # `origins` has each value's provenance, and `carried` the masks of the results of each loop or branch.
        origins, carried = dict(zip(block.inputs, map(_Provenance, inputs), strict=True)), dict[Op, list[int]]()
        for op in block.ops:
            operands = [origins[operand] for operand in op.operands]
            origins[op] = _provenance(op, operands)
            if isinstance(op.operator, Control):
                carried[op] = walk_control(op.operator, [each.whole() for each in operands])
            elif isinstance(op.operator, Result):
                origins[op] = _Provenance(carried[op.operands[0]][op.operator.offset])
            elif op in labels:
                # The product reads its operands' sites, and its result comes from this product alone.
                reads[labels[op]] |= origins[op].rest
                origins[op] = _Provenance(bits[labels[op]])
        return [origins[output].whole() for output in block.outputs]

    def walk_control(control: Control, operands: Sequence[int]) -> list[int]:
        """Returns the masks of a loop's or a branch's results. Each includes the sites that decide the path."""
        # The first operand is the condition or the trip count. A loop's body also returns a flag that ends the loop.
        deciding, masks = operands[0], [*operands[1:]]
        while True:
            before = [*masks]
            for results in [walk_block(region, before) for region in control.regions]:
                deciding |= sum(results[: len(control.flags)])
                for number, mask in enumerate(results[len(control.flags) :]):
                    masks[number] |= mask
            if one_iteration or masks == before or not isinstance(control, Loop):
                return [mask | deciding for mask in masks]

    outputs = walk_block(graph, [0] * len(graph.inputs))
    flow: nx.DiGraph[Node] = nx.DiGraph()
    flow.add_nodes_from(nodes)
    flow.add_edges_from((source, node) for node, mask in reads.items() for source in _members(mask, nodes))
    return flow, [set(_members(mask, nodes)) for mask in outputs]


def _provenance(op: Op, operands: Sequence[_Provenance]) -> _Provenance:
    """Returns an op's provenance from its operands'. Only slices and updates with fixed bounds are tracked by box."""
    if op.type.size == 0:
        return _Provenance()
    is_fixed = isinstance(op.operator, Slice | Update) and not is_symbolic(op.operator, op.operands[-1].type)
    if is_fixed and isinstance(op.operator, Slice):
        return _Provenance(operands[0].read(_Box.around(op.operator)))
    if is_fixed and isinstance(op.operator, Update):
        (base, value), written = operands, op.operands[1].type
        box = _Box.around(op.operator.region(written.shape))
        if written.size == op.type.size:
            return _Provenance(value.whole())
        return base.write(box, value.whole()) if written.size else base
    mask = 0
    for operand in operands:
        mask |= operand.whole()
    return _Provenance(mask)


def _members(mask: int, nodes: Sequence[Node]) -> Iterator[Node]:
    """Yields the nodes whose bits are set in `mask`."""
    while mask:
        index = mask.bit_length() - 1
        yield nodes[index]
        mask ^= 1 << index

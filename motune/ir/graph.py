"""`Graph`, the immutable SSA form of a program, and `Builder`, which constructs a graph op by op.

Every pass takes a `Graph` and returns a `Graph`, usually through `Graph.rewrite`. The fields are defined by `Block`, in
`op.py`. A *region* is a graph nested in an op, such as a loop's body. A *named size* is a symbolic extent or loop
index, whose value is known only at run time. A graph's `sizes` declares its named sizes, and the *conditions* on them,
such as `n >= 2`, under which the graph is valid.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from motune.ir.limits import require_operands, require_shape
from motune.ir.op import Block, Location, Op
from motune.ir.ops import Bundled, Constant, Input, Operator, SizeValue
from motune.ir.sizes import NO_SIZES, Sizes, assuming, is_symbolic, substituted, within
from motune.ir.text.printer import format_graph
from motune.ir.types import TensorType

__all__ = ["Builder", "Graph", "Location", "Op"]


class Graph(Block):
    """A program, or the body of an op that has a region."""

    def rewrite(self, rule: Callable[[Builder, Op, tuple[Op, ...]], Op | None]) -> Graph:
        """Rebuild the graph op by op.

        `rule` gets a builder placed at the op's source line, the old op and its new operands. It returns the
        op's replacement, or None to keep the op.
        """
        builder = Builder(self.name, self.inputs)
        new = {op: op for op in self.inputs}
        for op in self.ops:
            builder.location = op.location
            operands = tuple(new[operand] for operand in op.operands)
            new[op] = rule(builder, op, operands) or builder.keep(op, operands)
        writes = [(target, new[value]) for target, value in self.writes]
        return replace(
            builder.finish([new[result] for result in self.results], writes), plan=self.plan, sizes=self.sizes
        )

    def at(self, values: Mapping[str, int], sizes: Sizes = NO_SIZES) -> Graph:
        """Returns the graph with `values` substituted for its named sizes, as in `graph.at({"n": 8})`.

        A value is a number, or an expression over the names in `sizes`. Those names become the new graph's named sizes.
        """
        with assuming(sizes) as scope:
            return replace(self._substituted(values), plan=self.plan, sizes=scope.sizes)

    def _substituted(self, values: Mapping[str, int]) -> Graph:
        """Rebuilds every op with `values` substituted in its type, attributes and regions."""
        builder = Builder(self.name)
        new = {op: builder.input(vars(op.operator).get("name", ""), substituted(op.type, values)) for op in self.inputs}
        for op in self.ops:
            builder.location, operator = op.location, substituted(op.operator, values)
            if regions := {name: x for name in operator.region_names if (x := getattr(operator, name))}:
                operator = replace(operator, **{name: x.region_at(values) for name, x in regions.items()})  # type: ignore[type-var]
            # A `SizeValue` gives the program the values of named sizes. Once those are all numbers, it is a constant.
            if isinstance(operator, SizeValue) and not is_symbolic(operator):
                operator = Constant(operator.evaluate())
            new[op] = builder.add(operator, *map(new.__getitem__, op.operands))
        return builder.finish(map(new.__getitem__, self.results), [(new[x], new[value]) for x, value in self.writes])

    def region_at(self, values: Mapping[str, int]) -> Graph:
        """As `at`, for a region. The region's loop index stays symbolic, and every op in the result is a new object.

        Conditions that the substitution makes trivially true are dropped.
        """
        conditions = substituted(self.sizes.conditions, values)
        remaining = tuple(each for each in conditions if is_symbolic(each) or not each.holds({}))
        with within(Sizes(self.sizes.values, remaining)) as scope:
            return replace(self._substituted(values), sizes=scope.sizes)

    def pruned(self) -> Graph:
        """Returns the graph without dead ops, on which no output or side effect depends. Every input stays."""
        live = {*self.outputs, *(op for op in self.ops if op.operator.has_effect)}
        for op in reversed(self.ops):
            if op in live:
                live.update(op.operands)
        return replace(self, ops=tuple(op for op in self.ops if op in live))

    def __str__(self) -> str:
        return format_graph(self)

    def __repr__(self) -> str:
        inputs, results = (", ".join(str(op.type) for op in ops) for ops in (self.inputs, self.results))
        return f"<Graph {self.name}({inputs}) -> ({results}), {len(self.ops)} ops>"


class Builder:
    """Builds a graph by appending ops, and checks each one's types and size limits.

    Each new op gets the builder's current `location` as its source line.
    """

    def __init__(self, name: str, inputs: Iterable[Op] = ()) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.ops: list[Op] = []
        self.location: Location | None = None

    def input(self, name: str, type: TensorType) -> Op:
        require_shape(type.shape)
        self.inputs.append(Op(Input(name, type), (), type))
        return self.inputs[-1]

    def add(self, operator: Operator, *operands: Op) -> Op:
        require_operands(len(operands))
        type = operator.checked_type(*(operand.type for operand in operands))
        require_shape(type.shape)
        self.ops.append(Op(operator, operands, type, self.location))
        return self.ops[-1]

    def add_results(self, operator: Bundled, *operands: Op) -> list[Op]:
        """Append an op that has several results, such as a loop or a branch, and return an op for each result."""
        op = self.add(operator, *operands)
        return [self.add(result, op) for result in operator.extracts(*(x.type for x in operands))]

    def keep(self, op: Op, operands: tuple[Op, ...]) -> Op:
        """Append an op of another graph, on new operands of the same types, without checking it again."""
        self.ops.append(op if operands == op.operands else Op(op.operator, operands, op.type, op.location))
        return self.ops[-1]

    def finish(self, results: Iterable[Op], writes: Iterable[tuple[Op, Op]] = ()) -> Graph:
        """Return the graph. `writes` pairs each input that the program mutates with its final value."""
        return Graph(self.name, tuple(self.inputs), tuple(self.ops), tuple(results), tuple(writes))

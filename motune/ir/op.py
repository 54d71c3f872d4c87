"""The IR's core data structures: `Op`, one SSA instruction and its value, and `Block`, a list of ops.

An *operator* (see `ops/`) says what to compute, and an op applies one to operands. A *region* is a block that an
operator holds as an attribute, such as a loop's body. `Graph`, in `graph.py`, extends `Block` with rewriting and
printing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from motune.ir.ops import Operator
from motune.ir.plan import Plan
from motune.ir.sizes import Sizes
from motune.ir.types import TensorType


@dataclass(frozen=True, slots=True)
class Location:
    """The line of the user's program that an operator came from."""

    file: str
    line: int
    #: The text of that line.
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """An operator applied to operands, and the one value that it defines. Ops compare by identity."""

    operator: Operator
    operands: tuple[Op, ...] = field(repr=False)
    type: TensorType
    location: Location | None = None

    @property
    def regions(self) -> list[Block]:
        """The blocks nested in this op, such as a loop's body or the two sides of an `if`."""
        names = self.operator.region_names
        return [*filter(None, map(vars(self.operator).get, names))] if names else []

    def walk(self) -> Iterator[Op]:
        """This op, and then every op inside its regions."""
        yield self
        for region in self.regions:
            yield from region.walk()


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """Straight-line code: its inputs, its other ops in execution order, and what the caller gets back."""

    # Pickle visits the fields in this order, so it meets each op after its operands and does not recurse.
    name: str
    inputs: tuple[Op, ...]
    ops: tuple[Op, ...]
    results: tuple[Op, ...]
    #: Pairs of a mutated input and the value that it holds after the call, in the order of the inputs.
    writes: tuple[tuple[Op, Op], ...] = ()
    #: Tuning's decisions, such as each matrix product's precision, that no pass has written into the ops yet.
    plan: Plan = field(default_factory=Plan)
    #: The symbolic extents that the block's types and operators mention, and the conditions on them, such as `n >= 2`.
    #: A region declares only its loop index, and inherits the other names from the enclosing graph.
    sizes: Sizes = field(default_factory=Sizes)

    @property
    def outputs(self) -> tuple[Op, ...]:
        """Every value that the caller sees: the results, then the mutated inputs."""
        return (*self.results, *(value for _, value in self.writes))

    def users(self) -> dict[Op, set[Op | None]]:
        """Maps each value to the ops that read it. The set includes None if the value is an output."""
        users: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in self.outputs})
        for op in self.ops:
            for operand in op.operands:
                users[operand].add(op)
        return users

    def walk(self) -> Iterator[Op]:
        """Every op in order, those inside regions included."""
        for op in self.ops:
            yield from op.walk() if op.operator.region_names else (op,)

"""Lowers an IR loop or branch for the CPU: statements for its control flow, around the steps of its regions.

A *region* is the graph of a loop's body or of one arm of a branch. A *step* is a kernel launch, and a *statement* is a
step that `control.py` later inlines into one kernel for the whole loop. `lowering.py` calls this for each control op. A
region's *conditions* are inequalities on sizes and loop indices that its code assumes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.statements import Compound, End, Repeat, Require, When, statement
from motune.backends.tensors import Tensor
from motune.backends.writer import Writer
from motune.ir.control import FLAG, Control, For, If, broken_condition
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Constant, SizeValue
from motune.ir.sizes import Size, at_most, current, within
from motune.ir.types import INDEX


@dataclass(frozen=True)
class ControlLowering:
    """Emits the steps for one loop or branch, `op`, to `out`."""

    isa: Isa
    out: Writer[Step]
    op: Op
    #: A callback that lowers a graph whose inputs are in the given tensors.
    lower: Callable[[Graph, Sequence[Tensor]], None]

    @contextlib.contextmanager
    def block(self, opening: Compound, operands: Sequence[Tensor], kept: Sequence[Tensor] = ()) -> Iterator[None]:
        """Emits `opening`, the `with` body's steps, and an `End`, until which `operands` and `kept` stay live."""
        self.out.emit(self.op, [statement(opening, *(x.address for x in operands))])
        yield
        self.out.emit(self.op, [statement(End(self.isa), *(x.address for x in (*operands, *kept)))])

    def run(self, control: Control, head: Tensor, homes: Sequence[Tensor]) -> None:
        """Emits the whole loop or branch.

        `head` holds the first operand: an `if`'s or a `while`'s condition, or a `for`'s trip count. `homes` hold the
        other operands, starting with the loop-carried values, which the regions update in place.
        """
        if isinstance(control, If):
            for outcome, region in zip((True, False), control.regions, strict=True):
                with self.block(When(self.isa, outcome), [head], homes):
                    self._region(region, homes, homes[: control.carried])
            return
        # Both kinds of loop run while `flag` is set, for at most `count` iterations. A `while` has no limit on the
        # count, and a `for` starts with the flag set. The body's first result is the flag's next value.
        (body,), flag, count = control.regions, head, Tensor.constant(np.array(np.iinfo(INDEX).max))
        if isinstance(control, For):
            count, flag = flag, self.out.copy(self.op, Tensor.constant(np.array(True)))
        # The body declares at most one named size, the loop index. The name is "" if the body has no index.
        with self.block(Repeat(self.isa, "".join(body.sizes.names)), [flag, count], homes):
            with_flag = replace(body, inputs=(Builder("").input("flag", FLAG), *body.inputs))
            self._region(with_flag, [flag, *homes], [flag, *homes[: control.carried]], self._bounds(body))

    def _bounds(self, body: Graph) -> set[int]:
        """Returns the size expressions that a `for` loop's bounds prove to be at least 0 in its body."""
        count = self.op.operands[0].operator
        if not body.sizes or not isinstance(count, SizeValue | Constant):
            return set()
        last = (count.values[0] if isinstance(count, SizeValue) else int(count.value)) - 1
        # In the body, `count - 1 >= 0` and `count - 1 - index >= 0`.
        return {last, last - Size.named(*body.sizes.names)}

    def _region(
        self, region: Graph, inputs: Sequence[Tensor], targets: Sequence[Tensor], known_nonnegative: Container[int] = ()
    ) -> None:
        """Lowers a region so that it writes its results to `targets`, which are its first inputs.

        Run-time checks of the region's conditions go before its steps. They include the conditions that lowering adds,
        and leave out those whose expression is in `known_nonnegative`.
        """
        steps, owners, start = self.out.lowered.steps, self.out.lowered.owners, len(self.out.lowered.steps)
        with within(region.sizes) as scope:
            writes = tuple(zip(region.inputs[: len(targets)], region.results, strict=True))
            self.lower(replace(region, results=(), writes=writes), inputs)
            # A step's cost and scratch size must not depend on the loop index. Take the cost at the index's example
            # value, and the scratch size at its maximum.
            steps[start:] = [
                replace(step, cycles=abs(current(step.cycles)), scratch=at_most(step.scratch)) for step in steps[start:]
            ]
        conditions = [each for each in scope.sizes.conditions if each.size not in known_nonnegative]
        steps[start:start] = [statement(Require(self.isa), each.size) for each in conditions]
        # Each step has an owning op. Here that is a stand-in `Check`, which supplies the error if the condition fails.
        owners[start:start] = [Op(broken_condition(each), (), FLAG, self.op.location) for each in conditions]

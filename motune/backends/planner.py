"""What every back end's lowering shares: it resolves views, decides what runs in place, and hands the outputs over."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic

from motune.backends.placement import Node, Placement, reading_windows, sequence
from motune.backends.tensors import Address, Buffer, Tensor, is_single
from motune.backends.work import Formula, LoopWork, ProductWork, Work
from motune.backends.writer import Lowered, Step, Writer
from motune.cache import Cache
from motune.ir.builder import replaced
from motune.ir.control import Control
from motune.ir.graph import Graph, Op
from motune.ir.ops import (
    IMAGINARY,
    REAL,
    Append,
    Complex,
    Constant,
    Converged,
    Elementwise,
    Input,
    Result,
    Slice,
    TriangularSolve,
    Update,
    View,
)
from motune.ir.regions import Band
from motune.ir.sizes import typical

Strides = tuple[int, ...]


def extensions(graph: Graph) -> list[Op]:
    """The results that append to an input which the graph leaves unchanged."""
    written = {target for target, _ in graph.writes}
    appends = (op for op in dict.fromkeys(graph.results) if isinstance(op.operator, Append))
    return [op for op in appends if isinstance(op.operands[0].operator, Input) and op.operands[0] not in written]


class Planner(ABC, Generic[Step]):
    def __init__(
        self,
        graph: Graph,
        strides: Sequence[Strides | Tensor],
        out: Writer[Step],
        cache: Cache,
        is_region: bool = False,
    ) -> None:
        """`strides` are the inputs'. Those of `extensions(graph)` may follow, if the caller starts them off.

        The region of a loop or a branch gets the tensors themselves.
        """
        self.graph, self.results, self.cache = graph, set(graph.results), cache
        self.nodes = reading_windows(sequence(graph), graph.outputs, self.reads_windows)
        #: The memory that the caller lays out.
        self.given = {
            op: each
            if isinstance(each, Tensor)
            else Tensor(Address(Buffer(op.type.nbytes)), op.type.dtype, op.type.shape, each)
            for op, each in zip((*graph.inputs, *extensions(graph)), strides, strict=False)
        }
        self.inputs = {op: self.given[op] for op in graph.inputs}
        self.written_to = {value: self.inputs[target] for target, value in graph.writes}
        self.is_region = is_region
        self.places = Placement(graph, self.nodes, list(self.inputs.values()), self.is_region)
        self.out, self.lowered = out, out.lowered
        self.lowered.externals.extend(tensor.buffer for tensor in self.inputs.values() if not self.is_region)

    @abstractmethod
    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        """Plans a product of floats that is not empty. `result` is memory that it may be computed into."""

    @abstractmethod
    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        """Plans an op that is neither a loop nor a product."""

    def reads_windows(self, work: ProductWork) -> bool:
        """Whether `product` can take this work's A as windows that are yet to be reshaped."""
        return False

    def compute(self, op: Op, work: Work, result: Tensor | None) -> Tensor:
        operands = [self.places[operand] for operand in work.operands]
        if isinstance(work, LoopWork):
            result = result or Tensor.allocate(op.type, self.order(op, operands))
            self.out.loop(op, work.formula, result, operands, work.shape, work.reducer)
            return result
        if not isinstance(work, ProductWork):
            return self.other(op, operands, result)
        a, b, *_ = operands
        if op.type.dtype.kind == "f" and a.size and b.size and op.type.size:
            return self.product(op, work, result)
        # Integers and empty products are a sum over the middle axis of M×K×N terms.
        result, shape = result or Tensor.allocate(op.type), (*op.type.shape[:-1], *b.shape[-2:])
        terms, formula = [a.with_unit_axis(-1), b.with_unit_axis(-3)], Formula.of(Elementwise("multiply"), 2)
        self.out.loop(op, formula, result.with_unit_axis(-2), terms, shape, "add")
        self.lowered.kernels[op] = f"loop.{self.out.instruction_set}"
        return result

    def before_overwriting(self, op: Op, region: Tensor) -> None:
        """Called before an update writes to a region, for a back end that may have to take the write back."""

    def run(self) -> Lowered[Step]:
        for node in self.places:
            self.places[node.op] = self._lower(node)
        self._deliver_results()
        self._deliver_writes()
        return self.lowered

    def _lower(self, node: Node) -> Tensor:
        op = node.op
        match op.operator:
            case Constant(value) as constant:
                return Tensor.constant(value, constant, self.cache)
            case Complex():
                return self._complex(op)
            case Converged():
                return self.places[op.operands[0]]
            case Result():
                return self.places[op]
            case View() as view:
                source = self.places[op.operands[0]]
                tensor = source.view(view) or self.out.copy(op, source).view(view)
                assert tensor
                return tensor
            case Append(axis):
                return self._append(op, axis)
            case Update() as update:
                return self._update(op, update, node.value)
        return self.compute(op, node.work, self._destination(op, node.work))

    # Choosing memory

    def _destination(self, op: Op, work: Work) -> Tensor | None:
        """Memory that is free for an op's value: the argument that it ends up in, or an operand that dies here."""
        for tensor in self._candidates(op, work):
            is_whole = tensor.type == op.type and tensor.type.nbytes == tensor.buffer.nbytes
            is_free = is_whole and self.places.may_write(op, tensor) and not self.places.live_in(tensor)
            if is_free and self._can_compute_into(work, tensor):
                return tensor
        return None

    def _candidates(self, op: Op, work: Work) -> Iterator[Tensor]:
        if op in self.written_to:
            yield self.written_to[op]
        for tensor in (self.places[operand] for operand in work.operands):
            if op not in self.results or (
                tensor.fills_buffer_in_c_order and not self.places.is_argument(tensor.buffer)
            ):
                yield tensor

    def _can_compute_into(self, work: Work, result: Tensor) -> bool:
        """Whether the work has a kernel that writes there, and overwrites nothing that it has yet to read."""
        replaced: tuple[Op, ...]
        read: tuple[Op, ...]
        match work:
            case LoopWork(_, operands, shape) if shape == result.shape:
                replaced, read = operands, ()
            case ProductWork(then=LoopWork()) if result.has_contiguous_rows:
                replaced, read = (), work.operands
            case ProductWork(_, a, b, factor, addend) if result.has_contiguous_rows and not {0, 1} & {
                *result.shape[-2:]
            }:
                replaced, read = tuple(filter(None, [addend])), (a, b, *filter(None, [factor]))
            case Op(Band(), operands):
                replaced, read = (), operands
            case Op(TriangularSolve(), (a, b)) if result.has_contiguous_rows:
                replaced, read = (b,), (a,)
            case _:
                return False
        elementwise = (self.places[op].broadcast(result.shape) for op in replaced)
        others = (*(x for x in elementwise if not x.is_same_view(result)), *(self.places[op] for op in read))
        return not any(tensor.overlaps(result) for tensor in others)

    def overwritable(self, op: Op, region: View | None = None, is_usable: bool = True) -> Tensor:
        """An overwrite's base, or a copy of it. Live values in the way are moved instead, if that is cheaper."""
        base = self.places[op.operands[0]]
        may_write = is_usable and self.places.may_write(op, base)
        return (
            base
            if may_write and self._clear(op, (region and base.view(region)) or base, base)
            else self.out.copy(op, base)
        )

    def carried_homes(self, op: Op, control: Control) -> list[Tensor]:
        """Where a loop's or a branch's operands lie while it runs. What it carries, it may overwrite.

        Each scalar gets memory of its own, which can become a register.
        """
        operands, homes = op.operands[1:], dict[int, Tensor]()
        for number, value in enumerate(operands):
            if is_single(value.type.shape):
                homes[number] = self.out.copy(op, self.places[value])
        for number, value in enumerate(operands[: control.carried]):
            if number not in homes:
                base, read = self.places[value], [x for n, x in enumerate(operands) if n != number and n not in homes]
                is_taken = any(home.buffer is base.buffer for home in homes.values())
                is_free = not is_taken and self.places.may_write(op, base) and self._clear(op, base, base, read)
                homes[number] = base if is_free else self.out.copy(op, base)
        return [homes.get(number) or self.places[value] for number, value in enumerate(operands)]

    def _clear(self, op: Op, region: Tensor, base: Tensor, read: Sequence[Op] = ()) -> bool:
        """Moves away the live values that a write to the region would damage, unless `base` is cheaper to copy."""
        in_the_way = dict.fromkeys(
            [*self.places.live_in(region), *(x for x in read if self.places[x].overlaps(region))]
        )
        if typical(sum(other.type.size for other in in_the_way) - base.size) >= 0:
            return False
        for other in in_the_way:
            self.places[other] = self.out.copy(op, self.places[other])
        return True

    def _update(self, op: Op, update: Update, work: Work | None) -> Tensor:
        value, part = op.operands[1], update.region(op.operands[1].type.shape)
        base = self.overwritable(op, part)
        region = base.sliced(part)
        self.before_overwriting(op, region)
        if work:
            self.places[value] = self.compute(value, work, region if self._can_compute_into(work, region) else None)
        self.out.move(op, region, self.places[value])
        return base

    def _complex(self, op: Op) -> Tensor:
        result = Tensor.allocate(op.type)
        for part, operand in zip((REAL, IMAGINARY), op.operands, strict=True):
            self.out.move(op, result.view(part) or result, self.places[operand].broadcast(op.type.shape))
        return result

    def _append(self, op: Op, axis: int) -> Tensor:
        result, start = self.given.get(op) or Tensor.allocate(op.type), 0
        for number, part in enumerate(self.places[operand] for operand in op.operands):
            if number or op not in self.given:
                starts = replaced((0,) * op.type.rank, axis, start)
                self.out.move(op, result.sliced(Slice(starts, part.shape, (1,) * op.type.rank)), part)
            start += part.shape[axis]
        return result

    def order(self, op: Op, operands: Sequence[Tensor]) -> list[int] | None:
        """A value lies as its first whole operand does, so that a transpose stays free."""
        whole = (x.order for x in operands if x.shape == op.type.shape and not x.repeats_elements)
        return next(whole, None)

    # Outputs

    def _deliver_results(self) -> None:
        """A result's buffer is the caller's from the start, if nothing else has a claim on it."""
        taken = set(self.lowered.externals)
        for op in self.graph.results:
            tensor = self.places[op]
            is_laid_out = tensor is self.given.get(op) or tensor.fills_buffer_in_c_order
            if tensor.buffer in taken or tensor.buffer.data is not None or not is_laid_out:
                tensor = self.out.copy(op, tensor)
            taken.add(tensor.buffer)
            self.lowered.externals.append(tensor.buffer)

    def _deliver_writes(self) -> None:
        pending = []
        for target, op in self.graph.writes:
            destination, value = self.inputs[target], self.places[op]
            if not value.is_same_view(destination):
                # A value that lies in an argument is set aside before any of them is overwritten.
                pending.append(
                    (op, destination, self.out.copy(op, value) if self.places.is_argument(value.buffer) else value)
                )
        for op, destination, value in pending:
            self.out.move(op, destination, value)

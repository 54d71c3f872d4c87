"""Lowers a graph to a list of steps (kernel calls). This is the part of lowering that all back ends share.

`Planner` visits the ops in order, and gives each value a `Tensor`, which is a strided view of a buffer. It turns view
ops into changes of strides, decides which ops run in place, and gets the outputs into the caller's buffers. Each back
end subclasses it to plan matrix products and the ops that are not elementwise loops.

An op's *work* (see `work.py`) describes it as the loop or the product that a kernel computes. An *update* is the op for
`x[region] = value`. The *external* buffers, which the caller supplies, are those of the inputs and the results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic

from motune.backends.placement import Node, Placement, bypass_window_reshapes, execution_order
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
    """Returns the results that append to an input which the graph leaves unchanged, as a growing KV cache does.

    Such a result can share its memory with that input, so that only the appended part has to be written.
    """
    written = {target for target, _ in graph.writes}
    appends = (op for op in dict.fromkeys(graph.results) if isinstance(op.operator, Append))
    return [op for op in appends if isinstance(op.operands[0].operator, Input) and op.operands[0] not in written]


class Planner(ABC, Generic[Step]):
    """Lowers one graph, or one body of a loop or a branch, to the steps of a back end. `run` does the lowering."""

    def __init__(
        self,
        graph: Graph,
        strides: Sequence[Strides | Tensor],
        out: Writer[Step],
        cache: Cache,
        is_region: bool = False,
    ) -> None:
        """Prepares to lower `graph` into `out`. `is_region` is true if the graph is the body of a loop or a branch.

        `strides` has an entry for each input: the input's strides or, in such a body, its whole tensor. Entries for the
        results in `extensions(graph)` may follow, if the caller supplies those results with the old contents already in
        place.
        """
        self.graph, self.results, self.cache = graph, set(graph.results), cache
        self.nodes = bypass_window_reshapes(execution_order(graph), graph.outputs, self.reads_windows)
        #: The tensors whose layout the caller decides: the inputs, and any extensions.
        self.given = {
            op: each
            if isinstance(each, Tensor)
            else Tensor(Address(Buffer(op.type.nbytes)), op.type.dtype, op.type.shape, each)
            for op, each in zip((*graph.inputs, *extensions(graph)), strides, strict=False)
        }
        self.inputs = {op: self.given[op] for op in graph.inputs}
        #: For each value that the graph writes back to an argument, that argument's tensor.
        self.written_to = {value: self.inputs[target] for target, value in graph.writes}
        self.is_region = is_region
        #: The tensor that holds each value lowered so far, and which of those values are live.
        self.places = Placement(graph, self.nodes, list(self.inputs.values()), self.is_region)
        self.out, self.lowered = out, out.lowered
        self.lowered.externals.extend(tensor.buffer for tensor in self.inputs.values() if not self.is_region)

    @abstractmethod
    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        """Plans a non-empty matrix product of floats, and returns the tensor that holds it.

        `result`, if given, is memory that the product may be computed into.
        """

    @abstractmethod
    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        """Plans an op that is neither an elementwise loop nor a product, and returns the tensor that holds it."""

    def reads_windows(self, work: ProductWork) -> bool:
        """Returns whether `product` can read the work's left operand from a sliding-window view, with no reshape."""
        return False

    def compute(self, op: Op, work: Work, result: Tensor | None) -> Tensor:
        """Emits the steps for an op's work, and returns the tensor that holds its value. It may write to `result`."""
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
        # An integer or empty product is planned as a loop that sums M×K×N terms over K.
        result, shape = result or Tensor.allocate(op.type), (*op.type.shape[:-1], *b.shape[-2:])
        terms, formula = [a.with_unit_axis(-1), b.with_unit_axis(-3)], Formula.of(Elementwise("multiply"), 2)
        self.out.loop(op, formula, result.with_unit_axis(-2), terms, shape, "add")
        self.lowered.kernels[op] = f"loop.{self.out.instruction_set}"
        return result

    def before_overwriting(self, op: Op, region: Tensor) -> None:
        """A hook that runs before an update writes to `region`, so that a back end can save the old values."""

    def run(self) -> Lowered[Step]:
        """Lowers every op, then places the outputs, and returns the steps."""
        for node in self.places:
            self.places[node.op] = self._lower(node)
        self._deliver_results()
        self._deliver_writes()
        return self.lowered

    def _lower(self, node: Node) -> Tensor:
        """Lowers one node, and returns the tensor that holds its value."""
        op = node.op
        match op.operator:
            case Constant(value) as constant:
                return Tensor.constant(value, constant, self.cache)
            case Complex():
                return self._complex(op)
            # This op only carries information for the run-time error check, and returns its first operand.
            case Converged():
                return self.places[op.operands[0]]
            # The back end placed each result of a loop or a branch when it lowered that loop or branch.
            case Result():
                return self.places[op]
            case View() as view:
                source = self.places[op.operands[0]]
                # If strides cannot express the view, as for some reshapes, it is taken of a contiguous copy.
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
        """Returns existing memory that the op's value can be computed into, or None if it needs a new buffer.

        The candidates are the argument that the value is finally written to, and the operands that are dead after this
        op.
        """
        for tensor in self._candidates(op, work):
            is_whole = tensor.type == op.type and tensor.type.nbytes == tensor.buffer.nbytes
            is_free = is_whole and self.places.may_write(op, tensor) and not self.places.live_in(tensor)
            if is_free and self._can_compute_into(work, tensor):
                return tensor
        return None

    def _candidates(self, op: Op, work: Work) -> Iterator[Tensor]:
        """Yields the tensors to try as the op's destination. A graph result can reuse only a temporary in C order."""
        if op in self.written_to:
            yield self.written_to[op]
        for tensor in (self.places[operand] for operand in work.operands):
            if op not in self.results or (
                tensor.fills_buffer_in_c_order and not self.places.is_argument(tensor.buffer)
            ):
                yield tensor

    def _can_compute_into(self, work: Work, result: Tensor) -> bool:
        """Returns whether the work's kernel can write to `result` without overwriting data that it has yet to read."""
        # An operand in `replaced` may be the very same view as `result`. One in `read` must not overlap it at all.
        replaced: tuple[Op, ...]
        read: tuple[Op, ...]
        match work:
            case LoopWork(_, operands, shape) if shape == result.shape:
                replaced, read = operands, ()
            # A product with an elementwise epilogue (`then`) may overwrite none of its operands.
            case ProductWork(then=LoopWork()) if result.has_contiguous_rows:
                replaced, read = (), work.operands
            # `C += A @ B` may overwrite its addend C, if the result has at least two rows and two columns.
            case ProductWork(_, a, b, factor, addend) if result.has_contiguous_rows and not {0, 1} & {
                *result.shape[-2:]
            }:
                replaced, read = tuple(filter(None, [addend])), (a, b, *filter(None, [factor]))
            # A band is a group of ops that runs on one tile of rows at a time.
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
        """Returns a tensor that holds the op's first operand and that the op may modify in place.

        That is the tensor that already holds the operand where possible, and otherwise a copy. `region` is the part
        that the op writes, by default all. If other live values overlap it, they are copied away, provided that costs
        less than a copy of the operand. `is_usable=False` says that the operand's layout does not suit the kernel, and
        forces the copy.
        """
        base = self.places[op.operands[0]]
        may_write = is_usable and self.places.may_write(op, base)
        is_free = may_write and self._evict_live_values(op, (region and base.view(region)) or base, base)
        return base if is_free else self.out.copy(op, base)

    def control_operand_tensors(self, op: Op, control: Control) -> list[Tensor]:
        """Returns the tensors that hold the operands of a loop or a branch while it runs.

        The first operand, a trip count or a condition, is left out. The next `control.carried` operands are the
        variables that the body updates, and each gets memory that the body may overwrite. Each scalar gets a separate
        buffer, so that it can become a register.
        """
        operands, homes = op.operands[1:], dict[int, Tensor]()
        for number, value in enumerate(operands):
            if is_single(value.type.shape):
                homes[number] = self.out.copy(op, self.places[value])
        for number, value in enumerate(operands[: control.carried]):
            if number not in homes:
                # The variable is updated where it is, unless another variable has taken that buffer or it cannot be
                # freed. `read` has the other operands that are still in their original memory.
                base, read = self.places[value], [x for n, x in enumerate(operands) if n != number and n not in homes]
                is_taken = any(home.buffer is base.buffer for home in homes.values())
                may_write = not is_taken and self.places.may_write(op, base)
                is_free = may_write and self._evict_live_values(op, base, base, read)
                homes[number] = base if is_free else self.out.copy(op, base)
        return [homes.get(number) or self.places[value] for number, value in enumerate(operands)]

    def _evict_live_values(self, op: Op, region: Tensor, base: Tensor, read: Sequence[Op] = ()) -> bool:
        """Frees the tensor `region` for writing, by copying away the values in it that are live or are in `read`.

        It returns whether it did so. It does nothing if those values are together at least as large as `base`, the
        tensor that contains the region, since the caller then does better to copy `base`.
        """
        in_the_way = dict.fromkeys(
            [*self.places.live_in(region), *(x for x in read if self.places[x].overlaps(region))]
        )
        if typical(sum(other.type.size for other in in_the_way) - base.size) >= 0:
            return False
        for other in in_the_way:
            self.places[other] = self.out.copy(op, self.places[other])
        return True

    def _update(self, op: Op, update: Update, work: Work | None) -> Tensor:
        """Lowers `base[region] = value`. `work`, if given, computes the value, directly into the region if it can."""
        value, part = op.operands[1], update.region(op.operands[1].type.shape)
        base = self.overwritable(op, part)
        region = base.sliced(part)
        self.before_overwriting(op, region)
        if work:
            self.places[value] = self.compute(value, work, region if self._can_compute_into(work, region) else None)
        self.out.move(op, region, self.places[value])
        return base

    def _complex(self, op: Op) -> Tensor:
        """Lowers the op that interleaves a real and an imaginary part into a new complex tensor."""
        result = Tensor.allocate(op.type)
        for part, operand in zip((REAL, IMAGINARY), op.operands, strict=True):
            self.out.move(op, result.view(part) or result, self.places[operand].broadcast(op.type.shape))
        return result

    def _append(self, op: Op, axis: int) -> Tensor:
        """Lowers a concatenation. If the caller supplies the result (see `extensions`), its first part is in place."""
        result, start = self.given.get(op) or Tensor.allocate(op.type), 0
        for number, part in enumerate(self.places[operand] for operand in op.operands):
            if number or op not in self.given:
                starts = replaced((0,) * op.type.rank, axis, start)
                self.out.move(op, result.sliced(Slice(starts, part.shape, (1,) * op.type.rank)), part)
            start += part.shape[axis]
        return result

    def order(self, op: Op, operands: Sequence[Tensor]) -> list[int] | None:
        """Returns the axis order in memory, outermost first, for a loop's new result, or None for C order.

        The result follows the first operand that has its shape and is not broadcast. A loop over a transposed operand
        then reads and writes memory in the same order.
        """
        whole = (x.order for x in operands if x.shape == op.type.shape and not x.repeats_elements)
        return next(whole, None)

    # Outputs

    def _deliver_results(self) -> None:
        """Marks each result's buffer as external, so that the result is computed straight into the caller's memory.

        A result is copied instead if its buffer is already external, holds a constant, or has the wrong layout.
        """
        taken = set(self.lowered.externals)
        for op in self.graph.results:
            tensor = self.places[op]
            is_laid_out = tensor is self.given.get(op) or tensor.fills_buffer_in_c_order
            if tensor.buffer in taken or tensor.buffer.data is not None or not is_laid_out:
                tensor = self.out.copy(op, tensor)
            taken.add(tensor.buffer)
            self.lowered.externals.append(tensor.buffer)

    def _deliver_writes(self) -> None:
        """Copies the final value of each mutated argument into that argument, unless it is already there."""
        pending = []
        for target, op in self.graph.writes:
            destination, value = self.inputs[target], self.places[op]
            if not value.is_same_view(destination):
                # A value that is stored in an argument's buffer is copied out before any argument is overwritten.
                is_at_risk = self.places.is_argument(value.buffer)
                pending.append((op, destination, self.out.copy(op, value) if is_at_risk else value))
        for op, destination, value in pending:
            self.out.move(op, destination, value)

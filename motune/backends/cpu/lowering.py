"""Turns a graph into steps: fuses loops, resolves views, decides what runs in place, and plans each kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.plan import plan_product
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.schedule import Step
from motune.backends.fusion import Formula, Fused, fuse
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.graph import Graph, Op
from motune.ir.operators import Constant, Elementwise, MatMul, Reduce, Update, View
from motune.levels import LEVELS, native_level

Strides = tuple[int, ...]


@dataclass(frozen=True)
class Lowered:
    steps: list[Step]
    #: The op that each step works for. Copies that hand over an output belong to that output.
    owners: list[Op]
    #: The buffers that the caller supplies: the inputs, then the results in C order.
    externals: list[Buffer]
    #: The name of each product's kernel.
    kernels: dict[Op, str]


def lower(graph: Graph, isa: Isa, input_strides: Sequence[Strides]) -> Lowered:
    return _Lowering(graph, isa, input_strides).run()


class _Lowering:
    def __init__(self, graph: Graph, isa: Isa, input_strides: Sequence[Strides]) -> None:
        self.graph, self.isa = graph, isa
        self.program = fuse(graph)
        self.results = set(graph.results)
        self.tensors = {
            op: Tensor(Address(Buffer(op.type.nbytes)), op.type.dtype, op.type.shape, strides)
            for op, strides in zip(graph.inputs, input_strides, strict=True)
        }
        self.lowered = Lowered([], [], [tensor.buffer for tensor in self.tensors.values()], {})
        self.inputs = set(self.lowered.externals)
        self.mutable_inputs = {self.tensors[target].buffer for target, _ in graph.writes}
        self.last_read = self._last_reads()
        #: For each buffer, the position of the last op that reads what it holds now.
        self.live_until = {tensor.buffer: self.last_read.get(op, -1) for op, tensor in self.tensors.items()}

    def run(self) -> Lowered:
        for position, (op, fused) in enumerate(self.program.items()):
            tensor = self.tensors[op] = self._lower(op, fused, position)
            self.live_until[tensor.buffer] = max(self.live_until.get(tensor.buffer, -1), self.last_read[op])
        self._deliver_results()
        self._deliver_writes()
        return self.lowered

    def _last_reads(self) -> dict[Op, int]:
        last = {}
        for position, (op, fused) in enumerate(self.program.items()):
            operands = fused.operands if fused else op.operands
            last.update(dict.fromkeys(operands, position))
            if isinstance(op.operator, Update):
                last[op.operands[0]] = position
        return last | dict.fromkeys(self.graph.outputs, len(self.program))

    def _lower(self, op: Op, fused: Fused | None, position: int) -> Tensor:
        match op.operator, fused:
            case Constant(value) as constant, _:
                return Tensor.constant(value, constant)
            case View() as view, _:
                source = self.tensors[op.operands[0]]
                tensor = source.view(view) or self._copy(op, source).view(view)
                assert tensor
                return tensor
            case MatMul(level=level), _:
                return self._product(op, level)
            case Update() as update, Fused():
                return self._update(op, update, fused, position)
            case Reduce(function), Fused():
                return self._loop(op, fused, Tensor.allocate(op.type), function)
            case _, Fused():
                return self._loop(op, fused, Tensor.allocate(op.type, self._order(op, fused)))
        raise NotImplementedError(op.operator)

    def _order(self, op: Op, fused: Fused) -> list[int] | None:
        """An intermediate lies as its first whole operand does, so that a transpose stays free."""
        operands = (self.tensors[operand] for operand in fused.operands)
        whole = (x.order for x in operands if x.shape == fused.shape and not x.repeats_elements)
        return None if op in self.results else next(whole, None)

    def _loop(self, op: Op, fused: Fused, result: Tensor, reducer: str | None = None) -> Tensor:
        operands = [self.tensors[operand] for operand in fused.operands]
        self._emit(op, plan_loop(self.isa, fused.formula, result, operands, fused.shape, reducer))
        return result

    def _product(self, op: Op, level: str) -> Tensor:
        a, b = (self.tensors[operand] for operand in op.operands)
        result, dtype = Tensor.allocate(op.type), op.type.dtype
        if dtype.kind == "f" and a.size and b.size and result.size:
            format = Format(self.isa, LEVELS[level] if level else native_level(dtype), dtype)
            planned = plan_product(format, result, a, b, may_transpose=op not in self.results)
            self._emit(op, planned.steps)
            self.lowered.kernels[op] = planned.kernel
            return planned.result
        # Integers and empty products are a sum over the middle axis of M×K×N terms.
        shape = (*result.shape[:-1], *b.shape[-2:])
        operands = [a.with_unit_axis(-1), b.with_unit_axis(-3)]
        multiply = Formula(((Elementwise("multiply"), (0, 1)),))
        self._emit(op, plan_loop(self.isa, multiply, result.with_unit_axis(-2), operands, shape, "add"))
        self.lowered.kernels[op] = f"loop.{self.isa.name}"
        return result

    def _update(self, op: Op, update: Update, fused: Fused, position: int) -> Tensor:
        base = self.tensors[op.operands[0]]
        buffer = base.buffer
        is_ours = buffer in self.mutable_inputs or (buffer.data is None and buffer not in self.inputs)
        if not is_ours or base.repeats_elements or self.live_until[buffer] > position:
            base = self._copy(op, base)
        region = base.sliced(update.region(fused.shape))
        reads = (self.tensors[operand].broadcast(fused.shape) for operand in fused.operands)
        if any(read.overlaps(region) and not read.is_same_view(region) for read in reads):
            self._emit(op, plan_copy(self.isa, region, self._loop(op, fused, Tensor.allocate(region.type))))
        else:
            self._loop(op, fused, region)
        return base

    def _deliver_results(self) -> None:
        """A result's buffer is the caller's from the start, if nothing else has a claim on it."""
        taken = set(self.inputs)
        for op in self.graph.results:
            tensor = self.tensors[op]
            if tensor.buffer in taken or tensor.buffer.data is not None or not tensor.fills_buffer_in_c_order:
                tensor = self._copy(op, tensor)
            taken.add(tensor.buffer)
            self.lowered.externals.append(tensor.buffer)

    def _deliver_writes(self) -> None:
        pending = []
        for target, op in self.graph.writes:
            destination, value = self.tensors[target], self.tensors[op]
            if not value.is_same_view(destination):
                # A value that lies in a mutated input is set aside before any of them is overwritten.
                pending.append(
                    (op, destination, self._copy(op, value) if value.buffer in self.mutable_inputs else value)
                )
        for op, destination, value in pending:
            self._emit(op, plan_copy(self.isa, destination, value))

    def _copy(self, op: Op, source: Tensor) -> Tensor:
        copy = Tensor.allocate(source.type)
        self._emit(op, plan_copy(self.isa, copy, source))
        return copy

    def _emit(self, op: Op, steps: list[Step]) -> None:
        self.lowered.steps.extend(steps)
        self.lowered.owners.extend([op] * len(steps))

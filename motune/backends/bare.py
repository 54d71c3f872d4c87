"""Compiles an integer-only graph to one function for a bare-metal microcontroller. `motune.export.core` calls it.

The function consists of scalar loop nests of constant size, and keeps its temporaries in one static array, the arena.
It calls nothing, not even the C library, and takes a few words of stack. It shares the `fuse` pass, the planner, the
arena allocator and every elementwise formula with the CPU back end, so its results match the CPU's bit for bit. A
*check* is a run-time assertion in the graph, and the function's return value reports a failed check.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from motune.backends.arena import assign_offsets
from motune.backends.llvm import blob
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import Machine
from motune.backends.llvm.module import Module
from motune.backends.llvm.values import I32, U8, Pointer, Value
from motune.backends.planner import Planner
from motune.backends.tensors import Buffer, Tensor
from motune.backends.work import Formula, ProductWork
from motune.backends.writer import Writer
from motune.cache import Cache
from motune.errors import ExportError
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Check, Elementwise, IntegerMatMul, Take
from motune.ir.strides import axes_of, merge_axes
from motune.ir.types import Shape

#: The supported targets. `cortex-m4f` is for linking with code that passes floats in floating-point registers. The
#: generated code itself uses no floating-point register on either target.
MICROCONTROLLERS = {
    name: Machine(f"thumbv7em-none-{abi}", "cortex-m4", tuning=("soft-float",))
    for name, abi in (("cortex-m4", "eabi"), ("cortex-m4f", "eabihf"))
}
#: The size limit of the arena, of the constants, and of each argument or result, since offsets have 32 bits.
MAX_BYTES = 1 << 30
_ALIGNMENT = 8
#: One term of an integer matrix product: `int32(a) * int32(b)`. The numbers refer to a and b (0 and 1), and to the two
#: casts (2 and 3).
_PRODUCT = Formula(((Cast(I32), (0,)), (Cast(I32), (1,)), (Elementwise("multiply"), (2, 3))))


@dataclass(frozen=True)
class _Nest:
    """One nest of loops over `shape`."""

    shape: Shape
    #: The result and then the operands, all broadcast to `shape`. The result has stride 0 along reduced axes.
    tensors: Sequence[Tensor]
    #: Emits the loop body's value, given a pointer to the current element of each operand.
    element: Callable[[Emitter, Sequence[Pointer]], Value]
    #: The name of the function that combines the values in a reduction, such as "add".
    reducer: str | None = None


def _loop(
    formula: Formula, result: Tensor, operands: Sequence[Tensor], shape: Shape, reducer_name: str | None
) -> list[_Nest]:
    """Plans the loop nest that evaluates `formula` over `shape`, and reduces the values if `reducer_name` is given."""
    tensors = [x.broadcast(shape) for x in (result, *operands)]
    return [_Nest(shape, tensors, functools.partial(_evaluate, formula), reducer_name)]


class _Planner(Planner[_Nest]):
    """Lowers an integer-only graph to a list of loop nests, and collects its run-time checks."""

    def __init__(self, graph: Graph) -> None:
        # The lambda plans a copy, as a loop with an empty formula and no reducer.
        out = Writer("bare", lambda to, source: _loop(Formula(), to, [source], to.shape, None), _loop)
        super().__init__(graph, [Tensor.allocate(op.type).strides for op in graph.inputs], out, Cache())
        #: Each check, with a copy of its condition that stays valid until the end of the function.
        self.checks: list[tuple[Check, Tensor]] = []

    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        raise NotImplementedError("an integer core has no floats")

    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        result = Tensor.allocate(op.type)
        match op.operator, operands:
            case IntegerMatMul(), (a, b):
                # The operands are broadcast to M×K×N, and their products are summed over K.
                terms, shape = (a.with_unit_axis(-1), b.with_unit_axis(-3)), (*op.type.shape[:-1], *b.shape[-2:])
                self.out.loop(op, _PRODUCT, result.with_unit_axis(-2), terms, shape, "add")
            case Take(), (table, indices):
                # For `table[indices]`, `item` is `table[0]` and `picks` is the indices, both broadcast to the result's
                # shape. `_take` moves the pointer from `table[0]` to the indexed slice.
                item = replace(table, shape=table.shape[1:], strides=table.strides[1:]).broadcast(result.shape)
                picks = replace(indices, shape=result.shape, strides=(*indices.strides, *[0] * (len(table.shape) - 1)))
                self.out.emit(op, [_Nest(result.shape, (result, item, picks), functools.partial(_take, table))])
            case Check() as check, (result,):
                self.checks.append((check, self.out.copy(op, result)))
            case _:
                raise NotImplementedError(op.operator)
        return result


class Bare:
    """An integer-only graph as an LLVM module with the one function `int name(inputs..., results...)`.

    That function returns 0 on success, or else the 1-based index in `checks` of the first check that failed.
    """

    def __init__(self, graph: Graph, machine: Machine, name: str) -> None:
        planner = _Planner(graph)
        self._nests, externals = planner.run().steps, planner.lowered.externals
        self.checks, self._conditions = [check for check, _ in planner.checks], [x for _, x in planner.checks]
        # The conditions of the checks count as one last step, which keeps their buffers live to the end.
        uses = [[x.buffer for x in tensors] for tensors in (*(nest.tensors for nest in self._nests), self._conditions)]
        # The arena holds every buffer but the constants (which have `data`), the arguments and the results.
        self._offsets, self.arena_bytes = assign_offsets(
            [dict.fromkeys(x for x in buffers if x.data is None and x not in externals) for buffers in uses]
        )
        self._constants = blob.Blob(_ALIGNMENT)
        self._module = Module(machine.triple)
        self._emit(self._module.public(name, [Pointer] * len(externals), I32, machine), externals)
        self.constant_bytes = self._constants.nbytes
        if max(self.arena_bytes, self.constant_bytes, *(x.nbytes for x in externals)) > MAX_BYTES:
            raise ExportError(f"the core of {graph.name} needs over {MAX_BYTES >> 30} GiB; export it with kind 'obj'")

    def write_object(self, file: BinaryIO) -> None:
        """Compiles the module, and writes it with its constants as an object file."""
        blob.write_object(file, str(self._module), self._constants.contents(), _ALIGNMENT)

    def _emit(self, e: Emitter, externals: Sequence[Buffer]) -> None:
        """Emits the function's body. `externals` are the buffers that its parameters point to."""
        starts = dict(zip(externals, (address.pointer(U8) for address in e.parameters), strict=True))
        arena, constants = e.static("arena", self.arena_bytes // 8).view(U8), e.external(blob.BLOB)

        def pointer(x: Tensor) -> Pointer:
            """Returns a pointer to the tensor's first element."""
            if x.buffer.data is not None and x.buffer.data.size == 1:
                # LLVM turns a scalar constant in a stack slot into an immediate.
                (slot := e.array(x.dtype, 1))[0] = x.buffer.data.item()
                return slot
            if x.buffer.data is not None:
                start = constants + self._constants.place(x.buffer.data)
            else:
                start = starts.get(x.buffer) or arena + self._offsets[x.buffer]
            return start.offset(x.address.offset).view(x.dtype)

        for nest in self._nests:
            _emit_nest(e, nest, [*map(pointer, nest.tensors)])
        # No operator accesses memory outside its buffers, even on bad input, so the checks can all run at the end. They
        # are tested in reverse order, so that the first failure sets the final status.
        status = e.constant(0, I32)
        for number, condition in reversed([*enumerate(self._conditions, 1)]):
            status = pointer(condition).load().select(status, number)
        e.finish(status)


def _emit_nest(e: Emitter, nest: _Nest, pointers: list[Pointer]) -> None:
    """Emits one loop nest, with the reduced axes innermost. `pointers` has the start of each of `nest.tensors`."""
    axes = axes_of(nest.shape, (x.strides for x in nest.tensors))
    # The result, tensor 0, moves along the `outer` axes, and has stride 0 along the `folded` (reduced) axes.
    outer, folded = (merge_axes(axis for axis in axes if bool(axis.strides[0]) == moves) for moves in (True, False))

    @contextlib.contextmanager
    def loops(starts: list[Pointer], is_folded: bool) -> Iterator[list[Pointer]]:
        """Opens the loops over the folded or the outer axes, and yields `starts` advanced to the current element."""
        with contextlib.ExitStack() as stack:
            for axis in folded if is_folded else outer:
                index = stack.enter_context(e.range(e.constant(0, I32), axis.extent))
                starts = [start.offset(index * stride) for start, stride in zip(starts, axis.strides, strict=True)]
            yield starts

    with loops(pointers, False) as (result, *operands):
        if not nest.reducer:
            result.store(nest.element(e, operands))
            return
        # Any other reduction, such as a maximum, starts from its first element.
        identity = {"add": 0, "multiply": 1}.get(nest.reducer)
        total = e.variable(nest.element(e, operands) if identity is None else e.constant(identity, result.dtype))
        with loops([result, *operands], True) as (_, *elements):
            total.value = Arithmetic(e).apply(Elementwise(nest.reducer), [total.value, nest.element(e, elements)])
        result.store(total.value)


def _evaluate(formula: Formula, e: Emitter, operands: Sequence[Pointer]) -> Value:
    return Arithmetic(e).evaluate(formula.steps, [operand.load() for operand in operands])


def _take(table: Tensor, e: Emitter, operands: Sequence[Pointer]) -> Value:
    """Loads one element of `table[index]`, with the index clamped to the table's first axis."""
    first, index = operands
    return first.offset(index.load().min(table.shape[0] - 1).max(0).cast(I32) * table.strides[0]).load()

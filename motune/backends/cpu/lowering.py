"""Turns a graph into steps: resolves views, decides what runs in place, and plans each kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from motune.backends.banding import Band, find_bands
from motune.backends.cpu import indexing, linalg
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.nesting import plan_nested
from motune.backends.cpu.products import Products
from motune.backends.cpu.stops import plan_stop
from motune.backends.cpu.writer import Lowered, Writer
from motune.backends.fusion import FusedLoop, FusedProduct, Work, fuse
from motune.backends.placement import Node, Placement, sequence
from motune.backends.tensors import Address, Axis, Buffer, Tensor, axes_of, merge_axes
from motune.ir.effects import Check, HostCall
from motune.ir.graph import Graph, Op
from motune.ir.indexing import Put, Scan, Take
from motune.ir.integers import IntegerMatMul
from motune.ir.linalg import Cholesky, PanelLU, SwapRows, TriangularSolve
from motune.ir.operators import Constant, Reduce, Reshape, Transpose, Update, View
from motune.ir.types import Array

Strides = tuple[int, ...]


def lower(
    graph: Graph,
    isa: Isa,
    input_strides: Sequence[Strides],
    bands: bool = True,
    observed: Mapping[str, Array] | None = None,
) -> Lowered:
    """Without `bands`, every product and loop has steps of its own, which can be timed.

    `observed` takes the guard's readings, by the id of each product.
    """
    program = fuse(graph)
    return _Lowering(graph, isa, input_strides, find_bands(graph, program) if bands else program, observed).run()


def _wanted_orders(graph: Graph) -> dict[Op, Sequence[int]]:
    """For a value that is transposed and then reshaped, the order of axes that makes both free, with whole rows."""
    transposes = (op.operands[0] for op in graph.ops if isinstance(op.operator, Reshape))
    return {
        op.operands[0]: op.operator.axes
        for op in transposes
        if isinstance(op.operator, Transpose) and op.operator.axes[-1:] == (op.type.rank - 1,)
    }


class _Lowering:
    def __init__(
        self,
        graph: Graph,
        isa: Isa,
        input_strides: Sequence[Strides],
        program: Mapping[Op, Work | Band],
        observed: Mapping[str, Array] | None,
        outer_restarts: bool | None = None,
    ) -> None:
        self.graph, self.isa, self.results, nodes = graph, isa, set(graph.results), sequence(program)
        self.observed, self.has_written = observed, False
        #: For a band's tile, whether the call that it is part of can start again.
        self.outer_restarts = outer_restarts
        self.inputs = {
            op: Tensor(Address(Buffer(op.type.nbytes)), op.type.dtype, op.type.shape, strides)
            for op, strides in zip(graph.inputs, input_strides, strict=True)
        }
        self.written_to = {value: self.inputs[target] for target, value in graph.writes}
        self.places = Placement(graph, nodes, list(self.inputs.values()))
        self.wanted_orders = _wanted_orders(graph)
        products = (work for node in nodes if isinstance(work := node.value or node.work, FusedProduct))
        self.lowered = Lowered([], [], [tensor.buffer for tensor in self.inputs.values()], {})
        self.out, orders = Writer(isa, self.lowered), {**dict.fromkeys(graph.results), **self.wanted_orders}
        self.products = Products(self.out, self.places, products, orders, observed, self._can_restart)

    def run(self) -> Lowered:
        for node in self.places:
            tensor = self.places[node.op] = self._lower(node)
            self.has_written |= self.places.is_argument(tensor.buffer) and not isinstance(
                node.op.operator, View | Check
            )
        self._deliver_results()
        self._deliver_writes()
        return self.lowered

    def _lower(self, node: Node) -> Tensor:
        op = node.op
        match op.operator:
            case Constant(value) as constant:
                return Tensor.constant(value, constant)
            case View() as view:
                source = self.places[op.operands[0]]
                tensor = source.view(view) or self.out.copy(op, source).view(view)
                assert tensor
                return tensor
            case Update() as update:
                return self._update(op, update, node.value)
        return self._compute(op, node.work, self._destination(op, node.work))

    # Choosing memory

    def _destination(self, op: Op, work: Work | Band) -> Tensor | None:
        """Memory that is free for an op's value: the argument that it ends up in, or an operand that dies here."""
        for tensor in self._candidates(op, work):
            is_whole = tensor.type == op.type and tensor.type.nbytes == tensor.buffer.nbytes
            is_free = is_whole and self.places.may_write(op, tensor) and not self.places.live_in(tensor)
            if is_free and self._can_compute_into(work, tensor):
                return tensor
        return None

    def _candidates(self, op: Op, work: Work | Band) -> Iterator[Tensor]:
        if op in self.written_to:
            yield self.written_to[op]
        for tensor in (self.places[operand] for operand in work.operands):
            if op not in self.results or (
                tensor.fills_buffer_in_c_order and not self.places.is_argument(tensor.buffer)
            ):
                yield tensor

    def _can_compute_into(self, work: Work | Band, result: Tensor) -> bool:
        """Whether the work has a kernel that writes there, and overwrites nothing that it has yet to read."""
        replaced: tuple[Op, ...]
        read: tuple[Op, ...]
        match work:
            case FusedLoop(_, operands, shape) if shape == result.shape:
                replaced, read = operands, ()
            case FusedProduct(then=FusedLoop()) if result.has_contiguous_rows:
                replaced, read = (), work.operands
            case FusedProduct(_, a, b, factors, addend) if result.has_contiguous_rows and min(result.shape[-2:]) > 1:
                replaced, read = tuple(filter(None, [addend])), (a, b, *factors)
            case Band(_, operands):
                replaced, read = (), operands
            case Op(TriangularSolve(), (a, b)) if result.has_contiguous_rows:
                replaced, read = (b,), (a,)
            case _:
                return False
        elementwise = (self.places[op].broadcast(result.shape) for op in replaced)
        others = (*(x for x in elementwise if not x.is_same_view(result)), *(self.places[op] for op in read))
        return not any(tensor.overlaps(result) for tensor in others)

    def _overwritable(self, op: Op, region: View | None = None, is_usable: bool = True) -> Tensor:
        """An overwrite's base, or a copy of it. Live values in the way are moved instead, if that is cheaper."""
        base = self.places[op.operands[0]]
        if not (is_usable and self.places.may_write(op, base)):
            return self.out.copy(op, base)
        in_the_way = self.places.live_in((region and base.view(region)) or base)
        if sum(other.type.size for other in in_the_way) >= base.size:
            return self.out.copy(op, base)
        for other in in_the_way:
            self.places[other] = self.out.copy(op, self.places[other])
        return base

    def _update(self, op: Op, update: Update, work: Work | Band | None) -> Tensor:
        value, part = op.operands[1], update.region(op.operands[1].type.shape)
        base = self._overwritable(op, part)
        region = base.sliced(part)
        if work:
            self.places[value] = self._compute(value, work, region if self._can_compute_into(work, region) else None)
        self.out.move(op, region, self.places[value])
        return base

    # Planning kernels

    def _compute(self, op: Op, work: Work | Band, result: Tensor | None) -> Tensor:
        """`result` is memory that the work can be computed into. Without it, the work gets its own."""
        if isinstance(work, FusedProduct):
            return self.products.lower(op, work, result)
        if isinstance(work, Band):
            return self._band(work, result or Tensor.allocate(op.type, self.wanted_orders.get(op)))
        operands = [self.places[operand] for operand in work.operands]
        if isinstance(work, FusedLoop):
            result = result or Tensor.allocate(op.type, self._order(op, operands))
            reducer = op.operator.function if isinstance(op.operator, Reduce) else None
            self.out.emit(op, plan_loop(self.isa, work.formula, result, operands, work.shape, reducer))
            return result
        return self._unfused(op, operands, result)

    def _order(self, op: Op, operands: Sequence[Tensor]) -> list[int] | None:
        """A value lies as its first whole operand does, so that a transpose stays free."""
        whole = (x.order for x in operands if x.shape == op.type.shape and not x.repeats_elements)
        return next(whole, None)

    def _can_restart(self, result: Tensor) -> bool:
        """Whether the arguments are still as they came, once work has written to `result`."""
        if self.outer_restarts is not None:
            return self.outer_restarts
        return not (self.has_written or self.places.is_argument(result.buffer))

    def _band(self, band: Band, result: Tensor) -> Tensor:
        """One step for the whole tiles, and one for a shorter last tile."""
        rank, extents = len(result.shape), result.shape[: band.axis + 1]
        whole, rest = divmod(extents[-1], band.length)
        for length, count, start in [(band.length, whole, 0), (rest, 1, whole * band.length)][: 1 + bool(rest)]:
            tile = band.tile(length)
            sources = [(self.places[op], divided) for op, divided in tile.sources] + [(result, len(extents))]
            tensors = [x.broadcast((*[1] * (rank - len(x.shape)), *x.shape)) for x, _ in sources]
            strides = [x.strides[: op.type.rank] for x, op in zip(tensors, tile.graph.inputs, strict=True)]
            restarts = self._can_restart(result)
            inner = _Lowering(tile.graph, self.isa, strides, fuse(tile.graph), self.observed, restarts).run()
            moves = [
                (*x.strides[:divided], 0)[: len(extents)] for x, (_, divided) in zip(tensors, sources, strict=True)
            ]
            *outer, last = axes_of(extents, moves)
            first = [x.address + start * stride for x, stride in zip(tensors, last.strides, strict=True)]
            tiles = merge_axes([*outer, Axis(count, tuple(length * stride for stride in last.strides))])
            self.out.emit(band.root, [plan_nested(self.isa, inner.steps, inner.externals, first, tiles)])
            self.lowered.kernels.update({tile.products[op]: kernel for op, kernel in inner.kernels.items()})
        return result

    def _unfused(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        isa = self.isa
        match op.operator, operands:
            case IntegerMatMul(), _:
                return self.products.integer(op)
            case Take(), (table, indices):
                result = Tensor.allocate(op.type)
                steps = indexing.plan_take(isa, result, table, self.out.dense(op, indices))
            case Put(), (table, indices, values):
                indices, values = (self.out.apart(op, self.out.dense(op, x), table) for x in (indices, values))
                result = self._overwritable(op)
                steps = indexing.plan_put(isa, result, indices, values)
            case Scan(function, axis), (x,):
                result = self.out.copy(op, x)
                steps = indexing.plan_scan(isa, result, function, axis)
            case Cholesky(), (a,):
                result = self.out.copy(op, a.mT).mT
                steps = linalg.plan_cholesky(isa, result)
            case TriangularSolve() as solve, (a, b):
                self.out.move(op, result := result or Tensor.allocate(op.type), b)
                steps = linalg.plan_triangular_solve(isa, solve, a, result)
            case PanelLU() as lu, (a,):
                result, panel = Tensor.allocate(op.type), self.out.copy(op, a.mT).mT
                factors, pivots = map(result.extracted, lu.extracts(a.type))
                steps = linalg.plan_panel_lu(isa, panel, pivots) + plan_copy(isa, factors, panel)
            case SwapRows(start), (a, pivots):
                result = self._overwritable(op, is_usable=a.has_contiguous_rows)
                steps = linalg.plan_swap_rows(isa, result, self.out.dense(op, pivots), start)
            case Check(), (result,):
                steps = [plan_stop(isa, unless=result)]
            case HostCall(), _:
                result = Tensor.allocate(op.type)
                steps = [plan_stop(isa, shown=[result, *(self.out.dense(op, operand) for operand in operands)])]
            case _:
                raise NotImplementedError(op.operator)
        self.out.emit(op, steps)
        return result

    # Outputs

    def _deliver_results(self) -> None:
        """A result's buffer is the caller's from the start, if nothing else has a claim on it."""
        taken = set(self.lowered.externals)
        for op in self.graph.results:
            tensor = self.places[op]
            if tensor.buffer in taken or tensor.buffer.data is not None or not tensor.fills_buffer_in_c_order:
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

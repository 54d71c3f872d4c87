"""Turns a graph into the CPU's steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from motune.backends.banding import Band, find_bands
from motune.backends.cpu import indexing, ledger, linalg
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.nesting import plan_nested
from motune.backends.cpu.products import Products
from motune.backends.cpu.schedule import MISSED_FLAG, Step
from motune.backends.cpu.stops import plan_stop
from motune.backends.cpu.undo import UndoLog
from motune.backends.fusion import FusedLoop, FusedProduct, Work, fuse
from motune.backends.planner import Planner, Strides
from motune.backends.tensors import Axis, Tensor, axes_of, merge_axes
from motune.backends.writer import Lowered
from motune.ir.effects import GUARD, Check, HostCall
from motune.ir.graph import Graph, Op
from motune.ir.indexing import Put, Scan, Take
from motune.ir.integers import IntegerMatMul
from motune.ir.ledger import Cell, Estimate, Measure, Warn, ledger_size
from motune.ir.linalg import Cholesky, PanelLU, SwapRows, TriangularSolve
from motune.ir.operators import MatMul, Reduce, Reshape, Transpose


def lower(
    graph: Graph, isa: Isa, input_strides: Sequence[Strides], bands: bool = True, limited: list[MatMul] | None = None
) -> Lowered[Step]:
    """Without `bands`, every product and loop has steps of its own, which can be timed.

    `limited` collects the products that have limits, in the order by which a call says which one passed them.
    """
    program = find_bands(graph, fuse(graph)) if bands else fuse(graph)
    lowering = _Lowering(graph, isa, input_strides, program, [] if limited is None else limited)
    if cells := ledger_size(graph):
        lowering.out.emit(graph.ops[0], ledger.plan_clearing(isa, cells))
    return lowering.run()


def _wanted_orders(graph: Graph) -> dict[Op, Sequence[int]]:
    """For a value that is transposed and then reshaped, the order of axes that makes both free, with whole rows."""
    transposes = (op.operands[0] for op in graph.ops if isinstance(op.operator, Reshape))
    return {
        op.operands[0]: op.operator.axes
        for op in transposes
        if isinstance(op.operator, Transpose) and op.operator.axes[-1:] == (op.type.rank - 1,)
    }


class _Lowering(Planner[Step]):
    def __init__(
        self,
        graph: Graph,
        isa: Isa,
        input_strides: Sequence[Strides],
        program: Mapping[Op, Work | Band],
        limited: list[MatMul],
        outer_restarts: bool | None = None,
    ) -> None:
        super().__init__(graph, input_strides, program, partial(plan_copy, isa))
        self.isa, self.limited = isa, limited
        #: While the guard has a check to come, writes to the arguments are logged.
        self.pending_checks = {op for op in graph.ops if isinstance(op.operator, Check) and op.operator.kind == GUARD}
        self.undo = UndoLog(isa, self.out, list(self.inputs.values()))
        #: For a band's tile, whether the call that it is part of can start again.
        self.outer_restarts = outer_restarts
        self.wanted_orders = _wanted_orders(graph)
        products = (work for node in self.nodes if isinstance(work := node.value or node.work, FusedProduct))
        orders = {**dict.fromkeys(graph.results), **self.wanted_orders}
        self.products = Products(isa, self.out, self.places, products, orders, limited, self._can_restart)

    def compute(self, op: Op, work: Work | Band, result: Tensor | None) -> Tensor:
        if isinstance(work, FusedProduct):
            return self.products.lower(op, work, result)
        if isinstance(work, Band):
            return self._band(work, result or Tensor.allocate(op.type, self.wanted_orders.get(op)))
        operands = [self.places[operand] for operand in work.operands]
        if isinstance(work, FusedLoop):
            result = result or Tensor.allocate(op.type, self.order(op, operands))
            reducer = op.operator.function if isinstance(op.operator, Reduce) else None
            self.out.emit(op, plan_loop(self.isa, work.formula, result, operands, work.shape, reducer))
            return result
        return self._unfused(op, operands, result)

    def before_overwriting(self, op: Op, region: Tensor, indices: Tensor | None = None) -> None:
        if self.pending_checks:
            self.undo.save(op, region, indices)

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
            inner = _Lowering(tile.graph, self.isa, strides, fuse(tile.graph), self.limited, restarts).run()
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
                result = self.overwritable(op)
                self.before_overwriting(op, result, indices)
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
                result = self.overwritable(op, is_usable=a.has_contiguous_rows)
                self.before_overwriting(op, result)
                steps = linalg.plan_swap_rows(isa, result, self.out.dense(op, pivots), start)
            case Check(), (result,):
                if op in self.pending_checks:
                    self.pending_checks.remove(op)
                    self.undo.restore(op, unless=result)
                steps = [plan_stop(isa, unless=result)]
            case Warn(), (result,):
                steps = [plan_stop(isa, unless=result, flag=MISSED_FLAG)]
            case Cell(number), _:
                result, steps = ledger.cell_tensor(number), []
            case Measure(cell), (x,):
                result, steps = ledger.cell_tensor(cell), ledger.plan_measure(isa, cell, x)
            case Estimate(terms), _:
                result = Tensor.allocate(op.type)
                steps = ledger.plan_estimate(isa, terms, result)
            case HostCall(), _:
                result = Tensor.allocate(op.type)
                steps = [plan_stop(isa, shown=[result, *(self.out.dense(op, operand) for operand in operands)])]
            case _:
                raise NotImplementedError(op.operator)
        self.out.emit(op, steps)
        return result

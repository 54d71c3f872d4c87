"""Lowers a graph to the list of kernel launches (*steps*) that computes it on the CPU.

This runs after all passes, once for each layout of the inputs. The base class `Planner` resolves views and decides what
runs in place; this file picks the kernels for each op. `places` maps each value to its tensor, and `out` collects the
steps. A *region* is the body of a loop or a branch, where work on scalars becomes inline *statements* instead of kernel
calls. A *band* is a group of ops that run together on one cache-sized tile at a time.

The *guard* is the run-time check on the error of reduced precision. It keeps sums in the *cells* of a per-call array,
the *ledger*, and may restart the call, so writes to arguments before its checks are logged to be undone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from motune.backends.cpu import indexing, ledger, linalg
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy, plan_loop
from motune.backends.cpu.nesting import plan_nested
from motune.backends.cpu.products import Products
from motune.backends.cpu.regions import ControlLowering
from motune.backends.cpu.schedule import MISSED_FLAG, Step
from motune.backends.cpu.statements import (
    Compound,
    Require,
    Set,
    plan_copy_in_loop,
    plan_dot,
    plan_item,
    plan_loop_in_loop,
    statement,
)
from motune.backends.cpu.stencils import StencilWork, stencil_factors
from motune.backends.cpu.stops import plan_host_call, plan_stop
from motune.backends.cpu.undo import UndoLog
from motune.backends.planner import Planner, Strides
from motune.backends.tensors import Tensor, is_single
from motune.backends.work import LoopWork, ProductWork, Work
from motune.backends.writer import Lowered, Writer
from motune.cache import Cache
from motune.ir.analysis.cells import ledger_size
from motune.ir.analysis.sites import level_of
from motune.ir.builder import replaced
from motune.ir.control import Control
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import (
    GUARD,
    Cell,
    Check,
    Cholesky,
    Estimate,
    HostCall,
    IntegerMatMul,
    Measure,
    PanelLU,
    Put,
    Reshape,
    Result,
    Scan,
    SizeValue,
    Slice,
    SwapRows,
    Take,
    Transpose,
    TriangularSolve,
    View,
    Warn,
)
from motune.ir.regions import Band, tiles_of
from motune.ir.sizes import is_symbolic, same, typical
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.levels import native_level

#: A padded array this large has only its margins filled. A smaller one is filled whole, in fewer steps.
MIN_MARGINS_BYTES = 32 << 10


def lower(
    graph: Graph, isa: Isa, input_strides: Sequence[Strides], cache: Cache, limited: list[Op] | None = None
) -> Lowered[Step]:
    """Returns the steps for a graph whose inputs have these strides.

    `limited` collects the products that have limits on their error. A call reports the one that exceeded its limits by
    its position in that list.
    """
    lowering = _Lowering(graph, isa, input_strides, cache, [] if limited is None else limited)
    if cells := ledger_size(graph):
        lowering.out.emit(graph.ops[0], ledger.plan_clearing(isa, cells))
    return lowering.run()


def _wanted_orders(graph: Graph) -> dict[Op, Sequence[int]]:
    """Returns, for values that are transposed and then reshaped, the order of axes in which neither needs a copy.

    Only transposes that keep the last axis last count, so that rows stay contiguous.
    """
    transposes = (op.operands[0] for op in graph.ops if isinstance(op.operator, Reshape))
    return {
        op.operands[0]: op.operator.axes
        for op in transposes
        if isinstance(op.operator, Transpose)
        and op.operator.axes[-1:] == (op.type.rank - 1,)
        # A single column is written as a row, which must be contiguous.
        and not same(op.type.shape[-1], 1)
    }


def _with_result_input(body: Graph) -> Graph:
    """Returns a band's body with its result turned into a write to a new last input, the tile of the band's result."""
    target = Builder("").input("result", body.results[0].type)
    return Graph(body.name, (*body.inputs, target), body.ops, (), ((target, body.results[0]),))


class _Lowering(Planner[Step]):
    """Lowers one graph: a whole program, a region, or the body of a band."""

    def __init__(
        self,
        graph: Graph,
        isa: Isa,
        inputs: Sequence[Strides | Tensor],
        cache: Cache,
        limited: list[Op],
        out: Writer[Step] | None = None,
    ) -> None:
        """A region passes tensors as `inputs`, and the `out` of the graph around it, to which it adds its steps."""
        super().__init__(
            graph,
            inputs,
            out or Writer(isa.name, partial(plan_copy, isa), partial(plan_loop, isa)),
            cache,
            out is not None,
        )
        self.isa, self.limited = isa, limited
        #: The guard's checks that are yet to be lowered. While there are any, writes to the arguments are logged.
        checks = (op for op in graph.ops if isinstance(op.operator, Check) and op.operator.kind == GUARD)
        self.pending_checks = set(() if self.is_region else checks)
        self.undo = UndoLog(isa, self.out, list(self.inputs.values()))
        self.wanted_orders, self.results_of = _wanted_orders(graph), defaultdict[Op, list[Op]](list)
        for op in (op for op in graph.ops if isinstance(op.operator, Result)):
            self.results_of[op.operands[0]].append(op)
        products = (work for node in self.nodes if isinstance(work := node.value or node.work, ProductWork))
        orders = {**dict.fromkeys(graph.results), **self.wanted_orders}
        self.products = Products(isa, self.out, self.places, products, orders, limited)
        #: The latest stencil and its step, into which the next elementwise loop may be fused.
        self.stencil: tuple[StencilWork, Step] | None = None

    def compute(self, op: Op, work: Work, result: Tensor | None) -> Tensor:
        """Lowers an op, and uses the stencil kernel for a loop that is a short sum of products.

        An elementwise loop that directly follows a stencil is fused into it if possible.
        """
        if not isinstance(work, LoopWork):
            return super().compute(op, work, result)
        operands, steps = [self.places[operand] for operand in work.operands], self.lowered.steps
        if (factors := stencil_factors(work, operands)) and (result is None or result.has_contiguous_rows):
            (data, weights), result = factors, result or Tensor.allocate(op.type)
            stencil = StencilWork(work.shape, result, data, self._with_contiguous_rows(op, weights))
            self.stencil = stencil, stencil.plan(self.isa)
            self.out.emit(op, [self.stencil[1]])
            return result
        latest = self.stencil[0] if self.stencil and steps[-1] is self.stencil[1] and not work.reduce else None
        if latest and result and (fused := latest.followed_by(work.formula, result, operands)):
            steps[-1] = fused.plan(self.isa)
            return result
        return super().compute(op, work, result)

    def _with_contiguous_rows(self, op: Op, x: Tensor) -> Tensor:
        """Returns the tensor, or a copy if its rows are not contiguous. A constant is copied at compile time."""
        if x.has_contiguous_rows:
            return x
        if x.buffer.data is None or is_symbolic(x):
            return self.out.copy(op, x)
        return Tensor.constant(x.derived(("rows", x.shape), lambda: np.ascontiguousarray(x.array())))

    def overwritable(self, op: Op, region: View | None = None, is_usable: bool = True) -> Tensor:
        """Returns memory that holds the op's first operand, and that the op may overwrite.

        This adds a special case for padding, which is an update of a large broadcast scalar. Only the margins around
        `region` are filled, and a product that has just computed the inside is redirected to write it in place.
        """
        base = self.places[op.operands[0]]
        is_fill = all(same(stride, 0) for stride in base.strides) and typical(op.type.nbytes) >= MIN_MARGINS_BYTES
        if not (is_fill and isinstance(region, Slice) and all(same(step, 1) for step in region.steps)):
            return super().overwritable(op, region, is_usable)
        ends = [
            whole - start - size for whole, start, size in zip(base.shape, region.starts, region.sizes, strict=True)
        ]
        if is_symbolic(*region.starts, *ends):
            return super().overwritable(op, region, is_usable)
        value = op.operands[1]
        rest = result = Tensor.allocate(op.type, self._joined_order(op))
        inside = result.sliced(region)
        is_last_use = isinstance(value.operator, View) and not self.places.live_in(self.places[value])
        if is_last_use and self.products.redirect(self.places[value], inside):
            self.places[value] = inside

        def part(axis: int, start: int, size: int) -> Tensor:
            starts = replaced((0,) * op.type.rank, axis, start)
            return rest.sliced(Slice(starts, replaced(rest.shape, axis, size), region.steps))

        for axis, (start, size, end) in enumerate(zip(region.starts, region.sizes, ends, strict=True)):
            for margin in (part(axis, *span) for span in ((0, start), (start + size, end)) if span[1]):
                self.out.move(op, margin, replace(base, shape=margin.shape))
            rest = part(axis, start, size)
        return result

    def _joined_order(self, update: Op) -> list[int] | None:
        """Returns the order of axes for the result of an update with a transposed value, or None for C order.

        Transposes that are concatenated along their contiguous axis, as images are along their channels, keep that axis
        contiguous.
        """
        value = update.operands[1]
        if not isinstance(value.operator, Transpose) or update in self.results:
            return None
        *outer, _ = order = self.places[value].order
        return order if all(same(value.type.shape[axis], update.type.shape[axis]) for axis in outer) else None

    def reads_windows(self, work: ProductWork) -> bool:
        """Whether the product's kernels can read a convolution's windows as A, with no copy."""
        type = work.product.type
        is_blocked = type.dtype.kind == "f" and level_of(work.product).family == "blocked"
        return is_blocked and not is_single(type.shape) and 0 not in (*type.shape, *work.a_shape)

    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        """Lowers a matrix product. In a region, a plain dot product at full precision becomes an inline statement."""
        is_exact = level_of(work.product) == native_level(op.type.dtype) and vars(work.product.operator)["cell"] < 0
        if not (self.is_region and op is work.product and is_single(op.type.shape) and is_exact):
            return self.products.lower(op, work, result)
        self.out.emit(
            op, [plan_dot(self.isa, result := Tensor.allocate(op.type), self.places[work.a], self.places[work.b])]
        )
        self.lowered.kernels[op] = f"dot.{level_of(op).name}.{self.isa.name}"
        return result

    def before_overwriting(self, op: Op, region: Tensor, indices: Tensor | None = None) -> None:
        if self.pending_checks:
            self.undo.save(op, region, indices)

    def _band(self, op: Op, band: Band, operands: Sequence[Tensor], result: Tensor) -> Tensor:
        """Lowers a band: one step whose tasks are the whole tiles, and one for a shorter last tile."""
        extents, length = band.shape[: band.axis + 1], band.body.results[0].type.shape[band.axis]
        tensors = [x.broadcast((*[1] * (len(band.shape) - len(x.shape)), *x.shape)) for x in (*operands, result)]
        parts = [x.type.shape or (1,) * len(extents) for x in (*band.body.inputs, *band.body.results)]
        moves = [
            tuple(x.strides[axis] * (part[axis] != x.shape[axis]) for axis in range(len(extents)))
            for x, part in zip(tensors, parts, strict=True)
        ]
        (*outer, last), (whole, _) = axes_of(extents, moves), tiles_of(extents[-1], length)
        for body, count, start in [(band.body, whole, 0), *([(band.rest, 1, whole * length)] if band.rest else [])]:
            tile = _with_result_input(body)
            strides = [x.strides[: input.type.rank] for x, input in zip(tensors, tile.inputs, strict=True)]
            inner = _Lowering(tile, self.isa, strides, self.cache, self.limited).run()
            first = [x.address + start * stride for x, stride in zip(tensors, last.strides, strict=True)]
            tiles = merge_axes([*outer, Axis(count, tuple(length * stride for stride in last.strides))])
            self.out.emit(op, [plan_nested(self.isa, inner.steps, inner.externals, first, tiles)])
            self.lowered.kernels.update(inner.kernels)
        return result

    def _control(self, op: Op, control: Control) -> Tensor:
        """Lowers a loop or a branch, and returns a placeholder for the op's own value.

        Each result gets its tensor here, so that nothing overwrites it before its `Result` op is reached.
        """
        isa, outer = self.isa, self.out
        self.out = out = replace(
            outer, plan_copy=partial(plan_copy_in_loop, isa), plan_loop=partial(plan_loop_in_loop, isa)
        )

        def lower_region(region: Graph, inputs: Sequence[Tensor]) -> None:
            _Lowering(region, isa, inputs, self.cache, self.limited, out).run()

        lowering = ControlLowering(isa, out, op, lower_region)
        with lowering.block(Compound(isa), []):
            head = out.copy(op, self.places[op.operands[0]])
            lowering.run(control, head, homes := self.control_operand_tensors(op, control))
            for user in self.results_of[op]:
                home = homes[vars(user.operator)["offset"]]
                # A scalar is copied out, so that the loop's own copy is private to it and can be a register.
                self.places[user] = out.copy(op, home) if is_single(home.shape) else home
        self.out = outer
        return Tensor.allocate(op.type)

    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        """Lowers an op that is neither a fused elementwise loop nor a float product, and returns its tensor."""
        isa = self.isa
        match op.operator, operands:
            case Control() as control, _:
                return self._control(op, control)
            case Take(), (table, index) if self.is_region and is_single(op.type.shape):
                steps = [plan_item(isa, table, index, result := Tensor.allocate(op.type), is_put=False)]
            case Put(), (_, index, value) if self.is_region and is_single(value.shape):
                steps = [plan_item(isa, result := self.overwritable(op), index, value, is_put=True)]
            case Check(), (result,) if self.is_region:
                steps = [statement(Require(isa), result.address)]
            case SizeValue((size,)), _ if self.is_region:
                steps = [statement(Set(isa), (result := Tensor.allocate(op.type)).address, size)]
            case Band() as band, _:
                return self._band(op, band, operands, result or Tensor.allocate(op.type, self.wanted_orders.get(op)))
            case IntegerMatMul(), _:
                return self.products.integer(op)
            case Take(), (table, indices):
                result = Tensor.allocate(op.type)
                steps = indexing.plan_take(isa, result, table, self.out.dense(op, indices))
            case Put(), (table, indices, values):
                indices, values = (
                    self.out.copy_if_overlapping(op, self.out.dense(op, x), table) for x in (indices, values)
                )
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
            case SizeValue(values), _:
                result = Tensor.allocate(op.type)
                steps = [indexing.plan_store(isa, result, values)]
            case Cell(number), _:
                result, steps = ledger.cell_tensor(number), []
            case Measure(cell), (x,):
                result, steps = ledger.cell_tensor(cell), ledger.plan_measure(isa, cell, x)
            case Estimate(terms), _:
                result = Tensor.allocate(op.type)
                steps = ledger.plan_estimate(isa, terms, result)
            case HostCall(), _:
                result = Tensor.allocate(op.type)
                steps = [plan_host_call(isa, [result, *(self.out.dense(op, operand) for operand in operands)])]
            case _:
                raise NotImplementedError(op.operator)
        self.out.emit(op, steps)
        return result

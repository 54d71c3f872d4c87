"""Lowers a graph to the list of kernel launches (*steps*) that computes it on the CPU.

This runs after all passes, once for each layout of the inputs. The base class `Planner` resolves views and decides what
runs in place; this file picks the kernels for each op. `places` maps each value to its tensor, and `out` collects the
steps. An op's *work* describes it as an elementwise loop or a matrix product, with all that is fused into it. A
*region* is the body of a loop or a branch, where operations on scalars become inline *statements* instead of kernel
calls. A *band* is a group of ops that run together on one cache-sized tile at a time.

The *guard* is the run-time check on the error of reduced precision. It adds up squared errors in the *cells* of a
per-call array, the *ledger*. A failed check may restart the call, so each write to an argument before the guard's last
check is recorded in an undo log. A product's *level* is the precision at which it runs.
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

#: When an array is padded to at least this size, the padding value is written only to the border (the *margins*). A
#: smaller array is first filled whole, which takes fewer steps.
MIN_MARGINS_BYTES = 32 << 10


def lower(
    graph: Graph, isa: Isa, input_strides: Sequence[Strides], cache: Cache, limited: list[Op] | None = None
) -> Lowered[Step]:
    """Returns the steps for a graph whose inputs have these strides.

    `limited` collects the products that have limits on their error. At run time, a product that exceeds its limits is
    reported by its position in that list.
    """
    lowering = _Lowering(graph, isa, input_strides, cache, [] if limited is None else limited)
    if cells := ledger_size(graph):
        lowering.out.emit(graph.ops[0], ledger.plan_clearing(isa, cells))
    return lowering.run()


def _wanted_orders(graph: Graph) -> dict[Op, Sequence[int]]:
    """Returns, for values that are transposed and then reshaped, the order of axes in which neither needs a copy.

    A transpose is considered only if it leaves the last axis in place, so that rows stay contiguous.
    """
    transposes = (op.operands[0] for op in graph.ops if isinstance(op.operator, Reshape))
    return {
        op.operands[0]: op.operator.axes
        for op in transposes
        if isinstance(op.operator, Transpose)
        and op.operator.axes[-1:] == (op.type.rank - 1,)
        # A product with a single column is computed as its transpose, a row, and that row must be contiguous.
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
        """`inputs` has the strides of each input.

        For a region, `inputs` has the tensors themselves, and `out` is the writer of the enclosing graph.
        """
        super().__init__(
            graph,
            inputs,
            out or Writer(isa.name, partial(plan_copy, isa), partial(plan_loop, isa)),
            cache,
            out is not None,  # is_region
        )
        self.isa, self.limited = isa, limited
        #: The guard's checks that are yet to be lowered. While there are any, writes to the arguments are logged.
        checks = (op for op in graph.ops if isinstance(op.operator, Check) and op.operator.kind == GUARD)
        self.pending_checks = set(() if self.is_region else checks)
        self.undo = UndoLog(isa, self.out, list(self.inputs.values()))
        # `results_of` maps each loop or branch to the `Result` ops that read its results.
        self.wanted_orders, self.results_of = _wanted_orders(graph), defaultdict[Op, list[Op]](list)
        for op in (op for op in graph.ops if isinstance(op.operator, Result)):
            self.results_of[op.operands[0]].append(op)
        # `node.value` is the work that computes an update's new value, if that work is lowered with the update.
        products = [work for node in self.nodes if isinstance(work := node.value or node.work, ProductWork)]
        # The values whose order of axes is decided. None, for the graph's results, means C order.
        orders = {**dict.fromkeys(graph.results), **self.wanted_orders}
        self.products = Products(isa, self.out, self.places, products, orders, limited)
        #: The latest stencil and its step, into which the next elementwise loop may be fused.
        self.stencil: tuple[StencilWork, Step] | None = None

    def compute(self, op: Op, work: Work, result: Tensor | None) -> Tensor:
        """Lowers an op, and uses the stencil kernel for a loop that is a short sum of products.

        A depthwise convolution is such a sum. An elementwise loop that directly follows a stencil is fused into the
        stencil's kernel if possible.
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
        # Fusing needs the stencil to be the last step so far, and this loop not to be a reduction.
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

        This adds a special case for padding, which is an update of a large broadcast scalar. Here `region` is the slice
        that the update writes, and only the margins around it are filled. If a product has just computed the update's
        value, that product is planned again to write straight into the slice.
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
        # The value is a view, such as a reshaped product, and nothing else still needs the memory behind it.
        is_last_use = isinstance(value.operator, View) and not self.places.live_in(self.places[value])
        if is_last_use and self.products.redirect(self.places[value], inside):
            self.places[value] = inside

        def part(axis: int, start: int, size: int) -> Tensor:
            starts = replaced((0,) * op.type.rank, axis, start)
            return rest.sliced(Slice(starts, replaced(rest.shape, axis, size), region.steps))

        # Fill both margins of each axis in turn. `rest` then shrinks along that axis, so no corner is filled twice.
        for axis, (start, size, end) in enumerate(zip(region.starts, region.sizes, ends, strict=True)):
            for margin in (part(axis, *span) for span in ((0, start), (start + size, end)) if span[1]):
                self.out.move(op, margin, replace(base, shape=margin.shape))
            rest = part(axis, start, size)
        return result

    def _joined_order(self, update: Op) -> list[int] | None:
        """Returns the order of axes for the result of an update with a transposed value, or None for C order.

        If transposed values are concatenated along their contiguous axis, the result takes their order of axes, so that
        copying them in needs no transposing. An example is images that are joined along their channels.
        """
        value = update.operands[1]
        if not isinstance(value.operator, Transpose) or update in self.results:
            return None
        *outer, _ = order = self.places[value].order
        return order if all(same(value.type.shape[axis], update.type.shape[axis]) for axis in outer) else None

    def reads_windows(self, work: ProductWork) -> bool:
        """Whether the product's kernels can read a convolution's windows as the left operand, with no copy."""
        type = work.product.type
        is_blocked = type.dtype.kind == "f" and level_of(work.product).family == "blocked"
        return is_blocked and not is_single(type.shape) and 0 not in (*type.shape, *work.a_shape)

    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        """Lowers a matrix product. In a region, a plain dot product at full precision becomes an inline statement."""
        # A negative `cell` means that the product adds nothing to the ledger.
        is_exact = level_of(work.product) == native_level(op.type.dtype) and vars(work.product.operator)["cell"] < 0
        # `op is work.product` holds if nothing is fused into the product.
        if not (self.is_region and op is work.product and is_single(op.type.shape) and is_exact):
            return self.products.lower(op, work, result)
        self.out.emit(
            op, [plan_dot(self.isa, result := Tensor.allocate(op.type), self.places[work.a], self.places[work.b])]
        )
        self.lowered.kernels[op] = f"dot.{level_of(op).name}.{self.isa.name}"
        return result

    def before_overwriting(self, op: Op, region: Tensor, indices: Tensor | None = None) -> None:
        """Saves the data that a write is about to replace, if a later check of the guard could restart the call."""
        if self.pending_checks:
            self.undo.save(op, region, indices)

    def _band(self, op: Op, band: Band, operands: Sequence[Tensor], result: Tensor) -> Tensor:
        """Lowers a band: one step whose tasks are the whole tiles, and one for a shorter last tile."""
        # A tile has extent 1 on the axes before `band.axis`, `length` on that axis, and the full extent on later axes.
        extents, length = band.shape[: band.axis + 1], band.body.results[0].type.shape[band.axis]
        tensors = [x.broadcast((*[1] * (len(band.shape) - len(x.shape)), *x.shape)) for x in (*operands, result)]
        # `parts` has the shape of each tensor's tile. `moves` has each tensor's strides over the tiled axes, with 0
        # along an axis on which every tile reads the whole tensor.
        parts = [x.type.shape or (1,) * len(extents) for x in (*band.body.inputs, *band.body.results)]
        moves = [
            tuple(x.strides[axis] * (part[axis] != x.shape[axis]) for axis in range(len(extents)))
            for x, part in zip(tensors, parts, strict=True)
        ]
        (*outer, last), (whole, _) = axes_of(extents, moves), tiles_of(extents[-1], length)
        # `band.rest` is the body for the shorter last tile, if there is such a tile.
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
        # This outer block runs once. It puts the copies of the operands and results in the same kernel as the loop.
        with lowering.block(Compound(isa), []):
            # `head` is the condition or the trip count. `homes` hold the other operands, loop-carried values first.
            head = out.copy(op, self.places[op.operands[0]])
            lowering.run(control, head, homes := self.control_operand_tensors(op, control))
            for user in self.results_of[op]:
                home = homes[vars(user.operator)["offset"]]
                # A scalar is copied out, so that nothing outside the loop uses its home, which can then be a register.
                self.places[user] = out.copy(op, home) if is_single(home.shape) else home
        self.out = outer
        return Tensor.allocate(op.type)

    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        """Lowers an op that is neither a fused elementwise loop nor a float product, and returns its tensor."""
        isa = self.isa
        match op.operator, operands:
            case Control() as control, _:
                return self._control(op, control)
            # In a region, the next four ops become inline statements, which cost no kernel call.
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
                # The kernel works in place on a copy in Fortran order.
                result = self.out.copy(op, a.mT).mT
                steps = linalg.plan_cholesky(isa, result)
            case TriangularSolve() as solve, (a, b):
                self.out.move(op, result := result or Tensor.allocate(op.type), b)
                steps = linalg.plan_triangular_solve(isa, solve, a, result)
            case PanelLU() as lu, (a,):
                result, panel = Tensor.allocate(op.type), self.out.copy(op, a.mT).mT
                # The op's two results are stored one after the other in the bytes of `result`.
                factors, pivots = map(result.extracted, lu.extracts(a.type))
                steps = linalg.plan_panel_lu(isa, panel, pivots) + plan_copy(isa, factors, panel)
            case SwapRows(start), (a, pivots):
                result = self.overwritable(op, is_usable=a.has_contiguous_rows)
                self.before_overwriting(op, result)
                steps = linalg.plan_swap_rows(isa, result, self.out.dense(op, pivots), start)
            case Check(), (result,):
                # If this check of the guard fails, the arguments are restored before the call stops.
                if op in self.pending_checks:
                    self.pending_checks.remove(op)
                    self.undo.restore(op, unless=result)
                steps = [plan_stop(isa, unless=result)]
            case Warn(), (result,):
                # This only flags that the error budget was probably missed, and the call goes on.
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

"""Turns a graph into launches and calls of cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence

from motune.backends.cuda import blocks
from motune.backends.cuda.kernels import ptx
from motune.backends.cuda.loops import plan_copy, plan_loop
from motune.backends.cuda.products import Products
from motune.backends.cuda.steps import Evaluate, Launch, Record, Step, Verify
from motune.backends.planner import Planner
from motune.backends.tensors import Tensor
from motune.backends.work import SQUARE, Formula, ProductWork
from motune.backends.writer import Lowered, Writer
from motune.cache import Cache
from motune.errors import TargetError
from motune.ir.analysis.sites import level_of
from motune.ir.graph import Graph, Op
from motune.ir.ops import (
    Check,
    Cholesky,
    Elementwise,
    Estimate,
    HostCall,
    MatMul,
    Measure,
    PanelLU,
    SwapRows,
    Take,
    TriangularSolve,
    Warn,
)
from motune.ir.ops.ledger import CELL
from motune.levels import TENSOR_LEVELS

_ADD, _SUBTRACT, _MULTIPLY = map(Elementwise, ("add", "subtract", "multiply"))


def lower(graph: Graph, cache: Cache) -> Lowered[Step]:
    """For dense inputs. One error names all that this target lacks."""
    lowering = _Lowering(graph, cache)
    lowered = lowering.run()
    for step, op in zip(lowered.steps, lowered.owners, strict=True):
        try:
            if isinstance(step, Launch):
                ptx(step.kernel)
        except TargetError as error:
            lowering.lacks(op, str(error))
    if lowering.lacking:
        head = f"the target cuda cannot run all of {graph.name}:"
        raise TargetError("\n".join([head, *lowering.lacking, "Move those parts out of it, or tune it for the CPU."]))
    return lowered


class _Lowering(Planner[Step]):
    def __init__(self, graph: Graph, cache: Cache) -> None:
        super().__init__(
            graph, [Tensor.allocate(op.type).strides for op in graph.inputs], Writer("ptx", plan_copy, plan_loop), cache
        )
        self.lacking: dict[str, None] = {}

    def lacks(self, op: Op, what: str) -> None:
        self.lacking[f"  {what}" + (f", at {op.location}" if op.location else "")] = None

    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        owner, batch, result = work.product, op.type.shape[:-2], result or Tensor.allocate(op.type)
        a, b = (self.places[x].broadcast((*batch, *x.type.shape[-2:])) for x in (work.a, work.b))
        assert isinstance(owner.operator, MatMul)
        if (level := TENSOR_LEVELS.get(level_of(owner).name)) is None:
            self.lacks(owner, f"the level {level_of(owner).name}")
            return result

        product = Tensor.allocate(op.type) if work.factor or work.addend else result
        planner = Products(self.out, owner)
        planner.multiply(level, product, a, b)
        if owner.operator.limits or owner.operator.cell >= 0:
            planner.guard(owner.operator, product, a, b)
        self.lowered.kernels[owner] = f"cublas.{level.name}"
        if product is not result:
            others = filter(None, [work.factor, work.addend])
            self.out.loop(op, _epilogue(work), result, [product, *(self.places[x] for x in others)])
        if work.then:
            self.out.loop(
                op, work.then.formula, result, [result if x is owner else self.places[x] for x in work.then.operands]
            )
        return result

    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        out, result = self.out, Tensor.allocate(op.type)
        match op.operator, operands:
            case Take(), (table, indices):
                steps = blocks.plan_take(result, out.dense(op, table), out.dense(op, indices))
            case Cholesky(), (a,):
                steps = blocks.plan_cholesky(result, out.dense(op, a))
            case TriangularSolve() as solve, (a, b):
                out.move(op, result, b)
                steps = blocks.plan_solve(solve, result, out.dense(op, a))
            case PanelLU() as lu, (a,):
                factors, pivots = map(result.extracted, lu.extracts(a.type))
                out.move(op, factors, a)
                steps = blocks.plan_panel_lu(factors, pivots)
            case SwapRows(start), (a, pivots):
                result = self.overwritable(op, is_usable=a.is_dense)
                steps = blocks.plan_swap_rows(result, out.dense(op, pivots), start)
            case Check() | Warn(), (result,):
                steps = [Verify(result)]
            case Measure(cell), (x,):
                total = Tensor.allocate(CELL.with_shape((1,) * len(x.shape)))
                steps = [*plan_loop(SQUARE, total, [x], x.shape, "add"), Record(total, cell)]
            case Estimate(), _:
                steps = [Evaluate(result)]
            case operator, _:
                self.lacks(
                    op, operator.function if isinstance(operator, HostCall) else f"the operator {operator.mnemonic}"
                )
                steps = []
        out.emit(op, [step for step in steps if not isinstance(step, Launch) or step.words[0]])
        return result


def _epilogue(work: ProductWork) -> Formula:
    """Over the product, its factor and then its addend."""
    count = 1 + bool(work.factor) + bool(work.addend)
    steps = [(_MULTIPLY, (0, 1))] if work.factor else []
    if work.addend:
        steps.append((_SUBTRACT if work.is_subtracted else _ADD, (count - 1, count if work.factor else 0)))
    return Formula(tuple(steps))

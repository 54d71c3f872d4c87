"""Turns a graph into launches and calls of NVIDIA's libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from motune.backends.cuda import indexing
from motune.backends.cuda.device import Device
from motune.backends.cuda.kernels import ptx
from motune.backends.cuda.linalg import Solvers
from motune.backends.cuda.operands import Operand, Operands
from motune.backends.cuda.products import Product
from motune.backends.cuda.steps import Launch, Step, stacked
from motune.backends.cuda.sweeps import Draft, Sweep, plan_copy, plan_loop
from motune.backends.cuda.verdict import Ledger
from motune.backends.planner import Planner
from motune.backends.tensors import Tensor
from motune.backends.work import Formula, ProductWork
from motune.backends.writer import Lowered, Writer
from motune.cache import Cache
from motune.errors import TargetError
from motune.ir.analysis.cells import ledger_size
from motune.ir.analysis.sites import level_of
from motune.ir.analysis.solves import role_of
from motune.ir.graph import Graph, Op
from motune.ir.ops import (
    Cell,
    Check,
    Cholesky,
    Estimate,
    HostCall,
    Measure,
    PanelLU,
    Put,
    Scan,
    SwapRows,
    Take,
    Tally,
    TriangularSolve,
    Warn,
)
from motune.levels import TENSOR_LEVELS

#: Over an array and a cell.
_MEASURE = Formula(((Tally(), (0, 0, 1)),))


class Program(NamedTuple):
    lowered: Lowered[Step]
    ledger: Ledger
    #: The constants that were converted, which are on the device already.
    constants: Sequence[Operand]


def lower(graph: Graph, device: Device, cache: Cache) -> Program:
    """For dense inputs. One error names all that this target lacks."""
    lowering = _Lowering(graph, device, cache)
    drafts = lowering.run()
    lowered = Lowered[Step]([], [], drafts.externals, drafts.kernels)
    for draft, op in zip(drafts.steps, drafts.owners, strict=True):
        step = draft.launch() if isinstance(draft, Sweep) else draft
        if lowered.steps and (chain := lowering.ledger.chained(lowered.steps[-1], step)):
            lowered.steps[-1] = chain
        else:
            lowered.steps.append(step)
            lowered.owners.append(op)
    for step, op in zip(lowered.steps, lowered.owners, strict=True):
        try:
            if isinstance(step, Launch):
                ptx(step.kernel, len(step.words))
        except TargetError as error:
            lowering.lacks(op, str(error))
    if lowering.lacking:
        head = f"the target cuda cannot run all of {graph.name}:"
        raise TargetError("\n".join([head, *lowering.lacking, "Move those parts out of it, or tune it for the CPU."]))
    return Program(lowered, lowering.ledger, lowering.operands.constants)


class _Lowering(Planner[Draft]):
    def __init__(self, graph: Graph, device: Device, cache: Cache) -> None:
        super().__init__(
            graph, [Tensor.allocate(op.type).strides for op in graph.inputs], Writer("ptx", plan_copy, plan_loop), cache
        )
        self.ledger, self.operands = Ledger(ledger_size(graph)), Operands(self.out, device)
        self.lacking: dict[str, None] = {}
        self._solved = {op.operands[0] for op in graph.ops if role_of(op) in ("matrix", "right_side")}

    def order(self, op: Op, operands: Sequence[Tensor]) -> list[int] | None:
        """A solver's steps can work in place only on contiguous rows."""
        return None if op in self._solved else super().order(op, operands)

    def lacks(self, op: Op, what: str) -> None:
        self.lacking[f"  {what}" + (f", at {op.location}" if op.location else "")] = None

    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        name, result = level_of(work.product).name, result or Tensor.allocate(op.type)
        if name in TENSOR_LEVELS:
            product = Product(self.out, self.operands, self.ledger, work, TENSOR_LEVELS[name])
            product.plan(result, {x: self.places[x] for x in work.operands})
            self.lowered.kernels[work.product] = f"cublas.{name}"
        else:
            self.lacks(work.product, f"the level {name}")
        return result

    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        out, solvers, new = self.out, Solvers(self.out, op), Tensor.allocate(op.type)
        match op.operator, operands:
            case Cell(number), _:
                return self.ledger.cell(number)
            case Measure(cell), (x,):
                sweep = Sweep(_MEASURE, (x, self.ledger.cell(cell).broadcast(x.shape)))
                out.emit(op, [sweep] if x.size else [])
                return self.ledger.cell(cell)
            case Estimate(terms), _:
                out.emit(op, [self.ledger.plan_estimate(terms, new)])
            case Check() | Warn(), (condition,):
                out.emit(op, [self.ledger.plan_check(op, condition)])
                return condition
            case _ if not op.type.size:
                pass
            case Take(), (table, indices):
                out.emit(op, [*indexing.plan_take(new, out.dense(op, table), out.dense(op, indices))])
            case Put(), (table, *others):
                new = self.overwritable(op, is_usable=table.is_dense)
                out.emit(op, [*indexing.plan_put(new, *(out.dense(op, out.apart(op, x, new)) for x in others))])
            case Scan(function, axis), (x,):
                out.move(op, new, x)
                out.emit(op, [*indexing.plan_scan(new, function, axis)])
            case Cholesky(), (a,):
                return solvers.cholesky(a)
            case TriangularSolve() as solve, (a, b):
                return solvers.solve(solve, a, b, result)
            case PanelLU() as lu, (a,):
                factors, pivots = map(new.extracted, lu.extracts(a.type))
                solvers.panel_lu(factors, pivots, a)
            case SwapRows(start), (a, pivots):
                new = self.overwritable(op, is_usable=bool(stacked(a)))
                solvers.swap_rows(new, pivots, start)
            case operator, _:
                self.lacks(
                    op, operator.function if isinstance(operator, HostCall) else f"the operator {operator.mnemonic}"
                )
        return new

"""Lowers a graph to the steps of a GPU program: kernel launches, and calls of NVIDIA's libraries.

The shared `Planner` assigns memory and plans the elementwise loops, and the subclass here plans every other op. Each
elementwise loop is first recorded as a `Sweep`, and becomes a launch only at the end. Until then, a later product can
make that loop also convert the product's operand to a lower precision. The *ledger* is the device memory that records
the first failed check, and holds the float64 *cells* in which the guard, the run-time error check, accumulates its
measurements.
"""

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

#: The formula that adds the squares of its first operand, an array, to its second, a cell.
_MEASURE = Formula(((Tally(), (0, 0, 1)),))


class Program(NamedTuple):
    """A graph lowered for the GPU."""

    lowered: Lowered[Step]
    ledger: Ledger
    #: The constant operands of products, which were converted during lowering and are on the device already.
    constants: Sequence[Operand]


def lower(graph: Graph, device: Device, cache: Cache) -> Program:
    """Lowers a graph whose inputs are in C order, merges consecutive tiny launches, and compiles every kernel to PTX.

    If the graph has parts that this target does not support, it raises one `TargetError` that lists them all.
    """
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
    # Compiling each kernel here finds the maths functions that have no GPU formula. `ptx` caches its results.
    for step, op in zip(lowered.steps, lowered.owners, strict=True):
        try:
            if isinstance(step, Launch):
                ptx(step.kernel, len(step.words))
        except TargetError as error:
            lowering.note_unsupported(op, str(error))
    if lowering.unsupported:
        head = f"the target cuda cannot run all of {graph.name}:"
        raise TargetError(
            "\n".join([head, *lowering.unsupported, "Move those parts out of it, or tune it for the CPU."])
        )
    return Program(lowered, lowering.ledger, lowering.operands.constants)


class _Lowering(Planner[Draft]):
    """The GPU's planner. It collects the unsupported ops in `unsupported`, and does not stop at the first."""

    def __init__(self, graph: Graph, device: Device, cache: Cache) -> None:
        super().__init__(
            graph, [Tensor.allocate(op.type).strides for op in graph.inputs], Writer("ptx", plan_copy, plan_loop), cache
        )
        self.ledger, self.operands = Ledger(ledger_size(graph)), Operands(self.out, device)
        self.unsupported: dict[str, None] = {}
        #: The values that are the matrix or the right-hand side of a blocked factorisation or solve.
        self._solver_inputs = {op.operands[0] for op in graph.ops if role_of(op) in ("matrix", "right_side")}

    def order(self, op: Op, operands: Sequence[Tensor]) -> list[int] | None:
        """Keeps a solver's inputs in C order, since the solver's ops can work in place only on contiguous rows."""
        return None if op in self._solver_inputs else super().order(op, operands)

    def note_unsupported(self, op: Op, what: str) -> None:
        """Records that `op` needs `what`, which this target does not support."""
        self.unsupported[f"  {what}" + (f", at {op.location}" if op.location else "")] = None

    def product(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        name, result = level_of(work.product).name, result or Tensor.allocate(op.type)
        if name in TENSOR_LEVELS:
            product = Product(self.out, self.operands, self.ledger, work, TENSOR_LEVELS[name])
            product.plan(result, {x: self.places[x] for x in work.operands})
            self.lowered.kernels[work.product] = f"cublas.{name}"
        else:
            self.note_unsupported(work.product, f"the level {name}")
        return result

    def other(self, op: Op, operands: Sequence[Tensor], result: Tensor | None) -> Tensor:
        out, solvers, new = self.out, Solvers(self.out, op), Tensor.allocate(op.type)
        match op.operator, operands:
            # `Cell`, `Measure`, `Estimate` and `Warn` are the guard's ops. They name a cell, add an array's squares to
            # a cell, predict errors from the cells, and test that prediction.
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
                out.emit(op, indexing.plan_take(new, out.dense(op, table), out.dense(op, indices)))
            case Put(), (table, *others):
                new = self.overwritable(op, is_usable=table.is_dense)
                out.emit(
                    op, indexing.plan_put(new, *(out.dense(op, out.copy_if_overlapping(op, x, new)) for x in others))
                )
            case Scan(function, axis), (x,):
                out.move(op, new, x)
                out.emit(op, indexing.plan_scan(new, function, axis))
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
                self.note_unsupported(
                    op, operator.function if isinstance(operator, HostCall) else f"the operator {operator.mnemonic}"
                )
        return new

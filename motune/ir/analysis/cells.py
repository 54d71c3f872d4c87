"""How many cells of the guard's ledger a graph uses."""

from motune.ir.graph import Graph
from motune.ir.ops import Cell, Estimate, MatMul, Measure, Operator
from motune.ir.readings import Squares


def ledger_size(graph: Graph) -> int:
    """The number of cells that a call needs."""
    return 1 + max((_last_cell(op.operator) for op in graph.walk()), default=-1)


def _last_cell(operator: Operator) -> int:
    match operator:
        case Cell(number) | Measure(number):
            return number
        case MatMul(cell=first) if first >= 0:
            return first + len(Squares._fields) - 1
        case Estimate(terms):
            return int(terms[:, 1:4].max())
    return -1

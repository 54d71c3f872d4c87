"""Counts the cells that a graph uses, so that a back end can allocate them.

A *cell* is a float64 accumulator in which the guard, the run-time error check, sums squares during a call. The *ledger*
is the array of all cells.
"""

from motune.ir.graph import Graph
from motune.ir.ops import Cell, Estimate, MatMul, Measure, Operator
from motune.ir.readings import Squares


def ledger_size(graph: Graph) -> int:
    """Returns the number of cells that a call needs: one more than the highest that any op mentions."""
    return 1 + max((_last_cell(op.operator) for op in graph.walk()), default=-1)


def _last_cell(operator: Operator) -> int:
    """Returns the highest cell number that the operator mentions, or -1 if it uses none."""
    match operator:
        case Cell(number) | Measure(number):
            return number
        case MatMul(cell=first) if first >= 0:
            return first + len(Squares._fields) - 1
        case Estimate(terms):
            # Columns 1 to 3 of each term are cell numbers: its target and its two operands.
            return int(terms[:, 1:4].max())
    return -1

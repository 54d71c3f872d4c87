"""Finds the source lines that the tuning report warns about: promotions to float64, and calls that NumPy has to run."""

from __future__ import annotations

from collections.abc import Iterable

from motune.ir.analysis.constants import view_chain
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, HostCall, MatMul, Pointwise
from motune.ir.types import DTYPES
from motune.report import Note

_PROMOTION = "float32 meets float64 here, so NumPy's rules make the result float64, and all that is computed from it"


def notes(graphs: Iterable[Graph]) -> tuple[Note, ...]:
    """Returns a note for each such line in these graphs, without duplicates.

    The graphs must still have the program's own dtypes, so they must come from before the `narrow` pass.
    """
    found = (
        Note(str(op.location or ""), op.location.code if op.location else "", text)
        for graph in graphs
        for op in graph.walk()
        if (text := _remark(op))
    )
    return tuple(dict.fromkeys(found))


def _remark(op: Op) -> str | None:
    """Returns the warning for an op, or None.

    A *promotion* is NumPy's implicit cast of a float32 array that is combined with a float64 value, as in `x32 * y64`.
    It is recognised as a cast on the same source line as the op, where another operand is not such a cast.
    """
    if isinstance(op.operator, HostCall):
        return f"{op.operator.function} has no native form: Python runs it, at full precision, and export refuses it"
    if isinstance(op.operator, Pointwise | MatMul) and op.type.dtype == DTYPES["f64"]:
        # The ops that computed the float64 operands, looking through views such as broadcasts.
        sources = [[*view_chain(x)][-1] for x in op.operands if x.type.dtype == op.type.dtype]
        widened = [x for x in sources if _widens_array(x)]
        if any(x.location == op.location for x in widened) and len(widened) < len(sources):
            return _PROMOTION
    return None


def _widens_array(op: Op) -> bool:
    """Returns whether the op casts a float32 array of more than one element."""
    return isinstance(op.operator, Cast) and op.operands[0].type.dtype == DTYPES["f32"] and op.type.size > 1

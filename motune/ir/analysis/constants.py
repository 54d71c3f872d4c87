"""Constants, and the views of them that kernels read in place."""

from __future__ import annotations

import math
from collections.abc import Iterator

from motune.ir.graph import Op
from motune.ir.ops import Constant, Overwrite, View
from motune.ir.sizes import is_symbolic, same
from motune.ir.types import Array


def view_chain(op: Op) -> Iterator[Op]:
    """The op, and what it is a view of, down to the first op that is no view."""
    while isinstance(op.operator, View):
        yield op
        (op,) = op.operands
    yield op


def overwrites_behind(value: Op) -> Iterator[Op]:
    """The overwrites and views that lead to a value, from the value itself back."""
    while isinstance(value.operator, Overwrite | View):
        yield value
        value = value.operands[0]


def is_constant(op: Op) -> bool:
    *views, root = view_chain(op)
    return isinstance(root.operator, Constant) and not is_symbolic(*(view.operator for view in views))


def constant_value(op: Op) -> Array:
    *views, root = view_chain(op)
    value = root.operator.evaluate()
    for view in reversed(views):
        value = view.operator.evaluate(value)
    return value


def constant_sides(product: Op) -> list[str]:
    """Which of a product's operands, "b" and "a", are one constant matrix. An empty product has none."""
    if any(same(operand.type.size, 0) for operand in product.operands):
        return []
    operands = zip("ba", product.operands[::-1], strict=True)
    return [side for side, op in operands if is_constant(op) and math.prod(op.type.shape[:-2]) == 1]

"""Follows chains of view ops to their source, chiefly to find which operands are compile-time constants.

A view (reshape, transpose, slice and so on) moves no data, so a view of a constant counts as a constant too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from motune.ir.graph import Op
from motune.ir.ops import Constant, Overwrite, View
from motune.ir.sizes import is_symbolic, same
from motune.ir.types import Array


def view_chain(op: Op) -> Iterator[Op]:
    """Yields the op, then the op that it is a view of, and so on up to and including the first that is not a view."""
    while isinstance(op.operator, View):
        yield op
        (op,) = op.operands
    yield op


def overwrites_behind(value: Op) -> Iterator[Op]:
    """Yields the chain of views and overwrites that ends in `value`, from `value` backwards.

    An *overwrite*, such as `update`, returns its first operand with some elements changed.
    """
    while isinstance(value.operator, Overwrite | View):
        yield value
        value = value.operands[0]


def is_constant(op: Op) -> bool:
    """Whether the op is a constant, or a view of one whose attributes have no symbolic sizes."""
    *views, root = view_chain(op)
    return isinstance(root.operator, Constant) and not is_symbolic(*(view.operator for view in views))


def constant_value(op: Op) -> Array:
    """Returns the array of an op for which `is_constant` is true."""
    *views, root = view_chain(op)
    value = root.operator.evaluate()
    for view in reversed(views):
        value = view.operator.evaluate(value)
    return value


def constant_sides(product: Op) -> list[str]:
    """Returns the names of the operands of `a @ b` that are one constant matrix: ["b", "a"], ["b"], ["a"] or [].

    Such an operand can be quantised ahead of time. A batch of several matrices does not count, and neither does an
    operand of an empty product.
    """
    if any(same(operand.type.size, 0) for operand in product.operands):
        return []
    operands = zip("ba", product.operands[::-1], strict=True)
    return [side for side, op in operands if is_constant(op) and math.prod(op.type.shape[:-2]) == 1]

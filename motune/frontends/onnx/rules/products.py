"""Imports ONNX's `MatMul` and `Gemm` as the IR's matrix product.

`e` is the graph builder. Its `matmul` adds a product whose precision the tuner chooses. `product`, which `Attention`
also uses, first rewrites two patterns that would otherwise copy a transformer decoder's key or value cache in each
call. A `Value`'s `op` is the IR op that computes it, and `same` tests whether two extents or shapes, which may be
symbolic, are always equal.
"""

from __future__ import annotations

from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, replaced
from motune.ir.ops import Broadcast, Elementwise, Reshape, Transpose, require
from motune.ir.sizes import same


@rule("MatMul")
def matmul(e: Importer, a: Value, b: Value) -> Value:
    """Imports `MatMul`. As in NumPy, a vector acts as a matrix of one row or column, and that axis is then removed."""
    left, right = a.reshape((1, a.size)) if a.rank == 1 else a, b.reshape((b.size, 1)) if b.rank == 1 else b
    return product(e, left, right).squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


def product(e: Importer, a: Value, b: Value, index: int = 0) -> Value:
    """Returns `a @ b`, arranged so that a decoder's cache in `b` is read in place.

    The rewrites apply to operands of shape (batch, heads, rows, columns). If `a` has one row, `a @ (k * c)` with a
    constant `c` becomes `(a * c) @ k`. If `b` repeats each of its heads, as in grouped-query attention, the heads of
    `a` are grouped instead, and each group is multiplied by one unrepeated head.

    `index` numbers the products of one node, so that the tuner can choose a precision for each.
    """
    if a.rank == b.rank == 4 and same(a.shape[2], 1) and (factor := _movable_scale(e, b)):
        a, b = a * factor, Value(e, b.op.operands[0])
    # Keys are transposed after their heads are repeated, so the repetition is looked for behind that transpose.
    is_transposed = b.op.operator == Transpose((0, 1, 3, 2))
    unrepeated = _before_repeats(Value(e, b.op.operands[0]) if is_transposed else b)
    if not unrepeated or a.rank != 4 or a.shape[1] != b.shape[1]:
        return e.matmul(a, b, index)
    grouped = a.reshape((a.shape[0], unrepeated.shape[1], a.shape[1] // unrepeated.shape[1], *a.shape[2:]))
    result = e.matmul(grouped, unrepeated.mT if is_transposed else unrepeated, index)
    return result.reshape((result.shape[0], a.shape[1], *result.shape[3:]))


def _movable_scale(e: Importer, x: Value) -> Value | None:
    """Returns `c` if `x` is a tensor times a constant scalar `c` from 1/64 to 1, and otherwise None.

    Such a factor is near enough to 1 to move to a product's other operand without risk of leaving the float range.
    """
    if x.op.operator != Elementwise("multiply") or not same(x.op.operands[0].type.shape, x.shape):
        return None
    factor = Value(e, x.op.operands[1])
    return factor if factor.array is not None and factor.size == 1 and 2**-6 <= factor.array.item() <= 1 else None


def _before_repeats(x: Value) -> Value | None:
    """Returns the tensor whose heads `x` repeats, or None if `x` is not such a repetition.

    The pattern is (batch, heads, 1, m, n), broadcast to (batch, heads, r, m, n), and reshaped to (batch, heads × r, m,
    n).
    """
    if isinstance(x.op.operator, Reshape) and isinstance((repeated := x.op.operands[0]).operator, Broadcast):
        unrepeated, shape = Value(x.builder, repeated.operands[0]), repeated.type.shape
        if len(shape) == 5 and same(unrepeated.shape, replaced(shape, 2, 1)):
            return unrepeated if same(x.shape, (shape[0], shape[1] * shape[2], *shape[3:])) and x.size else None
    return None


@rule("Gemm")
def gemm(
    e: Importer,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    product = _scaled(matmul(e, a.mT if transA and a.rank > 1 else a, b.mT if transB else b), alpha)
    return product if c is None or beta == 0 else product + _scaled(c, beta)


def _scaled(x: Value, factor: float) -> Value:
    require(x.dtype.kind == "f" or factor.is_integer(), f"integers cannot be scaled by {factor}")
    return x if factor == 1 else factor * x

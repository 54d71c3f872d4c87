"""Matrix products."""

from __future__ import annotations

from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, replaced
from motune.ir.ops import Broadcast, Elementwise, Reshape, Transpose, require
from motune.ir.sizes import same


@rule("MatMul")
def matmul(e: Importer, a: Value, b: Value) -> Value:
    left, right = a.reshape((1, a.size)) if a.rank == 1 else a, b.reshape((b.size, 1)) if b.rank == 1 else b
    return product(e, left, right).squeeze([-2] * (a.rank == 1) + [-1] * (b.rank == 1))


def product(e: Importer, a: Value, b: Value, index: int = 0) -> Value:
    """A product that reads a decoder's cache where it lies, though the model scales it and repeats its heads first."""
    if a.rank == b.rank == 4 and same(a.shape[2], 1) and (factor := _mild_factor(e, b)):
        a, b = a * factor, Value(e, b.op.operands[0])
    is_turned = b.op.operator == Transpose((0, 1, 3, 2))
    own = _before_repeats(Value(e, b.op.operands[0]) if is_turned else b)
    if not own or a.rank != 4 or a.shape[1] != b.shape[1]:
        return e.matmul(a, b, index)
    grouped = a.reshape((a.shape[0], own.shape[1], a.shape[1] // own.shape[1], *a.shape[2:]))
    result = e.matmul(grouped, own.mT if is_turned else own, index)
    return result.reshape((result.shape[0], a.shape[1], *result.shape[3:]))


def _mild_factor(e: Importer, x: Value) -> Value | None:
    """The scalar that `x` was multiplied by, if it is too near 1 to push either operand of a product out of range."""
    if x.op.operator != Elementwise("multiply") or not same(x.op.operands[0].type.shape, x.shape):
        return None
    factor = Value(e, x.op.operands[1])
    return factor if factor.array is not None and factor.size == 1 and 2**-6 <= factor.array.item() <= 1 else None


def _before_repeats(x: Value) -> Value | None:
    """Where `x` is `[batch, heads, 1, m, n]` with each head repeated, that tensor."""
    if isinstance(x.op.operator, Reshape) and isinstance((repeated := x.op.operands[0]).operator, Broadcast):
        own, shape = Value(x.builder, repeated.operands[0]), repeated.type.shape
        if len(shape) == 5 and same(own.shape, replaced(shape, 2, 1)):
            return own if same(x.shape, (shape[0], shape[1] * shape[2], *shape[3:])) and x.size else None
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

"""Matrix products."""

from __future__ import annotations

from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value
from motune.ir.ops import require


@rule("MatMul")
def matmul(e: Importer, a: Value, b: Value) -> Value:
    left, right = a.reshape((1, a.size)) if a.rank == 1 else a, b.reshape((b.size, 1)) if b.rank == 1 else b
    return e.matmul(left, right).squeeze([-2] * (a.rank == 1) + [-1] * (b.rank == 1))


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

"""Imports ONNX's `SplitToSequence` and `SequenceAt`, the only sequence operators that are supported.

PyTorch exports `split` and `unbind` in this form when an axis is dynamic. The IR has no sequence type, so the split
only returns a `Parts`, which describes the pieces, and each `SequenceAt` becomes a slice of the original tensor. Each
rule gets the graph builder `e`, and then a node's inputs and attributes. Inputs listed in `static` must be known at
import, and arrive as Python numbers.
"""

from __future__ import annotations

from motune.errors import IRError
from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer, Parts
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value
from motune.ir.ops import require
from motune.ir.sizes import Span, ceil_div


@rule("SplitToSequence", static=["split"])
def split_to_sequence(
    e: Importer, x: Value, split: int | list[int] | None = None, *, axis: int = 0, keepdims: int = 1
) -> Parts:
    """Describes the parts of `x`. `split` is a list of their extents, or one extent for all, which defaults to 1."""
    axis = x.axis(axis)
    if split is None:
        return Parts(x, axis, 1, bool(keepdims))
    if isinstance(split, list):
        is_whole = all(n >= 0 for n in split) and sum(split) == x.shape[axis]
        require(is_whole, f"the parts {split} do not add up to axis {axis} of {x.op.type}")
    else:
        require(split > 0, f"split is {split}, and must be positive")
    return Parts(x, axis, split, keeps_axis=True)


@rule("SequenceAt", static=["position"], takes_sequence=True)
def sequence_at(e: Importer, parts: Parts | Value, position: int | list[int]) -> Value:
    """Imports `SequenceAt` as a slice of the tensor that was split."""
    if not isinstance(parts, Parts):
        raise IRError(f"its input is {parts.op.type}, and must be a sequence")
    (index,) = position if isinstance(position, list) else [position]
    part = parts.whole.sliced(parts.axis, _span(parts, index))
    return part if parts.keeps_axis else part.squeeze([parts.axis])


def _span(parts: Parts, index: int) -> Span:
    """Returns the range of the split axis that one part covers. The number of parts may be symbolic."""
    extents, total = parts.extents, parts.whole.shape[parts.axis]
    count = len(extents) if isinstance(extents, list) else ceil_div(total, extents)
    require(-count <= index < count, f"the sequence has {count} parts, and none at position {index}")
    index += count if index < 0 else 0
    if isinstance(extents, list):
        return decompositions.split(extents)[index]
    return Span.of(total, slice(index * extents, (index + 1) * extents))

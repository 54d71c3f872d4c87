"""Imports the ONNX operators that create tensors, query their shapes, or rearrange their elements, as IR ops.

Each rule gets the graph builder `e`, and then a node's inputs and attributes. An input listed in `static` must be known
at import, and arrives as Python numbers, or with `as_arrays` as an array. Such a number may be symbolic, for a
dimension that varies between calls, and an array that holds a symbolic number has the dtype `object`. A `Span` is a
`range` whose bounds may be symbolic, and `Span.of(extent, s)` is the span that the slice `s` selects.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, normal_axis, replaced, where
from motune.ir.ops import Constant, require
from motune.ir.sizes import Span, ceil_div
from motune.ir.types import BOOL, DTYPES, INDEX, Array, broadcast_shapes


@rule("Constant")
def constant(
    e: Importer,
    *,
    value: Constant | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    if value:
        return Value(e, e.add(value))
    # The node must have exactly one of these attributes.
    (given,) = (each for each in (value_float, value_floats, value_int, value_ints) if each is not None)
    return e.literal(given, INDEX if value_float is None and value_floats is None else DTYPES["f32"])


@rule("ConstantOfShape", static=["shape"])
def constant_of_shape(e: Importer, shape: Sequence[int], *, value: Constant | None = None) -> Value:
    return (constant(e, value=value).reshape(()) if value else e.literal(0, DTYPES["f32"])).broadcast(shape)


@rule("Range", static=["start", "limit", "delta"], as_arrays=True)
def arange(e: Importer, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Value:
    """Imports `Range`. `positions(e, n)` builds `np.arange(n)` from ops, so the length may be symbolic."""
    if object in (start.dtype, limit.dtype, delta.dtype):
        span = Span.between(start.item(), limit.item(), delta.item())
        dtype = next(x.dtype for x in (delta, start, limit) if x.dtype != object)
        return (decompositions.positions(e, span.size) * span.step + span.start).cast(dtype)
    count = max(math.ceil(((limit - start) / delta).item()), 0)
    return e.literal(start) + decompositions.positions(e, count).cast(delta.dtype) * e.literal(delta)


@rule("Shape")
def shape(e: Importer, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return e.integers(x.shape[start:end], (len(x.shape[start:end]),))


@rule("Size")
def size(e: Importer, x: Value) -> Value:
    return e.literal(x.size, INDEX)


@rule("Identity")
def identity(e: Importer, x: Value) -> Value:
    return x


@rule("Dropout", static=["ratio", "training_mode"])
def dropout(
    e: Importer, x: Value, ratio: float | None = None, training_mode: bool | None = None, *, seed: int = 0
) -> list[Value]:
    """Imports `Dropout` in inference mode: it returns `x` unchanged, and a mask that is all true."""
    require(not training_mode or ratio == 0, "training mode is not supported; call model.eval() before the export")
    return [x, e.literal(True, BOOL).broadcast(x.shape)]


@rule("Reshape", static=["shape"])
def reshape(e: Importer, x: Value, shape: Sequence[int], *, allowzero: int = 0) -> Value:
    # Unless `allowzero` is set, a 0 copies the input's extent. `completed` then infers any -1.
    extents = [x.shape[axis] if extent == 0 and not allowzero else extent for axis, extent in enumerate(shape)]
    return x.reshape(decompositions.completed(extents, x.op.type))


@rule("Flatten")
def flatten(e: Importer, x: Value, *, axis: int = 1) -> Value:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", static=["axes"])
def squeeze(e: Importer, x: Value, axes: Sequence[int] | None = None) -> Value:
    return x.squeeze([axis for axis, extent in enumerate(x.shape) if extent == 1] if axes is None else axes)


@rule("Unsqueeze", static=["axes"])
def unsqueeze(e: Importer, x: Value, axes: Sequence[int] | int) -> Value:
    listed = [axes] if isinstance(axes, int) else axes
    extents = list(x.shape)
    for axis in sorted(normal_axis(axis, x.rank + len(listed)) for axis in listed):
        extents.insert(axis, 1)
    return x.reshape(extents)


@rule("Transpose")
def transpose(e: Importer, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return x.transpose(reversed(range(x.rank)) if perm is None else perm)


@rule("Expand", static=["shape"])
def expand(e: Importer, x: Value, shape: Sequence[int]) -> Value:
    return x.broadcast(broadcast_shapes(x.shape, tuple(shape)))


@rule("Tile", static=["repeats"])
def tile(e: Importer, x: Value, repeats: Sequence[int]) -> Value:
    return decompositions.tile(x, repeats)


@rule("Concat")
def concatenate(e: Importer, *parts: Value, axis: int) -> Value:
    """Imports `Concat`.

    A node that extends one of the model's inputs, and gives one of the model's outputs, is assumed to update a
    decoder's key or value cache. That case is built with `append`, which lets a cache of symbolic length grow in place.
    """
    if len(parts) == 2 and parts[0].op in e.inputs and e.node.outputs[0] in e.outputs:
        return decompositions.append(*parts, axis)
    return decompositions.concatenate(parts, axis)


@rule("Split", static=["split"])
def split(
    e: Importer, x: Value, split: Sequence[int] | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    """Imports `Split`. Without `split`, each part has ceil(extent / count) elements, or the rest of the axis."""
    extent, count = x.shape[x.axis(axis)], num_outputs or len(e.node.outputs)
    require(count == len(e.node.outputs), f"num_outputs is {count}, and it has {len(e.node.outputs)} outputs")
    if split is None:
        most = ceil_div(extent, count)
        split = [Span.of(extent, slice(part * most, (part + 1) * most)).size for part in range(count)]
    require(sum(split) == extent, f"the parts {list(split)} do not add up to axis {axis} of {x.op.type}")
    return [x.sliced(axis, part) for part in decompositions.split(split)]


@rule("Slice", static=["starts", "ends", "axes", "steps"])
def strided_slice(
    e: Importer,
    x: Value,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Value:
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(ends), strict=True):
        extent = x.shape[x.axis(axis)]
        # Unlike Python, ONNX clamps a start before the axis to its first element, even when stepping down.
        x = x.sliced(axis, Span.of(extent, slice(max(start, -extent), end, step)))
    return x


@rule("Pad", static=["pads", "axes"])
def pad(
    e: Importer,
    x: Value,
    pads: Sequence[int],
    fill: Value | None = None,
    axes: Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Value:
    """Imports `Pad`. A negative width crops the axis."""
    require(mode in ("constant", "edge", "reflect", "wrap"), f"there is no mode {mode!r}")
    count = len(pads) // 2
    listed = range(x.rank) if axes is None else map(x.axis, axes)
    # `pads` lists the widths before all the axes, and then the widths after them.
    widths = dict(zip(listed, zip(pads[:count], pads[count:], strict=True), strict=True))
    if mode == "constant":
        before, after = ([max(widths.get(axis, (0, 0))[end], 0) for axis in range(x.rank)] for end in (0, 1))
        x = decompositions.pad(x, before, after, fill.reshape(()) if fill and fill.size else 0)
    for axis, (low, high) in widths.items():
        x = x.sliced(axis, Span.between(max(-low, 0), x.shape[axis] + min(high, 0)))
        if mode != "constant" and max(low, high) > 0:
            x = decompositions.pad_with_copies(x, axis, max(low, 0), max(high, 0), mode)
    return x


@rule("Trilu", static=["k"])
def triangle(e: Importer, x: Value, k: int | None = None, *, upper: int = 1) -> Value:
    """Imports `Trilu`, which zeroes one triangle. `diagonals` holds each element's column minus its row."""
    diagonals = decompositions.diagonals(e, *x.shape[-2:])
    return where(diagonals.apply("greater_equal" if upper else "less_equal", k or 0), x, 0)


@rule("DepthToSpace")
def depth_to_space(e: Importer, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(mode in ("DCR", "CRD"), f"there is no mode {mode!r}")
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        blocks = x.reshape(replaced(x.shape, 1, *block, channels)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape(replaced(x.shape, 1, channels, *block)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((batch, channels, height * blocksize, width * blocksize))


@rule("SpaceToDepth")
def space_to_depth(e: Importer, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(mode in ("DCR", "CRD"), f"there is no mode {mode!r}")
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape((batch, channels * blocksize**2, rows, columns))

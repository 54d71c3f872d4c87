"""Builds common array functions that the IR lacks, such as softmax, padding and argmax, from its primitive ops.

The NumPy and ONNX front ends share these. Each function adds ops to the graph that its operands belong to. The caller
first applies its own conventions: it settles dtypes, checks arguments and makes axes non-negative. Reductions keep the
reduced axes, with extent 1.

On a `Value`, `x.apply(name, ...)` adds the elementwise function of that NumPy name, `x.then(operator, ...)` adds any op
whose first operand is `x`, and `x.coerce(c)` makes a constant of x's dtype. `replaced(shape, axis, *extents)` is the
shape with that axis replaced by the given extents.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from motune.ir.builder import GraphBuilder, Operand, Value, replaced, where
from motune.ir.ops import Append, Scan, Take, require
from motune.ir.sizes import Span, is_symbolic
from motune.ir.types import INDEX, Shape, TensorType


def positions(builder: GraphBuilder, count: int) -> Value:
    """Builds `np.arange(count)` as a running sum of ones, so that a long one need not be stored as a constant."""
    return builder.literal(1, INDEX).broadcast([count]).then(Scan("add", 0)) - 1


def grid(builder: GraphBuilder, shape: Shape) -> list[Value]:
    """Builds `np.indices(shape, sparse=True)`."""
    return [positions(builder, n).reshape(replaced((1,) * len(shape), axis, n)) for axis, n in enumerate(shape)]


def diagonals(builder: GraphBuilder, rows: int, columns: int) -> Value:
    """Builds the matrix of column index minus row index, which numbers each element's diagonal."""
    return positions(builder, columns) - positions(builder, rows).unsqueeze(1)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def integer_power(x: Value, count: int) -> Value:
    """Builds `x ** count` by repeated squaring, for a count of at least 0."""
    if count <= 1:
        return x if count else x.coerce(1).broadcast(x.shape)
    half = integer_power(x, count // 2)
    return half * half * x if count % 2 else half * half


def sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).apply("exp"))


def mean(x: Value, axes: Sequence[int], ddof: float = 0) -> Value:
    """Builds the mean of a float array over the axes. The divisor is the element count minus `ddof`."""
    return x.reduce("add", axes) / max(x.count(axes) - ddof if ddof else x.count(axes), 0)


def norm(x: Value, order: float, axes: Sequence[int]) -> Value:
    """Builds `np.linalg.vector_norm`."""
    if order == 2:
        return (x * x).reduce("add", axes).apply("sqrt")
    if order == 0:
        return x.apply("not_equal", 0).cast(x.dtype).reduce("add", axes)
    if function := {1: "add", math.inf: "maximum", -math.inf: "minimum"}.get(order):
        return abs(x).reduce(function, axes)
    return abs(x).apply("power", order).reduce("add", axes).apply("power", 1 / order)


def softmax(x: Value, axes: Sequence[int]) -> Value:
    weights = (x - x.reduce("maximum", axes) if x.size else x).apply("exp")
    return weights / weights.reduce("add", axes)


def finite_or_zero(peak: Value) -> Value:
    """Replaces a non-finite maximum by 0, so that subtracting it before `exp` makes no NaNs."""
    return where(peak.is_finite, peak, 0)


def log_softmax(x: Value, axes: Sequence[int], keeps_remainder: bool = False) -> Value:
    """Builds the logarithm of the softmax over the axes.

    With `keeps_remainder`, the maximum's term of 1 is left out of the sum and `log1p` is used, so that tiny other terms
    are not rounded away. ONNX's tests require that, whereas SciPy gives 0 there. It costs a second sum, and a
    comparison whose outcome lower precision could change, so the run-time accuracy check has to monitor it.
    """
    shifted = x - finite_or_zero(x.reduce("maximum", axes)) if x.size else x
    if not keeps_remainder:
        return shifted - shifted.apply("exp").reduce("add", axes).apply("log")
    is_peak = shifted.apply("equal", 0)
    rest = where(is_peak, 0, shifted.apply("exp")).reduce("add", axes)
    # If several elements tie for the maximum, all but one of their terms of 1 go back into the sum.
    return shifted - (rest + (is_peak.cast(x.dtype).reduce("add", axes) - 1)).apply("log1p")


def arg_extreme(x: Value, function: str, axes: Sequence[int], last: bool = False) -> Value:
    """Builds argmax or argmin, for a `function` of "maximum" or "minimum", as a C-order index over the axes.

    A tie goes to the first index, or with `last` to the last. A NaN beats any number.
    """
    is_best = x.apply("equal", x.reduce(function, axes)) | x.is_nan
    # The index is a broadcast sum of one vector per axis, so no index array as large as `x` is stored.
    grids = [positions(x.builder, x.shape[axis]).reshape(replaced((1,) * x.rank, axis, x.shape[axis])) for axis in axes]
    places = flat_index(grids or [x.builder.literal(0, INDEX)], [x.shape[axis] for axis in axes])
    # The other elements get an index that cannot win the reduction.
    return where(is_best, places, 0 if last else x.count(axes)).reduce("maximum" if last else "minimum", axes)


def flat_index(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    """Builds the C-order offset of the coordinates in an array of this shape, like `np.ravel_multi_index`."""
    offsets = coordinates[0]
    for coordinate, extent in zip(coordinates[1:], shape[1:], strict=True):
        offsets = offsets * extent + coordinate
    return offsets


def is_index(indices: Value, extent: int) -> Value:
    """Builds a mask of the indices that are in range, where a negative index counts from the end."""
    return (indices >= -extent) & (indices < extent)


def from_start(indices: Value, extent: int) -> Value:
    """Converts negative indices, which count from the end, to non-negative ones."""
    return where(indices < 0, indices + extent, indices)


def gather(x: Value, axis: int, indices: Value) -> Value:
    """Builds `np.take`, for indices that are in range and not negative."""
    # `Take` indexes the first axis, so move `axis` to the front, and afterwards move the indices' axes to its place.
    items, count = x.move_axis(axis, 0).then(Take(), indices), indices.rank
    return items.transpose((*range(count, count + axis), *range(count), *range(count + axis, items.rank)))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    """Builds `np.concatenate`, by writing each part into an array of zeros."""
    first, axis = parts[0], parts[0].axis(axis)
    # The parts must agree in rank, and in every extent but that of `axis`.
    lead, *others = ((part.rank, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts)
    fits = all(other == lead for other in others)
    require(fits, f"{', '.join(str(x.op.type) for x in parts)} do not line up to join along axis {axis}")
    *starts, extent = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    whole = first.coerce(0).broadcast(replaced(first.shape, axis, extent))
    for start, part in zip(starts, parts, strict=True):
        whole = whole.updated(replaced((0,) * first.rank, axis, start), part)
    return whole


def append(old: Value, new: Value, axis: int) -> Value:
    """Concatenates new entries onto a cache, such as attention's keys.

    If the cache's length is a run-time size, this uses the `Append` op, so that the cache can grow in place.
    """
    axis = old.axis(axis)
    return old.then(Append(axis), new) if is_symbolic(old.shape[axis]) else concatenate([old, new], axis)


def completed(shape: Sequence[int], type: TensorType) -> Shape:
    """Returns the target shape of a reshape of `type`, with any -1 replaced by the inferred extent."""
    if -1 not in shape:
        return tuple(shape)
    # The -1 is among the factors, so negating gives the product of the other extents.
    others = -math.prod(shape)
    require(others > 0 and type.size % others == 0, f"{type} does not fit the shape {list(shape)}")
    return replaced(shape, shape.index(-1), type.size // others)


def pad(x: Value, before: Sequence[int], after: Sequence[int], fill: Operand) -> Value:
    """Pads each axis with `before` and `after` copies of the constant `fill`."""
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    return x if shape == x.shape else x.coerce(fill).broadcast(shape).updated(before, x)


def pad_with_copies(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Pads one axis in NumPy's mode "edge", "wrap", "reflect" or "symmetric"."""
    extent = x.shape[axis]
    require(extent > 0, f"an empty axis has no element for the mode {mode!r}")
    # Each output element's index in `x`. It is out of range in the padding, and the mode folds it back into range.
    places, last = positions(x.builder, before + extent + after) - before, extent - 1
    if mode == "wrap":
        places = places.apply("remainder", extent)
    elif mode == "symmetric":
        places = (turn := places.apply("remainder", 2 * extent)).apply("minimum", 2 * extent - 1 - turn)
    elif mode == "reflect" and last:
        places = last - abs(places.apply("remainder", 2 * last) - last)
    else:
        places = clip(places, 0, last)
    return gather(x, axis, places)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    """Builds `np.tile`, with one count in `repeats` for each axis."""
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = x.reshape(each for extent in x.shape for each in (1, extent))
    return spaced.broadcast(itertools.chain(*pairs)).reshape(map(math.prod, pairs))


def repeat(x: Value, axis: int, count: int) -> Value:
    """Builds `np.repeat`, with the same count for every element."""
    copies = x.unsqueeze(axis + 1).broadcast(replaced(x.shape, axis, x.shape[axis], count))
    return copies.reshape(replaced(x.shape, axis, x.shape[axis] * count))


def split(sizes: Iterable[int]) -> list[Span]:
    """Returns the index range of each consecutive part of an axis, given the parts' sizes.

    The front end does the slicing itself, since in NumPy the parts are views.
    """
    return [Span(start, stop - start) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]

"""Functions that several front ends have and the IR lacks, each written once in the IR's operators.

A front end deals with its own conventions first: it settles dtypes, checks arguments and makes axes non-negative.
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
    """`np.arange(count)`, made of ops, so that a long one need not be a constant."""
    return builder.literal(1, INDEX).broadcast([count]).then(Scan("add", 0)) - 1


def grid(builder: GraphBuilder, shape: Shape) -> list[Value]:
    """`np.indices(shape, sparse=True)`."""
    return [positions(builder, n).reshape(replaced((1,) * len(shape), axis, n)) for axis, n in enumerate(shape)]


def diagonals(builder: GraphBuilder, rows: int, columns: int) -> Value:
    """The number of each element's diagonal in a matrix, as an op of two vectors."""
    return positions(builder, columns) - positions(builder, rows).unsqueeze(1)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def integer_power(x: Value, count: int) -> Value:
    """By repeated squaring, for a count of at least 0."""
    if count <= 1:
        return x if count else x.alike(1).broadcast(x.shape)
    half = integer_power(x, count // 2)
    return half * half * x if count % 2 else half * half


def sigmoid(x: Value) -> Value:
    return 1 / (1 + (-x).apply("exp"))


def mean(x: Value, axes: Sequence[int], ddof: float = 0) -> Value:
    """For floats. The axes stay, here and below, with extent 1."""
    return x.reduce("add", axes) / max(x.count(axes) - ddof if ddof else x.count(axes), 0)


def norm(x: Value, order: float, axes: Sequence[int]) -> Value:
    """`np.linalg.vector_norm`."""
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
    """What to subtract before `exp`. Taking away an infinity would make NaNs."""
    return where(peak.is_finite, peak, 0)


def log_softmax(x: Value, axes: Sequence[int], keeps_remainder: bool = False) -> Value:
    """With `keeps_remainder`, the peak's term of 1 stays out of the sum, where it would round a tiny remainder away.

    ONNX's tests ask for that, and SciPy gives 0 there. It costs a second sum, and a comparison for the guard to watch.
    """
    shifted = x - finite_or_zero(x.reduce("maximum", axes)) if x.size else x
    if not keeps_remainder:
        return shifted - shifted.apply("exp").reduce("add", axes).apply("log")
    is_peak = shifted.apply("equal", 0)
    rest = where(is_peak, 0, shifted.apply("exp")).reduce("add", axes)
    return shifted - (rest + (is_peak.cast(x.dtype).reduce("add", axes) - 1)).apply("log1p")


def arg_extreme(x: Value, function: str, axes: Sequence[int], last: bool = False) -> Value:
    """The first or last index of the "maximum" or "minimum", in C order over the axes. A NaN beats any number."""
    is_best = x.apply("equal", x.reduce(function, axes)) | x.is_nan
    # A sum of one vector for each axis, where the indices themselves would be as large as the array.
    grids = [positions(x.builder, x.shape[axis]).reshape(replaced((1,) * x.rank, axis, x.shape[axis])) for axis in axes]
    places = flat_index(grids or [x.builder.literal(0, INDEX)], [x.shape[axis] for axis in axes])
    return where(is_best, places, 0 if last else x.count(axes)).reduce("maximum" if last else "minimum", axes)


def flat_index(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    offsets = coordinates[0]
    for coordinate, extent in zip(coordinates[1:], shape[1:], strict=True):
        offsets = offsets * extent + coordinate
    return offsets


def is_index(indices: Value, extent: int) -> Value:
    """Whether each is in range, counted from either end."""
    return (indices >= -extent) & (indices < extent)


def from_start(indices: Value, extent: int) -> Value:
    return where(indices < 0, indices + extent, indices)


def gather(x: Value, axis: int, indices: Value) -> Value:
    """`np.take`, for indices that are in range and not negative."""
    items, count = x.move_axis(axis, 0).then(Take(), indices), indices.rank
    return items.transpose((*range(count, count + axis), *range(count), *range(count + axis, items.rank)))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    first, axis = parts[0], parts[0].axis(axis)
    lead, *others = ((part.rank, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts)
    fits = all(other == lead for other in others)
    require(fits, f"{', '.join(str(x.op.type) for x in parts)} do not line up to join along axis {axis}")
    *starts, extent = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    whole = first.alike(0).broadcast(replaced(first.shape, axis, extent))
    for start, part in zip(starts, parts, strict=True):
        whole = whole.updated(replaced((0,) * first.rank, axis, start), part)
    return whole


def append(old: Value, new: Value, axis: int) -> Value:
    """Joins a cache and its new entries. One of a named length can then grow in place."""
    axis = old.axis(axis)
    return old.then(Append(axis), new) if is_symbolic(old.shape[axis]) else concatenate([old, new], axis)


def completed(shape: Sequence[int], type: TensorType) -> Shape:
    """The shape of a reshape, with its -1 worked out."""
    if -1 not in shape:
        return tuple(shape)
    others = -math.prod(shape)
    require(others > 0 and type.size % others == 0, f"{type} does not fit the shape {list(shape)}")
    return replaced(shape, shape.index(-1), type.size // others)


def pad(x: Value, before: Sequence[int], after: Sequence[int], fill: Operand) -> Value:
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    return x if shape == x.shape else x.alike(fill).broadcast(shape).updated(before, x)


def pad_with_copies(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Pads one axis in NumPy's mode "edge", "wrap", "reflect" or "symmetric"."""
    extent = x.shape[axis]
    require(extent > 0, f"an empty axis has no element for the mode {mode!r}")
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
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = x.reshape(each for extent in x.shape for each in (1, extent))
    return spaced.broadcast(itertools.chain(*pairs)).reshape(map(math.prod, pairs))


def repeat(x: Value, axis: int, count: int) -> Value:
    """`np.repeat`, with one count for every element."""
    copies = x.unsqueeze(axis + 1).broadcast(replaced(x.shape, axis, x.shape[axis], count))
    return copies.reshape(replaced(x.shape, axis, x.shape[axis] * count))


def split(sizes: Iterable[int]) -> list[Span]:
    """The indices of consecutive parts of an axis. A front end slices by them, since NumPy's parts are views."""
    return [Span(start, stop - start) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]

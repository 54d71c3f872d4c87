"""Imports ONNX's `Resize` and `GridSample`, which interpolate an image between its pixels, as IR ops.

Both rules move the channels to the last axis, like the rules for convolutions. A *place* is a coordinate along one
axis, in pixels of the input, and a *tap* is one of the input pixels that are read for a place. An extent may be a
*named size*, a symbolic integer for a dimension that varies between calls. `current` gives its value in the call that
is being compiled, and `same` tests whether two sizes are always equal. `e` is the graph builder. Inputs listed in
`static` must be known at import, and arrive as Python numbers.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from motune.errors import IRError
from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, replaced, where
from motune.ir.ops import require
from motune.ir.sizes import Span, current, same
from motune.ir.types import DTYPES, INDEX

#: An interpolation kernel: it maps a pixel's distance from a place to that pixel's weight.
_Filter = Callable[[Value], Value]

_CROP = "tf_crop_and_resize"
#: The coordinate transformations that all give the same places when the scale is an integer above 1.
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
#: How each `nearest_mode` rounds a place to a pixel.
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: (x - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda x: (x + 0.5).apply("floor"),
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
}
#: How many pixels each mode reads on either side of a place.
_REACH = {"nearest": 0, "linear": 1, "cubic": 2}
#: A scale is kept as an exact fraction if its denominator is at most this. A named size can then stay symbolic.
_MAX_DENOMINATOR = 64


@dataclass(frozen=True)
class _Stretch:
    """How one axis is resized, from `extent` pixels to `count`."""

    extent: int
    count: int
    #: The scale is `new / old`. It is kept as a fraction of integers where possible, so that a place halfway between
    #: two pixels is exact. Otherwise `new` is the scale as a float, and `old` is 1.
    new: float
    old: int = 1

    @staticmethod
    def by(extent: int, scale: float) -> _Stretch:
        """Returns the stretch that resizes `extent` pixels by an entry of the `scales` input."""
        require(0 < scale < math.inf, f"the scale {scale} is not a positive number")
        new, old = float(scale).as_integer_ratio()
        if old <= _MAX_DENOMINATOR:
            return _Stretch(extent, extent * new // old, new, old)
        # The product is rounded to float32, as in ONNX Runtime, so that 10 × 0.7 gives 7 pixels and not 6.
        return _Stretch(extent, int(np.float32(int(extent)) * np.float32(scale)), scale)

    @property
    def factor(self) -> int:
        """The scale if it is a whole number in every call, and else 0."""
        factor = 0 if isinstance(self.new, float) else current(self.new) // max(current(self.old), 1)
        return factor if same(self.new, factor * self.old) else 0

    @property
    def is_whole(self) -> bool:
        """Whether the scale gives `count` pixels with no rounding."""
        if isinstance(self.new, float):
            return math.isclose(self.count, self.new * int(self.extent), rel_tol=1e-6)
        return bool(self.count * self.old == self.new * self.extent)

    def places(self, e: Importer, transformation: str, region: Sequence[Value]) -> Value:
        """Returns each output pixel's place in the input. `region` is the start and end of a crop, if there is one."""
        # A float scale is only as exact as float32, so its places are computed in float32 too.
        dtype = DTYPES["f32" if isinstance(self.new, float) else "f64"]
        index, last = decompositions.positions(e, self.count).cast(dtype), self.extent - 1
        centres = (index + 0.5) * self.old / self.new
        match transformation:
            case "asymmetric":
                return index * self.old / self.new
            case "tf_half_pixel_for_nn":
                return centres
            case "half_pixel" | "pytorch_half_pixel":
                return centres - 0.5 if transformation == "half_pixel" or self.count > 1 else index
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.extent - index.coerce(self.count) * self.old / self.new) / 2
            case "align_corners":
                require(
                    self.is_whole,
                    "align_corners has a scale that gives no whole number of pixels, and ONNX Runtime and the "
                    "standard's own tests disagree on where the corners then are; give the sizes instead",
                )
                return index * last / index.coerce(self.count - 1).apply("maximum", 1)
            case "tf_crop_and_resize":
                start, end = (each.cast(dtype) for each in region)
                return (start + (end - start) * (index / (self.count - 1) if self.count > 1 else index + 0.5)) * last
        raise IRError(f"there is no coordinate_transformation_mode {transformation!r}")


def _stretches_to(extents: Sequence[int], sizes: Sequence[int], policy: str) -> list[_Stretch]:
    """Returns the stretches that resize `extents` to `sizes`, under a `keep_aspect_ratio_policy`."""
    pairs = list(zip(sizes, extents, strict=True))
    if policy == "stretch":
        return [_Stretch(extent, size, size, extent) for size, extent in pairs]
    require(policy in ("not_larger", "not_smaller"), f"there is no keep_aspect_ratio_policy {policy!r}")
    new, old = (min if policy == "not_larger" else max)(pairs, key=lambda pair: pair[0] / pair[1])
    # All axes get the same scale, and each new extent is rounded to the nearest integer.
    return [_Stretch(extent, (2 * extent * new + old) // (2 * old), new, old) for extent in extents]


@rule("Resize", static=["scales", "sizes"])
def resize(
    e: Importer,
    x: Value,
    roi: Value | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    """Imports `Resize` one axis at a time, which is valid because every mode's kernel is separable.

    Most nearest and linear upsampling by an integer factor is built from repeats and slices. Other cases gather pixels.
    """
    transformation = coordinate_transformation_mode
    weight = _filter(x, mode, cubic_coeff_a)
    require(nearest_mode in _ROUNDINGS, f"there is no nearest_mode {nearest_mode!r}")
    listed = [*map(x.axis, range(x.rank) if axes is None else axes)]
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(len(scales or sizes or ()) == len(set(listed)) == len(listed), "it needs one scale or size for each axis")
    # Each axis's start and end for a crop, as fractions of its extent. `roi` lists all the starts, and then all the
    # ends.
    regions: list[Sequence[Value]] = [()] * len(listed)
    if transformation == _CROP:
        require(not scales, f"{_CROP} with scales is not supported; give the sizes instead")
        if roi is None or roi.shape != (2 * len(listed),):
            raise IRError(f"{_CROP} needs a start and an end in roi for each axis")
        regions = [[roi.sliced(0, Span(i + side, 1)) for side in (0, len(listed))] for i in range(len(listed))]
    extents = [x.shape[axis] for axis in listed]
    stretches = (
        _stretches_to(extents, sizes, keep_aspect_ratio_policy) if sizes else [*map(_Stretch.by, extents, scales or ())]
    )

    # The channels move last. `outside` collects the masks of output pixels that a crop takes from outside the image.
    order = [0, *range(2, x.rank), 1] if x.rank > 2 else [*range(x.rank)]
    x, outside = x.transpose(order), []
    # Whether nearest upsampling by an integer factor just repeats each pixel that many times.
    is_repeat = nearest_mode.startswith("round") if transformation in _CENTRED else nearest_mode == "floor"
    # Inner axes are resized first. Resizing an inner axis moves data in short, slow runs, so it is best done before
    # upsampling the outer axes has enlarged the tensor.
    for axis, stretch, region in reversed([*zip(map(order.index, listed), stretches, regions, strict=True)]):
        if stretch.factor == 1 and not region:
            continue
        # Whether the output pixels fall at the same offsets around every input pixel.
        is_periodic = stretch.factor and transformation in (*_CENTRED, "asymmetric")
        if is_periodic and mode == "nearest" and is_repeat:
            x = decompositions.repeat(x, axis, stretch.factor)
        elif is_periodic and mode == "linear":
            x = _blended(x, axis, stretch.factor, transformation in _CENTRED)
        else:
            places = stretch.places(e, transformation, region)
            if region:
                outside.append(_along(x, axis, (places < 0) | (places > stretch.extent - 1)))
            if mode == "nearest":
                x = _pixels(x, axis, _ROUNDINGS[nearest_mode](places))
            else:
                # To antialias, downsampling widens the kernel by the inverse of the scale.
                width = stretch.old / stretch.new if antialias and stretch.new < stretch.old else 1
                x = _filtered(x, axis, places, weight, _REACH[mode], width, bool(exclude_outside))
    for is_outside in outside:
        x = where(is_outside, extrapolation_value, x)
    return x.transpose(map(order.index, range(x.rank)))


def _filter(x: Value, mode: str, a: float) -> _Filter:
    """Returns the interpolation kernel of a mode. `a` is the cubic kernel's coefficient."""
    require(mode in _REACH, f"there is no mode {mode!r}")
    require(mode == "nearest" or x.dtype.kind == "f", f"the mode {mode!r} is supported only on floats")

    def cubic(d: Value) -> Value:
        return where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, a * (d - 1) * (d - 2) * (d - 2), 0))

    return cubic if mode == "cubic" else lambda d: (1 - d).apply("maximum", 0)


def _along(x: Value, axis: int, vector: Value) -> Value:
    """Returns the vector, shaped to broadcast along one axis of `x`."""
    return vector.reshape(replaced((1,) * x.rank, axis, vector.size))


def _pixels(x: Value, axis: int, places: Value) -> Value:
    """Gathers the pixels at these integer places. A place outside the image is clamped to its edge."""
    return decompositions.gather(x, axis, decompositions.clip(places.cast(INDEX), 0, x.shape[axis] - 1))


def _blended(x: Value, axis: int, factor: int, is_centred: bool) -> Value:
    """Upsamples an axis linearly by an integer factor.

    Every input pixel is blended with its neighbours by the same weights, so this needs slices and no gather.
    """
    extent = x.shape[axis]
    padded = decompositions.concatenate([x.sliced(axis, Span(0, 1)), x, x.sliced(axis, Span(extent - 1, 1))], axis)
    before, centre, after = (padded.sliced(axis, Span(start, extent)).unsqueeze(axis + 1) for start in range(3))
    # Each input pixel gives `factor` output pixels, along a new axis. `shifts` has their offsets from that input pixel.
    phases = _along(centre, axis + 1, decompositions.positions(x.builder, factor).cast(x.dtype))
    shifts = (phases + 0.5) / factor - 0.5 if is_centred else phases / factor
    blend = centre * (1 - abs(shifts)) + where(shifts < 0, before, after) * abs(shifts)
    return blend.reshape(replaced(x.shape, axis, extent * factor))


def _filtered(x: Value, axis: int, places: Value, weight: _Filter, reach: int, width: float, excludes: bool) -> Value:
    """Returns a weighted mean of the pixels within `reach` of each place.

    The kernel is widened by the factor `width`, for antialiasing. With `excludes`, taps outside the image get weight 0.
    """
    reach = math.ceil(reach * width)
    # `taps` and `weights` have a row for each tap, and a column for each place.
    steps = decompositions.positions(x.builder, 2 * reach).reshape((2 * reach, 1)).cast(places.dtype) - (reach - 1)
    taps = places.apply("floor") + steps
    weights = weight(abs(taps - places) / width)
    if excludes:
        weights = where((taps >= 0) & (taps < x.shape[axis]), weights, 0)
    weights = (weights / weights.reduce("add", [0])).cast(x.dtype)
    # A widened kernel has many taps, so they are gathered at once and reduced. Otherwise each tap is a separate term.
    if reach > max(_REACH.values()):
        weights = weights.reshape((*weights.shape, *[1] * (x.rank - axis - 1)))
        return (_pixels(x, axis, taps) * weights).reduce("add", [axis]).squeeze([axis])
    rows = ([each.sliced(0, Span(tap, 1)).squeeze([0]) for each in (taps, weights)] for tap in range(2 * reach))
    return functools.reduce(operator.add, (_pixels(x, axis, at) * _along(x, axis, share) for at, share in rows))


@rule("GridSample")
def grid_sample(
    e: Importer, x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    """Imports `GridSample`: it gathers the pixels around each point of `grid`, and adds them up by their weights."""
    # Before opset 20 the operator was 2-D only, and its modes were "bilinear" and "bicubic".
    mode = mode.removeprefix("bi")
    # `GridSample` has no attribute for the cubic coefficient, which is always -0.75.
    weight, reach = _filter(x, mode, -0.75), _REACH.get(mode, 0)
    require(padding_mode in ("zeros", "border", "reflection"), f"there is no padding_mode {padding_mode!r}")
    batch, channels, *space = x.shape
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (batch, len(space))
    require(fits, f"the grid {grid.op.type} does not fit {x.op.type}")

    def into_range(places: Value, last: int) -> Value:
        """Brings places into the range from 0 to `last`, by reflection or by clamping."""
        if padding_mode != "reflection":
            return decompositions.clip(places, 0, last)
        # The mirrors are at the centres of the edge pixels with `align_corners`, and otherwise at their outer edges.
        margin = 0 if align_corners else 0.5
        length = (places.coerce(last) + 2 * margin).apply("maximum", 1)
        mirrored = length - abs((places + margin).apply("remainder", 2 * length) - length) - margin
        return decompositions.clip(mirrored, 0, last)

    def taps(axis: int, extent: int) -> list[tuple[Value, Value, Value]]:
        """Returns, for each tap along this axis, its index, its weight, and whether it is inside the image."""
        # The grid lists its coordinates in reverse order of the axes, each from -1 to 1. `unit` runs from 0 to 2.
        unit, last = grid.sliced(-1, Span(len(space) - 1 - axis, 1)) + 1, extent - 1
        places = unit / 2 * last if align_corners else (unit * extent - 1) / 2
        if padding_mode != "zeros" and mode != "cubic":
            places = into_range(places, last)
        # The mode "nearest" has a reach of 0, and reads only the rounded place.
        near = [places.apply("floor") + step for step in range(1 - reach, reach + 1)] or [places.apply("rint")]
        return [
            (
                where(at.is_nan, 0, into_range(at, last)).cast(INDEX),
                weight(abs(at - places)).cast(x.dtype),
                (at >= 0) & (at < extent),
            )
            for at in near
        ]

    pixels = x.move_axis(1, -1).reshape((batch * math.prod(space), channels))
    images, terms = _along(grid, 0, decompositions.positions(e, batch)), []
    # A corner is a choice of one tap on each axis. `images` has the index in the batch for each point of the grid.
    for corner in itertools.product(*itertools.starmap(taps, enumerate(space))):
        indices, weights, inside = zip(*corner, strict=True)
        offsets = decompositions.flat_index([images, *indices], [batch, *space])
        term = decompositions.gather(pixels, 0, offsets.squeeze([-1]))
        term = term * functools.reduce(operator.mul, weights) if reach else term
        terms.append(where(functools.reduce(operator.and_, inside), term, 0) if padding_mode == "zeros" else term)
    return functools.reduce(operator.add, terms).move_axis(-1, 1)

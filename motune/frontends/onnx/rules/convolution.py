"""Imports ONNX's convolution and pooling operators as IR ops, for any number of spatial axes.

Each rule takes a sliding-window view of its padded input. A *tap* is one position within a window. A convolution is
then a matrix product with a row for each window (im2col), and pooling is a reduction over the taps. A *sweep* describes
how the window moves along one axis. `e` is the graph builder, and `e.matmul` adds a product whose precision the tuner
chooses. A `Value` is always truthy, so `if bias` tests only for None.

ONNX puts the channels second. These rules move them last, where a row of a window is contiguous and a 1×1 convolution
is a plain matrix product. The transposes on either side are views, and the transposes between consecutive layers
cancel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from motune.errors import IRError
from motune.frontends import decompositions
from motune.frontends.decompositions import mean
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, replaced
from motune.ir.ops import Update, Windows, require
from motune.ir.sizes import Span, ceil_div
from motune.ir.types import INDEX, extremes

#: The attributes that `_geometry` reads from the node. `also=` declares them as supported without passing them to a
#: rule.
_GEOMETRY = ("auto_pad", "dilations", "pads", "strides")


@dataclass(frozen=True)
class _Sweep:
    """The geometry of a sliding window along one spatial axis."""

    #: The input's length, without padding.
    extent: int
    #: The kernel's length.
    taps: int
    stride: int
    dilation: int
    #: `before` and `after` are the padding at the two ends.
    before: int
    after: int
    #: Whether a last window may reach past the padding, as with `ceil_mode`.
    rounds_up: bool

    @property
    def span(self) -> int:
        """The length of input that one window covers, with dilation."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The number of windows, which is the output's length."""
        slack = self.before + self.extent + self.after - self.span
        if not self.rounds_up:
            return slack // self.stride + 1
        # The second limit drops a last window that would start after the end of the data.
        return min(math.ceil(slack / self.stride) + 1, math.ceil((self.before + self.extent) / self.stride))

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the padding."""
        return max((self.count - 1) * self.stride + self.span - self.before - self.extent - self.after, 0)

    def taps_inside(self, e: Importer, with_padding: bool) -> Value:
        """Returns, for each window, how many of its taps fall on the data, or `with_padding` on the padded data."""
        starts = decompositions.positions(e, self.count).reshape((self.count, 1)) * self.stride - self.before
        places = starts + decompositions.positions(e, self.taps) * self.dilation
        low, high = (-self.before, self.extent + self.after) if with_padding else (0, self.extent)
        return ((places >= low) & (places < high)).cast(INDEX).reduce("add", [1]).squeeze([1])

    def centred(self, auto_pad: str) -> _Sweep:
        """Returns the sweep with the padding of "SAME_UPPER" or "SAME_LOWER", for ceil(extent / stride) windows."""
        total = max((math.ceil(self.extent / self.stride) - 1) * self.stride + self.span - self.extent, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)


def _geometry(e: Importer, taps: Sequence[int], rank: int) -> tuple[str, Sequence[int], Sequence[int], Sequence[int]]:
    """Returns the current node's `auto_pad`, strides, dilations and pads, validated and with their defaults."""
    auto_pad, pads = e.node.attributes.get("auto_pad", "NOTSET"), e.node.attributes.get("pads") or (0,) * 2 * rank
    strides, dilations = (e.node.attributes.get(name) or (1,) * rank for name in ("strides", "dilations"))
    require(auto_pad in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"there is no auto_pad {auto_pad!r}")
    require(min(*taps, *strides, *dilations) > 0, "its kernel's extents, strides and dilations must be positive")
    require(min(*pads, *e.node.attributes.get("output_padding", ())) >= 0, "a pad is negative")
    return auto_pad, strides, dilations, pads


def _sweeps(e: Importer, x: Value, taps: Sequence[int]) -> list[_Sweep]:
    """Returns the sweep of each spatial axis of `x`, for the current node and a kernel of shape `taps`."""
    auto_pad, strides, dilations, pads = _geometry(e, taps, rank := x.rank - 2)
    rounds_up = auto_pad == "NOTSET" and bool(e.node.attributes.get("ceil_mode"))
    axes = zip(x.shape[2:], taps, strides, dilations, pads[:rank], pads[rank:], [rounds_up] * rank, strict=True)
    sweeps = [_Sweep(*axis) for axis in axes]
    return [sweep.centred(auto_pad) for sweep in sweeps] if auto_pad.startswith("SAME") else sweeps


def _windows(x: Value, sweeps: Sequence[_Sweep], fill: float) -> Value:
    """Pads (batch, channels, *space) with `fill`, and returns its windows as (batch, *windows, *taps, channels)."""
    before, after = [each.before for each in sweeps], [each.after + each.overhang for each in sweeps]
    x = decompositions.pad(x.move_axis(1, -1), [0, *before, 0], [0, *after, 0], fill)
    for axis, sweep in enumerate(sweeps, 1):
        # `Windows` gives a window at every position, along a new last axis. The slices apply the stride and the
        # dilation.
        x = x.then(Windows(axis, sweep.span))
        x = x.sliced(axis, range(0, sweep.count * sweep.stride, sweep.stride))
        x = x.sliced(-1, range(0, sweep.span, sweep.dilation))
    return x.move_axis(len(sweeps) + 1, -1)


def _fold_taps(windows: Value, function: str) -> Value:
    """Reduces (batch, *windows, *taps, channels) over the taps, to (batch, *windows, channels)."""
    taps = range(windows.rank // 2, windows.rank - 1)
    return windows.reduce(function, taps).squeeze(taps)


@rule("Conv", also=_GEOMETRY)
def convolve(
    e: Importer, x: Value, w: Value, bias: Value | None = None, *, group: int = 1, kernel_shape: Sequence[int] = ()
) -> Value:
    """Imports `Conv` as a matrix product, or a depthwise one as a multiplication and a sum over the taps."""
    filters, depth, *taps = w.shape
    # `depth` is the number of input channels in each group.
    fits = x.shape[1] == group * depth and list(kernel_shape or taps) == taps
    require(fits, f"the weights {w.op.type}, in {group} groups, do not fit {x.op.type}")
    windows = _windows(x, _sweeps(e, x, taps), 0)
    if depth == 1 and filters == group > 1:
        # In a depthwise convolution, each channel's matrix product would have only one column.
        y = _fold_taps(windows * w.squeeze([1]).move_axis(0, -1), "add")
    else:
        y = _product(e, windows, w, group)
    y = y + bias if bias else y
    return y.reshape((*windows.shape[: x.rank - 1], filters)).move_axis(-1, 1)


def _product(e: Importer, windows: Value, w: Value, groups: int) -> Value:
    """Multiplies the windows by the weights. The result has a row for each window, and a column for each filter."""
    filters, depth, *taps = w.shape
    # `count` multiplies the extents of these axes, which are the batch and the window positions.
    rows, inner = windows.count(range(w.rank - 1)), math.prod(taps) * depth
    kernels = w.move_axis(1, -1)
    if groups == 1:
        return e.matmul(windows.reshape((rows, inner)), kernels.reshape((filters, inner)).mT)
    grouped = windows.reshape((*windows.shape[:-1], groups, depth)).move_axis(-2, 0).reshape((groups, rows, inner))
    products = e.matmul(grouped, kernels.reshape((groups, filters // groups, inner)).mT)
    return products.move_axis(0, 1).reshape((rows, filters))


@rule("ConvTranspose", also=_GEOMETRY)
def convolve_transposed(
    e: Importer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    """Imports `ConvTranspose` as an ordinary convolution at stride 1, whose output channels are then interleaved.

    A *phase* is an output position modulo the stride. The outputs of one phase use only every stride-th tap of the
    kernel, so each phase becomes a separate set of filters. In this form no overlapping products have to be added up,
    and a kernel as large as its stride needs windows of only one tap.
    """
    (batch, channels, *space), (_, filters_per_group, *taps), rank = x.shape, w.shape, x.rank - 2
    fits = w.rank == x.rank and channels == w.shape[0] and channels % group == 0 and list(kernel_shape or taps) == taps
    require(fits, f"the weights {w.op.type}, in {group} groups, do not fit {x.op.type}")
    auto_pad, strides, dilations, pads = _geometry(e, taps, rank)
    require(len(output_shape) in (0, rank), "output_shape must list the spatial axes, and no others")

    # For each spatial axis, `sweeps` gets the windows of the ordinary convolution, and `kept` gets the range of the
    # interleaved output that remains after the pads are cropped.
    kernels, sweeps, kept = w.reshape((group, channels // group, filters_per_group, *taps)), [], []
    axes = zip(space, taps, strides, dilations, pads[:rank], pads[rank:], output_padding or [0] * rank, strict=True)
    for axis, (extent, count, stride, dilation, before, after, extra) in enumerate(axes):
        # Before the pads are cropped, the output has `extent * stride + surplus` elements. `count` is the number of
        # taps.
        surplus = (count - 1) * dilation + 1 + extra - stride
        if output_shape or auto_pad.startswith("SAME"):
            total = surplus + (extent * stride - output_shape[axis] if output_shape else 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
            is_clear = total >= 0 or (bool(output_shape) and before == 0)
            require(is_clear, "the output's shape needs negative pads, which is not supported; give output_padding")
        # Each earlier spatial axis of `kernels` has become two axes. At stride 1, the windows apply the dilation.
        kernels = _by_phase(kernels, 3 + 2 * axis, stride, dilation if stride > 1 else 1)
        sweep = _Sweep(extent, kernels.shape[3 + 2 * axis], 1, 1 if stride > 1 else dilation, 0, 0, False)
        # Leading windows whose outputs would all be cropped are skipped, by padding the input less.
        skipped = min(before // stride, sweep.span - 1)
        sweeps.append(replace(sweep, before=sweep.span - 1 - skipped, after=max(ceil_div(surplus - after, stride), 0)))
        kept.append(Span(before - skipped * stride, extent * stride + surplus - before - after))
        require(kept[-1].size > 0, "its pads leave no output")

    # The axes become (group, *phases, filter, channel, *taps). All those before the channel then merge into one axis of
    # filters, as in the weights of `Conv`.
    kernels = kernels.transpose((0, *range(4, kernels.rank, 2), 2, 1, *range(3, kernels.rank, 2)))
    kernels = kernels.reshape((kernels.count(range(rank + 2)), *kernels.shape[rank + 2 :]))
    windows, counts = _windows(x, sweeps, 0), [sweep.count for sweep in sweeps]
    if kernels.shape[0] == group > 1:
        # Each group's matrix product would have only one column, so this multiplies and sums instead.
        terms = _fold_taps(windows * kernels.reshape((channels, *kernels.shape[2:])).move_axis(0, -1), "add")
        y = terms.reshape((batch, *counts, group, channels // group)).reduce("add", [-1])
    else:
        y = _product(e, windows, kernels, group)
    # Each axis of phases moves behind its axis of windows and merges with that axis, which interleaves the phases.
    pairs = (each for axis in range(1, rank + 1) for each in (axis, rank + 1 + axis))
    y = y.reshape((batch, *counts, group, *strides, filters_per_group)).transpose((0, *pairs, rank + 1, 2 * rank + 2))
    y = y.reshape((batch, *map(math.prod, zip(counts, strides, strict=True)), group * filters_per_group))
    for axis, span in enumerate(kept, 1):
        y = y.sliced(axis, span)
    return (y + bias if bias else y).move_axis(-1, 1)


def _by_phase(w: Value, axis: int, stride: int, dilation: int) -> Value:
    """Splits a kernel's axis of taps into two axes: the taps of one phase in reverse order, and then the phases.

    Zeros fill the gaps that dilation leaves, and pad the axis to a multiple of the stride.
    """
    count = ceil_div((w.shape[axis] - 1) * dilation + 1, stride)
    if count * stride > w.shape[axis]:
        spread = Update((0,) * w.rank, replaced((1,) * w.rank, axis, dilation))
        w = w.coerce(0).broadcast(replaced(w.shape, axis, count * stride)).then(spread, w)
    return w.reshape(replaced(w.shape, axis, count, stride)).sliced(axis, range(count)[::-1])


@rule("MaxPool", also=[*_GEOMETRY, "ceil_mode"])
def max_pool(e: Importer, x: Value, *, kernel_shape: Sequence[int], storage_order: int = 0) -> Value:
    """Imports `MaxPool`. The padding has the lowest value of the dtype, so that it never exceeds the data."""
    return _fold_taps(_windows(x, _sweeps(e, x, kernel_shape), extremes(x.dtype)[0]), "maximum").move_axis(-1, 1)


@rule("AveragePool", also=[*_GEOMETRY, "ceil_mode"])
def average_pool(e: Importer, x: Value, *, kernel_shape: Sequence[int], count_include_pad: int = 0) -> Value:
    """Imports `AveragePool`. Each window's sum is divided by its count of taps, which may be smaller at the edges."""
    sweeps = _sweeps(e, x, kernel_shape)
    if count_include_pad and any(sweep.overhang for sweep in sweeps):
        raise IRError(
            "ceil_mode takes a window past the padding, and ONNX Runtime and the standard's own tests disagree on "
            "whether count_include_pad counts that part; turn off one of the two"
        )
    # The counts are the outer product of each axis's counts, with a last axis of extent 1 for the channels.
    counts = e.literal([1], INDEX)
    for sweep in sweeps:
        counts = counts * sweep.taps_inside(e, bool(count_include_pad))
        counts = counts.reshape((*counts.shape, 1))
    return (_fold_taps(_windows(x, sweeps, 0), "add") / counts.cast(x.dtype)).move_axis(-1, 1)


@rule("GlobalAveragePool")
def global_average_pool(e: Importer, x: Value) -> Value:
    return mean(x.move_axis(1, -1), range(1, x.rank - 1)).move_axis(-1, 1)


@rule("GlobalMaxPool")
def global_max_pool(e: Importer, x: Value) -> Value:
    return x.move_axis(1, -1).reduce("maximum", range(1, x.rank - 1)).move_axis(-1, 1)

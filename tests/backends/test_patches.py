"""Products that read an image's windows where they lie."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import motune
from motune.ir.graph import Builder
from motune.ir.ops import MatMul
from motune.levels import levels_for
from tests.backends.harness import (
    LAYOUTS,
    at_page_end,
    build,
    convolution,
    every_vector_width,
    multiply,
    relative_error,
)
from tests.frontends.onnx.harness import save

#: The image's shape with its channels last, the taps, the stride, the dilation and the filters.
CASES = [
    ((1, 20, 23, 3), 3, 1, 1, 19),
    ((3, 9, 9, 70), 3, 1, 1, 5),
    ((2, 17, 12, 130), 3, 2, 1, 300),
    ((1, 11, 13, 21), 2, 1, 3, 16),
    ((2, 15, 15, 9), 1, 2, 1, 33),
]


def normal(*shape, dtype="f4"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def patches(x, taps, stride, dilation):
    windows = sliding_window_view(x, [(taps - 1) * dilation + 1] * 2, (1, 2))
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation].transpose(0, 1, 2, 4, 5, 3)
    return windows.reshape(-1, taps * taps * x.shape[-1])


@every_vector_width
@pytest.mark.parametrize("level", [level.name for level in levels_for(np.dtype("f4"))])
def test_the_bits_are_those_of_the_copied_matrix(target, level):
    for shape, *geometry, filters in CASES:
        x, w = normal(*shape), normal(geometry[0] ** 2 * shape[-1], filters)
        executable = build(convolution(x, w, *geometry, product=MatMul(level=level)), target, threads=2)
        assert "loop" not in str(executable)
        expected = multiply(patches(x, *geometry), w, level, target=target)
        np.testing.assert_array_equal(executable([at_page_end(x)])[0], expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_the_image(layout):
    x, w = normal(2, 9, 11, 40, dtype="f8"), normal(360, 7, dtype="f8")
    (result,) = build(convolution(x, w, 3))([LAYOUTS[layout](x)])
    assert relative_error(result, patches(x, 3, 1, 1) @ w) < 1e-15


@pytest.mark.parametrize(
    ("level", "limit", "error"), [("int8", 0.05, 1e-2), ("int8", 1e-3, 2e-7), ("fp32", 1e-5, 2e-7)]
)
def test_the_guard_measures_them_and_can_redo_the_product(level, limit, error):
    for shape, *geometry, filters in CASES:
        x, w = normal(*shape), normal(geometry[0] ** 2 * shape[-1], filters)
        graph = convolution(x, w, *geometry, product=MatMul(level=level, limits=(math.inf, math.inf, limit, math.inf)))
        # A program that writes to an argument cannot start again.
        out = Builder("").input("out", graph.results[0].type)
        graph = replace(graph, inputs=(*graph.inputs, out), results=(), writes=((out, graph.results[0]),))
        build(graph)([x, result := np.empty(out.type.shape, "f4")], (heard := []).append)
        assert error / 5 < relative_error(result, patches(x.astype(float), *geometry) @ w) < 3 * error
        assert bool(heard) == (limit == 1e-3)


def test_named_sizes_and_groups(tmp_path):
    w = normal(12, 4, 3, 3)
    path = save(
        tmp_path / "m.onnx",
        "g (float[n, 8, h, w] x) => (float[] y) { y = Conv<group = 2, pads = [1, 1, 1, 1]>(x, k) }",
        k=w,
    )
    program = motune.compile(path, (normal(2, 8, 30, 31),), threads=1)
    for x in (normal(2, 8, 30, 31), normal(3, 8, 5, 70), normal(1, 8, 1, 2), normal(5, 8, 9, 1)):
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        expected = np.einsum(
            "ngchwij,gfcij->ngfhw", windows.reshape(len(x), 2, 4, *windows.shape[2:]), w.reshape(2, 6, 4, 3, 3)
        )
        assert relative_error(program(x)["y"], expected.reshape(len(x), 12, *x.shape[2:])) < 1e-6

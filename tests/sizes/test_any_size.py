"""Programs at drawn sizes against NumPy, with every buffer beside a page that faults."""

import warnings

import numpy as np
import pytest

import motune
from tests.backends.fences import fences
from tests.sizes.programs import GENERAL, PINNING, arguments, assert_close, dynamic, layer, outputs, product

SIZES = [0, 1, 1, 2, 3, 5, 8, 15, 16, 17, 33, 64, 65, 95]


def static_variants(compiled):
    return [key for key, each in [*compiled._dispatcher.known.items()][1:] if not each.sizes]


@pytest.mark.parametrize("program", GENERAL + PINNING)
def test_drawn_sizes(program):
    seed = (GENERAL + PINNING).index(program)
    random = np.random.default_rng(seed)
    with fences(at_end=seed % 4 != 3), warnings.catch_warnings(action="ignore"):
        compiled = motune.compile(program, arguments(program, 6, 7, 9), threads=1 + seed % 2, dynamic=dynamic(program))
        if program in GENERAL:
            assert not compiled.report.warnings
        for number, sizes in enumerate(random.choice(SIZES, (24 if program in GENERAL else 6, 3)).tolist()):
            given = arguments(program, *sizes, number)
            try:
                expected = outputs(program, given)
            except (ValueError, IndexError):
                with pytest.raises((motune.MotuneError, ValueError, IndexError)):
                    outputs(compiled, given)
                continue
            before = compiled._dispatcher.general
            assert_close(outputs(compiled, given), expected)
            if program in GENERAL and min(sizes) > 3:
                assert compiled._dispatcher.general is before, sizes
                assert compiled._dispatcher.known[compiled._program.bind(given, {}).signature].sizes, sizes
    assert compiled.fallbacks == 0


@pytest.mark.parametrize("level", ["bf16", "fp16", "int16", "int8", "w4"])
@pytest.mark.parametrize("program", [product, layer])
def test_a_level_gives_what_it_does_at_a_fixed_shape(program, level):
    with fences(at_end=True):
        compiled = motune.compile(program, arguments(program, 6, 7, 9), level, threads=1, dynamic=dynamic(program))
        for sizes in [(1, 2, 40), (37, 2, 3), (13, 70, 129)]:
            given = arguments(program, *sizes)
            fixed = motune.compile(program, given, level, threads=1)
            assert_close(outputs(compiled, given), outputs(fixed, given), 2e-3)
    assert not static_variants(compiled)


def overlapping(x):
    return np.lib.stride_tricks.sliding_window_view(x.ravel(), x.shape[1])[: len(x)]


@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2], lambda x: x[::-1], overlapping]
)
def test_any_layout(layout):
    with fences(at_end=True):
        compiled = motune.compile(product, arguments(product, 6, 7, 9), threads=1, dynamic=dynamic(product))
        for sizes in [(1, 5, 40), (37, 2, 3), (13, 70, 29)]:
            x, y = map(layout, arguments(product, *sizes))
            assert_close(compiled(x, y), product(x, y))
    assert not static_variants(compiled)

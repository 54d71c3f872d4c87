"""Arrays as callers hold them, through the public API."""

import functools

import numpy as np
import pytest

import motune

RANDOM = np.random.default_rng(0)
A, B = np.tile(RANDOM.standard_normal(68, np.float32), (7, 1)), RANDOM.standard_normal((68, 61), np.float32)


def layer(a, b):
    return np.maximum(a @ b, 0)


def unaligned(x, folder):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def mapped(x, folder):
    np.save(path := folder / f"{len(x)}.npy", x)
    return np.load(path, mmap_mode="r")


HOLDERS = {
    "fortran": lambda x, _: np.asfortranarray(x),
    "transposed": lambda x, _: x.T.copy().T,
    "reversed": lambda x, _: np.flip(np.flip(x).copy()),
    "broadcast": lambda x, _: np.broadcast_to(x[0], x.shape) if x is A else x,
    "sliced": lambda x, _: np.pad(x.repeat(2, 1), 3)[3:-3, 3:-3:2],
    "unaligned": unaligned,
    "read-only": lambda x, _: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "memory-mapped": mapped,
    "big-endian": lambda x, _: x.astype(">f4"),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("level", [None, "int8"])
def test_any_array_gives_the_bits_of_its_contiguous_copy(tmp_path, holder, level):
    a, b = (HOLDERS[holder](x, tmp_path) for x in (A, B))
    plain = motune.compile(layer, (A, B), level)
    as_sample, as_constant = (
        motune.compile(layer, (a, b), level),
        motune.compile(functools.partial(layer, b=b), (A,), level),
    )
    for result in (plain(a, b), as_sample(a, b), as_sample(A, B), as_constant(a)):
        np.testing.assert_array_equal(result, plain(A, B), strict=True)


def test_any_array_can_be_tuned_on(tmp_path):
    samples = [(hold(A, tmp_path), hold(B, tmp_path)) for hold in HOLDERS.values()]
    errors = {
        motune.tune(layer, each, 0.1, holdout=[], pin={1: "int8"}, time_limit=0, threads=1).report.error
        for each in (samples, [(A, B)])
    }
    assert max(errors) == pytest.approx(min(errors), rel=1e-3)


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 3), (3, 4)),
        ((3, 0), (0, 4)),
        ((0, 2, 3), (3, 4)),
        ((0,), (0,)),
        ((1, 1), (1, 1)),
        ((13, 31), (31, 17)),
        ((31,), (31,)),
        ((31,), (2, 31, 17)),
        ((2, 13, 31), (31,)),
        ((2, 1, 13, 31), (3, 31, 17)),
    ],
    ids=str,
)
def test_odd_shapes_tune_and_run_as_in_numpy(shapes):
    a, b = (RANDOM.random(shape, np.float32) for shape in shapes)
    tuned = motune.tune(lambda a, b: a @ b, [(a, b)], 1e-3, pin={1: "int16"}, time_limit=0, threads=1)
    assert type(tuned(a, b)) is type(a @ b)
    np.testing.assert_allclose(tuned(a, b), a @ b, rtol=1e-3, strict=True)


def test_overlapping_arguments_are_read_as_in_numpy_and_named_where_one_is_written():
    def accumulate(c, a):
        c += a @ a

    x = RANDOM.standard_normal((9, 8))
    np.testing.assert_allclose(motune.compile(np.matmul, (x[1:], x[:8]))(x[1:], x[:8]), x[1:] @ x[:8])
    tuned, before = motune.compile(accumulate, (x[1:].copy(), x[:8].copy())), x.copy()
    for c, a in [(x[1:], x[:8]), (x[1:],) * 2]:
        with pytest.raises(motune.MotuneError, match="argument 'c', which shares memory with argument 'a'"):
            tuned(c, a)
    np.testing.assert_array_equal(x, before)

"""`SplitToSequence` and `SequenceAt`, against NumPy's slices."""

import numpy as np
import pytest

import motune
from tests.frontends.onnx.harness import normal, save


def model(folder, split, position, keepdims=1, reader="SequenceAt(parts, position)"):
    weights = {"position": np.array(position)} | ({} if split is None else {"split": np.array(split)})
    text = f"""g (float[batch, length] x) => (float[] y) {{
        parts = SplitToSequence<axis = -1, keepdims = {keepdims}>(x{", split" * (split is not None)})
        y = {reader}
    }}"""
    return save(folder / "parts.onnx", text, **weights)


@pytest.mark.parametrize(
    ("split", "position", "keepdims", "part"),
    [
        (None, 2, 0, lambda x: x[:, 2]),
        (None, -2, 1, lambda x: x[:, -2:-1]),
        (3, 1, 0, lambda x: x[:, 3:6]),
        (3, -1, 1, lambda x: x[:, (x.shape[1] - 1) // 3 * 3 :]),
    ],
)
def test_a_part_is_a_slice_at_every_length(tmp_path, split, position, keepdims, part):
    compiled = motune.compile(model(tmp_path, split, position, keepdims), (normal(2, 7),), threads=1)
    compiled.save(tmp_path / "parts.motune")
    for program in compiled, motune.load(tmp_path / "parts.motune"):
        for x in normal(2, 7), normal(3, 9), normal(4, 5), normal(4, 11):
            np.testing.assert_array_equal(program(x)["y"], part(x), strict=True)


def test_parts_may_have_listed_extents(tmp_path):
    x = normal(2, 7)
    np.testing.assert_array_equal(motune.compile(model(tmp_path, [1, 4, 2], -2), (x,))(x)["y"], x[:, 1:5], strict=True)


@pytest.mark.parametrize(
    ("split", "position", "reader", "message"),
    [
        (3, 3, "SequenceAt(parts, position)", "has 3 parts, and none at position 3"),
        (0, 0, "SequenceAt(parts, position)", "must be positive"),
        ([8, -1], 0, "SequenceAt(parts, position)", "do not add up"),
        (3, 0, "SequenceAt(x, position)", "must be a sequence"),
        (3, 0, "Identity(parts)", "'parts' is a sequence, which only SequenceAt can read"),
    ],
)
def test_what_is_no_part_is_refused(tmp_path, split, position, reader, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.compile(model(tmp_path, split, position, reader=reader), (normal(2, 7),))

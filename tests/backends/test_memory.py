"""Strided views and the arena."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from motune.backends.arena import assign_offsets
from motune.backends.tensors import Buffer, Tensor
from motune.ir.ops.core import Slice

quick = settings(max_examples=200, deadline=None, derandomize=True, database=None)
SHAPES = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 1, 6), (1, 2, 2, 3, 2), (3, 8, 1)]


@quick
@given(st.data(), st.sampled_from(SHAPES), st.sampled_from(SHAPES), st.sampled_from([1, 2]))
def test_a_reshape_is_a_view_exactly_when_numpy_makes_one(data, old, new, gap):
    base = np.arange(24 * gap).reshape(*old, gap)[..., 0]
    array = base.transpose(data.draw(st.permutations(range(len(old)))))
    tensor = Tensor.constant(array).reshaped(new)
    assert (tensor is not None) == np.shares_memory(array.reshape(new), base)
    if tensor:
        np.testing.assert_array_equal(as_strided(array, new, tensor.strides), array.reshape(new))


def test_tiles_overlap_only_where_they_share_an_element():
    matrix = Tensor.constant(np.zeros((8, 8)))
    corner, beside, across = (matrix.sliced(Slice(start, (4, 4), (1, 1))) for start in ((0, 0), (0, 4), (3, 3)))
    assert not corner.overlaps(beside)
    assert corner.overlaps(across)
    assert across.mT.overlaps(beside)


@quick
@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 12), st.integers(0, 5)), max_size=25))
def test_buffers_that_live_together_never_overlap(lifetimes):
    spans = {Buffer(nbytes): (first, first + length) for nbytes, first, length in lifetimes}
    offsets, size = assign_offsets([[b for b, span in spans.items() if step in span] for step in range(18)])
    assert all(offsets[buffer] % 64 == 0 and offsets[buffer] + buffer.nbytes <= size for buffer in spans)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]

"""An ONNX decoder with past keys and values, in the form that exporters write."""

import numpy as np
import pytest
import scipy.special

import motune
from tests.frontends.onnx.harness import normal, save
from tests.sizes.programs import assert_close

DECODER = """
decoder (float[batch, 4, new, 8] q, float[batch, 2, new, 8] k, float[batch, 2, past, 8] old)
    => (float[batch, 4, new, 8] y, float[batch, 2, total, 8] present)
<int64[1] third = {2}, int64[5] twice = {1, 1, 2, 1, 1}, int64[4] heads = {0, 4, -1, 8}, float half = {0.5}>
{
    present = Concat<axis = -2>(old, k)
    apart = Unsqueeze(present, third)
    repeated = Expand(apart, twice)
    keys = Reshape(repeated, heads)
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
    scaled = Mul(turned, half)
    scores = MatMul(q, scaled)
    weights = Softmax(scores)
    y = MatMul(weights, keys)
}
"""


def decode(q, k, old):
    keys = np.repeat(present := np.concatenate([old, k], 2), 2, 1)
    return scipy.special.softmax(q @ keys.mT / 2, -1) @ keys, present


def token(seed, new=1):
    return normal(1, 4, new, 8, seed=seed), normal(1, 2, new, 8, seed=seed)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    path = save(tmp_path_factory.mktemp("decoder") / "decoder.onnx", DECODER)
    return motune.compile(path, (*token(0), normal(1, 2, 200, 8)), threads=1)


def test_a_step_neither_compiles_nor_copies_the_cache(decoder, monkeypatch):
    cache = decoder(*token(0, 5), np.zeros((1, 2, 0, 8), "f4"))["present"]
    monkeypatch.delattr("motune.backends.cpu.executable.lower")
    copies = 0
    for position in range(5, 210):
        results = decoder(*token(position), cache)
        assert_close(results.values(), decode(*token(position), cache))
        copies, cache = copies + (not np.shares_memory(results["present"], cache)), results["present"]
    assert copies == 6


def test_shared_heads_are_not_repeated(decoder):
    cache = normal(1, 2, 50_000, 8)
    assert_close(decoder(*token(0), cache).values(), decode(*token(0), cache))
    assert 0 < sum(map(len, decoder._first.compiler.cache.memory)) < 2 * cache.nbytes


def test_two_continuations_of_one_cache_stay_apart(decoder):
    cache = decoder(*token(0), normal(1, 2, 7, 8))["present"]
    before = cache.copy()
    branches = [decoder(*token(seed), cache) for seed in (1, 2)]
    for seed, results in enumerate(branches, 1):
        assert_close(results.values(), decode(*token(seed), before))
    np.testing.assert_array_equal(cache, before)


def test_a_contradiction_names_both_inputs(decoder):
    with pytest.raises(motune.MotuneError, match="axis 0 of old is 3 and axis 0 of q is 1, but both are the size"):
        decoder(*token(0), normal(3, 2, 7, 8))


def test_a_loaded_decoder_takes_its_samples_shape_and_others(decoder, tmp_path):
    decoder.save(tmp_path / "decoder.motune")
    loaded = motune.load(tmp_path / "decoder.motune")
    for past in (200, 3, 200):
        given = (*token(past), normal(1, 2, past, 8))
        assert_close(loaded(*given).values(), decode(*given))

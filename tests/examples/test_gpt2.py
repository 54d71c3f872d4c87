import functools

import numpy as np

import motune
from examples.gpt2 import gpt2, passages

VOCABULARY, WIDTH = 100, 32


def tiny_model():
    shapes = {"wte": (VOCABULARY, WIDTH), "wpe": (16, WIDTH), "ln_f": (WIDTH,)}
    block = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    block |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes |= {f"h.{layer}.{name}": WIDTH * np.array(shape) for layer in range(2) for name, shape in block.items()}
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.standard_normal(shape, np.float32) / 4
        weights[f"{name}.bias"] = random.standard_normal(shape[-1], np.float32) / 4
    return functools.partial(gpt2, weights, heads=4)


def text(seed, length=12):
    return np.random.default_rng(seed).integers(0, VOCABULARY, length)


def test_a_position_sees_nothing_after_it():
    model = tiny_model()
    np.testing.assert_allclose(model(text(0))[:5], model(text(0)[:5]), atol=1e-5)


def test_it_tunes_and_holds_its_budget_on_other_text():
    model = tiny_model()
    tuned = motune.tune(
        model, [(text(seed),) for seed in range(4)], 1e-2, levels=["int16"], pin={1: "int16"}, threads=1
    )
    # Each weight has a site of its own, and the layers share the two products that have no weight.
    assert len(tuned.report.sites) == 2 * 4 + 1 + 2
    for ids in (text(10), text(11, length=7)):
        assert 0 < np.linalg.norm(tuned(ids) - model(ids)) / np.linalg.norm(model(ids)) < 1e-2


def test_there_is_prose_enough_for_the_benchmarks():
    texts = passages(64, words=128)
    assert len(set(texts)) == 64
    assert {len(each.split()) for each in texts} == {128}

"""Tunes distilgpt2's decoding step under perplexity. Run it as `python -m examples.gpt2_decoding`.

The cache has a fixed capacity, and the token and its position are NumPy integers, so one compiled program serves every
token. It needs what `gpt2.py` does.
"""

import functools
import math
import time

import numpy as np

import motune
from examples.gpt2 import HEADS, LENGTH, download, gelu, linear, normalise, passages, perplexity, softmax, standardise

#: The relative rise in perplexity on any one of the samples.
BUDGET = 0.02


def step(weights, token, position, keys, values, heads=HEADS):
    """The logits of the next token. This token's keys and values go into the cache."""
    x = weights["wte.weight"][token] + weights["wpe.weight"][position]
    is_past = np.arange(keys.shape[1]) <= position
    for layer in range(len(keys)):
        name = f"h.{layer}"
        joined = linear(weights, f"{name}.attn.c_attn", normalise(weights, f"{name}.ln_1", x))
        query, keys[layer, position], values[layer, position] = np.split(joined, 3)
        x = x + linear(weights, f"{name}.attn.c_proj", attend(query, keys[layer], values[layer], is_past, heads))
        hidden = linear(weights, f"{name}.mlp.c_fc", normalise(weights, f"{name}.ln_2", x))
        x = x + linear(weights, f"{name}.mlp.c_proj", gelu(hidden))
    return weights["head.weight"] @ standardise(x) + weights["head.bias"]


def with_head(weights):
    """The last normalisation's gain and bias, folded into the output matrix. No probability changes.

    The gain makes three entries a hundred times the size of the rest, and the output matrix would then need 16 bits.
    """
    centred = weights["wte.weight"] - weights["wte.weight"].mean(axis=0)
    return weights | {"head.weight": centred * weights["ln_f.weight"], "head.bias": centred @ weights["ln_f.bias"]}


def attend(query, keys, values, is_past, heads):
    keys, values = (x.reshape(len(x), heads, -1).swapaxes(0, 1) for x in (keys, values))
    scores = query.reshape(heads, 1, -1) @ keys.mT / math.sqrt(keys.shape[-1])
    return (softmax(np.where(is_past, scores, -np.inf)) @ values).ravel()


def empty_cache(weights, capacity=LENGTH):
    layers = sum(name.endswith("ln_1.weight") for name in weights)
    return np.zeros((2, layers, capacity, weights["wte.weight"].shape[1]), np.float32)


def read(decode, cache, ids):
    """The logits after each token of a text."""
    return np.array([decode(token, np.int64(position), *cache) for position, token in enumerate(ids)])


def samples(decode, weights, texts):
    """Steps from the start, the middle and the end of each text. GPT-2's first position is unlike any other."""
    calls = []
    for number, ids in enumerate(texts):
        cache = empty_cache(weights, len(ids))
        for position, token in enumerate(ids):
            if position in (number % 2, len(ids) // 8 + number, len(ids) - 1 - number):
                calls.append((token, np.int64(position), *cache.copy()))
            decode(token, np.int64(position), *cache)
    return calls


def perplexity_rise(reference, result):
    """On text that the original would write, perplexity grows by the exponential of the KL divergence."""
    expected, found = (softmax(outcome.value.astype(float)) for outcome in (reference, result))
    return math.expm1(expected @ np.log(expected / found))


def main():
    weights, encode = download()
    original, texts = functools.partial(step, with_head(weights)), [*map(encode, passages(10, words=LENGTH))]
    tuned = motune.tune(original, samples(original, weights, texts[:6]), BUDGET, metric=perplexity_rise)
    print(tuned.report)

    print("\nOn unseen text:")
    for name, decode in {"NumPy": original, "tuned": tuned}.items():
        start = time.perf_counter()
        logits = [read(decode, empty_cache(weights), ids) for ids in texts[6:]]
        speed = sum(map(len, logits)) / (time.perf_counter() - start)
        figures = ", ".join(f"{perplexity(*pair):.1f}" for pair in zip(logits, texts[6:], strict=True))
        print(f"  {name}: {speed:.0f} tokens a second, perplexities {figures}")


if __name__ == "__main__":
    main()

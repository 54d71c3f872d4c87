"""Tunes GPT-2, written in plain NumPy, on the weights of distilgpt2, and checks it on text that the search never saw.

It needs `pip install huggingface_hub safetensors tokenizers`, and downloads 350 MB.
"""

import functools
import math
from pydoc_data.topics import topics

import numpy as np

import motune

REPOSITORY = "distilbert/distilgpt2"
HEADS = 12
LENGTH = 128
BUDGET = 1e-2


def gpt2(weights, ids, heads=HEADS):
    """For each position, the logits of the next token, less their mean."""
    x = weights["wte.weight"][ids] + weights["wpe.weight"][: len(ids)]
    for layer in range(sum(name.endswith("ln_1.weight") for name in weights)):
        x = x + attention(weights, f"h.{layer}.attn", normalise(weights, f"h.{layer}.ln_1", x), heads)
        hidden = linear(weights, f"h.{layer}.mlp.c_fc", normalise(weights, f"h.{layer}.ln_2", x))
        x = x + linear(weights, f"h.{layer}.mlp.c_proj", gelu(hidden))
    logits = normalise(weights, "ln_f", x) @ weights["wte.weight"].T
    # GPT-2's logits share a large offset. It changes no probability, and would flatter a relative error.
    return logits - logits.mean(axis=-1, keepdims=True)


def attention(weights, name, x, heads):
    length = len(x)
    q, k, v = linear(weights, f"{name}.c_attn", x).reshape(length, 3, heads, -1).transpose(1, 2, 0, 3)
    future = np.triu(np.full((length, length), -np.inf, x.dtype), 1)
    mixed = softmax(q @ k.mT / math.sqrt(q.shape[-1]) + future) @ v
    return linear(weights, f"{name}.c_proj", mixed.transpose(1, 0, 2).reshape(length, -1))


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def normalise(weights, name, x):
    return standardise(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def standardise(x):
    x = x - x.mean(axis=-1, keepdims=True)
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    x = np.exp(x - x.max(axis=-1, keepdims=True))
    return x / x.sum(axis=-1, keepdims=True)


def perplexity(logits, ids):
    return math.exp(-np.log(softmax(logits.astype(float))[np.arange(len(ids) - 1), ids[1:]]).mean())


def passages(count, words):
    """Passages of English that do not overlap, in a fixed random order, from the prose of Python's own manual."""
    paragraphs = (
        " ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n") if each[:1].isupper()
    )
    text = " ".join(dict.fromkeys(each for each in paragraphs if len(each) > 200)).split()
    starts = np.random.default_rng(0).choice(len(text) // words, count, replace=False) * words
    return [" ".join(text[start : start + words]) for start in starts]


def download():
    """The weights, and a function from a text to its token ids."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    return weights, lambda text: np.array(tokenizer.encode(text).ids[:LENGTH], np.int64)


def main():
    weights, encode = download()
    original, texts = functools.partial(gpt2, weights), [*map(encode, passages(8, words=LENGTH))]

    tuned = motune.tune(original, [(ids,) for ids in texts[:4]], BUDGET)
    print(tuned.report)

    print("\nOn unseen text:")
    for ids in texts[4:]:
        expected, logits = original(ids), tuned(ids)
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        agreement = np.mean(logits.argmax(axis=-1) == expected.argmax(axis=-1))
        print(
            f"  relative error {error:.1e}, the same next token at {agreement:.0%} of positions, "
            f"perplexity {perplexity(logits, ids):.1f} against {perplexity(expected, ids):.1f}"
        )


if __name__ == "__main__":
    main()

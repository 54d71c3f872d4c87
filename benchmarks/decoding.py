"""distilgpt2, one token at a time."""

import time
from functools import partial

import numpy as np

import motune
from benchmarks.models import count_levels
from benchmarks.options import Options
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from examples import gpt2, gpt2_decoding
from examples.gpt2_decoding import empty_cache, read

KNOWN = 6


def distilgpt2(options: Options) -> None:
    weights, encode = gpt2.download()
    texts = [*map(encode, gpt2.passages(KNOWN + options.size(8, 1), gpt2.LENGTH))]
    original, fresh = partial(gpt2_decoding.step, gpt2_decoding.with_head(weights)), texts[KNOWN:]
    samples, start = gpt2_decoding.samples(original, weights, texts[:KNOWN]), time.perf_counter()
    tuned = motune.tune(original, samples, gpt2_decoding.BUDGET, metric=gpt2_decoding.perplexity_rise, threads=1)
    effort = time.perf_counter() - start
    runs = {"NumPy": original, "fp32": motune.compile(original, samples[0], threads=1), "tuned": tuned}

    def perplexity(name: str) -> float:
        each = [gpt2.perplexity(read(runs[name], empty_cache(weights), ids), ids) for ids in fresh]
        return float(np.exp(np.mean(np.log(each))))

    before, after, fired = perplexity("NumPy"), perplexity("tuned"), tuned.fallbacks
    readers = {name: partial(read, run, empty_cache(weights), fresh[0]) for name, run in runs.items()}
    seconds, rise = race(readers, threads=1, rounds=4), 100 * (after / before - 1)
    speedup = seconds["NumPy"] / seconds["tuned"]
    rows = [
        *([f"Tokens a second, {name}", f"{len(fresh[0]) / each:.0f}"] for name, each in seconds.items()),
        ["Against NumPy", f"{speedup:.2f}× {at_least(speedup, 3)}"],
        ["Perplexity on unseen text", f"{before:.2f} to {after:.2f}, {rise:+.2f}% {at_most(rise, 2)}"],
        ["Fallbacks", f"{fired} in {sum(map(len, fresh))} tokens"],
        ["Plan", f"{count_levels(tuned)}, tuned in {effort:.0f} s"],
    ]
    show("Decoding with distilgpt2", ["What", "Figure"], rows)

"""all-MiniLM-L6-v2 on requests of mixed shapes, as a server gets them."""

import itertools
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import motune
from benchmarks import runtimes
from benchmarks.footprint import in_new_process, megabytes
from benchmarks.models import REPOSITORY, count_levels, first_output
from benchmarks.options import Options
from benchmarks.runtimes import Feed, Runner
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from examples.gpt2 import passages

BATCHES, LENGTHS = range(1, 9), range(5, 257)
#: The first is also the fixed shape that the gains are compared at.
SAMPLES = [(8, 128), (1, 12), (3, 256), (5, 40), (6, 16)]
BUDGETS = (1e-3, 5e-2)


def requests(options: Options) -> None:
    model, random = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), np.random.default_rng(0)
    shapes = [(random.choice(BATCHES), random.choice(LENGTHS)) for _ in range(options.size(200, 8))]
    samples, feeds = _feeds(SAMPLES, is_sample=True), _feeds(shapes)
    plans = {budget: motune.tune(model, samples, budget, threads=1, holdout=[]) for budget in BUDGETS}
    peer = runtimes.onnx_runtime(model, 1)
    runners = {"fp32": motune.compile(model, samples[0], threads=1), **plans}
    runners = {"peer": peer} | {name: first_output(each) for name, each in runners.items()}
    seconds, errors = _serve(runners, feeds)
    fired = {budget: tuned.fallbacks for budget, tuned in plans.items()}
    fixed = race({name: partial(run, samples[0]) for name, run in runners.items()}, threads=1, rounds=10)

    ratio = seconds["fp32"] / seconds["peer"]
    rows = [
        ["ONNX Runtime FP32", f"{seconds['peer']:.1f}", "the reference", "", "", ""],
        [
            "motune FP32",
            f"{seconds['fp32']:.1f}",
            f"{errors['fp32']:.1e}",
            f"{ratio:.2f}× {at_most(ratio, 1.05)}",
            "",
            "",
        ],
    ]
    for budget, tuned in plans.items():
        gain, at_fixed = seconds["fp32"] / seconds[budget], fixed["fp32"] / fixed[budget]
        rows.append([
            f"{budget:g}: {count_levels(tuned)}",
            f"{seconds[budget]:.1f}",
            f"{errors[budget]:.1e} {at_most(errors[budget], budget)}",
            f"{seconds[budget] / seconds['peer']:.2f}×",
            f"{gain:.2f}× of {at_fixed:.2f}×: {100 * gain / at_fixed:.0f}% {at_least(100 * gain / at_fixed, 90)}",
            str(fired[budget]),
        ])  # fmt: skip
    columns = ["Runtime", "Seconds", "Worst error", "Of the peer's time", "Gain from precision", "Fallbacks"]
    show(f"{len(feeds)} requests, each run once, at one thread", columns, rows)
    _show_new_shapes(model, samples[0], options)


def _serve(runners: Mapping[str | float, Runner], feeds: list[Feed]) -> tuple[dict, dict]:
    """Each runner's total time, and its worst error against the first. They take turns on each request."""
    seconds, errors = dict.fromkeys(runners, 0.0), dict.fromkeys(runners, 0.0)
    for feed in feeds:
        reference = None
        for name, run in runners.items():
            start = time.perf_counter()
            result = run(feed)
            seconds[name] += time.perf_counter() - start
            reference = result.astype(float) if reference is None else reference
            errors[name] = max(errors[name], np.linalg.norm(result - reference) / np.linalg.norm(reference))
    return seconds, errors


def _show_new_shapes(model: Path, sample: Feed, options: Options) -> None:
    every = np.random.default_rng(1).permutation([*itertools.product(BATCHES, LENGTHS)]).tolist()
    first, second = in_new_process(_first_calls, model, sample, every[: options.size(60, 4)])
    excess = (first - 1) / second
    largest = [(BATCHES[-1], LENGTHS[-1])]
    alone, mixed = (
        in_new_process(_memory, model, sample, x) for x in (largest * 3, every[: options.size(999, 4)] + largest)
    )
    rows = [
        [
            "The first call less 1 ms, over the second: median",
            f"{np.median(excess):.2f} {at_most(np.median(excess), 1.1)}",
        ],
        ["The same: worst", f"{excess.max():.2f} {at_most(excess.max(), 1.1)}"],
        ["Peak MB with the largest shape alone", f"{alone:.0f}"],
        ["With 1,000 shapes", f"{mixed:.0f}: {mixed / alone:.2f}× {at_most(mixed / alone, 1.2)}"],
    ]
    show("New shapes at full precision, in a new process with an empty kernel cache", ["What", "Figure"], rows)


def _first_calls(model: Path, sample: Feed, shapes: list[tuple[int, int]]) -> np.ndarray:
    """The milliseconds of the first call at each shape, and those of the second."""
    feeds, compiled, times = _feeds(shapes), motune.compile(model, sample, threads=1), []
    for feed in feeds:
        for _ in range(2):
            start = time.perf_counter()
            compiled(**feed)
            times.append(1e3 * (time.perf_counter() - start))
    return np.reshape(times, (-1, 2)).T


def _memory(model: Path, sample: Feed, shapes: list[tuple[int, int]]) -> float:
    feeds, compiled = _feeds(shapes), motune.compile(model, sample, threads=1)
    Path("/proc/self/clear_refs").write_text("5")
    for feed in feeds:
        compiled(**feed)
    return megabytes("VmHWM")


def _feeds(shapes: list[tuple[int, int]], is_sample: bool = False) -> list[Feed]:
    """As in a real batch, one text has the full length and the rest are padded. The samples have their own texts."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    texts = passages(48, words=LENGTHS[-1])
    pool = [tokenizer.encode(x, padding=None, truncation=None).ids for x in (texts[:16] if is_sample else texts[16:])]
    random, feeds = np.random.default_rng(2), []
    for batch, length in shapes:
        ids = np.zeros((batch, length), np.int64)
        for row, count in enumerate([length, *random.integers(LENGTHS[0], length + 1, batch - 1)]):
            text = pool[random.integers(len(pool))]
            ids[row, :count] = [*text[: count - 1], text[-1]]
        feeds.append({"input_ids": ids, "attention_mask": (ids > 0) * 1, "token_type_ids": np.zeros_like(ids)})
    return feeds

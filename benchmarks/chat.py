"""SmolLM2-135M-Instruct as `optimum` exports it, against llama.cpp: 128 tokens after a prompt of 256."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import motune
from benchmarks.models import count_levels
from benchmarks.options import Options
from benchmarks.tables import at_least, at_most, show
from benchmarks.variants import variant_of
from examples.gpt2 import passages
from examples.onnx_decoding import LEVELS, Decoder, log_softmax, perplexity_rise, samples

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS, KNOWN = 256, 128, 8
#: For each of llama.cpp's formats, the budget and the levels that race it. A budget is for the worst token.
PLANS = {"Q8_0": (0.02, ["int16", "int8r"]), "Q4_0": (1.0, LEVELS)}
#: The contenders take turns after so many tokens.
TURN = 16


def smollm2(options: Options) -> None:
    from benchmarks import llama  # It must be built for this CPU, so it is in no extra.

    folder = options.models / "smollm2"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    encoded = (tokenizer.encode(text).ids for text in passages(KNOWN + options.size(8, 1), words=400))
    texts = [np.array(ids[: PROMPT + STEPS + 1]) for ids in encoded]
    known = samples(
        folder, [ids[:PROMPT] for ids in texts[:2]], [texts[n % KNOWN][n:][: PROMPT + STEPS // 2] for n in range(64)]
    )
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    exact = Decoder(lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True)), folder)
    references = [log_softmax(exact.run(**exact.inputs(ids[:-1]))["logits"][0, PROMPT:]) for ids in texts[KNOWN:]]
    with tempfile.TemporaryDirectory() as scratch:
        source = llama.write_gguf(REPOSITORY, Path(scratch, "f32.gguf"))
        for kind, (budget, levels) in PLANS.items():
            start, model = time.perf_counter(), folder / "model.onnx"
            tuned = motune.tune(model, known, budget, metric=perplexity_rise, levels=levels, holdout=[], threads=1)
            title = f"Against {kind}: {count_levels(tuned)}, tuned to {budget:g} in {time.perf_counter() - start:.0f} s"
            readers = {
                f"llama.cpp {kind}": llama.Llama(source, kind),
                "motune": Decoder(tuned, folder),
                "motune with no guard": Decoder(variant_of(tuned, guard=False), folder),
            }
            _read(readers, texts[0])
            before = tuned.fallbacks
            runs = [_read(readers, ids) for ids in texts[KNOWN:]]
            _show(f"{title}; {tuned.fallbacks - before} calls fell back", runs, texts[KNOWN:], references)


def _read(readers: Mapping[str, Decoder], ids: np.ndarray) -> dict[str, tuple[float, float, np.ndarray]]:
    """For each, the seconds of the prompt and of all steps, and the logarithms of each step's probabilities."""
    prompt, steps, logits = {}, dict.fromkeys(readers, 0.0), {name: [] for name in readers}
    for name, read in readers.items():
        read.reset()
        start = time.perf_counter()
        read(ids[:PROMPT])
        prompt[name] = time.perf_counter() - start
    for first in range(PROMPT, PROMPT + STEPS, TURN):
        for name, read in readers.items():
            start = time.perf_counter()
            logits[name] += [read(ids[place : place + 1]) for place in range(first, first + TURN)]
            steps[name] += time.perf_counter() - start
    return {name: (prompt[name], steps[name], log_softmax(np.array(logits[name]))) for name in readers}


def _show(title: str, runs: list[dict], texts: list[np.ndarray], references: list[np.ndarray]) -> None:
    truth, expected = np.concatenate([ids[PROMPT + 1 :] for ids in texts]), np.concatenate(references)

    def perplexity(logs: np.ndarray) -> float:
        return float(np.exp(-logs[np.arange(len(truth)), truth].mean(dtype=float)))

    rows, peer = [["ONNX Runtime FP32", "", "", f"{perplexity(expected):.3f}", "the reference", ""]], None
    for name in runs[0]:
        prompts, steps, logs = zip(*(run[name] for run in runs), strict=True)
        speed, found = len(truth) / sum(steps), np.concatenate(logs)
        least, most = (1.15, peer[1]) if peer else (None, None)
        peer = peer or (speed, round(perplexity(found), 3))
        rows.append([
            name,
            f"{speed:.0f}",
            f"{speed / peer[0]:.2f}× {at_least(speed / peer[0], least)}",
            f"{perplexity(found):.3f} {at_most(perplexity(found), most)}",
            f"{(np.exp(expected) * (expected - found)).sum(-1, dtype=float).mean():.4f}",
            f"{PROMPT * len(runs) / sum(prompts):.0f}",
        ])  # fmt: skip
    show(
        title,
        ["Runtime", "Tokens a second", "Ratio", "Perplexity", "Mean KL divergence", "Prompt's tokens a second"],
        rows,
    )

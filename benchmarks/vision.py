"""A ResNet and a ViT, as `export_models.py` writes them, on crops of the photographs that come with scikit-image."""

import time
from functools import partial
from pathlib import Path

import numpy as np

import motune
from benchmarks import photographs, runtimes
from benchmarks.models import count_levels, first_output
from benchmarks.options import Options
from benchmarks.runtimes import Feed
from benchmarks.tables import at_most, show
from benchmarks.timing import race

#: For each model, the mean and the standard deviation by which it expects pixels in [0, 1] to be normalised.
MODELS = {"resnet-50": photographs.IMAGENET, "vit-base": (0.5, 0.5)}
#: Of one minus the cosine between the logits and the reference's.
BUDGET = 1e-3
TIME_LIMIT = 130
REFERENCE = "ONNX Runtime FP32"


def classifiers(options: Options) -> None:
    for name, normalisation in MODELS.items():
        model = options.models / f"{name}.onnx"
        if model.exists():
            _compare(model, photographs.known(*normalisation), photographs.fresh(4, *normalisation))
        else:
            print(f"There is no {model}; write it with `python benchmarks/export_models.py {options.models}`.")


def _compare(model: Path, known: list[Feed], fresh: list[Feed]) -> None:
    start = time.perf_counter()
    tuned = motune.tune(model, known, BUDGET, metric="cosine", threads=1, time_limit=TIME_LIMIT)
    effort = time.perf_counter() - start
    runners = {
        REFERENCE: runtimes.onnx_runtime(model, 1),
        "motune FP32": first_output(motune.compile(model, known[0], threads=1)),
        "motune, tuned": first_output(tuned),
    }
    logits = {name: np.concatenate(list(map(run, fresh))).astype(float) for name, run in runners.items()}
    fired = tuned.fallbacks
    seconds = race({name: partial(run, fresh[0]) for name, run in runners.items()}, threads=1, rounds=8)
    reference, norms, rows = logits[REFERENCE], partial(np.linalg.norm, axis=1), []
    for name, result in logits.items():
        relative = np.max(norms(result - reference) / norms(reference))
        cosine = np.max(1 - np.vecdot(result, reference) / norms(result) / norms(reference))
        rows.append([
            name,
            f"{1e3 * seconds[name]:.1f}",
            f"{seconds[REFERENCE] / seconds[name]:.2f}×",
            f"{relative:.1e} {at_most(relative, 1e-4 if name == 'motune FP32' else None)}",
            f"{max(cosine, 0):.1e} {at_most(cosine, BUDGET if name == 'motune, tuned' else None)}",
            f"{np.sum(result.argmax(1) == reference.argmax(1))} of {len(fresh)}",
        ])  # fmt: skip
    levels = count_levels(tuned)
    title = f"{model.stem}, one image at one thread. Tuning under cosine took {effort:.0f} s, and chose {levels}."
    title += f" The guard fired on {fired} of {len(fresh)} unseen images."
    show(title, ["Runtime", "ms", "Speedup", "Relative error", "1 − cosine", "Same class"], rows)

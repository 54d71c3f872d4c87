"""all-MiniLM-L6-v2 on English text, against ONNX Runtime and OpenVINO in both speed and error."""

import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from tokenizers import Tokenizer, Truncation

import motune
from benchmarks import runtimes
from benchmarks.footprint import in_new_process, megabytes
from benchmarks.options import Options
from benchmarks.runtimes import Feed, Runner
from benchmarks.shipping import first_number
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import paired_ratio, race
from benchmarks.variants import variant_of
from examples.gpt2 import passages

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH, LENGTH, NEW_LENGTH = 8, 128, 100
SAMPLES = 4
FP32, INT8, BF16 = "ONNX Runtime FP32", "ONNX Runtime INT8", "OpenVINO BF16"
#: For each budget, the least speedup over each peer that has a target.
TARGETS = {1e-5: {FP32: 1.0}, 1e-3: {FP32: 1.8, BF16: 1.0}, 5e-2: {INT8: 1.25}}


@dataclass(frozen=True)
class Tuning:
    tuned: motune.Tuned
    seconds: float
    #: The whole process's peak.
    megabytes: float
    new_length_seconds: float


def minilm(options: Options) -> None:
    model = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    feeds = batches(2 * SAMPLES, *options.size((BATCH, LENGTH), (2, 32)))
    known, fresh = feeds[:SAMPLES], feeds[SAMPLES:]
    tunings = {budget: in_new_process(_tune, model, known, budget) for budget in TARGETS}
    with tempfile.TemporaryDirectory() as folder:
        int8 = runtimes.quantised(model, Path(folder, "int8.onnx"))
        for threads in (1, 2):
            runners, plans = _peers(model, int8, fresh[0], threads), {}
            for budget, tuning in tunings.items():
                plans[budget] = variant_of(tuning.tuned, threads=threads)
                runners[budget] = first_output(plans[budget])
            references = list(map(runners[FP32], fresh))
            errors = {name: _error(run, fresh, references) for name, run in runners.items()}
            seconds = race({name: partial(run, fresh[0]) for name, run in runners.items()}, threads, rounds=10)
            _show_race(seconds, errors, threads, options)
            if threads == 1:
                _show_guard(plans, fresh, options)
            if threads == 1 and options.plots:
                _plot(options.plots / "minilm.png", seconds, errors)
        _show_tunings(tunings, fresh[0], Path(folder), options)


def first_output(tuned: motune.Tuned) -> Runner:
    return lambda feed: next(iter(tuned(**feed).values()))


def count_levels(tuned: motune.Tuned) -> str:
    levels = Counter(site.level for site in tuned.report.sites)
    return ", ".join(f"{count} {level}" for level, count in levels.most_common())


def batches(count: int, batch: int, length: int) -> list[Feed]:
    """No passage is in two batches, and none is padded."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    texts = passages(count * batch, words=length)
    ids = np.array(
        [tokenizer.encode(text, padding=None, truncation=Truncation(length)).ids for text in texts], np.int64
    )
    return [
        {"input_ids": part, "attention_mask": np.ones_like(part), "token_type_ids": np.zeros_like(part)}
        for part in np.split(ids, count)
    ]


def short_texts(options: Options) -> None:
    """A plan made on full batches, on the requests that really come."""
    model, budget = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), 1e-3
    known = batches(SAMPLES, *options.size((BATCH, LENGTH), (2, 32)))
    tuned, reference = motune.tune(model, known, budget, threads=1), runtimes.onnx_runtime(model, 1)
    rows, count = [], options.size(20, 4)
    for name, feeds in {"One short text": _requests(count, 1), "Four texts, padded": _requests(count, 4)}.items():
        before = tuned.fallbacks
        error = _error(first_output(tuned), feeds, [*map(reference, feeds)])
        percent = 100 * (tuned.fallbacks - before) / count
        rows.append(
            [name, str(count), f"{error:.1e} {at_most(error, budget)}", f"{percent:.0f} {at_most(percent, 10)}"]
        )
    title = f"all-MiniLM-L6-v2, tuned on full batches to {count_levels(tuned)}, on texts of 2 to 30 words"
    show(title, ["Requests", "Calls", "Worst error", "% that fell back"], rows)


def _requests(count: int, batch: int) -> list[Feed]:
    """A batch is padded to the next multiple of 32 tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    random, feeds = np.random.default_rng(batch), []
    unseen = passages(SAMPLES * BATCH + count * batch, words=LENGTH)[SAMPLES * BATCH :]
    texts = (" ".join(text.split()[: random.integers(2, 31)]) for text in unseen)
    for _ in range(count):
        rows = [tokenizer.encode(next(texts), padding=None, truncation=Truncation(LENGTH)).ids for _ in range(batch)]
        length = len(rows[0]) if batch == 1 else -(-max(map(len, rows)) // 32) * 32
        ids, mask = (np.array([np.pad(x, (0, length - len(x))) for x in xs]) for xs in (rows, map(np.ones_like, rows)))
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    return feeds


def _tune(model: Path, samples: list[Feed], budget: float) -> Tuning:
    start = time.perf_counter()
    tuned = motune.tune(model, samples, budget, threads=1)
    seconds, peak = time.perf_counter() - start, megabytes("VmHWM")
    saved = variant_of(tuned)
    shorter = {name: array[:, : array.shape[1] * NEW_LENGTH // LENGTH].copy() for name, array in samples[0].items()}
    start = time.perf_counter()
    tuned(**shorter)
    return Tuning(saved, seconds, peak, time.perf_counter() - start)


def _peers(model: Path, int8: Path, example: Feed, threads: int) -> dict[str | float, Runner]:
    return {
        FP32: runtimes.onnx_runtime(model, threads),
        INT8: runtimes.onnx_runtime(int8, threads),
        "OpenVINO FP32": runtimes.openvino(model, "f32", example, threads),
        BF16: runtimes.openvino(model, "bf16", example, threads),
    }


def _error(run: Runner, batches: list[Feed], references: list[np.ndarray]) -> float:
    pairs = zip(map(run, batches), (reference.astype(float) for reference in references), strict=True)
    return max(np.linalg.norm(result - reference) / np.linalg.norm(reference) for result, reference in pairs)


def _label(name: str | float) -> str:
    return f"motune, budget {np.format_float_scientific(name, trim='-', exp_digits=1)}" if name in TARGETS else name


def _show_race(
    seconds: Mapping[str | float, float], errors: Mapping[str | float, float], threads: int, options: Options
) -> None:
    rows = []
    for name, own in seconds.items():
        targets = TARGETS.get(name, {}) if threads == 1 else {}
        ratios = {peer: seconds[peer] / own for peer in (FP32, BF16, INT8)}
        error = f"{errors[name]:.1e} {at_most(errors[name], name if name in TARGETS else None)}"
        rows.append([
            _label(name),
            f"{1e3 * own:.1f}",
            "the reference" if name == FP32 else error,
            *(f"{ratio:.2f}× {at_least(ratio, options.target(targets.get(peer)))}" for peer, ratio in ratios.items()),
        ])  # fmt: skip
    columns = ["Runtime", "ms", "Fresh error", *(f"Against {peer}" for peer in (FP32, BF16, INT8))]
    show(f"all-MiniLM-L6-v2 at {threads} thread{'s' * (threads > 1)}", columns, rows)


def _show_guard(plans: Mapping[float, motune.Tuned], fresh: list[Feed], options: Options) -> None:
    rows = []
    for budget, tuned in plans.items():
        fired = tuned.fallbacks
        runs = (partial(first_output(each), fresh[0]) for each in (tuned, variant_of(tuned, guard=False)))
        percent = 100 * (paired_ratio(*runs, pairs=30) - 1)
        rows.append([f"{budget:g}", f"{percent:.1f} {at_most(percent, options.target(8))}", f"{fired}"])
    show(f"The guard, on {len(fresh)} fresh batches", ["Budget", "% that it adds", "Fallbacks"], rows)


def _show_tunings(tunings: Mapping[float, Tuning], feed: Feed, folder: Path, options: Options) -> None:
    inputs = [folder / f"{name}.npy" for name in feed]
    for path, array in zip(inputs, feed.values(), strict=True):
        np.save(path, array)
    rows = []
    for budget, tuning in tunings.items():
        tuned = tuning.tuned
        executable = tuned.export(folder / "minilm")
        milliseconds = first_number(executable, *inputs, "--repeat", "10", "-o", folder / "out")
        is_same = np.array_equal(np.load(folder / "out" / "0.npy"), first_output(tuned)(feed))
        rows.append([
            f"{budget:g}",
            count_levels(tuned),
            f"{tuning.seconds:.0f} {at_most(tuning.seconds, options.target(120))}",
            f"{tuning.megabytes:.0f} {at_most(tuning.megabytes, options.target(3000))}",
            f"{tuning.new_length_seconds:.2f} {at_most(tuning.new_length_seconds, options.target(1))}",
            f"{milliseconds:.1f} ms, {executable.stat().st_size / 2**20:.0f} MB, {'same' if is_same else 'OTHER'} bits",
        ])  # fmt: skip
    columns = ["Budget", "Sites", "Seconds to tune", "Peak MB", "Seconds to a new length's result", "Executable"]
    show("Tuning all-MiniLM-L6-v2 at one thread, in a new process with an empty kernel cache", columns, rows)


def _plot(path: Path, seconds: Mapping[str | float, float], errors: Mapping[str | float, float]) -> None:
    """The reference has no error against itself, so it is a line."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    points = {name: (errors[name], seconds[FP32] / seconds[name]) for name in seconds if name != FP32}
    axes.axhline(1, color="#999999", linestyle="--", linewidth=1)
    axes.annotate(FP32, (1, 1), (0, -12), axes.get_yaxis_transform(), "offset points", ha="right", color="#666666")
    axes.plot(*zip(*(points[budget] for budget in TARGETS), strict=True), "o-", color="#0072B2")
    for name, point in points.items():
        if name in TARGETS:
            label = _label(name).replace(" budget", "\nbudget")
            axes.annotate(label, point, (0, 8), textcoords="offset points", ha="right", color="#0072B2")
        else:
            axes.plot(*point, "s", color="#D55E00")
            axes.annotate(name, point, (0, -15), textcoords="offset points", ha="center", color="#D55E00")
    axes.set(xscale="log", xlabel="Relative error on unseen text", ylabel=f"Speed against {FP32}")
    axes.set_title("all-MiniLM-L6-v2 at one thread")
    axes.margins(x=0.18, y=0.22)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)

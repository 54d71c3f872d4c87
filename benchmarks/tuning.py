"""How long all-MiniLM-L6-v2 takes to tune, in calls at FP32, and what a time limit leaves of the gain.

Each tuning has one thread, a new process and an empty kernel cache. Plans are raced side by side afterwards.
"""

import importlib
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

from huggingface_hub import hf_hub_download

import motune
from benchmarks import models
from benchmarks.footprint import in_new_process
from benchmarks.options import Options
from benchmarks.runtimes import Feed
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from motune.levels import LEVELS
from motune.search.measured import MeasuredEvaluator

BUDGETS = (1e-3, 5e-2)
#: The time limit in calls, and how often tuning runs under it, with the budgets in turn.
LIMIT, LIMITED_RUNS = 50, 10

#: A level for each site, in the order of their ids.
Levels = tuple[str, ...]


@dataclass(frozen=True)
class Tuning:
    levels: Levels
    seconds: float
    runs: int


def minilm(options: Options) -> None:
    model = Path(hf_hub_download(models.REPOSITORY, "onnx/model.onnx"))
    shape = options.size((models.BATCH, models.LENGTH), (2, 32))
    *known, fresh = models.batches(models.SAMPLES + 1, *shape)
    exact = partial(motune.compile(model, fresh, threads=1), **fresh)
    call = race({"fp32": exact}, threads=1, rounds=8)["fp32"]

    tune, repeats = partial(in_new_process, _tune, model, known), options.size(LIMITED_RUNS // len(BUDGETS), 1)
    slow = {budget: in_new_process(_tune_slowly, model, known, budget) for budget in BUDGETS}
    quick = {budget: tune(budget) for budget in BUDGETS}
    limited = {budget: [tune(budget, LIMIT * call) for _ in range(repeats)] for budget in BUDGETS}

    plans = {each.levels for budget in BUDGETS for each in (slow[budget], quick[budget], *limited[budget])}
    guarded = (motune.compile(model, fresh, dict(enumerate(x, 1)), threads=1, guard=True) for x in plans)
    runners = {levels: partial(tuned, **fresh) for levels, tuned in zip(plans, guarded, strict=True)}
    seconds = race({"fp32": exact, **runners}, threads=1, rounds=8)

    def speedup(tuning: Tuning) -> float:
        return seconds["fp32"] / seconds[tuning.levels]

    rows = []
    for budget in BUDGETS:
        ours, theirs = quick[budget], slow[budget]
        calls, share = ours.seconds / call, speedup(ours) / speedup(theirs)
        overrun = max(each.seconds for each in limited[budget]) / (LIMIT * call)
        gain = (min(map(speedup, limited[budget])) - 1) / (speedup(ours) - 1)
        rows.append([
            f"{budget:g}",
            f"{theirs.seconds / call:.0f} calls, {theirs.runs} runs, {speedup(theirs):.2f}×",
            f"{ours.seconds:.1f} s, {ours.runs} runs, {speedup(ours):.2f}×",
            f"{calls:.0f} {at_most(calls, options.target(100))}",
            f"{share:.3f} {at_least(share, options.target(0.97))}",
            f"{overrun:.2f} {at_most(overrun, options.target(1.2))}",
            f"{gain:.2f} {at_least(gain, options.target(0.7))}",
        ])  # fmt: skip
    columns = ["Budget", "Slow search", "Default search", "Its calls", "Its share of the slow one's speed"]
    limits = [f"Longest of {repeats} runs ÷ a limit of {LIMIT} calls", "Their least share of the gain"]
    show(f"Tuning all-MiniLM-L6-v2, where a call at FP32 takes {1e3 * call:.0f} ms", [*columns, *limits], rows)


def _tune(model: Path, samples: list[Feed], budget: float, time_limit: float | None = None, **options) -> Tuning:
    start = time.perf_counter()
    report = motune.tune(model, samples, budget, threads=1, time_limit=time_limit, **options).report
    return Tuning(tuple(site.level for site in report.sites), time.perf_counter() - start, report.runs)


def _tune_slowly(model: Path, samples: list[Feed], budget: float) -> Tuning:
    """Every level is timed, and every site is measured alone, as in a program with few sites."""
    with (
        mock.patch.object(importlib.import_module("motune.search.strategies.refine"), "FEW_DECISIONS", 1000),
        mock.patch.object(MeasuredEvaluator, "rule_out_hopeless"),
    ):
        return _tune(model, samples, budget, levels=list(LEVELS))

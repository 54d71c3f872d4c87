"""The encoder block as an integer-only program, with every activation in int8."""

from functools import partial

import numpy as np

import motune
from benchmarks.options import Options
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from benchmarks.variants import variant_of
from examples import encoder

SAMPLES = 8


def in_int8(program, samples):
    """The budget is out of the way, so that nothing depends on it."""
    return motune.tune(program, samples, 1.0, integer_only=True, levels=["int8"], holdout=[], threads=1)


def errors(options: Options) -> None:
    rows, random = [], np.random.default_rng(0)
    for attention in encoder.ATTENTIONS:
        weights, samples = encoder.published()
        program = partial(encoder.block, attention, weights)
        tuned = variant_of(in_int8(program, samples), guard=False)
        published = 100 * encoder.error(*([run(*sample) for sample in samples] for run in (program, tuned)))

        program = partial(encoder.block, attention, encoder.random_weights(128, 256))
        inputs = random.standard_normal((SAMPLES + options.size(1000, 100), 64, 128), np.float32)
        guarded, fresh = in_int8(program, [(x,) for x in inputs[:SAMPLES]]), inputs[SAMPLES:]
        tuned = variant_of(guarded, guard=False)
        shares = np.array([100 * encoder.error(program(x), tuned(x)) for x in fresh])
        for x in fresh:
            guarded(x)
        within = 100 * np.mean(shares <= 3)
        rows.append([
            attention.__name__,
            f"{published:.2f} {at_most(published, 2)}",
            f"{within:.1f} {at_least(within, 99)}",
            f"{np.median(shares):.2f}, {shares.max():.2f}",
            f"{100 * guarded.fallbacks / len(fresh):.1f}",
        ])  # fmt: skip
    columns = ["Published example", "Unseen at 64×128: % within 3", "Median, worst", "% on which the guard would fire"]
    show("The worst error in percent of the output's range, with no guard", ["Attention", *columns], rows)


def speed(options: Options) -> None:
    rows, (*known, x) = [], np.random.default_rng(0).standard_normal((SAMPLES + 1, 128, 384), np.float32)
    for attention in encoder.ATTENTIONS:
        program = partial(encoder.block, attention, encoder.random_weights(384, 1536))
        tuned = in_int8(program, [(each,) for each in known])
        runs = {"fp32": motune.compile(program, (x,), threads=1), "int8": tuned, "bare": variant_of(tuned, guard=False)}
        seconds = race({name: partial(run, x) for name, run in runs.items()}, threads=1)
        gain, graph = seconds["fp32"] / seconds["int8"], tuned._first.finalized
        profile = min((tuned._first.executable.profile([x]) for _ in range(20)), key=lambda each: sum(each.values()))
        products = sum(profile.get(op, 0) for op in graph.ops if op.operator.mnemonic == "imatmul")
        figures = [f"{1e3 * each:.2f}" for each in (*seconds.values(), products)]
        rows.append([attention.__name__, *figures, f"{gain:.2f}× {at_least(gain, 2)}", str(tuned.fallbacks)])
    columns = ["FP32, ms", "Integers", "With no guard", "Their products alone", "Gain", "Fallbacks"]
    show("The block at 128 tokens and width 384", ["Attention", *columns], rows)

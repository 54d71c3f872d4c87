"""The reports of a transformer, a tiled solver and a converging loop.

Each program is really compiled, so its sites, names and edges are real. The figures are made up, since a search's
depend on timing.
"""

import functools
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

import motune
from benchmarks.workloads import tiled_cholesky
from motune.report import Attempt, Candidate, Change, Repair, SizeRange
from tests.loops.iterations import newton_schulz
from tests.report.examples import REPORT

LAYERS, WIDTH = 4, 8
#: Each level's time against full precision's, and its error.
_COSTS = {"fp32": (1, 0.0), "int16": (0.6, 1.4e-4), "int8r": (0.3, 1e-2)}


@functools.cache
def transformer():
    with TemporaryDirectory() as folder:
        onnx.save(_encoder(), path := Path(folder, "encoder.onnx"))
        report = _with_figures(motune.compile(path, {"x": np.eye(WIDTH, dtype=np.float32)}).report)
    *heard, last = report.sites
    return replace(
        report,
        sites=(*heard, replace(last, assumption="it has no effect on any sample")),
        speedup_over="onnxruntime",
        sizes=(SizeRange("length", "x", 0, 8, 64),),
    )


@functools.cache
def solver():
    return _with_figures(motune.compile(tiled_cholesky, (np.eye(32, dtype=np.float32), 8)).report)


@functools.cache
def iteration():
    report = _with_figures(motune.compile(newton_schulz, (np.diag(np.arange(1.0, 9)),)).report)
    schedule = "its loop runs at int16, then fp32, and ends at its own precision"
    return replace(report, sites=tuple(replace(site, correction=schedule) for site in report.sites))


PROGRAMS = transformer, solver, iteration


def _encoder():
    nodes, weights = [], []

    def add(path, operator, *inputs):
        name = f"{path}/{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name))
        return name

    def weight(*shape):
        values = np.random.default_rng(len(weights)).standard_normal(shape, np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def dense(path, x):
        return add(path, "MatMul", x, weight(WIDTH, WIDTH))

    x = "x"
    for index in range(LAYERS):
        layer = f"/encoder/layer.{index}"
        attention = f"{layer}/attention"
        query, key, value = (dense(f"{attention}/{name}", x) for name in ("query", "key", "value"))
        scores = add(attention, "MatMul", query, add(attention, "Transpose", key))
        mixed = add(attention, "MatMul", add(attention, "Softmax", scores), value)
        x = add(layer, "Add", x, dense(f"{attention}/output", mixed))
        x = add(layer, "Add", x, dense(f"{layer}/down", add(layer, "Relu", dense(f"{layer}/up", x))))
        x = add(f"{layer}/norm", "LayerNormalization", x, weight(WIDTH))
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (WIDTH, WIDTH))] for name in ("x", x))
    graph = helper.make_graph(nodes, "encoder", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def _with_figures(report):
    """Odd sites are at int8r and even ones at int16. Later sites take longer, and earlier ones cause more error."""

    def measured(site):
        candidates = tuple(Candidate(name, share * (100 + site.id) * 1e-5, x) for name, (share, x) in _COSTS.items())
        chosen = candidates[1 + site.id % 2]
        figures = {"level": chosen.level, "seconds": chosen.seconds, "error": chosen.error}
        return replace(site, **figures, candidates=candidates, error_share=0.5**site.id, reason="int8r is 67% slower")

    sites = tuple(map(measured, report.sites))
    chosen = {site.id: site.level for site in sites}
    accurate, fastest = dict.fromkeys(chosen, "fp32"), dict.fromkeys(chosen, "int8r")
    probes = [(accurate | {id: "int16"}, 1e-4, 1.1e-4) for id in chosen]
    tried = [(accurate, 1e-6, 1e-6), *probes, (fastest, 9e-2, 0.1), (fastest, 9.1e-2, 0.1), (chosen, 4.4e-2, 4.8e-2)]
    attempts, last = [], chosen
    for plan, error, bound in tried:
        changes = tuple(Change(id, last[id], level) for id, level in plan.items() if level != last[id])
        seconds = 1e-3 + sum(x.seconds for site in sites for x in site.candidates if x.level == plan[site.id])
        attempts.append(Attempt(changes, seconds, error, bound <= 5e-2, bound=bound))
        last = plan
    return replace(
        REPORT,
        program=report.program,
        sites=sites,
        budget=5e-2,
        error=4.4e-2,
        holdout_error=4.3e-2,
        speedup=1.42,
        other_seconds=1e-3,
        attempts=tuple(attempts),
        repairs=(Repair((2,), (Change(2, "int8r", "int16"),)),),
    )

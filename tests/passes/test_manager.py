import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import motune
from motune.driver.pipeline import Finalizer
from motune.ir.analysis.sites import sites
from motune.ir.plan import LEVEL, Choice, Plan
from motune.passes.adjust import Adjuster
from motune.passes.manager import PASSES, Context, Pass, Pipeline, register
from motune.passes.mark import Marker
from motune.passes.simplify import Simplify
from motune.search.baseline import Baseline
from motune.search.metrics import Sample

X = np.random.default_rng(0).standard_normal((8, 8), np.float32)


def cube(x):
    square = x @ x
    return square @ x


@dataclass(frozen=True)
class DropFirstOp(Pass):
    name = "simplify"

    def run(self, graph, context):
        return replace(graph, ops=graph.ops[1:])


def test_a_pipeline_is_text():
    text = "simplify, mark,adjust{budget=1e-3 levels=int8,int16,strategy=levelized pin=2:fp32},finalize"
    adjuster = Adjuster(1e-3, "levelized", ("int8", "int16"), ((2, "fp32"),))
    assert Pipeline.parse(text) == Pipeline((Simplify(), Marker(), adjuster, Finalizer()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mrak", "no pass 'mrak'; choose from adjust"),
        ("mark,,finalize", "is not a pass"),
        ("adjust{budget=1", "is not a pass"),
        ("adjust", "needs a value for budget"),
        ("adjust{budget=small}", "not 'small'"),
        ("adjust{budget=1 pin=1}", "not '1'"),
        ("mark{fast=true}", "no option 'fast'"),
    ],
)
def test_a_bad_pipeline_is_an_error(text, message):
    with pytest.raises(motune.MotuneError, match=message):
        Pipeline.parse(text)


def test_a_pipeline_tunes_compiles_and_times_its_passes():
    context = Context(threads=1, samples=[Sample([X], [cube(X)], outcome=None)])
    pipeline = Pipeline.parse("simplify,mark,adjust{budget=1e-3 pin=1:int16,2:fp32},finalize")
    graph = pipeline.run(motune.trace(cube, (X,)), context)
    assert [(op.operator.id, op.operator.level) for op in graph.ops] == [("1_1", "int16"), ("2_1", "fp32")]
    assert [name for name, _ in context.timings] == ["simplify", "mark", "adjust", "finalize"]
    np.testing.assert_allclose(context.executable([X])[0], cube(X), atol=2e-2)


def test_a_pass_that_breaks_the_graph_is_named():
    with pytest.raises(motune.MotuneError, match="the pass 'simplify' left an invalid graph"):
        Pipeline((DropFirstOp(),)).run(motune.trace(cube, (X,)), Context())


def test_a_name_is_registered_once():
    with pytest.raises(motune.MotuneError, match="already a pass"):
        register(DropFirstOp)


def test_analyses_are_cached_per_graph():
    context, graph = Context(), motune.trace(cube, (X,))
    assert context.analysis(sites, graph) is context.analysis(sites, graph)
    assert context.analysis(sites, replace(graph)) is not context.analysis(sites, graph)


def test_a_key_that_the_plan_does_not_know_runs_at_full_precision():
    graph = motune.trace(cube, (X,))
    plan = Plan((Choice(LEVEL, sites(graph)[1].key, "int8"), Choice(LEVEL, "elsewhere", "bf16")))
    finalized = Finalizer().run(replace(graph, plan=plan), Context(threads=1))
    assert [site.level.name for site in sites(finalized)] == ["fp32", "int8"]


def test_results_past_the_memory_cap_go_to_a_folder_until_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    baseline = Baseline(memory=X.nbytes)
    for key in range(3):
        baseline[key] = X + key
    assert len(list(tmp_path.glob("*/*.npy"))) == 2
    np.testing.assert_array_equal([baseline[key] for key in range(3)], [X, X + 1, X + 2])
    baseline.close()
    assert not list(tmp_path.iterdir())


def test_what_a_pass_requires_runs_first_unless_it_is_done():
    graph = motune.parse("moir 1\ngraph f(%x: f32[8,8]) {\n%y = matmul %x, %x\n%z = exp %y\nreturn %z\n}")
    context = Context()
    Pipeline.parse("band,calibrate,calibrate").run(graph, context)
    assert [name for name, _ in context.timings] == ["fuse", "band", "unfuse", "mark", "calibrate", "calibrate"]


@pytest.mark.parametrize(("needed", "message"), [("selfish", "require each other"), ("absent", "no pass 'absent'")])
def test_a_requirement_that_cannot_be_met_is_named(needed, message, monkeypatch):
    class Selfish(DropFirstOp):
        name, requires = "selfish", (needed,)

    monkeypatch.setitem(PASSES, "selfish", Selfish)
    with pytest.raises(motune.MotuneError, match=message):
        Pipeline.parse("selfish").run(motune.trace(cube, (X,)), Context())


def test_every_prefix_of_the_pipeline_prints_parses_and_goes_on_to_the_same_bits():
    def attention(q, k):
        scores = np.exp(q @ k.mT / 8)
        return np.linalg.solve(k[0, :16] + 9 * np.eye(16), (scores / scores.sum(-1, keepdims=True) @ k)[0].T)

    sample, seen = tuple(np.random.default_rng(0).standard_normal((2, 5, 101, 16))), []
    tuned = motune.compile(
        attention, sample, "int16", guard=True, threads=1, after_pass=lambda *pair: seen.append(pair)
    )
    assert all(word in str(seen[-1][1]) for word in ("= band", "fused_product", ") = panel_lu", "tally"))
    for name, graph in seen[2:]:
        parsed, context = motune.parse(str(graph)), Context(threads=1)
        assert str(parsed) == str(graph)
        Finalizer().run(parsed, context)
        np.testing.assert_array_equal(context.executable(sample)[0], tuned(*sample), name)


def test_every_pass_has_a_test_from_text_to_text():
    commands = "".join(re.findall("RUN:.*", "".join(map(Path.read_text, Path(__file__).parents[2].glob("ir/*.moir")))))
    own = [name for name, kind in PASSES.items() if kind.__module__.startswith("motune.")]
    assert [name for name in own if not re.search(rf"[ ,']{name}\b", commands)] == []

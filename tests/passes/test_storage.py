import gc
import pickle
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import lu_factor, solve_triangular

import motune
from benchmarks.steady import SECONDS
from motune.backends.cpu import Target
from motune.guard.observation import Observed
from motune.ir.analysis.sites import sites
from motune.ir.interpreter import interpret
from motune.ir.ops.core import Cast, Constant, MatMul
from motune.ir.plan import LEVEL, STORAGE, Choice, Plan
from motune.ir.verifier import verify
from motune.passes.manager import Context, Pipeline
from motune.search.decisions import level_decisions, storage_decision
from motune.search.evaluator import Cost, Profile
from motune.search.measured import MeasuredEvaluator
from motune.search.metrics import relative_error
from motune.search.profiler import profile_levels
from tests.backends.harness import build

WEIGHTS = np.random.default_rng(9).standard_normal((24, 24))


def draw(arrays=2, n=24, seed=0):
    return tuple(np.random.default_rng(seed).standard_normal((arrays, n, n)))


def narrow(graph, wide_sites=(), context=None):
    levels = (Choice(LEVEL, site.key, "fp32") for site in sites(graph) if site.id not in wide_sites)
    graph = Pipeline.parse("narrow").run(
        replace(graph, plan=Plan((*levels, Choice(STORAGE, "", "fp32")))), context or Context()
    )
    verify(graph)
    return graph


def run(graph, sample):
    arrays = [np.array(x) for x in sample]
    results = build(graph, Target.named(None), 1)(arrays)
    return [*results, *(arrays[graph.inputs.index(target)] for target, _ in graph.writes)]


def layer(a, b):
    return np.tanh(a @ b / 5) @ WEIGHTS + 1


def tiles(a, b):
    for i in range(0, 24, 8):
        a[i : i + 8] -= b[i : i + 8] @ b.T


def factored(a, b):
    spd = a @ a.T + 24 * np.eye(24)
    return solve_triangular(np.linalg.cholesky(spd), b, lower=True), lu_factor(spd)[0]


def on_the_host(a, b):
    return np.linalg.svd(a @ b, compute_uv=False) * 2


def mixed_dtypes(a, b):
    product = a.astype(np.float32) @ b.astype(np.float32)
    return product, (product @ a).astype(np.float32), (product > 100) * b, a


def largest(a, b):
    return (a @ b).argmax(axis=1), a.argmax(axis=0), np.cumsum(a @ b, axis=0)[[3, 1]]


@pytest.mark.parametrize("wide_sites", [(), (1,), (1, 2)])
@pytest.mark.parametrize("program", [layer, tiles, factored, on_the_host, mixed_dtypes, largest])
def test_a_narrowed_program_keeps_its_types_and_nearly_its_values(program, wide_sites):
    graph = motune.trace(program, draw())
    wide_sites = [id for id in wide_sites if program is not mixed_dtypes or id == 2]
    for expected, result in zip(interpret(graph, draw()), run(narrow(graph, wide_sites), draw()), strict=True):
        assert result.dtype == expected.dtype
        assert relative_error(expected, result) < 2e-6


@pytest.mark.parametrize("level", ["fp64s1", "fp64s2"])
def test_a_product_at_any_level_of_float64_stays_wide(level):
    graph = motune.trace(layer, draw())
    choices = (Choice(LEVEL, site.key, name) for site, name in zip(sites(graph), (level, "fp32"), strict=True))
    planned = replace(graph, plan=Plan((*choices, Choice(STORAGE, "", "fp32"))))
    narrowed = Pipeline.parse("narrow").run(planned, Context())
    assert [site.executions[0].type.dtype for site in sites(narrowed)] == [np.float64, np.float32]
    assert relative_error(layer(*draw()), run(narrowed, draw())[0]) < 2e-6


def test_only_the_inputs_and_the_result_are_cast():
    graph = narrow(motune.trace(layer, draw()))
    assert [op for op in graph.ops if op.type.dtype == np.float64] == list(graph.results)
    assert sum(isinstance(op.operator, Cast) for op in graph.ops) == 3


def test_builds_share_a_narrowed_constant():
    graph = motune.trace(layer, draw())
    context = Context()
    first = narrow(graph, context=context)
    gc.collect()
    both = first, narrow(graph, context=context)
    ours, theirs = ([op.operator for op in g.ops if isinstance(op.operator, Constant)] for g in both)
    assert ours == theirs


def test_a_site_at_fp64_reads_what_comes_before_it_unrounded():
    def program(a, b):
        return ((a + 1e9) @ b - 1e9 * b.sum(axis=0)) * 0 + 1, (a + 1e9) @ b

    graph = narrow(motune.trace(program, draw()), wide_sites=(1, 2))
    assert all(op.type.dtype == np.float64 for op in graph.ops if isinstance(op.operator, MatMul))
    assert relative_error(program(*draw())[1], run(graph, draw())[1]) < 1e-14


def test_an_index_computed_from_an_argument_is_exact():
    def program(a, b):
        return (a * 2**40).astype(np.int64), np.floor(a * 2**40), a @ b

    integers, floors, _ = run(narrow(motune.trace(program, draw())), draw())
    np.testing.assert_array_equal(integers, program(*draw())[0])
    np.testing.assert_array_equal(floors, program(*draw())[1])


def one_row(a, b):
    a[3] = b[0] @ b


def one_corner_often(a, b):
    for _ in range(12):
        a[:8, :8] -= b[:8] @ b[:, :8]


def masked(a, b):
    np.copyto(a, b @ b, where=b > 0)


@pytest.mark.parametrize("program", [one_row, one_corner_often, masked])
def test_what_the_program_leaves_alone_in_an_argument_keeps_every_bit(program):
    (a, b), expected = draw(), draw()[0]
    program(expected, b)
    (result,) = run(narrow(motune.trace(program, (a, b))), (a, b))
    np.testing.assert_array_equal(result[expected == a], a[expected == a])
    assert 0 < relative_error(expected, result) < 1e-6


def test_both_storage_types_are_timed():
    graph = motune.trace(layer, draw())
    decisions = [*level_decisions(sites(graph), ["fp32"], {}), storage_decision(None)]
    profile = profile_levels([(graph, draw(), 1)], decisions, Context(threads=1), 0, lambda: None)
    assert [len(costs) for costs in profile.costs] == [2, 2, 2]
    assert all(cost.seconds >= 0 < cost.noise for cost in profile.costs[-1])


class TestSearch:
    @pytest.fixture(autouse=True)
    def _steady_times(self, monkeypatch):
        def profile(calls, decisions, *_):
            return Profile([[Cost(SECONDS[name], 0.1) for name in d.choices] for d in decisions], 0.0)

        monkeypatch.setattr("motune.search.measured.profile_levels", profile)
        monkeypatch.setattr(MeasuredEvaluator, "race", lambda _, plans: [1 / (1 + len(plan.choices)) for plan in plans])

    def tune(self, program=layer, budget=1e-5, scale=1, **options):
        samples = [tuple(scale * x for x in draw(seed=seed)) for seed in range(2)]
        return motune.tune(program, samples, budget, threads=1, **options)

    @pytest.mark.parametrize("strategy", ["refine", "levelized"])
    @pytest.mark.parametrize(("budget", "storage"), [(1e-5, "fp32"), (1e-12, "fp64")])
    def test_the_budget_decides(self, strategy, budget, storage):
        tuned = self.tune(budget=budget, strategy=strategy)
        assert tuned.report.storage == storage
        assert relative_error(layer(*draw(seed=5)), tuned(*draw(seed=5))) <= budget
        assert tuned.report.runs <= 2 * 2 + 10
        assert f"intermediates in {storage}" in str(tuned.report)
        assert f"intermediates in {storage}" in tuned.report.to_html()
        assert motune.Report.from_json(tuned.report.to_json()) == tuned.report

    def test_sites_are_lowered_where_only_the_storage_is_too_coarse(self):
        report = self.tune(lambda a, b: (a @ b + 1e7) - 1e7).report
        assert (report.sites[0].level, report.storage) == ("fp32", "fp64")
        assert "over the budget" in report.storage_reason

    def test_levels_without_fp32_rule_it_out(self):
        assert self.tune(budget=1e-2, levels=["int16"]).report.storage is None

    @pytest.mark.parametrize("scale", [1e-17, 1e17, 1e-200])
    def test_it_is_not_offered_near_the_ends_of_the_range(self, scale):
        assert self.tune(lambda a, b: a @ b, scale=scale).report.storage is None

    def test_it_is_not_offered_where_a_constant_would_vanish(self):
        assert self.tune(lambda a, b: a @ b / (abs(b) + 1e-300)).report.storage is None

    @pytest.mark.parametrize(("scale", "cause"), [(1e25, "out of the range of float32"), (1e-22, "loses too much")])
    def test_a_call_that_float32_cannot_hold_falls_back_and_says_why(self, scale, cause):
        tuned = self.tune(square := lambda a, b: (a @ b) * a)
        a, b = draw(seed=5)
        assert relative_error(square(scale * a, b), tuned(scale * a, b)) < 1e-12
        assert cause in tuned.last_fallback

    @pytest.mark.parametrize("scale", [1e12, 1e-12])
    def test_without_an_error_model_the_arguments_must_be_of_the_samples_magnitude(self, scale, monkeypatch):
        read = Observed.read
        monkeypatch.setattr(Observed, "read", lambda *args: replace(read(*args), is_finite=False))
        tuned, (a, b) = self.tune(), draw(seed=5)
        assert 1e-9 < relative_error(layer(2 * a, b), tuned(2 * a, b)) < 1e-5
        assert relative_error(layer(scale * a, b), tuned(scale * a, b)) < 1e-12
        assert "the magnitude of a is far" in tuned.last_fallback

    def test_it_survives_pickling_saving_and_a_new_shape(self, tmp_path):
        tuned, sample = self.tune(), draw(seed=5)
        tuned.save(tmp_path / "layer.motune")
        for copy in (pickle.loads(pickle.dumps(tuned)), motune.load(tmp_path / "layer.motune")):
            np.testing.assert_array_equal(copy(*sample), tuned(*sample))
            assert copy.report.storage == "fp32"
        for result in (tuned(*sample), tuned(sample[0][:5], sample[1])):
            assert result.dtype == np.float64
            np.testing.assert_array_equal(result, result.astype(np.float32))

    def test_it_survives_an_export(self, tmp_path):
        tuned, (a, b) = self.tune(), draw(seed=5)
        tuned.export(tmp_path / "layer")
        np.save(tmp_path / "a.npy", a)
        np.save(tmp_path / "b.npy", b)
        subprocess.run(["./layer", "a.npy", "b.npy", "-o", "out"], cwd=tmp_path, check=True)
        np.testing.assert_array_equal(np.load(tmp_path / "out/0.npy"), tuned(a, b))

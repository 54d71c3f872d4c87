"""The CUDA target. What takes `gpu` runs on the double, and on a real GPU where there is one."""

import pickle
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from benchmarks import gpu as benchmark
from benchmarks.options import Options
from motune.backends.cuda import target
from motune.cli import app
from motune.ir.graph import Builder
from motune.ir.ops.core import MatMul
from motune.ir.types import TensorType
from motune.levels import TENSOR_LEVELS
from tests.backends.harness import build, relative_error
from tests.driver.harness import chain, draw, squares
from tests.examples.test_gpt2 import text, tiny_model

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((37, 21), np.float32)


def compiled(function, sample, level=None, **options):
    return motune.compile(function, sample, level, target="cuda", **options)


def multiply(gpu, level, a, b):
    builder = Builder("product")
    operands = (builder.input(name, TensorType.of(x)) for name, x in (("a", a), ("b", b)))
    return build(builder.finish([builder.add(MatMul(level=level), *operands)]), target.Gpu())([a, b])[0]


@pytest.mark.parametrize("name", TENSOR_LEVELS)
def test_a_level_matches_its_definition_and_has_its_error(gpu, name):
    level = TENSOR_LEVELS[name]
    for dtype in [np.float64] if name == "fp64" else [np.float32, np.float64]:
        ((a, b),) = draw(1, (2, 7, 301), (301, 61), dtype=dtype)
        found = multiply(gpu, name, a, b)
        # Real tensor cores truncate their sums, and may truncate to TF32.
        assert relative_error(found, level.product(a, b)) < (1e-3 if name == "tf32" else 1e-5)
        assert relative_error(found, a.astype(float) @ b) < max(3 * level.nominal_error, 1e-5 * (name != "fp64"))


@pytest.mark.parametrize("name", ["fp16x3", "bf16", "int8"])
def test_hard_numbers(gpu, name):
    ((a, b),) = draw(1, (6, 40), (40, 9))
    a[0], a[1, 3], a[2], a[3] = 0, np.nan, a[4] * 2.0**100, a[4] * 2.0**-100
    c = multiply(gpu, name, a, b)
    assert not c[0].any()
    assert np.isnan(c[1]).all()
    np.testing.assert_array_equal(c[2:4], [c[4] * 2.0**100, c[4] * 2.0**-100])
    ones = np.ones((1, 140_000), np.float32)
    assert multiply(gpu, name, ones, ones.T) == pytest.approx(140_000, rel=2e-2)


def products(x, stack):
    total = x[:, :21] - 2 * (x @ W)
    total[1:4, 2:9] += x[:3, :5] @ x[:7, :5].T
    views = x[::-1, ::2] @ W[::2], (W.T @ x.T).T, x[0] @ W, x @ W[:, 0], np.tanh(x @ W / 6)
    return total, *views, stack @ W, stack.swapaxes(0, 1) @ W, stack @ stack.mT, x[:, :0] @ W[:0], x[:0] @ W


@pytest.mark.parametrize(("level", "tolerance"), [(None, 1e-5), ("fp16", 2e-3), ("int8", 5e-2)])
def test_every_layout_of_a_product(gpu, level, tolerance):
    (sample,) = draw(1, (9, 37), (3, 5, 37))
    for found, expected in zip(compiled(products, sample, level)(*sample), products(*sample), strict=True):
        assert found.shape == expected.shape
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def test_loops_and_reductions(gpu):
    def program(x, counts):
        folds = [x.sum(), x.sum(0), x.max(-1), x.T.min((0, 2)), (x * x).mean(1), x[:, :0].sum(1), (x > 0).any(0)]
        series = np.where(x > 0, np.log(abs(x)), np.exp(x)) + np.sqrt(abs(x)).astype(np.float64)
        return *folds, series, x.T + 1, counts // 3, counts @ counts.T, x[counts[0] % 5]

    sample = RANDOM.standard_normal((70, 3, 90), np.float32), RANDOM.integers(-9, 9, (4, 6))
    for found, expected in zip(compiled(program, sample)(*sample), program(*sample), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_a_transformer(gpu):
    model, ids = tiny_model(), text(0)
    tuned = compiled(model, (ids,))
    assert relative_error(tuned(ids), model(ids)) < 1e-5
    with pytest.raises(IndexError):
        tuned(ids + 1000)


def test_factorisations(gpu):
    def program(a, b):
        return np.linalg.cholesky(a @ a.mT + np.eye(70)), np.linalg.solve(a, b)

    (sample,) = draw(1, (2, 70, 70), (2, 70, 3), dtype=np.float64)
    assert max(map(relative_error, compiled(program, sample)(*sample), program(*sample))) < 1e-10


@pytest.mark.usefixtures("steady_times")
@pytest.mark.parametrize(("budget", "level"), [(5e-2, "int8"), (1e-3, "fp16"), (5e-5, "fp16x3")])
def test_it_tunes_guards_and_saves(gpu, monkeypatch, tmp_path, budget, level):
    seconds = {"fp32": 16, "fp16x3": 3, "fp16x2": 2, "tf32": 2, "fp16": 1, "bf16": 1, "int8": 0.5}
    monkeypatch.setattr("benchmarks.steady.SECONDS", seconds)
    tuned = motune.tune(chain, squares(4), budget, target="cuda")
    assert {(site.level, site.kernel) for site in tuned.report.sites} == {(level, f"cublas.{level}")}
    assert level in tuned.report.to_html()
    tuned.save(tmp_path / "f.motune")
    ((a, b),) = squares(1, seed=1)
    for each in (tuned, motune.load(tmp_path / "f.motune"), pickle.loads(pickle.dumps(tuned))):
        assert relative_error(each(a, b), chain(a, b)) < budget
        assert each.fallbacks == 0
    a[:, 0], b[0] = a[:, 0] * 1e9, b[0] / 1e9
    assert relative_error(tuned(a, b), chain(a, b)) < budget
    assert tuned.fallbacks == 1


def update(x, total):
    total += x @ W
    return {"twice": 2 * total, "sum": total.sum(), "total": total}


def test_device_arrays_pass_through(gpu):
    (sample, (x, total)) = draw(1, (9, 37), (9, 21))[0], draw(1, (5, 37), (5, 21))[0]
    tuned, on_device = compiled(update, sample), benchmark._to_device(total)
    found, expected = tuned(x, on_device), update(x, total)
    assert isinstance(found["sum"], np.float32)
    assert not isinstance(found["twice"], np.ndarray)
    assert gpu.address(found["total"]) == gpu.address(on_device)
    for name in ("twice", "total"):
        assert relative_error(benchmark._to_host(found[name]), expected[name]) < 1e-5


def test_data_stays_on_the_device(double):
    (sample,) = squares(1)
    tuned, arguments = compiled(chain, sample, "fp16"), [*map(benchmark._to_device, sample)]
    before = double.copied
    tuned(*arguments)
    assert double.copied == before
    tuned(*sample)
    assert double.copied - before == 3 * sample[0].nbytes
    assert set(tuned._first.executable.profile(sample)) >= {
        op for op in tuned._first.finalized.ops if isinstance(op.operator, MatMul)
    }


def test_the_benchmarks_run(double, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "TARGETS", {5e-3: None})
    monkeypatch.setattr(benchmark, "_autocast", dict)
    monkeypatch.setattr("motune.search.measured._TIMING_SECONDS", 0)
    monkeypatch.setattr("motune.tuning._TIMING_SECONDS", 0)
    benchmark.evaluation(Options(quick=True))
    printed = capsys.readouterr().out
    assert "HPL-AI style LU" in printed
    assert "MISSED" not in printed


def test_what_it_lacks_is_named(double, tmp_path):
    x = np.eye(4)
    with pytest.raises(
        motune.MotuneError, match=r"(?s)cannot run all.*operator scan, at .*test_cuda.py.*linalg.svd.*sin"
    ):
        compiled(lambda x: (x.cumsum(0), np.sin(x), np.linalg.svd(x)[1]), (x,))
    with pytest.raises(motune.MotuneError, match="target cuda has no level int16; choose from fp64, fp32, fp16x3"):
        motune.tune(np.matmul, [(x, x)], 0.1, levels=["int16"], target="cuda")
    with pytest.raises(motune.MotuneError, match="has no level tf32"):
        motune.compile(np.matmul, (x, x), "tf32")
    with pytest.raises(motune.MotuneError, match="has no export"):
        compiled(np.negative, (x,)).export(tmp_path / "f")
    assert "GPU a test double" in CliRunner().invoke(app, ["doctor"]).stdout


def test_exhausted_memory_is_an_error(double):
    tuned = compiled(np.negative, (W,))
    double.capacity = 100
    with pytest.raises(motune.MotuneError, match="the GPU has not enough memory for negative"):
        tuned(W)


def test_a_missing_library_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "motune.backends.cuda.cupy_device", None)
    with pytest.raises(motune.MotuneError, match=r"needs CuPy .* '.\[cuda\]'"):
        target.open_device.__wrapped__()

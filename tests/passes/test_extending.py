"""A plug-in's pass, level and strategy each take part in `tune`, and in what is saved from it."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import motune
from motune import levels
from motune.backends.cpu import Target
from motune.backends.cpu.gemm.tile import TILES, VectorTile
from motune.cli.loading import UserCode
from motune.passes import manager
from motune.plugin import register_level
from motune.search.strategies import STRATEGIES
from tests.backends.harness import HOST, every_target, multiply, relative_error
from tests.frontends.onnx.harness import save

PLUGIN = Path(__file__).with_name("plugin_example.py")
SAMPLES = [tuple(np.random.default_rng(seed).standard_normal((2, 96, 96), np.float32)) for seed in range(5)]


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    registries = manager.PASSES, STRATEGIES, levels.LEVELS, levels._ALL
    before = [dict(each) for each in registries]
    yield UserCode().module(PLUGIN)
    for registry, entries in zip(registries, before, strict=True):
        registry.clear()
        registry.update(entries)


def layer(a, b):
    return (a @ b) / np.float32(3)


def test_a_level_and_a_strategy_take_part_in_tune(monkeypatch, plugin):
    # Whole calls are raced against full precision at the end, and this test is not about the clock.
    monkeypatch.setattr("motune.search.attempt._LEAST_SPEEDUP", 0)
    tuned = motune.tune(layer, SAMPLES[:4], 1e-2, levels=["int12"], strategy="lowest", threads=1)
    (site,), (a, b) = tuned.report.sites, SAMPLES[4]
    assert (tuned.report.strategy, site.level, site.kernel.split(".")[1]) == ("lowest", "int12", "int12")
    assert relative_error(tuned(a, b), plugin.INT12.product(a, b) / 3) < 1e-6 < relative_error(tuned(a, b), layer(a, b))
    assert "#117733" in tuned.report.to_html()


def test_a_level_is_among_the_defaults_in_the_order_of_its_error():
    names = [each.level for each in motune.tune(layer, SAMPLES[:1], 1e-6, threads=1).report.sites[0].candidates]
    assert names.index("int16") < names.index("int12") < len(names) - 1


@every_target
@pytest.mark.parametrize(
    ("operands", "block", "peak", "rotation"), [("i2", 64, 4095, 1), ("i2", 1024, 1000, 16), ("i1", 128, 7, 16)]
)
def test_the_kernels_compute_any_level_that_registers(plugin, target, operands, block, peak, rotation):
    level = replace(plugin.INT12, name="new", operands=np.dtype(operands), block=block, peak=peak, rotation=rotation)
    a, b = np.random.default_rng(0).standard_normal((2, 21, 1100), np.float32)
    assert relative_error(multiply(a, b.T, register_level(level).name, target=target), level.product(a, b.T)) < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        {"name": "int8"},
        {"peak": 9000},
        {"block": 100},
        {"operands": np.dtype("f2")},
        {"colour": "<b>"},
        {"operands": np.int16},
    ],
)
def test_a_level_that_no_kernel_computes_is_refused(plugin, change):
    with pytest.raises(motune.MotuneError, match=r"new name|no kernel|#rrggbb"):
        register_level(replace(plugin.INT12, **{"name": "new", **change}))


def test_a_pass_runs_after_simplify_and_for_every_later_shape():
    seen = []
    tuned = motune.tune(layer, SAMPLES[:4], 1e-3, passes="reciprocal", after_pass=lambda *pair: seen.append(pair))
    names = [name for name, _ in seen]
    assert names[:5] == ["simplify", "mark", "reciprocal", "mark", "adjust"]
    assert {"calibrate", "apply-levels", "insert-guards", "fuse", "band", "codegen"} < {*names[5:]}
    assert all(str(motune.parse(str(graph))) == str(graph) for _, graph in seen)
    assert " = divide " not in str(tuned.graph)

    skewed = pickle.loads(pickle.dumps(motune.compile(layer, SAMPLES[0], passes="reciprocal{error=1}")))
    a, b = SAMPLES[4]
    assert relative_error(skewed(a[:5], b), 2 * layer(a[:5], b)) < 1e-6


def test_the_budget_covers_a_passes_own_error():
    with pytest.raises(motune.MotuneError, match=r"no plan .* an error of 0\.01"):
        motune.tune(layer, SAMPLES[:1], 1e-3, passes="reciprocal{error=0.01}")


def test_a_pass_that_needs_samples_is_refused_before_any_work():
    with pytest.raises(motune.MotuneError, match="integerize needs samples"):
        motune.tune(layer, SAMPLES, 1e-3, passes="integerize")


def test_a_saved_model_needs_its_plug_in_again(tmp_path):
    text = "g (float[n] x) => (float[n] y) { k = Constant<value = float {4}>() y = Div(x, k) }"
    x = np.ones(3, np.float32)
    motune.compile(save(tmp_path / "g.onnx", text), (x,), passes="reciprocal{error=1}").save(
        saved := tmp_path / "g.motune"
    )
    assert motune.load(saved)(x[:2])["y"].tolist() == [0.5, 0.5]
    np.savez(sample := tmp_path / "x.npz", x=x)

    def run(*options):
        command = [sys.executable, "-m", "motune", *options, "run", saved, "--input", sample]
        return subprocess.run(command, capture_output=True, text=True)

    assert "no pass 'reciprocal'" in run().stderr
    assert "0.5" in run("--load", PLUGIN).stdout


def test_the_command_line_takes_all_three_and_prints_each_pass(tmp_path):
    (tmp_path / "f.moir").write_text(str(motune.trace(layer, SAMPLES[0])))
    np.savez(tmp_path / "a.npz", *SAMPLES[0])
    options = "--budget 1e-2 --passes reciprocal --pin 1=int12 --strategy lowest --print-after-all"
    command = [sys.executable, "-m", "motune", "tune", "f.moir", "--input", "a.npz", "--load", PLUGIN, *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "int12" in done.stdout
    assert "// IR after reciprocal" in done.stderr
    assert "level=int12" in done.stderr.partition("// IR after codegen")[2]


def test_an_instruction_set_can_replace_the_tile_kernel(monkeypatch):
    class Doubling(VectorTile):
        def multiply(self, *operands):
            return [[total + total for total in row] for row in super().multiply(*operands)]

    monkeypatch.setitem(TILES, "doubling", Doubling)
    isa = replace(HOST.isa, dots={dtype: replace(dot, tile="doubling") for dtype, dot in HOST.isa.dots.items()})
    a, b = SAMPLES[0]
    assert relative_error(multiply(a, b, "fp32", target=Target("other", isa)), 2 * a @ b) < 1e-6

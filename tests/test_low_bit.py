"""Low-bit levels from end to end: searched, guarded, saved and exported."""

import functools
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from benchmarks import roundings
from examples import gpt2, gpt2_decoding, sgd, ternary
from motune.cli import app
from motune.ir.interpreter import interpret
from tests.backends.harness import relative_error
from tests.driver.harness import draw, outcome, tune
from tests.examples.test_gpt2 import text, tiny_model

pytestmark = pytest.mark.usefixtures("steady_times")

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((256, 192), np.float32)
SIGNS = np.sign(W)


def project(x):
    return x @ W


def offered(tuned):
    return [candidate.level for candidate in tuned.report.sites[0].candidates]


@pytest.mark.parametrize(("budget", "level"), [(0.9, "w1"), (0.5, "w2"), (0.14, "w4"), (0.05, "int8")])
def test_the_budget_sets_the_width(budget, level):
    tuned = tune(project, draw(8, (4, 256)), budget)
    assert tuned.report.sites[0].level == level
    assert all(relative_error(tuned(x), x @ W) < budget for (x,) in draw(20, (4, 256), seed=1))
    assert tuned.fallbacks == 0


def test_what_is_on_offer():
    assert offered(tune(project, draw(1, (256,)), 0.1))[-5:] == ["int8", "w4", "w3", "w2", "w1"]
    assert offered(tune(project, draw(1, (40, 256)), 0.1))[-1] == "int8"
    assert offered(tune(np.matmul, draw(1, (256,), (256, 192)), 0.1, levels=["int8", "w4", "sr4"]))[-1] == "int8"
    assert offered(tune(project, draw(1, (40, 256)), 0.1, levels=["sr2", "w4", "sr8"])) == ["fp32", "sr8", "w4", "sr2"]


def test_a_level_that_a_site_cannot_take_is_refused():
    with pytest.raises(
        motune.MotuneError, match=r"site 1 .*cannot run at w4, which needs one operand to be a constant"
    ):
        motune.compile(np.matmul, (W.T, W), {1: "w4"})
    with pytest.raises(motune.MotuneError, match="sr4 with two sets of options"):
        tune(project, draw(1, (256,)), 0.1, levels=["sr4", "sr4{indexes=2}"])
    source = str(motune.trace(np.matmul, (W.T, W))).replace("key=", "level=w4 key=")
    with pytest.raises(motune.MotuneError, match="level w4 needs operand b to be a constant"):
        motune.compile(motune.parse(source), (W.T, W))


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ternary_layers_take_two_bits(strategy, dtype):
    program = functools.partial(ternary.stack, [ternary.ternary(256, RANDOM).astype(dtype) for _ in range(3)])
    *known, (fresh,) = draw(7, (256,), dtype=dtype)
    tuned = tune(program, known, ternary.BUDGET, strategy=strategy)
    assert [site.level for site in tuned.report.sites] == ["w2"] * 3
    assert relative_error(tuned(fresh), program(fresh)) < ternary.BUDGET


PROGRAMS = {
    "a constant on the left": (lambda x: SIGNS.T @ x, (256,)),
    "several columns": (lambda x: SIGNS.T @ x, (3, 256, 5)),
    "slices": (lambda x: x @ SIGNS[::2, 10:50] + SIGNS[100:140, :128] @ x, (128,)),
    "one of a stack": (lambda x: x @ SIGNS.reshape(2, 128, 192)[1], (128,)),
    "a scale and a bias": (lambda x: np.tanh(2 * x @ SIGNS / 64 + 1), (2, 3, 256)),
    "einsum": (lambda x: np.einsum("kn,bk->nb", SIGNS, x), (3, 256)),
    "an integer constant": (lambda x: x @ SIGNS.astype(np.int8), (256,)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_products_as_people_write_them(name):
    function, shape = PROGRAMS[name]
    (sample,) = draw(1, shape)
    compiled = motune.compile(function, sample, "w1")
    assert all(site.kernel.startswith("lookup") for site in compiled.report.sites)
    assert 0 < relative_error(compiled(*sample), function(*sample)) < 1.5e-2
    finalized = motune.parse(str(compiled._first.finalized))
    assert relative_error(compiled(*sample), interpret(finalized, sample)[0]) < 1e-4


def accumulate(x, total):
    total += 1
    total += x @ W


@pytest.mark.parametrize("level", ["w4", "sr8{indexes=1}"])
def test_the_guard_catches_a_vector_that_cancels(level):
    tuned, updating = (
        tune(program, draw(6, *shapes), 0.3, pin={1: level})
        for program, shapes in ((project, [(256,)]), (accumulate, [(256,), (192,)]))
    )
    x = (16 * np.linalg.svd(W)[0][:, -1] + 1e-2 * RANDOM.standard_normal(256)).astype(np.float32)
    assert relative_error(tuned(x), x @ W) < 1e-3
    updating(x, total := -np.ones_like(W[0]))
    assert relative_error(total, x @ W) < 1e-3
    assert tuned.fallbacks == updating.fallbacks == 1


def test_indexes_cycle_alike_when_saved_pickled_and_exported(tmp_path):
    (x,), *_ = samples = draw(4, (256,))
    tuned = tune(project, samples, 0.5, pin={1: "sr4{indexes=3}"}, seed=7)
    assert (tuned.report.sites[0].level, tuned.report.sites[0].options) == ("sr4", "indexes=3,seed=7")
    assert "sr4{indexes=3,seed=7}" in str(tuned.report)
    assert "sr4" in tuned.report.to_html()
    tuned.save(tmp_path / "f.motune")
    copies = motune.load(tmp_path / "f.motune"), pickle.loads(pickle.dumps(tuned))
    results = [tuned(x).tobytes() for _ in range(6)]
    assert len(set(results)) == 3
    assert results[:3] == results[3:]
    for copy in copies:
        assert [copy(x).tobytes() for _ in range(6)] == results

    np.save(tmp_path / "x.npy", x)
    command = [tuned.export(tmp_path / "f"), "x.npy", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out/0.npy").tobytes() == results[0]


def test_an_executor_meets_the_same_indexes():
    samples = draw(6, (256,))
    with ThreadPoolExecutor(3) as executor:
        spread = tune(project, samples, 0.5, levels=["sr4"], executor=executor)
    assert spread.report.sites[0].level == "sr4"
    assert outcome(spread) == outcome(tune(project, samples, 0.5, levels=["sr4"]))


def test_the_command_line_takes_options(tmp_path):
    (source := tmp_path / "f.moir").write_text(str(motune.trace(project, sample := draw(1, (256,))[0])))
    np.savez(inputs := tmp_path / "a.npz", *sample)
    level = "sr4{indexes=2,seed=1}"
    for command in (
        ["tune", source, "--input", inputs, "--budget", "0.9", "--levels", f"int16,{level}"],
        ["opt", source, "--input", inputs, "--passes", f"mark,adjust{{levels=int16,{level},budget=0.9}},finalize"],
    ):
        assert level in CliRunner().invoke(app, [*map(str, command)]).stdout


def test_only_two_samples_leave_no_bias_at_two_bits():
    data, targets = sgd.problem(8192, 100)
    runs = roundings.epochs(data, targets)
    exact, nearest, single, double = (sgd.loss(data, targets, sgd.train(run, 100, 0.3)[-1]) for run in runs.values())
    assert nearest > 1.15 * exact
    assert single > 1.3 * exact
    assert double < 1.02 * exact


def test_sgd_tunes_under_its_final_loss():
    data, targets = sgd.problem(2048, 64)
    tuned = sgd.tune(data, targets, 0.3, ["sr4"], threads=1)
    assert [(site.level, site.executions) for site in tuned.report.sites] == [("sr4", 8)] * 2
    runs = functools.partial(sgd.epoch, data, targets), tuned
    expected, found = (sgd.loss(data, targets, sgd.train(run, 64, 0.3)[-1]) for run in runs)
    assert found < (1 + sgd.BUDGET) * expected
    assert tuned.fallbacks == 0


def test_decoding_compiles_once_and_moves_only_a_row_of_the_cache():
    model, ids = tiny_model(), text(0)
    weights = gpt2_decoding.with_head(model.args[0])
    step, cache = functools.partial(gpt2_decoding.step, weights, heads=4), gpt2_decoding.empty_cache(weights, 16)
    compiled = motune.compile(step, (ids[0], np.int64(0), *cache))
    logits = gpt2_decoding.read(compiled, cache, ids)
    np.testing.assert_allclose(gpt2.softmax(logits), gpt2.softmax(model(ids)), atol=1e-5)
    assert len(compiled._dispatcher.known) == 1
    copies = [line for line in str(compiled._first.executable).splitlines() if line.startswith("loop()")]
    assert not any("16," in line for line in copies)

import math
import pickle

import numpy as np
import pytest

import motune
from motune.backends.cuda import Gpu
from motune.errors import GuardAlarm
from motune.ir.ops import MatMul
from motune.ir.readings import Readings, Squares
from tests.backends.cuda.harness import compiled, run
from tests.backends.harness import compile_operator, relative_error
from tests.driver.harness import chain, draw, squares

((W,),) = squares(1, arrays=1, seed=9)


def ledger(executable, arguments):
    heard = []
    return executable(arguments, heard.append, always=True), heard[0].cells


@pytest.mark.parametrize(
    ("level", "shapes"),
    [
        ("fp16", [(64, 64), (64, 64)]),
        ("int8", [(300, 70), (70, 530)]),
        ("tf32", [(20, 3, 9, 24), (3, 24, 10)]),
        ("fp16x3", [(64, 64), (64, 64)]),
    ],
)
def test_a_product_measures_its_own_error(gpu, level, shapes):
    ((a, b),) = draw(1, *shapes)
    (c,), cells = ledger(*compile_operator(MatMul(level=level, cell=0), 3 * a, b + 1, target=Gpu()))
    exact = (3 * a).astype(float) @ (b + 1)
    means = Squares(*(np.square(x).mean() for x in (c - exact, exact, 3 * a, b + 1)))
    np.testing.assert_allclose(cells / c.size, means, rtol=0.6)


def test_the_error_of_one_matrix_shows_in_its_batch(gpu):
    ((a, b),) = draw(1, (20, 3, 9, 24), (3, 24, 10))
    a[7, 1] *= 1000
    (c,), cells = ledger(*compile_operator(MatMul(level="tf32", cell=0), a, b, target=Gpu()))
    assert cells[0] == pytest.approx(np.square(c - a.astype(float) @ b).sum(), rel=0.6)


@pytest.mark.parametrize("name", Readings._fields)
def test_each_limit_stops_a_call(gpu, name):
    """The offsets make a dominant component, which the residual leaves out."""
    a, b = (x + 8 for x in squares(1)[0])
    exact, error = a.astype(float) @ b, (run(MatMul(level="fp16"), a, b) - a.astype(float) @ b).std()
    rest = np.linalg.norm(np.linalg.svd(exact, compute_uv=False)[2:]) / 64
    reading = getattr(Readings(exact.mean(), error, error / exact.mean(), error / rest), name)

    def limited(factor):
        return MatMul(level="fp16", limits=Readings(*[math.inf] * 4)._replace(**{name: factor * reading}))

    assert relative_error(run(limited(4), a, b), exact) < 1e-3
    with pytest.raises(GuardAlarm, match="past the limits"):
        run(limited(1 / 4), a, b)


def test_tallies_are_those_of_a_cpu(gpu):
    graph = motune.parse(
        """moir 2
        graph f(%x: f32[40,70]) {
          %first = cell number=0
          %second = cell number=1
          %y = exp %x
          %tallied = tally %x, %y, %first
          %sums = reduce %tallied function=add axes=[1]
          %product = tally %y, %x, %second
          %t = transpose %x axes=[1,0]
          %z = matmul %product, %t level=fp16
          %measured = measure %sums cell=2
          return %z
        }"""
    )
    ((x,),) = draw(1, (40, 70))
    cells = ledger(compiled(graph, (x,))._first.executable, [x])[1]
    np.testing.assert_allclose(cells, [np.square(y, dtype=float).sum() for y in (np.exp(x), x, x.sum(1))], rtol=1e-5)


def test_a_guarded_product_with_a_constant_is_four_launches_and_one_wait(double):
    ((x,),) = squares(1, arrays=1)
    tuned, argument = compiled(lambda x: x @ W, (x,), "fp16", guard=True), double.to_device(x)
    launches = double.count(lambda: tuned(argument))
    assert launches == ["sketch+convert", "gemm", "loop+sketch", "sketches+compare+terms+loop+require"]
    assert (double.stalls, double.uploaded, tuned.fallbacks) == (1, 0, 0)
    assert double.downloaded < 100


@pytest.mark.usefixtures("steady_times")
@pytest.mark.parametrize(("budget", "level"), [(5e-2, "int8"), (1e-3, "fp16"), (5e-5, "fp16x3")])
def test_it_tunes_guards_and_saves(gpu, monkeypatch, tmp_path, budget, level):
    seconds = {"fp32": 16, "fp16x3": 3, "fp16x2": 2, "tf32": 2, "fp16": 1, "bf16": 1, "int8": 0.5}
    monkeypatch.setattr("benchmarks.steady.SECONDS", seconds)
    tuned = motune.tune(chain, squares(4), budget, target="cuda", levels=["fp16x3", "fp16", "int8"])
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
    assert f"site 1 at {level}" in tuned.last_fallback


def test_a_call_starts_again_however_much_it_overwrites(gpu, monkeypatch):
    """The first product is as on the sample, and so within its limits. The subtraction then leaves only its error."""

    def update(x, total):
        total -= x @ W

    monkeypatch.setattr("motune.guard.insertion.UNDO_BYTES", 0)
    ((x, total),) = squares(1)
    tuned, near = compiled(update, (x, total), "fp16", guard=True), x @ W + total / 100
    tuned(gpu.to_device(x), on_device := gpu.to_device(near))
    assert tuned.fallbacks == 1
    assert relative_error(gpu.to_host(on_device), total / 100) < 1e-3

"""The guard as a user meets it: through `compile`, `tune`, saved files and exports."""

import pickle
import subprocess

import numpy as np
import pytest

import motune
from motune.ir.scaling import scale_free
from motune.ir.sites import sites
from motune.passes.calibrator import Calibrator
from motune.passes.context import Context
from motune.passes.finalizer import Finalizer
from motune.passes.guard import glance
from motune.search.metrics import Sample, relative_error
from motune.search.plan import LEVEL, STORAGE, Choice, Plan

N = 96


def draw(seed, count=2, dtype=np.float32):
    return tuple(np.random.default_rng(seed).standard_normal((count, N, N)).astype(dtype))


def product(a, b):
    return a @ b


def centred(a, b):
    c = a @ b
    return c - c.mean(axis=0)


def softmax(a, b):
    weights = np.exp((s := a @ b / 10) - s.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def distances(a, b):
    return (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T


def update(a, b, c):
    c -= a @ b


def outlier(a, b):
    a[:, 0] *= 1000
    b[0] /= 1000
    return a, b


def guarded(function, level="int8", count=2):
    return motune.compile(function, draw(0, count), level, guard=True)


def test_a_tuned_product_meets_an_outlier_column():
    samples = [draw(seed) for seed in range(4)]
    tuned = motune.tune(product, samples, 5e-2, pin={1: "int8"})
    unguarded = motune.tune(product, samples, 5e-2, pin={1: "int8"}, guard=False)
    a, b = outlier(*draw(9))
    assert relative_error(a @ b, tuned(a, b)) < 1e-5 < 0.5 < relative_error(a @ b, unguarded(a, b))
    assert (tuned.fallbacks, unguarded.fallbacks) == (1, 0)
    assert (tuned.report.guard, unguarded.report.guard) == (True, False)
    assert "guard" in str(tuned.report)
    assert tuned.report.runs == unguarded.report.runs


@pytest.mark.parametrize("function", [product, centred, softmax, distances])
def test_inputs_of_the_same_kind_pass_with_the_unguarded_bits(function):
    tuned, unguarded = guarded(function), motune.compile(function, draw(0), "int8")
    for seed in range(1, 50):
        np.testing.assert_array_equal(tuned(*draw(seed)), unguarded(*draw(seed)))
    assert tuned.fallbacks == 0


@pytest.mark.parametrize(
    ("function", "shift"),
    [
        (centred, lambda a, b: (a + 100, b)),
        (centred, lambda a, b: (a / 100 + 1, b)),
        (softmax, lambda a, b: (a * 10, b)),
        (distances, lambda a, b: (a / 30 + 0.1, b / 30 + 0.1 + a[0])),
        (distances, lambda a, b: (a / 30 + a[0] / 3, b / 30 + a[0] / 3)),
        (product, lambda a, b: (a * 1e10, b)),
        (product, lambda a, b: (np.where(a > 3, np.float32("inf"), a), b)),
    ],
)
def test_a_shift_that_a_later_step_amplifies_gets_full_precision(function, shift):
    tuned, arguments = guarded(function), shift(*draw(1))
    np.testing.assert_array_equal(tuned(*arguments), motune.compile(function, arguments)(*arguments))
    assert tuned.fallbacks == 1


def test_a_modest_change_of_scale_passes_where_no_later_step_can_tell():
    tuned, (a, b) = guarded(lambda a, b: np.maximum(a @ b, 0) / 3), draw(1)
    for scale in (1e-10, 4):
        tuned(a * scale, b * scale)
    assert tuned.fallbacks == 0


def test_which_values_are_free_of_scale():
    graph = motune.trace(lambda a, b: (np.tanh(a @ b) @ b, abs(b @ a).sum(), b @ b + a), draw(0))
    assert [site.executions[0] in scale_free(graph) for site in sites(graph)] == [False, True, True, False]


@pytest.mark.parametrize("scale", [100, 1e-3, 0])
def test_an_argument_that_no_product_reads_is_watched(scale):
    def program(a, b, c):
        return np.tanh(a @ b / 100 * c) + 100 * c

    tuned, (a, b, c) = guarded(program, count=3), draw(1, 3)
    tuned(a, b, c)
    assert tuned.fallbacks == 0
    assert relative_error(program(a, b, c * scale), tuned(a, b, c * scale)) < 1e-5
    assert tuned.fallbacks == 1


def test_a_scalar_may_shrink_but_not_grow():
    tuned = motune.compile(lambda a, b, gain: np.tanh(np.tanh(a @ b) * gain), (*draw(0), 0.5), "int8", guard=True)
    for gain in (0.0, 1e-9, -2.0):
        tuned(*draw(1), gain)
    assert tuned.fallbacks == 0
    tuned(*draw(1), 100.0)
    assert tuned.fallbacks == 1


def test_an_earlier_product_goes_back_too():
    def program(a, b, c):
        return np.tanh(a @ b @ c / N)

    tuned, (a, b, c) = guarded(program, count=3), draw(1, 3)
    assert relative_error(program(a, b, 100 * c), tuned(a, b, 100 * c)) < 1e-4


def test_an_argument_is_updated_once_from_its_old_values():
    tuned, (a, b, c) = guarded(update, count=3), draw(1, 3)
    expected = c - np.matmul(*outlier(a, b))
    tuned(a, b, c)
    assert relative_error(expected, c) < 1e-5
    tuned(*draw(2, 3))
    assert tuned.fallbacks == 1


def test_other_shapes_keep_the_guard():
    tuned, random = guarded(softmax), np.random.default_rng(1)
    for rows, depth in [(200, N), (N, 5 * N), (30, 20)]:
        tuned(random.standard_normal((rows, depth), np.float32), random.standard_normal((depth, N), np.float32))
    assert tuned.fallbacks == 0
    a, b = outlier(*draw(1))
    tuned(a[:50], b)
    assert tuned.fallbacks == 1


def test_a_plan_that_lowers_nothing_has_no_guard():
    tuned, (a, b) = guarded(product, None), draw(1)
    tuned(a * 1e9, b)
    assert (tuned.report.guard, tuned.fallbacks) == (False, 0)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_storage_is_left_where_values_leave_its_range(scale):
    sample = draw(0, dtype=np.float64)
    graph = motune.trace(distances, sample)
    plan = Plan((Choice(LEVEL, sites(graph)[0].key, "fp32"), Choice(STORAGE, "", "fp32")))
    context = Context(samples=[Sample(sample, [], None)], plan=plan)
    Finalizer().run(Calibrator().run(graph, context), context)
    context.executable(draw(1, dtype=np.float64))
    with pytest.raises(motune.errors.GuardAlarm):
        context.executable([x * scale for x in sample])


@pytest.mark.parametrize("shape", [(), (5,), (10**6,), (4096, 4096), (3, 2, 700, 9)])
def test_a_glance_is_small_and_spans_the_array(shape):
    grid = glance(shape)
    assert min(np.prod(shape), 600) <= np.prod(grid.sizes) <= 2048
    assert all(
        (size - 1) * step < extent <= size * step
        for extent, size, step in zip(shape, grid.sizes, grid.steps, strict=True)
    )


def test_the_guard_is_saved_and_pickled(tmp_path):
    guarded(update, count=3).save(tmp_path / "update.motune")
    loaded = motune.load(tmp_path / "update.motune")
    for tuned in (pickle.loads(pickle.dumps(loaded)), loaded):
        a, b, c = draw(1, 3)
        tuned(a, b, c)
        tuned(*outlier(a, b), c)
        assert tuned.fallbacks == 1


def test_a_guarded_graph_reads_back_from_its_text():
    text = str(guarded(update, count=3)._first.finalized)
    assert "limits=[" in text
    assert "kind=guard" in text
    assert str(motune.parse(text)) == text


@pytest.mark.parametrize(("function", "count"), [(softmax, 2), (update, 3)])
def test_an_export_is_guarded_as_the_jit_is(tmp_path, function, count):
    tuned = guarded(function, count=count)
    program = tuned.export(tmp_path / "program")
    a, b, *rest = draw(1, count)
    cases = [(False, draw(1, count)), (True, (*outlier(a, b), *rest))]
    for fires, arguments in [*cases, (True, [x * 100 for x in draw(1, count)])]:
        paths = [tmp_path / f"in{number}.npy" for number in range(count)]
        for path, array in zip(paths, arguments, strict=True):
            np.save(path, array)
        run = subprocess.run([program, *paths, "-o", tmp_path / "out"], capture_output=True, text=True, check=True)
        assert ("guard" in run.stderr) == fires
        result = tuned(*arguments)
        np.testing.assert_array_equal(np.load(tmp_path / "out/0.npy"), arguments[-1] if result is None else result)


def test_the_option_must_be_a_bool():
    with pytest.raises(motune.MotuneError, match="guard is 'no', and must be True or False"):
        motune.compile(product, draw(0), guard="no")

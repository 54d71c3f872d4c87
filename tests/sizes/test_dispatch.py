"""Which variant takes a call, and what the user is told."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import motune
from motune.driver.variants import Compiler
from motune.errors import SizeError
from tests.sizes.programs import TABLE, W, arguments, assert_close, dynamic, layer, outputs, product, step


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def compilations(monkeypatch):
    found, finalize = [], Compiler.finalize
    monkeypatch.setattr(Compiler, "finalize", lambda *args: found.append(args[1]) or finalize(*args))
    return found


def test_an_axis_becomes_a_size_at_the_first_call_that_changes_it(compilations):
    compiled = motune.compile(lambda x: x @ W, (normal(4, 96),))
    for rows in range(2, 40):
        assert_close([compiled(x := normal(rows, 96))], [x @ W])
    assert len(compilations) == 2


def test_an_int_becomes_a_size_and_a_step_copies_no_cache(compilations):
    ours, theirs = np.zeros((2, 2, 50_000, 8), np.float32)
    compiled = motune.compile(step, (normal(8), ours, 3), dynamic={"position": True}, threads=1)
    before = len(compilations)
    for position in range(96):
        x = normal(position + 1, 8)[-1]
        assert_close([compiled(x, ours, position), ours], [step(x, theirs, position), theirs])
    assert len(compilations) == before
    assert 0 < sum(map(len, compiled._first.compiler.cache.memory)) < ours.nbytes / 2


def test_samples_of_several_shapes_give_the_range_and_compile_ahead(compilations, steady_times):
    samples = [(normal(rows, 96),) for rows in (20, 50, 30)]
    tuned = motune.tune(
        lambda x: np.tanh(x @ W / 10) @ TABLE, samples, 1e-3, threads=1, levels=["int16"], pin={1: "int16"}
    )
    assert [(x.argument, x.axis, x.low, x.high) for x in tuned.report.sizes] == [("x", 0, 20, 50)]
    assert "axis 0 of x from 20 to 50" in str(tuned.report)
    assert "axis 0 of x from 20 to 50" in tuned.report.to_html()
    assert motune.Report.from_json(tuned.report.to_json()).sizes == tuned.report.sizes
    before = len(compilations)
    for rows in (1, 7, 300):
        found, exact = tuned(x := normal(rows, 96)), np.tanh(x @ W.astype(float) / 10) @ TABLE
        assert 1e-5 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 1e-3
    assert (len(compilations), tuned.fallbacks) == (before, 0)


def test_the_guard_fires_at_an_unseen_size():
    def residual(a, b):
        return a - b @ W

    random = np.random.default_rng(0)
    samples = [tuple(10 * random.standard_normal((2, rows, 96), np.float32)) for rows in (30, 40, 50)]
    tuned = motune.tune(residual, samples, 5e-2, pin={1: "int8"}, threads=1)
    b = normal(77, 96)
    a = b @ W + normal(77, 96) / 100
    assert_close([tuned(a, b)], [residual(a, b)], 1e-3)
    assert tuned.fallbacks == 1


def test_few_rows_and_many_take_their_own_levels(steady_times, tmp_path):
    samples = [(normal(rows, 96),) for rows in (64, 1, 80, 2)]
    tuned = motune.tune(lambda x: x @ W, samples, 0.5, pin={1: "int16", 2: "w4"}, holdout=[], guard=False)
    tuned.save(tmp_path / "split.motune")
    for program in (tuned, motune.load(tmp_path / "split.motune")):
        errors = [np.linalg.norm(program(x) - x @ W) / np.linalg.norm(x @ W) for x in (normal(5, 96), normal(33, 96))]
        assert errors[0] > 1e-2 > 1e-3 > errors[1]
    assert [x.level for x in motune.tune(lambda x: x @ W, samples, 0.5, pin={1: "int16"}).report.sites] == ["int16"] * 2


def test_a_branch_on_a_size_traces_again_and_never_falls_back():
    def clipped(x):
        return x[:8] * 2 if len(x) > 8 else x

    compiled = motune.compile(clipped, (normal(4, 3),), dynamic={"x": {0: "rows"}})
    for rows in range(2, 20):
        assert_close([compiled(x := normal(rows, 3))], [clipped(x)])
    assert (len(compiled._dispatcher.general), compiled.fallbacks) == (2, 0)


def test_the_oldest_variant_is_dropped_and_its_calls_are_still_served(monkeypatch):
    def stepped(x):
        return x * (1 if len(x) < 4 else 2 if len(x) < 8 else 3 if len(x) < 12 else 4)

    monkeypatch.setattr("motune.driver.dispatch.MAX_CACHED", 2)
    compiled = motune.compile(stepped, (normal(2, 3),), dynamic={"x": {0: "rows"}})
    for rows in (3, 5, 9, 13, 3, 6, 14, 10, 5):
        assert_close([compiled(x := normal(rows, 3))], [stepped(x)])
    assert (len(compiled._dispatcher.general), compiled.fallbacks) == (2, 0)


def test_a_call_whose_variant_was_dropped_goes_on_to_the_others():
    compiled = motune.compile(lambda x: x[:8] * 2 if len(x) > 8 else x, (normal(4, 3),), dynamic={"x": {0: "rows"}})
    compiled(normal(10, 3))
    dispatcher, call = compiled._dispatcher, compiled._program.bind((x := normal(12, 3),), {})
    dropped = replace(dispatcher.general[0].variant, sizes={"rows": 12})
    dispatcher.known, dispatcher.general = dispatcher.known | {call.signature: dropped}, dispatcher.general[1:]
    assert_close([compiled(x)], [x[:8] * 2])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x.sum(0, keepdims=n),
        lambda x, n: x * {0: 1, 1: 5}.get(n, 7),
        lambda x, n: x * len(str(n * 4)),
        lambda x, n: x * (n is None) + isinstance(n, int) + (type(n) is int),
        lambda x, n: x**n + 2**n + (n << 62) / 2**62,
        lambda x, n: x * n.bit_length() * round(n / 2),
        lambda x, n: np.roll(x, n, 0) + np.triu(x, n - 2),
        lambda x, n: x[n:],
        lambda x, n: (x * n, n * 2**61),
        lambda x, n: x.astype(np.uint8) + n * 40,
    ],
)
def test_an_int_means_what_it_does_in_python(use):
    x = np.abs(normal(6, 6))
    compiled = motune.compile(use, (x, 2), dynamic={"n": True})
    for n in (3, 0, 1, 5, 2, 4):
        assert_close(outputs(compiled, (x, n)), outputs(use, (x, n)))


def test_a_size_that_the_program_pins_is_named():
    compiled = motune.compile(lambda x: sum(x), (normal(4, 3),), dynamic={"x": True})
    assert compiled.report.warnings == ("The program needs the value of axis 0 of x, so each new one is compiled.",)


def test_sizes_of_one_name_must_agree():
    compiled = motune.compile(product, arguments(product, 3, 4, 5), dynamic=dynamic(product))
    with pytest.raises(motune.MotuneError, match="axis 0 of y is 6 and axis 1 of x is 5, but both are the size 'k'"):
        compiled(normal(3, 5), normal(6, 4))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"z": True}, "dynamic names z, .* give x, y"),
        ({"x": {2: "n"}}, "axis 2 of x, .* below 2"),
        (["x"], "a dict"),
        ({"x": {"a": 1}}, "a dict"),
    ],
)
def test_a_wrong_declaration_is_refused(declared, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.compile(product, arguments(product, 3, 4, 5), dynamic=declared)


def test_a_declaration_covers_the_arrays_of_a_container(compilations):
    compiled = motune.compile(lambda xs: xs[0] + xs[1], ([normal(2, 3)] * 2,), dynamic={"xs": {-1: "n"}})
    assert compiled([normal(2, 9)] * 2).shape == (2, 9)
    assert len(compilations) == 2


def test_a_copy_keeps_its_sizes():
    copy = pickle.loads(pickle.dumps(motune.compile(lambda x: x @ W, (normal(4, 96),), dynamic={"x": {0: True}})))
    assert_close([copy(x := normal(9, 96))], [x @ W])


def test_a_graph_with_sizes_is_a_program(tmp_path):
    graph = motune.trace(product, arguments(product, 3, 4, 5), dynamic=dynamic(product))
    assert "%x: f32[m,k], %y: f32[k,n]" in str(graph)
    parsed = motune.parse(str(graph))
    assert str(parsed) == str(graph)
    compiled, given = motune.compile(parsed, arguments(product, 6, 2, 3)), arguments(product, 9, 1, 17)
    compiled.save(tmp_path / "graph.motune")
    for program in (compiled, motune.load(tmp_path / "graph.motune")):
        assert_close(program(*given), product(*given))
        with pytest.raises(motune.MotuneError, match="axis 0 of y must equal axis 1 of x"):
            program(normal(3, 5), normal(6, 4))


def test_machine_code_tests_its_own_conditions():
    compiled = motune.compile(lambda x: x + TABLE[: len(x)], (normal(4, 96),), dynamic={"x": {0: "n"}})
    with pytest.raises(SizeError, match="96 >= n"):
        compiled._dispatcher.general[0].variant.executable([normal(97, 96)], sizes={"n": 97})


def test_an_audit_runs_at_the_sizes_of_its_call(steady_times):
    samples = [arguments(layer, 3, length, 0) for length in (20, 30)]
    tuned = motune.tune(layer, samples, 1e-2, pin={1: "int16"}, audit=1)
    assert_close([tuned(*(given := arguments(layer, 3, 9, 0)))], [layer(*given)], 1e-5)

"""Integer-only programs: their operators, the pass, and the search."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.special
from typer.testing import CliRunner

import motune
from examples import encoder, gpt2
from motune.cli import app
from motune.ir.interpreter import interpret
from motune.ir.ops.integers import I8, I32, Dequantise, IntegerMatMul, InverseRoot, Quantise, Requantise
from tests.backends.harness import LAYOUTS, every_target, relative_error, run_operator
from tests.driver.harness import draw
from tests.frontends.onnx.harness import save

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((48, 48), np.float32) / 7
GAIN, BIAS = RANDOM.uniform(-1, 2, (2, 48)).astype(np.float32)
ROWS = draw(6, (20, 48))
FUTURE = np.triu(np.ones((20, 20), bool), 1)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("motune.search.measured._TIMING_SECONDS", 0)
    monkeypatch.setattr("motune.tuning._TIMING_SECONDS", 0)


def integer_only(program, samples, budget=1.0, levels=("int8",), **options):
    return motune.tune(
        program, samples, budget, integer_only=True, levels=levels, threads=1, **{"holdout": []} | options
    )


@every_target
@pytest.mark.parametrize("dtype", ["i1", "i2"])
def test_integer_products_are_exact(target, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = (
        RANDOM.integers(least, most, (2, 13, 2101), dtype, True),
        RANDOM.integers(least, most, (2101, 70), dtype, True),
    )
    a[0, 0], b[:, 0], b[:, 1] = least, least, most
    for x, y, constant in ((a, b, ()), (a[0, :1], b, (1,)), (LAYOUTS["fortran"](a[1]), LAYOUTS["spaced"](b), (0,))):
        expected = (x.astype(np.int64) @ y).astype(np.int32)
        np.testing.assert_array_equal(run_operator(IntegerMatMul(), x, y, constant=constant, target=target), expected)


def test_the_pointwise_operators_match_numpy_bit_for_bit():
    words = RANDOM.integers(-(2**31), 2**31, (2, 999), np.int32)
    shifts, zeros = RANDOM.integers(-3, 70, (2, 999), np.int32)
    squares = np.concatenate([2 ** RANDOM.uniform(0, 63, 999), [0, -5]]).astype(np.int64)
    reals = np.concatenate([RANDOM.normal(0, 30, 999), [np.nan, np.inf, -np.inf, 0.125, 0.375]]).astype(np.float32)
    for operator, operands in [
        (Requantise(I8, -100, 127), (*words, shifts, zeros)),
        (Requantise(I32, -(2**30), 2**30), (*words, shifts, zeros)),
        (InverseRoot("multiplier"), (squares,)),
        (InverseRoot("shift"), (squares,)),
        (Quantise(I8, 0.25, -7), (reals,)),
        (Dequantise(reals.dtype, 0.1, 9), (words[0].astype(I8),)),
    ]:
        np.testing.assert_array_equal(run_operator(operator, *operands), operator.evaluate(*operands), strict=True)
    x = squares[(squares > 0) & (squares < 2**61)]
    multiplier, shift = (InverseRoot(part).evaluate(x) for part in ("multiplier", "shift"))
    np.testing.assert_allclose(multiplier / 2.0**shift, x**-0.5, rtol=1e-6)


def standardised(x, spread):
    return (x - x.mean(-1, keepdims=True)) / spread


PROGRAMS = {
    "dense": (lambda x: np.maximum(x @ W + BIAS, 0) @ W.T - 1, ROWS),
    "weights on the left": (lambda x: np.clip(W @ x + BIAS, -1, 1), draw(6, (48,))),
    "a bias beside tiny weights": (lambda x: 60 * x @ (W * 1e-7) + 5, ROWS),
    "two activations": (lambda x, y: (x + 2) @ (y - 1).mT, draw(6, (3, 9, 40), (3, 11, 40))),
    "sums and gates": (lambda x, y: x - 3 * y + x * y, draw(6, (9, 40), (40,), dtype=np.float64)),
    "picoGPT's norm": (lambda x: GAIN * (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1)[:, None] + 0.3) + BIAS, ROWS),
    "norm by std": (lambda x: standardised(x, x.std(-1, ddof=1, keepdims=True) + 1e-6), ROWS),
    "RMS norm": (lambda x: x * (np.mean(x**2, -1, keepdims=True) + 1e-5) ** -0.5 * GAIN, ROWS),
    "gelu": (lambda x: gpt2.gelu(x @ W), ROWS),
    "exact gelu": (lambda x: x / 2 * (1 + scipy.special.erf(x / np.sqrt(2))), ROWS),
    "leaky": (lambda x: np.where(x > 0, x, x / 10), ROWS),
    "scipy's softmax": (lambda x: scipy.special.softmax(x @ W, axis=-1), ROWS),
    "causal": (lambda x: gpt2.softmax(np.where(FUTURE, -np.inf, x @ W @ x.T) / 7) @ x, ROWS),
    "an added mask": (lambda x: gpt2.softmax(x @ W @ x.T / 7 - np.float32(1e10) * FUTURE) @ x, ROWS),
    "capped scores": (lambda x: gpt2.softmax(np.clip(x, -5, 5)), [(3 * x,) for (x,) in ROWS]),
    "pooling": (lambda x: np.concatenate([x.mean(0), x.max(0), BIAS]), ROWS),
    "embedding": (lambda ids: W[ids] + BIAS, [(RANDOM.integers(0, 48, 30),) for _ in range(6)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("level", "tolerance"), [("int8", 0.07), ("int16", 4e-3)])
def test_what_is_covered(name, level, tolerance):
    function, samples = PROGRAMS[name]
    tuned = integer_only(function, samples, levels=[level])
    graph = motune.parse(str(tuned._first.finalized))
    touch_floats = [op for op in graph.ops if any(x.type.dtype.kind == "f" for x in (op, *op.operands))]
    floats = sum(x.dtype.kind == "f" for x in samples[0])
    assert [op.operator.mnemonic for op in touch_floats] == ["quantise"] * floats + ["dequantise"]
    for sample in samples:
        assert relative_error(tuned(*sample), function(*sample)) < tolerance
    np.testing.assert_array_equal(tuned(*sample), interpret(graph, sample)[0], strict=True)
    assert tuned.fallbacks == 0


def test_nothing_wraps_over_a_long_sum():
    ones = np.ones((2, 140_000), np.float32)
    for level in ("int8", "int16"):
        for function in (lambda x: x @ x.T, lambda x: x @ ones.T):
            np.testing.assert_allclose(integer_only(function, [(ones,)], levels=[level])(ones), 140_000, rtol=0.05)


def test_an_onnx_block(tmp_path):
    body = """f (float[n,48] x) => (y) {
        n = LayerNormalization(x, gain, bias)  q = Gemm(n, w, bias)  t = Transpose(n)  s = MatMul(q, t)
        d = Div(s, root)  p = Softmax(d)  a = MatMul(p, n)  r = Add(x, a)  h = MatMul(r, w)  y = Gelu(h) }"""
    path = save(tmp_path / "f.onnx", body, 20, gain=GAIN, bias=BIAS, w=W, root=np.float32(20))
    tuned, exact = integer_only(path, ROWS), motune.compile(path, ROWS[0])
    for (x,) in (ROWS[0], *draw(1, (17, 48))):
        assert 0 < relative_error(tuned(x)["y"], exact(x)["y"]) < 0.08
    assert tuned.fallbacks == 0


def test_every_other_operator_is_named():
    def program(x):
        y = np.cumsum(x @ W, axis=1)
        return y / (1 + abs(x)), x.argmax()

    with pytest.raises(
        motune.MotuneError, match=r"(?s)no integer form:.*scan of f32.*test_integers.py:\d+.*divide.*equal"
    ):
        integer_only(program, ROWS)
    with pytest.raises(motune.MotuneError, match="has no level bf16; choose from int16 and int8"):
        integer_only(PROGRAMS["dense"][0], ROWS, levels=["bf16"])
    with pytest.raises(motune.MotuneError, match="is not finite on a sample"):
        integer_only(np.tanh, [(np.full(3, np.nan),)])


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
def test_only_the_tensors_that_need_it_become_int16(strategy):
    def program(x, y):
        offset = (x + 30) @ W
        return (offset - offset.mean(axis=0)) @ W.T, np.maximum(y @ W, 0) @ W

    tuned = integer_only(program, samples := draw(8, (20, 48), (20, 48)), 0.08, None, strategy=strategy)
    levels = [site.level for site in tuned.report.sites]
    assert (levels[0], *levels[2:]) == ("int16", "int8", "int8")
    assert [op.type.dtype for op in tuned._first.finalized.walk() if isinstance(op.operator, Quantise)] == ["i2", "i1"]
    assert max(map(relative_error, tuned(*samples[0]), program(*samples[0]))) < 0.08
    with pytest.raises(motune.MotuneError, match="Even with the widest integers on offer"):
        integer_only(program, samples, 1e-6, None)


@pytest.mark.parametrize(("budget", "width"), [(0.1, "int8"), (1e-3, "int16")])
def test_a_program_with_no_product_has_one_width(budget, width):
    assert integer_only(encoder.normalise, ROWS, budget, None).report.storage == width


def test_the_guard_hears_of_saturation_anywhere():
    def update(x, total):
        total += np.maximum(x @ W, 0) @ W

    tuned = integer_only(update, draw(6, (20, 48), (20, 48)))
    ((x, total),) = draw(1, (20, 48), (20, 48), seed=1)
    aligned = np.sign(W.T[:20])
    for count, shifted in enumerate([10 * x, x / 100, aligned * 2, np.where(x > 2, np.nan, x)], 1):
        found, expected = total.copy(), total.copy()
        tuned(shifted, found), update(shifted, expected)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert tuned.fallbacks == count
    tuned(x, total)
    assert tuned.fallbacks == 4


@pytest.mark.parametrize("attention", encoder.ATTENTIONS)
def test_the_encoder_block(attention, tmp_path):
    weights, samples = encoder.published()
    tuned = integer_only(program := partial(encoder.block, attention, weights), samples)
    assert encoder.error(*([run(*sample) for sample in samples] for run in (program, tuned))) <= 0.02
    assert tuned.report.integer_only
    assert tuned.report.comparison
    assert "integer" in tuned.report.to_html()
    tuned.save(tmp_path / "f.motune")
    for copy in (motune.load(tmp_path / "f.motune"), pickle.loads(pickle.dumps(tuned))):
        assert copy(*samples[0]).tobytes() == tuned(*samples[0]).tobytes()


def test_the_command_line(tmp_path):
    (source := tmp_path / "f.moir").write_text(str(motune.trace(PROGRAMS["dense"][0], ROWS[0])))
    np.savez(inputs := tmp_path / "a.npz", *ROWS[0])
    for expected, command in {
        "is an integer": ["tune", source, "--input", inputs, "--budget", "0.2", "--integer-only", "-o", tmp_path / "f"],
        "": ["export", tmp_path / "f", "-o", tmp_path / "f.o", "--kind", "core", "--target", "cortex-m4"],
        "imatmul": ["opt", source, "--input", inputs, "--passes", "integerize,finalize"],
    }.items():
        result = CliRunner().invoke(app, [*map(str, command)])
        assert result.exit_code == 0
        assert expected in result.stdout

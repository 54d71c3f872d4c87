"""Epilogues, shared packing and bands, on programs as users write them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import motune
from motune.ir.graph import Builder
from motune.ir.interpreter import interpret
from motune.ir.ops import core as ir
from motune.ir.plan import Plan
from motune.ir.types import DTYPES, TensorType
from tests.backends.harness import HOST, LAYOUTS, build, every_vector_width, finalized, relative_error, tiny_bands

random = np.random.default_rng(0)


def normal(*shapes):
    return tuple(random.standard_normal(shape, np.float32) for shape in shapes)


def kernels_of(function, arguments, target=HOST):
    """The kernels of the compiled function, once it is seen to match NumPy in several layouts."""
    graph = finalized(motune.trace(function, arguments), Plan())
    executable = build(graph, target, 2)
    for layout in ("c", "fortran"):
        results = executable([LAYOUTS[layout](x) for x in arguments])
        for result, expected in zip(results, interpret(graph, arguments), strict=True):
            assert result.shape == expected.shape
            assert relative_error(result, expected) < 1e-5
    return [line.split(" ×")[0] for line in str(executable).splitlines()]


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def attention(q, k, v, mask):
    heads = softmax(q @ k.mT / 4 + mask) @ v
    return heads.swapaxes(1, 2).reshape(len(q), q.shape[2], -1)


def dense(x, w, bias, residual):
    y = x @ w / 30 + bias
    return residual + 0.5 * y * (1 + np.tanh(0.8 * (y + 0.04 * y**3)))


@every_vector_width
@pytest.mark.parametrize(
    "shapes",
    [
        [(53, 1100), (1100, 333), (333,), (53, 333)],
        [(3, 17, 40), (40, 70), (17, 1), (3, 17, 70)],
        [(3, 17, 40), (3, 40, 70), (3, 1, 1), (17, 70)],
    ],
)
def test_bias_activation_and_residual_run_in_the_epilogue(target, shapes):
    assert set(kernels_of(dense, normal(*shapes), target)) <= {"multiply", "pack-a"}


def test_an_epilogue_follows_each_share_of_a_tall_product():
    kernels = kernels_of(dense, normal((4300, 512), (512, 200), (4300, 1), (4300, 200)))
    assert kernels == ["pack-a", "multiply"] * 2


def test_an_epilogue_runs_on_both_halves_of_a_symmetric_product():
    assert kernels_of(lambda x, d: np.exp(x @ x.T / 99) + d, normal((200, 99), (200,)))[-2] == "transpose"


def test_an_operand_of_several_products_is_quantised_once():
    def project(x, wq, wk, wv):
        return x @ wq, x @ wk, x @ wv

    arguments = normal((4, 50, 96), (96, 64), (96, 64), (96, 64))
    tuned = motune.compile(project, arguments, {1: "int8", 2: "int16", 3: "int8"})
    assert str(tuned._first.executable).count("pack-a") == 2
    for result, w, level in zip(tuned(*arguments), arguments[1:], ("int8", "int16", "int8"), strict=True):
        np.testing.assert_array_equal(result, motune.compile(np.matmul, (arguments[0], w), level)(arguments[0], w))


@every_vector_width
@pytest.mark.parametrize("shape", [(8, 128, 96), (1013, 100), (5000, 3, 7), (3, 50_000)])
def test_softmax_and_layer_norm_are_one_pass(target, shape):
    assert set(kernels_of(softmax, normal(shape), target)) == {"band"}
    assert set(kernels_of(layer_norm, normal(shape, shape[-1:], shape[-1:]), target)) == {"band"}


@every_vector_width
@pytest.mark.parametrize(("batch", "heads", "tokens"), [(2, 4, 128), (7, 9, 37), (1, 2, 301)])
def test_attention_keeps_its_scores_in_a_threads_scratch(target, batch, heads, tokens):
    arguments = normal(*[(batch, heads, tokens, 16)] * 3, (batch, 1, 1, tokens))
    assert set(kernels_of(attention, arguments, target)) == {"band"}


def test_a_band_gives_the_bits_of_its_members_and_a_profile_times_each():
    q, k, v, mask = arguments = normal(*[(4, 4, 100, 16)] * 3, (100, 100))
    tuned = motune.compile(attention, arguments, "int16")
    by_item = [tuned(q[n : n + 1], k[n : n + 1], v[n : n + 1], mask) for n in range(4)]
    np.testing.assert_array_equal(tuned(*arguments), np.concatenate(by_item))
    assert [site.kernel.split(".")[1] for site in tuned.report.sites] == ["int16"] * 2
    executable = build(tuned.graph, bands=False)
    assert sum(op.operator.mnemonic == "matmul" for op in executable.profile(arguments)) == 2


def test_a_value_that_is_needed_outside_stays_out_of_a_band():
    def both(x):
        weights = softmax(x @ x.mT)
        return weights @ x, weights

    assert "band" in kernels_of(both, normal((9, 100, 8)))


@st.composite
def rowwise_graphs(draw):
    """Random mixes of broadcasts, reductions and batched products, in which any value can be either operand."""
    builder, n = Builder("random"), draw(st.sampled_from([2, 7]))
    shapes = [(3, 2, n, n), (3, 2, n, n), (2, n, n), (3, 1, 1, n), (n, 1), ()]
    values = [builder.input(f"x{i}", TensorType(DTYPES["f64"], shape)) for i, shape in enumerate(shapes)]
    for _ in range(draw(st.integers(2, 9))):
        squares = st.sampled_from([x for x in values[::-1] if x.type.shape[-2:] == (n, n)])
        x, other = draw(squares), draw(st.sampled_from(values[::-1]))
        match draw(st.sampled_from(["matmul", "reduce", "add", "multiply", "subtract", "transpose"])):
            case "matmul":
                values.append(builder.add(ir.MatMul(), x, draw(squares)))
            case "reduce":
                values.append(builder.add(ir.Reduce("maximum", (x.type.rank - draw(st.sampled_from([1, 1, 2])),)), x))
            case "transpose":
                values.append(builder.add(ir.Transpose((*range(x.type.rank - 2), x.type.rank - 1, x.type.rank - 2)), x))
            case function:
                values.append(builder.add(ir.Elementwise(function), *draw(st.permutations([x, other]))))
    writes = [(values[0], values[-1])] if values[-1].type == values[0].type and draw(st.booleans()) else []
    return builder.finish([values[-1], draw(st.sampled_from(values))][len(writes) :], writes)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(rowwise_graphs(), st.sampled_from(["c", "reversed"]))
def test_random_bands_and_epilogues_match_the_interpreter(graph, layout):
    originals = [np.random.default_rng(n).normal(size=op.type.shape) for n, op in enumerate(graph.inputs)]
    arguments = [LAYOUTS[layout](x) if x.ndim else x for x in originals]
    with tiny_bands():
        results = build(graph, HOST, 1)(arguments)
    outputs = [*results, *arguments[: len(graph.writes)]]
    for result, expected in zip(outputs, interpret(graph, originals), strict=True):
        np.testing.assert_allclose(result, expected, 1e-9, 1e-9, strict=True)

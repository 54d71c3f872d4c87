"""What takes `gpu` runs on the double, and on a real GPU where there is one. Counts are taken on the double."""

import numpy as np
import pytest
from hypothesis import given, settings

import motune
from motune.backends.cuda import Gpu
from motune.ir.analysis.sites import with_level
from motune.ir.interpreter import interpret
from motune.levels import LEVELS, TENSOR_LEVELS
from motune.search.candidates import written_arguments
from tests.backends.cuda.harness import assert_close, compiled, multiply
from tests.backends.harness import build, relative_error
from tests.backends.test_lowering import graphs
from tests.driver.harness import draw, squares

((W, BIAS, SQUARE),) = draw(1, (37, 21), (21,), (64, 64), seed=9)


@pytest.mark.parametrize("name", TENSOR_LEVELS)
def test_a_level_matches_its_definition_and_has_its_error(gpu, name):
    level = TENSOR_LEVELS[name]
    for dtype in [np.float64] if name == "fp64" else [np.float32, np.float64]:
        ((a, b),) = draw(1, (64, 600), (600, 64), dtype=dtype)
        found = multiply(name, a, b)
        # Tensor cores truncate their sums, and may truncate to TF32.
        assert relative_error(found, level.product(a, b)) < (1e-3 if name == "tf32" else 1e-5)
        assert relative_error(found, a.astype(float) @ b) < 3 * level.nominal_error


@pytest.mark.parametrize(("name", "depth"), [("fp16x3", 8192 + 100), ("fp16", 200_000), ("tf32", 100_000)])
def test_a_long_sum_keeps_its_level_s_error(gpu, name, depth):
    """With no cancelling terms, every truncation goes the same way."""
    ((a, b),) = draw(1, (8, depth), (depth, 8))
    a, b = (a, b) if name == "fp16x3" else (abs(a), abs(b))
    assert relative_error(multiply(name, a, b), a.astype(float) @ b) < 2 * TENSOR_LEVELS[name].nominal_error


@pytest.mark.parametrize("name", ["fp16x3", "bf16", "int8"])
def test_hard_numbers(gpu, name):
    ((a, b),) = draw(1, (64, 600), (600, 64))
    a[0], a[1, 3], a[2], a[3] = 0, np.nan, a[4] * 2.0**100, a[4] * 2.0**-100
    c = multiply(name, a, b)
    assert not c[0].any()
    assert np.isnan(c[1]).all()
    np.testing.assert_array_equal(c[2:4], [c[4] * 2.0**100, c[4] * 2.0**-100])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["bf16", "int8"])
def test_a_nan_with_its_sign_bit_set_reaches_the_result(gpu, name, dtype):
    """That is the NaN which an invalid operation gives on x86."""
    ((a, b),) = draw(1, (8, 40), (40, 8), dtype=dtype)
    a[1, 3] = b[5, 2] = np.copysign(np.nan, -1)
    np.testing.assert_array_equal(np.isnan(multiply(name, a, b)), np.isnan(a @ b))


def test_integer_sums_do_not_overflow(gpu):
    ones = np.ones((1, 140_000), np.float32)
    assert multiply("int8", ones, ones.T) == pytest.approx(140_000, rel=2e-2)


def products(x, stack):
    total = x[:, :21] - 2 * (x @ W)
    total[1:4, 2:9] += x[:3, :5] @ x[:7, :5].T
    views = x[::-1, ::2] @ W[::2], (W.T @ x.T).T, x[0] @ W, x @ W[:, 0], np.tanh(x @ W / 6), x[0, 0] * (x @ W)
    stacks = stack @ W + BIAS, stack.swapaxes(0, 1) @ W, stack @ stack.mT, W.T @ stack[::-1].mT
    return total, *views, *stacks, x[:, :0] @ W[:0], x[:0] @ W


@pytest.mark.parametrize(("level", "tolerance"), [(None, 1e-5), ("int8", 5e-2)])
def test_every_layout_of_a_product(gpu, level, tolerance):
    (sample,) = draw(1, (9, 37), (3, 5, 37))
    assert_close(compiled(products, sample, level)(*sample), products(*sample), tolerance)


@pytest.mark.parametrize("shapes", [((4100, 132), (132, 4100)), ((259, 67), (67, 131))], ids=str)
def test_strips_that_the_matrix_does_not_fill(gpu, shapes):
    """Each operand has many strips, and meets a small one."""
    ((a, b),) = draw(1, *shapes)
    for left, right in ((a, a[:3].T), (b[:, :3].T, b)):
        expected = TENSOR_LEVELS["fp16x2"].product(left, right)
        assert relative_error(multiply("fp16x2", left, right), expected) < 1e-6


def test_random_programs_that_overwrite_their_operands(gpu):
    """At `fp32` every operand of these float64 products is converted, and a stale one would show."""

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(graphs())
    def check(graph):
        arguments = [*np.random.default_rng(0).normal(size=(3, 6, 6))]
        expected = [*map(np.array, interpret(graph, arguments))]
        results = build(with_level(graph, LEVELS["fp32"]), Gpu())(arguments)
        for found, wanted in zip([*results, *written_arguments(graph, arguments)], expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4 * (1 + abs(wanted).max()))

    check()


def test_a_batch_past_the_library_s_limit(gpu):
    ((a, b),) = draw(1, (70_000, 2, 2), (70_000, 2, 2))
    assert relative_error(multiply("fp32", a, b), a @ b) < 1e-6


def test_the_interpreter_has_the_gpu_s_definitions(gpu):
    """A CPU gives each 1,024 values of K a scale of their own, which saves the small ones here."""
    ((a, b),) = draw(1, (64, 2048), (2048, 64))
    a[:, :1024], b[:1024] = a[:, :1024] * 30, b[:1024] / 30
    tuned = compiled(np.matmul, (a, b), "int8")
    assert relative_error(LEVELS["int8"].product(a, b), found := tuned(a, b)) > 0.1
    assert relative_error(interpret(motune.parse(str(tuned._first.finalized)), [a, b])[0], found) < 1e-6
    graph = motune.parse(str(tuned.graph).replace("id=1_1", "level=int8"))
    assert motune.tune(graph, [(a, b)], 1e-5, target="cuda", levels=[]).report.error < 1e-6


def test_a_constant_is_converted_once_for_all_signatures(double):
    def layer(x):
        return x @ SQUARE

    ((x,),) = squares(1, arrays=1)
    tuned = compiled(layer, (x,), "fp16")
    assert double.count(lambda: tuned(x)) == ["convert", "gemm", "loop"]
    assert double.uploaded == x.nbytes
    assert double.count(lambda: tuned(x[:48])) == ["convert", "gemm", "loop"]
    assert double.uploaded == x[:48].nbytes


def test_a_shared_operand_is_converted_once_and_again_after_a_write(double):
    def program(x, y):
        shared = x @ y, x @ x.T, y.T @ y
        x[0] = 100
        return *shared, x @ y

    (sample,) = squares(1)
    tuned, found = compiled(program, sample, "fp16"), []
    launches = double.count(lambda: found.extend(tuned(*map(np.copy, sample))))
    assert (launches.count("convert"), launches.count("gemm")) == (3, 4)
    assert_close(found, program(*sample), 1e-3)


def test_a_conversion_joins_the_loop_that_makes_its_operand(double):
    def network(x):
        hidden = np.tanh((x * x).reshape(4, 16, 64) @ SQUARE / 8)
        return hidden @ SQUARE, SQUARE @ np.exp(x)

    (sample,) = squares(1, arrays=1)
    tuned, found = compiled(network, sample, "fp16"), []
    launches = double.count(lambda: found.extend(tuned(*sample)))
    assert launches == ["loop+convert", "gemm", "loop+convert", "gemm", "loop", "loop+convert", "gemm", "loop"]
    assert_close(found, network(*sample), 2e-3)


def test_cublas_applies_a_factor_an_addend_and_a_bias(double):
    def program(x, total):
        total -= 0.5 * (x @ W)
        return x[..., 1:] @ W[1:, 1:] + BIAS[1:]

    (sample,) = draw(1, (3, 5, 37), (3, 5, 21))
    tuned, arguments, found = compiled(program, sample), [*map(np.copy, sample)], []
    assert double.count(lambda: found.append(tuned(*arguments))) == ["gemm", "gemm"]
    assert [(x.alpha, x.beta, x.has_bias) for x in double.nvidia.products] == [(-0.5, 1, False), (1, 0, True)]
    assert_close([*found, arguments[1]], [program(*sample), sample[1]], 1e-6)


def test_a_bias_that_cublas_may_fail_on_is_added_by_a_loop(gpu):
    def program(x, bias):
        return x @ W + bias[1:], x[:, :1] @ W[:1] + bias[:21]

    (sample,) = draw(1, (9, 37), (22,))
    assert_close(compiled(program, sample)(*sample), program(*sample), 1e-6)


def test_a_zero_factor_keeps_a_nan(gpu):
    x = np.full((4, 37), np.nan, np.float32)
    assert np.isnan(compiled(lambda x: (x @ W) * 0, (x,))(x)).all()


@pytest.mark.parametrize(("level", "matrices"), [(None, [1, 5]), ("fp16", [1, 1])])
def test_a_batch_that_shares_b_is_one_tall_product(double, level, matrices):
    """Where the rows are not evenly spaced, only a conversion's copy makes them so."""

    def program(stack):
        return stack @ W, stack.swapaxes(0, 1) @ W + stack[:, 0, :21]

    (sample,) = draw(1, (3, 5, 37))
    assert_close(compiled(program, sample, level)(*sample), program(*sample), 1e-3)
    assert [len(x.a) for x in double.nvidia.products] == matrices

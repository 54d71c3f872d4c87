import re
from dataclasses import dataclass

import numpy as np
import pytest

from motune.backends.cuda.kernels import Kernel, ptx
from motune.backends.llvm.values import F32
from motune.ir.ops import Elementwise, Put, Scan
from motune.ir.ops.functions import FUNCTIONS
from tests.backends.cuda.harness import compiled, multiply, run
from tests.backends.harness import relative_error
from tests.driver.harness import squares
from tests.examples.test_gpt2 import text, tiny_model

RANDOM = np.random.default_rng(0)
SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]


def test_loops_and_reductions(gpu):
    def program(x, counts):
        folds = [x.sum(), x.sum((0, 1)), x.max(-1), x.T.min((0, 2)), (x * x).mean(1), x[:, :0].sum(1), (x > 3).any(-1)]
        series = np.where(x > 0, np.log(abs(x)), np.exp(x)) + np.sqrt(abs(x)).astype(np.float64)
        views = x.T + 1, x[:, :, 1:-3] * x[:, :1, :-4], x[..., :33].sum(-1), x[counts[0] % 5]
        return *folds, series, *views, counts // 3, counts @ counts.T, counts.min(), counts.astype(np.uint8).max(0)

    sample = RANDOM.standard_normal((70, 4, 132), np.float32), RANDOM.integers(-9, 9, (4, 6)) * (1 + 2**40)
    for found, expected in zip(compiled(program, sample)(*sample), program(*sample), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_scalar_steps_share_a_launch(double):
    def program(x):
        x[0] = x[1] + 1
        x[2] = x[0] * 2

    tuned, x = compiled(program, (np.zeros(3),)), np.arange(3.0)
    assert len(double.count(lambda: tuned(x))) == 1
    assert x.tolist() == [2, 1, 4]


def test_a_loop_longer_than_its_grid(gpu):
    x = RANDOM.standard_normal(2**20 + 77, np.float32)
    np.testing.assert_array_equal(run(Elementwise("negative"), x), -x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos", "erf"])
def test_a_function_over_its_whole_range(gpu, name, dtype):
    anywhere = np.ldexp(RANDOM.uniform(-1, 1, 3000), RANDOM.integers(-40, np.finfo(dtype).maxexp, 3000))
    x = np.array([*SPECIAL, *anywhere, *RANDOM.uniform(-7, 7, 3000), 1e22], dtype)
    with np.errstate(invalid="ignore"):
        expected = FUNCTIONS[name].evaluate(x)
    np.testing.assert_allclose(run(Elementwise(name), x), expected, rtol=4 * np.finfo(dtype).eps)


def test_the_angle_that_comes_nearest_to_a_multiple_of_half_pi(gpu):
    found = run(Elementwise("cos"), np.full(3, np.ldexp(6381956970095103, 797)))
    np.testing.assert_allclose(found, -4.6871659242546276e-19, rtol=4e-16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers(gpu, dtype):
    """The random ones reach both ends of the type's range."""
    bases, limit = (
        np.exp(RANDOM.standard_normal(4000) * 10.0 ** RANDOM.integers(-6, 2, 4000)),
        np.log(np.finfo(dtype).max),
    )
    drawn = bases, RANDOM.uniform(-0.95, 0.95, 4000) * limit / np.log(bases)
    whole = np.meshgrid([-10, -3, 0.5, 2, 7], range(-8, 9))
    for (x, y), ulps in ((drawn, 16), (np.meshgrid(SPECIAL, SPECIAL), 2), (whole, 0)):
        x, y = (np.ravel(each).astype(dtype) for each in (x, y))
        with np.errstate(all="ignore"):
            expected = np.power(x, y, dtype=np.longdouble).astype(dtype)
        found = run(Elementwise("power"), *(np.resize(each, 4001) for each in (x, y)))[: len(x)]
        np.testing.assert_allclose(found, expected, rtol=ulps * np.finfo(dtype).eps)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.parametrize(
    ("function", "shape", "axis"), [("add", (40_000,), 0), ("add", (3, 70, 5), 1), ("maximum", (2, 1100), 1)]
)
def test_scans(gpu, function, shape, axis):
    for x in (RANDOM.standard_normal(shape, np.float32), RANDOM.integers(-99, 9, shape)):
        expected = FUNCTIONS[function].ufunc.accumulate(x, axis, float).astype(x.dtype)
        np.testing.assert_allclose(run(Scan(function, axis), x), expected, rtol=1e-6, strict=True)


def test_a_running_product_that_starts_at_zero_stays_there(gpu):
    assert not run(Scan("multiply", 0), np.array([0, *[1e30] * 99], np.float32)).any()


@pytest.mark.parametrize("item", [(), (2, 4)])
def test_the_last_write_to_an_index_wins(gpu, item):
    table, values = (RANDOM.standard_normal((count, *item), np.float32) for count in (300, 1000))
    indices = RANDOM.integers(-5, 305, 1000)
    np.testing.assert_array_equal(run(Put(), table, indices, values), Put().evaluate(table, indices, values))


def test_a_transformer(gpu):
    model, ids = tiny_model(), text(0)
    tuned = compiled(model, (ids,))
    assert relative_error(tuned(ids), model(ids)) < 1e-5
    with pytest.raises(IndexError):
        tuned(ids + 1000)


def test_kernels_use_vectors_shared_memory_and_shuffles(double):
    ((a, b),) = squares(1, n=256)
    multiply("int8", a, b)
    compiled(lambda x: x.sum(1), (a,))(a)
    rows, columns, loop, reduction = (ptx(*each) for each in double.kernels)
    for kernel in (rows, columns, loop, reduction):
        # Either four 32-bit elements, or two pairs of them.
        assert re.search(r"ld\.global\.(v4\.[bf]32|v2\.b64)", kernel)
        assert not re.search(r"\b(ld|st)\.(v\d\.)?[bf]\d", kernel), "an access does not know its address space"
    # B's columns are strided. They are read along its rows, and turned in shared memory.
    assert [*double.kernels][1][0].tiling.is_across
    assert columns.count("st.shared") > rows.count("st.shared")
    assert "shfl.sync.bfly" in reduction


@dataclass(frozen=True)
class Faulty(Kernel):
    fault: str

    def emit(self, block):
        data, shared = block.pointer(F32), block.shared(F32, 256)
        shared[block.thread] = 1
        with block.e.when(block.thread < {"barrier": 100, "race": 0}.get(self.fault, 256)):
            block.barrier()
        block.store(data + int(self.fault == "vector") + 4 * block.thread, shared[255 - block.thread].splat(4))


@pytest.mark.parametrize("fault", ["barrier", "vector", "race", "none"])
def test_the_double_finds_what_a_gpu_would_get_wrong(double, fault):
    data = double.to_device(np.zeros(1028, np.float32))
    with double.in_use():
        if fault in ("barrier", "vector"):
            with pytest.raises(AssertionError, match=r"different places|not aligned"):
                double.launch(Faulty(fault), 1, [double.address(data)])
        else:
            double.launch(Faulty(fault), 1, [double.address(data)])
            assert (data.view[:1024] == 1).all() == (fault == "none")

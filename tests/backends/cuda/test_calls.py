"""Arguments on the device, replay, and errors."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.backends.cuda import target
from motune.backends.cuda.executable import Executable
from motune.cli import app
from motune.errors import BranchError
from motune.ir.ops import MatMul
from tests.backends.cuda.harness import assert_close, compiled, definite
from tests.backends.harness import relative_error
from tests.driver.harness import chain, draw, squares

((W,),) = draw(1, (37, 21), seed=9)


def update(x, total):
    total += x @ W
    return {"twice": 2 * total, "sum": total.sum(), "total": total}


def test_device_arrays_pass_through(gpu):
    (sample, (x, total)) = draw(1, (9, 37), (9, 21))[0], draw(1, (5, 37), (5, 21))[0]
    tuned, on_device = compiled(update, sample), gpu.to_device(total)
    found, expected = tuned(x, on_device), update(x, total)
    assert isinstance(found["sum"], np.float32)
    assert not isinstance(found["twice"], np.ndarray)
    assert gpu.address(found["total"]) == gpu.address(on_device)
    assert_close([gpu.to_host(found[name]) for name in ("twice", "total")], [expected["twice"], total], 1e-5)


@pytest.mark.parametrize("index", [np.s_[::2, 2:39], np.s_[17:8:-1, :36:-1], np.s_[1:10, :37]], ids=str)
def test_device_arrays_may_have_any_strides(gpu, index):
    ((wide, tall),) = draw(1, (18, 74), (21, 18))
    on_device = [*map(gpu.to_device, (wide, tall))]
    arguments = on_device[0][index], on_device[1].transpose((1, 0))[::2]
    tuned = compiled(update, arguments)
    np.testing.assert_array_equal(gpu.to_host(on_device[1]), tall)
    twice = gpu.to_host(tuned(*arguments)["twice"])
    assert_close([twice, gpu.to_host(on_device[1])], [update(wide[index], tall.T[::2])["twice"], tall], 1e-5)


def test_a_dense_array_that_is_not_aligned_for_vectors(gpu):
    x = np.arange(65, dtype=np.float32)
    np.testing.assert_array_equal(gpu.to_host(compiled(np.negative, (x[1:],))(gpu.to_device(x)[1:])), -x[1:])


def test_a_written_argument_may_not_overlap_another(gpu):
    (sample,) = draw(1, (9, 37), (9, 21))
    x = gpu.to_device(sample[0])
    with pytest.raises(motune.MotuneError, match="'total', which shares memory with argument 'x'"):
        compiled(update, sample)(x, x[:, :21])


def test_an_array_that_is_passed_twice_is_one_object(gpu):
    def program(a, b):
        return a + b if a is b else a - b

    x = np.ones(4, np.float32)
    tuned, on_device = compiled(program, (x, x.copy())), gpu.to_device(x)
    with pytest.raises(BranchError, match="are one object"):
        tuned(on_device, on_device)
    np.testing.assert_array_equal(gpu.to_host(tuned(on_device, gpu.to_device(x))), 0 * x)


def test_a_tensor_on_the_cpu_does_not_mix_with_device_arrays(gpu):
    import torch

    x = np.ones(4, np.float32)
    with pytest.raises(motune.MotuneError, match="one is a CPU tensor"):
        compiled(np.add, (x, x.copy()))(gpu.to_device(x), torch.ones(4))


def checked(x, indices):
    x += 1
    return x[indices], np.linalg.cholesky(x), x.sum()


def test_a_call_waits_once_and_keeps_its_data_on_the_device(double):
    sample = definite(12), np.array([1, 2])
    tuned, arguments = compiled(checked, sample), [*map(double.to_device, sample)]
    double.count(lambda: tuned(*arguments))
    assert (double.stalls, double.uploaded, double.downloaded) == (1, 0, 8 + 4)
    double.count(lambda: tuned(*sample))
    assert double.stalls == 1


def test_the_first_check_to_fail_raises_and_no_argument_changes(gpu):
    tuned, x = compiled(checked, (definite(12), np.array([1, 2]))), -definite(12)
    for argument in (x.copy(), gpu.to_device(x)):
        with pytest.raises(IndexError):
            tuned(argument, np.array([1, 2**40]))
        np.testing.assert_array_equal(argument if isinstance(argument, np.ndarray) else gpu.to_host(argument), x)


def test_a_borrowed_array_outlives_the_work_on_it_even_after_an_error(double, monkeypatch):
    tuned, x = compiled(lambda x: np.exp(x) @ W, (W.T.copy(),)), double.to_device(W.T.copy())
    monkeypatch.setattr(double.nvidia, "_cublasLtMatmul", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tuned(x)
    assert double.launches
    assert not double.released_early
    assert not double._is_busy


def test_replayed_calls_see_new_data_and_new_addresses(gpu):
    def program(a, b):
        return np.linalg.cholesky(a @ a.T + np.eye(64)) @ b

    samples = squares(3)
    tuned, arguments = compiled(program, samples[0]), [[*map(gpu.to_device, sample)] for sample in samples]
    for number in (0, 1, 0, 1, 2, 0, 1):
        assert relative_error(gpu.to_host(tuned(*arguments[number])), program(*samples[number])) < 1e-5
        assert relative_error(tuned(*samples[number]), program(*samples[number])) < 1e-5


def test_a_repeated_call_is_one_cuda_graph(double):
    (sample,) = squares(1)
    tuned, arguments = compiled(chain, sample, "fp16", guard=True), [*map(double.to_device, sample)]
    first = double.count(lambda: tuned(*arguments))
    assert double.submissions > len(first) > 12
    for _ in range(2):
        assert double.count(lambda: tuned(*arguments)) == first
        assert (double.submissions, double.stalls) == (1, 1)


def test_threads_share_a_program(gpu):
    samples = squares(8)
    tuned = compiled(chain, samples[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(pool.map(lambda x: tuned(*x), samples), [chain(*x) for x in samples], 1e-5)


def test_tuning_times_no_copy_from_the_host(double, monkeypatch):
    """In the race, and in the comparison with the original for samples that came on the device."""
    copied = {}

    def seconds_of(function, *args):
        double.count(lambda: function(*args))
        copied[type(function)] = max(copied.get(type(function), 0), double.uploaded + double.downloaded)
        return 1.0

    for module in ("search.measured", "driver.speedup"):
        monkeypatch.setattr(f"motune.{module}.seconds_of", seconds_of)
    samples = [(double.to_device(a).transpose((1, 0)), double.to_device(b)) for a, b in squares(2)]
    tuned = motune.tune(chain, samples, 1e-2, levels=["fp16"], pin={1: "fp16"}, target="cuda", time_limit=30)
    assert max(copied[Executable], copied[motune.Tuned]) < 1000
    sample = [*map(double.to_host, samples[0])]
    assert relative_error(double.to_host(tuned(*samples[0])), chain(*sample)) < 1e-2
    timed = {op.operator.id for op in tuned._first.executable.profile(sample) if isinstance(op.operator, MatMul)}
    assert timed == {"1_1", "2_1", "3_1", "4_1"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_is_told_to_spawn(double):
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(motune.MotuneError, match=r"CUDA does not survive a fork; .*'spawn'"),
    ):
        motune.tune(np.matmul, squares(2), 1e-2, levels=["fp16"], target="cuda", executor=pool)


def halved(x):
    while abs(x).max() > 1:
        x = x / 2
    return x


def test_sizes_compile_for_each_shape_and_loops_unroll(gpu):
    x = np.full((3, 4), 7, np.float32)
    tuned = compiled(halved, (x,), dynamic={"x": {0: "rows"}})
    for each in (x, x[:2], x / 2):
        np.testing.assert_array_equal(tuned(each), halved(each))
    assert tuned.fallbacks == 1
    with pytest.raises(BranchError, match=r"test_calls.py"):
        tuned(gpu.to_device(x / 2))
    sized = compiled(motune.trace(np.negative, (x,), dynamic={"x": {0: "rows"}}), (x,))
    np.testing.assert_array_equal(sized(x[:2]), -x[:2])
    with pytest.raises(motune.MotuneError, match="the target cuda takes no loop or `if`"):
        compiled(motune.trace(halved, (x,)), (x,))


def test_what_it_lacks_is_named(double, tmp_path):
    x = np.eye(4)
    with pytest.raises(
        motune.MotuneError, match=r"(?s)cannot run all.*linalg.svd, at .*test_calls.py.*atan on float64"
    ):
        compiled(lambda x: (np.arctan(x), np.linalg.svd(x)[1]), (x,))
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


def test_a_call_that_failed_halfway_is_not_captured_when_it_is_repeated(double):
    """There is room for the call's own memory, and none for cuBLASLt's workspace."""
    (sample,) = squares(1)
    tuned, capacity = compiled(chain, sample), double.capacity
    double.capacity = 1 << 20
    with pytest.raises(motune.MotuneError, match="the GPU has not enough memory"):
        tuned(*sample)
    double.capacity = capacity
    assert relative_error(tuned(*sample), chain(*sample)) < 1e-5


def test_a_missing_library_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "motune.backends.cuda.cupy_device", None)
    with pytest.raises(motune.MotuneError, match=r"needs CuPy .* '.\[cuda\]'"):
        target.open_device.__wrapped__()

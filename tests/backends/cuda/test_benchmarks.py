import numpy as np
import pytest

from benchmarks import gpu as benchmark
from benchmarks.options import Options
from benchmarks.workloads import micro9
from motune.backends.cuda import Gpu


@pytest.mark.parametrize("run", [benchmark.micro, benchmark.cholesky])
def test_a_benchmark_runs(double, capsys, monkeypatch, run):
    monkeypatch.setattr(benchmark, "PEER", "cpu")
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    monkeypatch.setattr(benchmark, "TARGETS", {5e-3: 8})
    monkeypatch.setattr(Gpu, "default_levels", ("fp16",))
    monkeypatch.setattr("motune.search.measured._TIMING_SECONDS", 0)
    monkeypatch.setattr("motune.tuning._TIMING_SECONDS", 0)
    run(Options(quick=True))
    printed = capsys.readouterr().out
    assert "0 fallbacks" in printed
    assert "MISSED" not in printed


def test_micro_9_does_not_grow_with_n_and_so_stays_within_float16():
    sample = benchmark.micro_sample(256, 0)
    assert {x.dtype for x in sample} == {np.dtype(np.float32)}
    np.testing.assert_allclose([x.std() for x in micro9(*sample)], 1 / 16, rtol=0.3)

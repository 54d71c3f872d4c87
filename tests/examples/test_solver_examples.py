import numpy as np
import pytest

import motune
from examples import kalman, newton_schulz, nmf, randomised_svd


@pytest.mark.parametrize("example", [randomised_svd, nmf, kalman, newton_schulz], ids=lambda module: module.__name__)
def test_an_example_tunes_unchanged(example):
    *known, fresh = (example.sample(96, seed) for seed in range(3))
    tuned = motune.tune(example.FUNCTION, known, example.BUDGET, metric=example.METRIC, threads=1)
    assert example.error(example.FUNCTION(*fresh), tuned(*fresh)) <= example.BUDGET
    assert tuned.fallbacks == 0


def test_the_report_lists_the_calls_that_numpy_runs():
    report = motune.compile(randomised_svd.FUNCTION, randomised_svd.sample(96, 0)).report
    for form in (str(report), report.to_json(), report.to_html()):
        assert "numpy.linalg.qr" in form
        assert "numpy.linalg.svd" in form


def test_a_level_that_turns_a_cholesky_indefinite_is_rejected():
    def factor(x):
        return np.linalg.cholesky(x @ x.T + 1e-6 * np.eye(len(x)))

    first, fresh = np.random.default_rng(0).standard_normal((2, 384, 192))
    with pytest.raises(motune.errors.LinAlgError):
        motune.compile(motune.trace(factor, (first,)), (first,), "bf16")(first)
    tuned = motune.tune(factor, [(first,)], 0.5, threads=1)
    assert np.linalg.norm(tuned(fresh) - factor(fresh)) <= 0.5 * np.linalg.norm(factor(fresh))
    assert tuned.fallbacks == 0

"""Samples that are given as paths."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import motune
from tests.driver.harness import chain, draw, outcome, squares, tune

pytestmark = pytest.mark.usefixtures("steady_times")


def saved(folder, samples):
    paths = [folder / f"{index}.npz" for index in range(len(samples))]
    for path, (a, b) in zip(paths, samples, strict=True):
        np.savez(path, a=a, b=b)
    return paths


def test_files_tune_as_their_arrays_do(tmp_path):
    samples = squares(5)
    first, second, *paths = saved(tmp_path, samples)
    expected = outcome(tune(chain, samples, 1.5e-2))
    assert outcome(tune(chain, [first, str(second), *paths], 1.5e-2)) == expected
    with ThreadPoolExecutor(2) as executor:
        assert outcome(tune(chain, [samples[0], second, *paths], 1.5e-2, executor=executor)) == expected


def test_a_file_serves_as_the_sample_of_compile_and_trace(tmp_path):
    (path,) = saved(tmp_path, [sample := squares(1)[0]])
    assert str(motune.trace(chain, path)) == str(motune.trace(chain, sample))
    np.testing.assert_array_equal(motune.compile(chain, path)(*sample), motune.compile(chain, sample)(*sample))


def test_memory_does_not_grow_with_the_number_of_files(tmp_path):
    samples = draw(16, (8, 8192), (8192, 8))
    paths, peaks = saved(tmp_path, samples), []
    tune(np.matmul, samples[:1], 5e-2)
    for count in (4, 16):
        tracemalloc.start()
        tune(lambda a, b: a @ b, paths[:count], 5e-2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * sum(array.nbytes for array in samples[0])


def test_a_file_that_changes_during_the_search_is_an_error(tmp_path):
    paths = saved(tmp_path, squares(3))

    def metric(reference, result):
        saved(tmp_path, squares(3, seed=1))
        return np.abs(reference.value - result.value).max()

    with pytest.raises(motune.MotuneError, match=r"\d.npz changed while it was in use"):
        tune(chain, paths, 1.0, metric=metric)


def test_a_missing_file_and_a_spare_entry_are_named(tmp_path):
    with pytest.raises(motune.MotuneError, match=r"cannot read .*absent.npz"):
        tune(chain, [tmp_path / "absent.npz"], 1e-3)
    a, b = squares(1)[0]
    np.savez(path := tmp_path / "spare.npz", a=a, b=b, label=np.arange(3))
    assert "ignoring 'label' in" in str(tune(chain, [path], 1e-3).report)

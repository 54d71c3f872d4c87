import tempfile

import numpy as np

from motune.search.baseline import Baseline


def test_kept_results_read_back_and_their_folder_goes_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    results = [np.arange(4.0), np.eye(3).T[::-1], np.array(True)]
    kept = Baseline(memory=32).keep(results)
    assert len(list(tmp_path.glob("*/*.npy"))) == 2
    for ours, theirs in zip([*kept, *kept[1:]], [*results, *results[1:]], strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    del kept
    assert not list(tmp_path.iterdir())

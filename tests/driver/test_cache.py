import weakref

import numpy as np

from motune.cache import Cache


def test_the_latest_entries_are_held_up_to_the_limit_until_release():
    cache = Cache(max_bytes=10)
    entries = [weakref.ref(cache.get(key, lambda: np.zeros(1), nbytes)) for key, nbytes in enumerate([4, 4, 4, 6])]
    assert [entry() is not None for entry in entries] == [False, False, True, True]
    cache.release()
    assert all(entry() is None for entry in entries)

"""Keeps the results that a search compares with, in memory up to a cap and past it in a temporary folder."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from motune.ir.types import Array


class Baseline:
    """The folder goes with `close`, or with the last reference to this."""

    def __init__(self, memory: int = 32 << 20) -> None:
        self._spare_bytes = memory
        self._results: dict[Hashable, Array | Path] = {}
        self._cleanup: weakref.finalize[..., Baseline] | None = None

    @cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="motune-")
        self._cleanup = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def __setitem__(self, key: Hashable, result: Array) -> None:
        if result.nbytes <= self._spare_bytes:
            self._spare_bytes -= result.nbytes
            self._results[key] = result
        else:
            path = self._results[key] = self._folder / f"{len(self._results)}.npy"
            np.save(path, result)

    def __getitem__(self, key: Hashable) -> Array:
        result = self._results[key]
        return np.asarray(np.load(result)) if isinstance(result, Path) else result

    def keep(self, results: Sequence[Array]) -> Sequence[Array]:
        """The same results, of which each is read back only when it is asked for."""
        keys = [object() for _ in results]
        for key, result in zip(keys, results, strict=True):
            self[key] = result
        return _Kept(self, keys)

    def close(self) -> None:
        if self._cleanup:
            self._cleanup()
        self._results.clear()


class _Kept(Sequence[Array]):
    def __init__(self, baseline: Baseline, keys: Sequence[Hashable]) -> None:
        self._baseline, self._keys = baseline, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Kept(self._baseline, self._keys[index])
        return self._baseline[self._keys[index]]

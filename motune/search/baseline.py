"""Stores the reference arrays that a search compares its results with, spilling to disk past a memory limit.

The arrays are the original program's outputs on the samples, or the full-precision result of each matrix product.
"""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from motune.errors import TemporaryFolderError
from motune.ir.types import Array


class Baseline:
    """A mapping from keys to arrays. It keeps up to `memory` bytes in RAM, and the rest in a temporary folder.

    The folder is deleted on `close`, or when the object is garbage collected.
    """

    def __init__(self, memory: int = 8 << 20) -> None:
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
            return
        try:
            path = self._folder / f"{len(self._results)}.npy"
            np.save(path, result)
        except OSError as error:
            raise _folder_error(f"cannot write {result.nbytes / 2**20:,.1f} MiB of results to", error) from None
        self._results[key] = path

    def __getitem__(self, key: Hashable) -> Array:
        result = self._results[key]
        try:
            return np.asarray(np.load(result)) if isinstance(result, Path) else result
        except (OSError, ValueError, EOFError) as error:
            raise _folder_error("cannot read its results back from", error) from None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._results

    def keep(self, results: Sequence[Array]) -> Sequence[Array]:
        """Stores the arrays, and returns a sequence of them that reads an array back only when it is indexed."""
        keys = [object() for _ in results]
        for key, result in zip(keys, results, strict=True):
            self[key] = result
        return _StoredArrays(self, keys)

    def close(self) -> None:
        if self._cleanup:
            self._cleanup()
        self._results.clear()


def _folder_error(failure: str, error: Exception) -> TemporaryFolderError:
    # `tempfile.tempdir` is None if no folder was writable. Python's error then lists the folders that it tried.
    folder = " ".join(filter(None, ["the temporary folder", tempfile.tempdir]))
    return TemporaryFolderError(f"the search {failure} {folder} ({error}); make room there, or set TMPDIR to another")


class _StoredArrays(Sequence[Array]):
    """A lazy sequence of the arrays that a `Baseline` holds under some keys."""

    def __init__(self, baseline: Baseline, keys: Sequence[Hashable]) -> None:
        self._baseline, self._keys = baseline, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _StoredArrays(self._baseline, self._keys[index])
        return self._baseline[self._keys[index]]

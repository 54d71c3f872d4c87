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

from motune.errors import TemporaryFolderError
from motune.ir.types import Array


class Baseline:
    """A table of arrays. Its folder is deleted on `close`, or when it is garbage collected."""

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
        """The same results, of which each is read back only when it is asked for."""
        keys = [object() for _ in results]
        for key, result in zip(keys, results, strict=True):
            self[key] = result
        return _Kept(self, keys)

    def close(self) -> None:
        if self._cleanup:
            self._cleanup()
        self._results.clear()


def _folder_error(failure: str, error: Exception) -> TemporaryFolderError:
    # Python has no folder to name if it could write to none, and its error then lists them.
    folder = " ".join(filter(None, ["the temporary folder", tempfile.tempdir]))
    return TemporaryFolderError(f"the search {failure} {folder} ({error}); make room there, or set TMPDIR to another")


class _Kept(Sequence[Array]):
    def __init__(self, baseline: Baseline, keys: Sequence[Hashable]) -> None:
        self._baseline, self._keys = baseline, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Kept(self._baseline, self._keys[index])
        return self._baseline[self._keys[index]]

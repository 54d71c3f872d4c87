"""Parses the results of an external program, and scores each run against those of a reference run.

A *result* is an array from a `.npy` or `.npz` file, or a text with numbers in it. The reference is a run of the
unmodified program, and the other runs have BLAS calls at lower precisions. Results are divided into *outputs*, which
are the arrays that the error metric compares: a whole array, or a group of a text's numbers such as a column. Two
metrics are *row-wise*, and need a matrix's rows whole: `cosine` compares their directions, and `top1` their argmax.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from motune.commands.process import RunFailure
from motune.commands.tables import coarsened, tables
from motune.commands.text import Text
from motune.errors import ArgumentError
from motune.ir.types import Array
from motune.search.metrics import Cosine, Custom, Metric, Outcome, Sample, Score, Top1

#: All the results of one run. A key is a file's name, `file:key` for a member of an `.npz` file, or `STDOUT`.
Results = Mapping[str, Array | Text]

STDOUT = "standard output"
#: The first bytes of a `.npy` file, of a zip archive (`.npz`), and of an empty zip archive.
_NUMPY_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"


def read_results(name: str, data: bytes, match: re.Pattern[str] | None) -> Results:
    """Parses the bytes of one result file, or of standard output, as NumPy arrays or as text.

    The first bytes decide the format, whatever the file's name. `match` selects the lines of a text.
    """
    if data.startswith(_NUMPY_MAGIC):
        return _read_arrays(name, data)
    if b"\0" in data:
        raise RunFailure(f"{name} is binary, or in UTF-16; have the program write .npy, .npz or plain text")
    text = Text.parse(data.decode("utf-8-sig", errors="replace"), match)
    if match and not text.spellings:
        raise RunFailure(f"{name} has no numbers on lines that match {match.pattern!r}; give --match another pattern")
    if not text.spellings:
        raise RunFailure(f"{name} has no numbers; print the results, or name the file that has them with --result")
    return {name: text}


def _read_arrays(name: str, data: bytes) -> Results:
    """Loads a `.npy` or `.npz` file. Each field of a structured array becomes a result of its own."""
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        named = {name: loaded} if isinstance(loaded, np.ndarray) else {f"{name}:{key}": loaded[key] for key in loaded}
    except Exception as error:
        # A damaged file can fail in zipfile, zlib or NumPy's header parser, each with its own exception types.
        raise RunFailure(f"cannot read {name} ({error}); save whole arrays of numbers, with no objects") from None
    arrays: dict[str, Array] = {}
    for key, array in named.items():
        fields = np.asarray(array).dtype.names
        arrays |= {f"{key}:{field}": array[field] for field in fields} if fields else {key: np.asarray(array)}
    if not any(array.size and array.dtype.kind in "biufc" for array in arrays.values()):
        raise RunFailure(f"{name} has no numbers; name the file that has the results with --result")
    return arrays


@dataclass(frozen=True)
class _Output:
    """Selects the values of one output: a whole result, or some of a text's numbers."""

    #: The result's key in `Results`.
    name: str
    #: Indices into the text's numbers. None selects the whole result.
    places: Array | None = None

    def of(self, results: Results) -> Array:
        """Returns this output's values in one run's results."""
        result = results[self.name]
        values = result.values if isinstance(result, Text) else result
        return values if self.places is None else values[self.places]


class Reference:
    """The reference run's results, divided into outputs, with the methods that compare another run against them."""

    def __init__(self, results: Results, metric: Metric, words: Sequence[str]) -> None:
        """`words` is the command line, which a custom metric receives as the program's inputs."""
        self._results, self._metric, self._words = results, metric, tuple(words)
        self._outputs = [output for name, result in results.items() for output in self._split(name, result)]
        if isinstance(metric, Cosine | Top1):
            first = self._outputs[0].of(results)
            # A row-wise metric needs rows of at least two floats. Only `cosine` also takes complex numbers.
            if first.ndim == 0 or first.shape[-1] < 2 or first.dtype.kind not in "fc"[: 1 + isinstance(metric, Cosine)]:
                raise ArgumentError(
                    f"the metric {metric.name!r} runs along rows of floats, and {self._outputs[0].name} does not "
                    "start with those; use 'rel', 'max_abs' or a function"
                )

    @property
    def figures(self) -> int:
        """The number of scores that `scores` returns for a run."""
        return len(self._outputs) if self._metric.is_per_output else 1

    def pairs(self, results: Results) -> list[tuple[Array, Array]]:
        """Returns (reference values, the run's values) for each output. Raises `RunFailure` if their layouts differ."""
        if results.keys() != self._results.keys():
            raise RunFailure(f"it gave {', '.join(results) or 'nothing'}, and not {', '.join(self._results)}")
        for name, expected in self._results.items():
            _require_same_structure(name, expected, results[name])
        return [(output.of(self._results), output.of(results)) for output in self._outputs]

    def scores(self, pairs: Sequence[tuple[Array, Array]]) -> list[Score]:
        """Applies the metric to `pairs`. Unless the metric is row-wise, a text's unchanged whole numbers count as 0."""
        if not isinstance(self._metric, Cosine | Top1):
            pairs = [x if y.places is None else _without_counts(*x) for x, y in zip(pairs, self._outputs, strict=True)]
        expected, found = zip(*pairs, strict=True)
        # The `Sample` has no input arrays, since a command's inputs are unknown.
        return self._metric.scores(Sample((), expected, self._outcome), found)

    def worst_place(self, pairs: Sequence[tuple[Array, Array]], scores: Sequence[Score]) -> str:
        """Describes where a run differs most from the reference: the result's name and, for a text, the line."""
        changes = [np.count_nonzero(x != y) for x, y in pairs]
        # A custom metric has one score for all outputs, so the output with the most changed entries is named instead.
        ranks = [score.error for score in scores] if self._metric.is_per_output else changes
        output, (expected, found) = self._outputs[worst := int(np.argmax(ranks))], pairs[worst]
        if not isinstance(text := self._results[output.name], Text):
            return output.name
        with np.errstate(invalid="ignore"):
            entry = int(np.argmax(np.nan_to_num(np.abs(found - expected))))
        return f"{text.line_of(entry if output.places is None else int(output.places.flat[entry]))} of {output.name}"

    def resolutions(self) -> Iterator[tuple[float, str]]:
        """Yields, for each output, the error that rounding to the printed digits could hide, and where the output is.

        Tuning uses this to check that the results are precise enough for the budget. The hidden error is 0 for arrays,
        and under `top1` or a custom metric. Otherwise, an output that is printed as integers is skipped.
        """
        for output in self._outputs:
            text = self._results[output.name]
            if not isinstance(text, Text) or output.places is None or isinstance(self._metric, Top1):
                yield 0.0, output.name
            elif pair := coarsened(text, output.places):
                yield self._metric.distance(*pair), f"{text.line_of(int(output.places.flat[0]))} of {output.name}"

    def _split(self, name: str, result: Array | Text) -> Iterator[_Output]:
        """Divides one result into outputs. An array, or any result under a custom metric, is a single output."""
        if not isinstance(result, Text) or isinstance(self._metric, Custom):
            yield _Output(name)
        elif isinstance(self._metric, Cosine | Top1):
            yield from (_Output(name, places) for places in _rows(result))
        else:
            yield from (_Output(name, places) for table in tables(result) for places in table.outputs(result.values))

    def _outcome(self, outputs: Sequence[Array]) -> Outcome:
        """Wraps the outputs' values as the `Outcome` that a custom metric receives."""
        value = {output.name: array.copy() for output, array in zip(self._outputs, outputs, strict=True)}
        return Outcome(value, self._words, self._words)


def _require_same_structure(name: str, expected: Array | Text, found: Array | Text) -> None:
    """Raises `RunFailure` unless both are texts with the same words, or arrays of one shape and kind of dtype."""
    if isinstance(expected, Text) and isinstance(found, Text):
        if line := expected.first_departure(found):
            raise RunFailure(f"{name} has other words, or another count of numbers, from {line} on")
    elif isinstance(expected, Text) or isinstance(found, Text):
        raise RunFailure(f"{name} is text in one run and an array in another")
    elif (expected.shape, expected.dtype.kind) != (found.shape, found.dtype.kind):
        raise RunFailure(f"{name} is {found.dtype}{list(found.shape)}, and not {expected.dtype}{list(expected.shape)}")


def _without_counts(expected: Array, found: Array) -> tuple[Array, Array]:
    """Zeroes the whole numbers that did not change. They are counts or indices, and would only inflate the norm."""
    is_count = (expected == found) & (expected == np.round(expected))
    return np.where(is_count, 0, expected), np.where(is_count, 0, found)


def _rows(text: Text) -> Iterator[Array]:
    """Yields a text's outputs, as indices of its numbers, for a row-wise metric (`cosine` or `top1`).

    A *table* is a set of lines with the same words. The tables come first, from the largest down, since `top1` takes
    the argmax of the first output only. Columns of whole numbers, such as row labels, are split off and come last.
    """
    rest = []
    for table in sorted(tables(text), key=lambda table: -table.places.size):
        places = table.places
        is_whole = (text.values[places] == np.round(text.values[places])).all(axis=0)
        if not is_whole.all():
            yield np.squeeze(places[:, ~is_whole])
        rest += [np.squeeze(column) for column in places.T[is_whole]]
    yield from rest

"""A plain run's results, and a metric's scores of another run against them."""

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

#: All that a run gave, by name: a file's, `file:key` for a member of an `.npz` file, or `STDOUT`.
Results = Mapping[str, Array | Text]

STDOUT = "standard output"
_NUMPY_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"


def read_results(name: str, data: bytes, match: re.Pattern[str] | None) -> Results:
    """The contents, and not the name, tell NumPy's formats from text."""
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
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        named = {name: loaded} if isinstance(loaded, np.ndarray) else {f"{name}:{key}": loaded[key] for key in loaded}
    except Exception as error:
        # Damage surfaces in zipfile, zlib or NumPy's header, each with errors of its own.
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
    """What gets one score: a whole result, or some places among a text's numbers."""

    name: str
    places: Array | None = None

    def of(self, results: Results) -> Array:
        result = results[self.name]
        values = result.values if isinstance(result, Text) else result
        return values if self.places is None else values[self.places]


class Reference:
    def __init__(self, results: Results, metric: Metric, words: Sequence[str]) -> None:
        """`words` are the command's, which a custom metric sees as the inputs."""
        self._results, self._metric, self._words = results, metric, tuple(words)
        self._outputs = [output for name, result in results.items() for output in self._split(name, result)]
        if isinstance(metric, Cosine | Top1):
            first = self._outputs[0].of(results)
            if first.ndim == 0 or first.shape[-1] < 2 or first.dtype.kind not in "fc"[: 1 + isinstance(metric, Cosine)]:
                raise ArgumentError(
                    f"the metric {metric.name!r} runs along rows of floats, and {self._outputs[0].name} does not "
                    "start with those; use 'rel', 'max_abs' or a function"
                )

    @property
    def figures(self) -> int:
        """How many scores a run gets."""
        return len(self._outputs) if self._metric.is_per_output else 1

    def pairs(self, results: Results) -> list[tuple[Array, Array]]:
        """For each output, the reference's values and a run's. Raises `RunFailure` if they cannot be compared."""
        if results.keys() != self._results.keys():
            raise RunFailure(f"it gave {', '.join(results) or 'nothing'}, and not {', '.join(self._results)}")
        for name, expected in self._results.items():
            _require_alike(name, expected, results[name])
        return [(output.of(self._results), output.of(results)) for output in self._outputs]

    def scores(self, pairs: Sequence[tuple[Array, Array]]) -> list[Score]:
        if not isinstance(self._metric, Cosine | Top1):
            pairs = [x if y.places is None else _without_counts(*x) for x, y in zip(pairs, self._outputs, strict=True)]
        expected, found = zip(*pairs, strict=True)
        return self._metric.scores(Sample((), expected, self._outcome), found)

    def worst_place(self, pairs: Sequence[tuple[Array, Array]], scores: Sequence[Score]) -> str:
        """Where a run differs most from the reference, in words."""
        changes = [np.count_nonzero(x != y) for x, y in pairs]
        ranks = [score.error for score in scores] if self._metric.is_per_output else changes
        output, (expected, found) = self._outputs[worst := int(np.argmax(ranks))], pairs[worst]
        if not isinstance(text := self._results[output.name], Text):
            return output.name
        with np.errstate(invalid="ignore"):
            entry = int(np.argmax(np.nan_to_num(np.abs(found - expected))))
        return f"{text.line_of(entry if output.places is None else int(output.places.flat[entry]))} of {output.name}"

    def resolutions(self) -> Iterator[tuple[float, str]]:
        """For each output that is not all integers, the error that its printed digits could hide, and its place."""
        for output in self._outputs:
            text = self._results[output.name]
            if not isinstance(text, Text) or output.places is None or isinstance(self._metric, Top1):
                yield 0.0, output.name
            elif pair := coarsened(text, output.places):
                yield self._metric.distance(*pair), f"{text.line_of(int(output.places.flat[0]))} of {output.name}"

    def _split(self, name: str, result: Array | Text) -> Iterator[_Output]:
        if not isinstance(result, Text) or isinstance(self._metric, Custom):
            yield _Output(name)
        elif isinstance(self._metric, Cosine | Top1):
            yield from (_Output(name, places) for places in _rows(result))
        else:
            yield from (_Output(name, places) for table in tables(result) for places in table.outputs(result.values))

    def _outcome(self, outputs: Sequence[Array]) -> Outcome:
        value = {output.name: array.copy() for output, array in zip(self._outputs, outputs, strict=True)}
        return Outcome(value, self._words, self._words)


def _require_alike(name: str, expected: Array | Text, found: Array | Text) -> None:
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
    """For a metric along rows: each table, the largest first, without its columns of whole numbers; then those."""
    rest = []
    for table in sorted(tables(text), key=lambda table: -table.places.size):
        places = table.places
        is_whole = (text.values[places] == np.round(text.values[places])).all(axis=0)
        if not is_whole.all():
            yield np.squeeze(places[:, ~is_whole])
        rest += [np.squeeze(column) for column in places.T[is_whole]]
    yield from rest

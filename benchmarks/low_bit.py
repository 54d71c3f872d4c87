"""A vector times constant matrices of a few bits, with every weight read from memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np

import motune
from benchmarks import bandwidth
from benchmarks.options import Options
from benchmarks.peers import matmul_n_bits
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from motune.backends.cpu.low_bit import lookup
from motune.backends.cpu.low_bit.method import Method
from motune.backends.cpu.low_bit.plan import METHODS
from motune.backends.llvm.values import I16, Value
from motune.levels import level_named
from motune.levels.low_bit import GROUP, TABLES

SHAPES = [(4096, 4096), (4096, 11008), (11008, 4096)]
WIDTHS = ["w4", "w3", "w2", "w1"]
#: The matrices of one call. Between two calls, other contenders go through many times the cache.
COPIES = 4


def layer(weights: Sequence[np.ndarray], x: np.ndarray) -> list[np.ndarray]:
    return [x @ matrix for matrix in weights]


def products(options: Options) -> None:
    rows = []
    for depth, columns in options.size(SHAPES, [(1024, 1024)]):
        x, weights = _draw(depth, columns)
        graph = motune.trace(partial(layer, weights), (x,))
        runs = {level: motune.compile(graph, (x,), level, threads=1) for level in ("fp32", "int8", *WIDTHS)}
        peers = {(4, False): None, (2, False): None, (2, True): None}
        runs |= {peer: matmul_n_bits(weights, *peer) for peer in peers}
        seconds, rate = _race(runs | {"NumPy": partial(layer, weights)}, x)
        rate = max(rate, weights[0].nbytes / min(seconds["NumPy"], seconds["fp32"]))
        for level in ("fp32", "int8", *WIDTHS):
            bits = {"fp32": 32, "int8": 8}.get(level) or level_named(level).bits
            share = _nbytes(weights[0], bits) / seconds[level] / rate
            peer = min((seconds[peer] for peer in peers if peer[0] == bits), default=None)
            gain, over_w4 = peer and peer / seconds[level], seconds["w4"] / seconds[level]
            error = level in WIDTHS and _own_error(runs[level], level, x, weights[0])
            rows.append([
                f"1×{depth}×{columns}",
                level,
                f"{1e6 * seconds[level]:.0f}",
                f"{seconds['NumPy'] / seconds[level]:.1f}×",
                f"{share:.2f} of {rate / 1e9:.1f} GB/s {at_least(share, options.target(0.7 if error else None))}",
                f"{gain:.2f}× {at_least(gain, options.target(1.25))}" if gain else "",
                f"{over_w4:.2f}× {at_least(over_w4, options.target(2.8 if level == 'w1' else None))}",
                f"{error:.1e} {at_most(error, 1e-2)}" if error else "",
            ])  # fmt: skip
    columns = ["Against NumPy", "Bandwidth", "Against MatMulNBits", "Against w4", "Error, less the weights'"]
    show("Cold matrix-vector products", ["Shape", "Level", "µs", *columns], rows)


@dataclass(frozen=True)
class Averaging(lookup.Lookup):
    """T-MAC's fast aggregation: the tree of averages alone, less its mean bias."""

    def _add_up(self, entries: Iterator[Value]) -> list[Value]:
        mean, _ = lookup.average_and_sum(entries, TABLES)
        return [(words - 1) * TABLES for words in lookup.interleave(mean, mean.like(0))]


@dataclass(frozen=True)
class Widening(lookup.Lookup):
    """Sums in int16 from the start. It adds up whole words, and takes their high bytes away afterwards."""

    def _add_up(self, entries: Iterator[Value]) -> list[Value]:
        both = next(entries).view(I16)
        odd = both >> 8 & 0xFF
        for words in (entry.view(I16) for entry in entries):
            both, odd = both + words, odd + (words >> 8 & 0xFF)
        return [both - (odd << 8), odd]

    @property
    def _lanes(self) -> np.ndarray:
        return np.concatenate([np.arange(first, self.width, 4) for first in (0, 2, 1, 3)])


def kernels(options: Options) -> None:
    """The measurements behind each width's kernel and the size of a tile."""
    x, weights = _draw(*options.size(SHAPES[-1], (1024, 1024)))
    graph, runs = motune.trace(partial(layer, weights), (x,)), {}
    for level, base in ((level, base) for level in WIDTHS for base in (*METHODS.values(), Averaging, Widening)):
        for strips in (1, 2, 4, 8) if base in METHODS.values() else [base.strips]:
            if (level, base.name) != ("w3", "dot"):
                method: type[Method] = type(base.__name__, (base,), {"strips": strips})
                with mock.patch.dict(METHODS, {base.name: method}):
                    spelling = f"{level}{{kernel={base.name}}}"
                    runs[level, base.__name__, strips] = motune.compile(graph, (x,), spelling, threads=1)
    seconds, _ = _race(runs, x)
    rows = [
        [*map(str, key), f"{1e6 * seconds[key]:.0f}", f"{_own_error(run, key[0], x, weights[0]):.1e}"]
        for key, run in runs.items()
    ]
    columns = ["Level", "Kernel", "Strips in a tile", "µs", "Error, less the weights'"]
    show("Kernels for 1×{}×{}, cold".format(*weights[0].shape), columns, rows)


def _draw(depth: int, columns: int) -> tuple[np.ndarray, list[np.ndarray]]:
    random = np.random.default_rng(0)
    weights = [random.standard_normal((depth, columns), np.float32) for _ in range(COPIES)]
    return random.standard_normal((1, depth), np.float32), weights


def _race(runs: Mapping[object, Callable[..., object]], x: np.ndarray) -> tuple[dict[object, float], float]:
    """The seconds of one product, and the bytes that a core can read in a second. No contender runs twice in a row."""
    readers = bandwidth.readers()
    seconds = race({name: partial(run, x) for name, run in runs.items()} | readers, threads=1, rounds=30, turn=0)
    return {name: seconds[name] / COPIES for name in runs}, bandwidth.BYTES / min(map(seconds.get, readers))


def _nbytes(matrix: np.ndarray, bits: int) -> float:
    """With each group's step and offset, where it has those."""
    return matrix.size * (bits / 8 + (8 / GROUP if bits <= 4 else 0))


def _own_error(run: Callable[..., Sequence[np.ndarray]], level: str, x: np.ndarray, matrix: np.ndarray) -> float:
    """On the first thousand columns, for eight vectors like `x`."""
    vectors = np.random.default_rng(1).standard_normal((8, *x.shape), x.dtype)
    expected = vectors.astype(float) @ level_named(level).dequantised(matrix.T[:1024]).T
    found = np.array([run(vector)[0][:, :1024] for vector in vectors])
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)

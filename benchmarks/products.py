"""Single products at each level, from float arrays in to float arrays out."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

import motune
from benchmarks.peers import dynamic_quantize_matmul
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from motune.backends.cpu import Target, peak
from motune.levels import LEVELS
from motune.system import available_threads

ONNX_RUNTIME = "ONNX Runtime INT8"


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, int, int]
    #: The least speedup over the peer at one thread, by level.
    targets: Mapping[str, float]
    order: str = "C"
    #: How many constant Bs are multiplied in turn; with 0, B is an input. Many of them stay out of the cache.
    constants: int = 0
    int8_peer: str | None = None


SMALLER = {"fp32": 0.95, "int16": 1.65, "int8": 2.8}
CASES = [
    Case("2048³", (2048, 2048, 2048), {"fp64": 1.0, "fp32": 1.0, "bf16": 1.85, "int16": 1.85, "int8": 3.5}),
    Case("512³", (512, 512, 512), SMALLER),
    Case("1000×777×1333, transposed", (1000, 777, 1333), SMALLER, order="F"),
    Case("128×384×1536, constant B", (128, 384, 1536), {"int8": 1.1}, constants=1, int8_peer=ONNX_RUNTIME),
    Case("1024³, constant B", (1024, 1024, 1024), {"int8": 1.1}, constants=1, int8_peer=ONNX_RUNTIME),
    Case("1×4096×4096, constant B, cold", (1, 4096, 4096), {"fp16": 1.7, "int8": 3.2}, constants=12),
]

#: Relative errors of a 1024³ product with each level's arithmetic, on normal, uniform and Student t data.
EXPECTED_ERRORS = {
    "fp32": (3.4e-7, 3.4e-7, 3.4e-7),
    "int16": (1.4e-4, 1.4e-4, 1.4e-4),
    "fp16": (2.9e-4, 2.6e-4, 3.0e-4),
    "bf16": (2.4e-3, 2.1e-3, 2.4e-3),
    "int8": (1.1e-2, 5.6e-3, 3.8e-2),
}


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b


def contenders(case: Case, threads: int) -> dict[str, Callable[[], object]]:
    random, (rows, depth, columns) = np.random.default_rng(0), case.sizes
    runs: dict[str, Callable[[], object]] = {}
    for dtype, levels in (("float64", ["fp64"]), ("float32", list(LEVELS)[1:])):
        shapes = [(rows, depth), *[(depth, columns)] * max(1, case.constants)]
        a, *bs = (np.asarray(random.standard_normal(shape, dtype), order=case.order) for shape in shapes)
        programs, sample = ([partial(product, b=b) for b in bs], (a,)) if case.constants else ([product], (a, *bs))
        runs[f"NumPy {dtype}"] = partial(call_each, programs, sample)
        for level in levels:
            compiled = [motune.compile(program, sample, level, threads=threads) for program in programs]
            runs[level] = partial(call_each, compiled, sample)
    if case.int8_peer:
        runs[case.int8_peer] = partial(call_each, [dynamic_quantize_matmul(b, threads) for b in bs], sample)
    return runs


def call_each(programs: list[Callable[..., object]], sample: tuple[np.ndarray, ...]) -> None:
    for program in programs:
        program(*sample)


def speed_rows(case: Case, threads: int, peaks: Mapping[str, float]) -> Iterator[list[str]]:
    seconds = race(contenders(case, threads), threads)
    operations = 2 * np.prod(case.sizes) * max(1, case.constants) / 1e9
    for level in LEVELS:
        peer = "NumPy float64" if level == "fp64" else (level == "int8" and case.int8_peer) or "NumPy float32"
        rate, speedup = operations / seconds[level], seconds[peer] / seconds[level]
        share = f"{rate / (threads * peaks[level]):.0%}"
        target = at_least(speedup, case.targets.get(level) if threads == 1 else None)
        yield [
            case.name,
            level,
            f"{rate:.0f}",
            share,
            peer,
            f"{operations / seconds[peer]:.0f}",
            f"{speedup:.2f}×",
            target,
        ]


def speeds() -> None:
    peaks = {name: peak(Target.named(None), level) for name, level in LEVELS.items()}
    show("Instruction peaks of one core, Gop/s", list(peaks), [[f"{rate:.0f}" for rate in peaks.values()]])
    columns = ["Product", "Level", "Gop/s", "Of peak", "Peer", "Peer's Gop/s", "Speedup", "Target"]
    for threads in sorted({1, available_threads()}):
        show(f"Threads: {threads}", columns, (row for case in CASES for row in speed_rows(case, threads, peaks)))


def without_vnni() -> None:
    """On a wider CPU, run it with OPENBLAS_CORETYPE=Haswell."""
    a, b = np.random.default_rng(0).standard_normal((2, 2048, 2048), np.float32)
    programs = {x: motune.compile(product, (a, b), x, target="haswell", threads=1) for x in ("int16", "int7r", "int7")}
    seconds = race({name: partial(run, a, b) for name, run in {"NumPy": product, **programs}.items()}, threads=1)
    rows = []
    for name, run in programs.items():
        speedup, share = (
            seconds["NumPy"] / seconds[name],
            2 * 2048**3 / 1e9 / seconds[name] / peak(Target.named("haswell"), LEVELS[name]),
        )
        error = _error(run(a, b), a.astype(float) @ b)
        rows.append([
            name,
            f"{error:.1e} {at_most(error, 2.5e-2)}",
            f"{speedup:.2f}× {at_least(speedup, 2.1 if name == 'int7' else None)}",
            f"{share:.0%} {at_least(share, 0.9 if name == 'int16' else None)}",
        ])  # fmt: skip
    show("2048³ on AVX2, at one thread", ["Level", "Error", "Against NumPy", "Of peak"], rows)


def strassen(sizes: tuple[int, ...] = (4096, 8192)) -> None:
    rows = []
    for n, (dtype, budget) in itertools.product(sizes, {"float32": 1e-5, "float64": 1e-13}.items()):
        known, fresh = (tuple(np.random.default_rng(seed).standard_normal((2, n, n), dtype)) for seed in range(2))
        # At the larger size a search takes many minutes.
        pin = {} if n == 4096 else {1: f"fp{dtype[-2:]}s2"}
        tuned, exact = (
            motune.tune(product, [known], budget, pin=pin, threads=1),
            motune.compile(product, known, threads=1),
        )
        contenders = {"NumPy": product, "exact": exact, "tuned": tuned}
        seconds = race(
            {name: partial(run, *fresh) for name, run in contenders.items()}, threads=1, rounds=4 if n == 4096 else 2
        )
        error, speedup = _error(tuned(*fresh), product(*fresh)), seconds["NumPy"] / seconds["tuned"]
        rows.append([
            f"{n}³, {dtype}",
            tuned.report.sites[0].level,
            f"{error:.1e} {at_most(error, budget)}",
            f"{speedup:.2f}× {at_least(speedup, 1.12)}",
            f"{seconds['NumPy'] / seconds['exact']:.2f}×",
            str(tuned.fallbacks),
        ])  # fmt: skip
    columns = ["Product", "Level", "Fresh error", "Against OpenBLAS", "From compiling", "Fallbacks"]
    show("Past the peak, with the guard on, at one thread", columns, rows)


def _error(result: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(result - reference) / np.linalg.norm(reference))


def scaling() -> None:
    runs = {(name, n): run for n in (1, 2) for name, run in contenders(CASES[0], n).items() if name in LEVELS}
    seconds = race(runs, threads=1)
    gains = {level: seconds[level, 1] / seconds[level, 2] for level in LEVELS}
    rows = [[level, f"{gain:.2f}×", at_least(gain, 1.8)] for level, gain in gains.items()]
    show(f"{CASES[0].name} on two threads, against one", ["Level", "Speedup", "Target"], rows)


def errors() -> None:
    random, size = np.random.default_rng(0), (2, 1024, 1024)
    data = {
        "normal": random.normal(size=size),
        "uniform": random.uniform(-1, 1, size),
        "Student t": random.standard_t(3, size),
    }
    rows = []
    for level, expected in EXPECTED_ERRORS.items():
        measured = []
        for a, b in (operands.astype(np.float32) for operands in data.values()):
            exact = a.astype(float) @ b.astype(float)
            measured.append(
                np.linalg.norm(motune.compile(product, (a, b), level)(a, b) - exact) / np.linalg.norm(exact)
            )
        worst = max(max(x / y, y / x) for x, y in zip(measured, expected, strict=True))
        rows.append([level, *(f"{error:.1e}" for error in measured), f"{worst:.2f}×", at_most(worst, 1.5)])
    show("Relative error of a 1024³ product against float64", ["Level", *data, "From expected", "Target"], rows)

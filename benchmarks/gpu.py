"""The moTuner paper's three workloads on a GPU. The arguments are there already, as the paper's are."""

import importlib.util
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import motune
from benchmarks import workloads
from benchmarks.options import Options
from benchmarks.tables import at_least, at_most, show
from motune.backends.cuda import Gpu
from motune.backends.cuda.executable import download
from motune.ir.types import TensorType

ROUNDS = 5
#: For Micro-9, the least speedup over cuBLAS at FP32, by budget.
TARGETS = {5e-2: None, 5e-3: 8, 5e-4: None, 5e-5: 3}


def evaluation(options: Options) -> None:
    print(f"GPU: {Gpu().device.description}")
    micro(options.size(8192, 64), options)
    applications(*options.size((16384, 2048), (96, 48)))


def micro(n: int, options: Options) -> None:
    *known, fresh = (workloads.squares(workloads.micro9, n, "normal", seed) for seed in range(3))
    reference, arguments = workloads.micro9(*(x.astype(float) for x in fresh)), [*map(_to_device, fresh)]
    graph = motune.trace(workloads.micro9, fresh)
    runs = {"cuBLAS FP32": motune.compile(graph, fresh, target="cuda")}
    runs |= {budget: motune.tune(workloads.micro9, known, budget, target="cuda") for budget in TARGETS}
    runs |= dict(_autocast())
    seconds, rows = _race({name: partial(run, *arguments) for name, run in runs.items()}), []
    for name, run in runs.items():
        error, speedup = _error(reference, map(_to_host, run(*arguments))), seconds["cuBLAS FP32"] / seconds[name]
        rows.append([
            f"budget {name:g}: {_levels(run)}" if name in TARGETS else name,
            f"{1e3 * seconds[name]:.2f}",
            f"{speedup:.2f}× {at_least(speedup, options.target(TARGETS.get(name)))}",
            f"{error:.1e} {at_most(error, name if name in TARGETS else None)}",
        ])  # fmt: skip
    show(f"Micro-9, n={n}", ["Plan", "ms", "Against cuBLAS FP32", "Fresh error"], rows)


def _autocast() -> Iterator[tuple[str, Callable[..., Any]]]:
    if importlib.util.find_spec("torch") is None:
        print("Install PyTorch to compare with torch.autocast.")
        return
    import torch

    def run(dtype: torch.dtype, *arguments: Any) -> list[Any]:
        with torch.autocast("cuda", dtype):
            return [x.float() for x in workloads.micro9(*map(torch.from_dlpack, arguments))]

    yield from ((f"torch.autocast, {dtype}", partial(run, dtype)) for dtype in (torch.float16, torch.bfloat16))


def applications(n: int, tile: int) -> None:
    def factor(run: Callable[..., Any], matrix: np.ndarray) -> np.ndarray:
        result = run(argument := _to_device(matrix), tile)
        return _to_host(argument if result is None else result)

    def cholesky_error(matrix: np.ndarray, found: np.ndarray) -> float:
        return _error([np.linalg.cholesky(matrix.astype(float))], [found])

    def residual(matrix: np.ndarray, found: np.ndarray) -> float:
        b = workloads.right_side(n, seed=1)
        return workloads.scaled_residual(matrix, workloads.gmres(matrix, found, b)[0], b)

    cases = {
        "Cholesky": (workloads.tiled_cholesky, workloads.symmetric_dominant, "rel", 1e-3, cholesky_error),
        "HPL-AI style LU": (workloads.tiled_lu, workloads.dominant, workloads.refined_residual, 16, residual),
    }
    rows = []
    for name, (program, draw, metric, budget, measure) in cases.items():
        sample, matrix = (draw(n, 0), tile), draw(n, 1)
        tuned = motune.tune(program, [sample], budget, metric=metric, target="cuda")
        runs = {"fp32": motune.compile(program, sample, target="cuda"), "tuned": tuned}
        work, error = _to_device(matrix), measure(matrix, factor(tuned, matrix))
        seconds = _race({key: partial(run, work, tile) for key, run in runs.items()}, partial(_upload, work, matrix))
        gain = seconds["fp32"] / seconds["tuned"]
        figures = f"{1e3 * seconds['tuned']:.1f}", f"{gain:.2f}×", f"{error:.1e} {at_most(error, budget)}"
        rows.append([name, _levels(tuned), *figures])
    title = f"The factorisations at ({n}, {tile}). The LU's refinement runs on the CPU, and is not timed."
    show(title, ["Program", "Plan", "ms", "From precision", "Fresh error or scaled residual"], rows)


def _race(runs: Mapping[Any, Callable[[], object]], reset: Callable[[], None] = lambda: None) -> dict[Any, float]:
    """Each one's best time between two events."""
    device, best = Gpu().device, dict.fromkeys(runs, float("inf"))
    for name, run in [*runs.items()] * ROUNDS:
        reset()
        start = device.event()
        run()
        best[name] = min(best[name], device.seconds(start, device.event()))
    return best


def _to_device(array: np.ndarray) -> Any:
    _upload(copy := Gpu().device.empty(array.shape, array.dtype), array)
    return copy


def _upload(to: Any, array: np.ndarray) -> None:
    device, source = Gpu().device, np.ascontiguousarray(array)
    device.copy(device.address(to), source.ctypes.data, source.nbytes)


def _to_host(array: Any) -> np.ndarray:
    device = Gpu().device
    array = device.borrow(array)
    return download(device, device.address(array), TensorType(array.dtype, array.shape))


def _error(reference: Sequence[np.ndarray], found: Any) -> float:
    return max(np.linalg.norm(x - y) / np.linalg.norm(x) for x, y in zip(reference, found, strict=True))


def _levels(tuned: motune.Tuned) -> str:
    return ", ".join(f"{n} {level}" for level, n in Counter(site.level for site in tuned.report.sites).most_common())

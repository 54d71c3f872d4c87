"""The CUDA target against PyTorch's calls of cuBLAS and cuSOLVER, with the data on the device and the guard on.

Run it with `python -m benchmarks.gpu`. It needs CuPy, PyTorch for CUDA and, for MiniLM, transformers, and no network.
"""

import argparse
import copy
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import motune
from benchmarks import workloads
from benchmarks.options import Options
from benchmarks.tables import at_least, at_most, show
from motune.backends.cuda import Gpu

#: Where PyTorch runs.
PEER = "cuda"
#: The first two rounds load kernels and capture CUDA graphs.
ROUNDS = 12
#: For Micro-9, the least speedup over cuBLAS at FP32, by budget.
TARGETS = {5e-3: 8, 5e-5: 3}
#: The sizes of all-MiniLM-L6-v2 that differ from BERT's defaults.
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


def micro_sample(n: int, seed: int) -> tuple[np.ndarray, ...]:
    """Scaled so that a product is as large as its operands. Otherwise autocast overflows float16 from n=1024 on."""
    return tuple(x * (2 / n**0.5) for x in workloads.squares(workloads.micro9, n, "normal", seed))


def micro(options: Options) -> None:
    n, program = options.size(8192, 64), workloads.micro9
    sample, fresh = (micro_sample(n, seed) for seed in range(2))
    ours, theirs = [*map(_ours, fresh)], [*map(_theirs, fresh)]
    tuned = {budget: motune.tune(program, [sample], budget, target="cuda") for budget in TARGETS}
    runs = {"cuBLAS FP32": partial(program, *theirs), "autocast": partial(_under_autocast, program, *theirs)}
    runs |= {budget: partial(each, *ours) for budget, each in tuned.items()}
    reference = program(*(x.double() for x in theirs))
    errors = {name: _error(run(), reference) for name, run in runs.items()}
    # The fastest plan that is as accurate as autocast, whose error is not known before it has run.
    matched = errors["autocast"]
    tuned[matched] = motune.tune(program, [sample], matched, target="cuda")
    runs[matched] = partial(tuned[matched], *ours)
    errors[matched], seconds = _error(runs[matched](), reference), _race(runs)
    rows = [
        [
            f"budget {name:.2g}: {_plan(tuned[name])}" if name in tuned else name,
            f"{1e3 * seconds[name]:.2f}",
            _speedup(seconds["cuBLAS FP32"] / seconds[name], options.target(TARGETS.get(name))),
            _speedup(seconds["autocast"] / seconds[name], options.target(1 if name == matched else None)),
            f"{errors[name]:.1e} {at_most(errors[name], name if name in tuned else None)}",
        ]
        for name in runs
    ]
    show(f"Micro-9, n={n}", ["Plan", "ms", "Against cuBLAS FP32", "Against autocast", "Fresh error"], rows)


def cholesky(options: Options) -> None:
    (n, tile), budget = options.size((16384, 2048), (128, 64)), 1e-3
    sample, matrix = (workloads.symmetric_dominant(n, seed) for seed in range(2))
    tuned = motune.tune(workloads.tiled_cholesky, [(sample, tile)], budget, target="cuda")
    work, theirs, device = _ours(matrix), _theirs(matrix), Gpu().device

    def refill() -> None:
        with device.in_use():
            device.copy(device.address(work), matrix.ctypes.data, matrix.nbytes)

    runs = {"cuSOLVER": partial(torch.linalg.cholesky_ex, theirs), "tuned": partial(tuned, work, tile)}
    seconds = _race(runs, refill)
    error = _error([work], [torch.linalg.cholesky(theirs.double())])
    row = [
        _plan(tuned),
        f"{1e3 * seconds['tuned']:.1f}",
        _speedup(seconds["cuSOLVER"] / seconds["tuned"], options.target(1.5)),
        f"{error:.1e} {at_most(error, budget)}",
    ]
    show(f"Cholesky, n={n} in tiles of {tile}", ["Plan", "ms", "Against cuSOLVER's FP32", "Fresh error"], [row])


def minilm(options: Options, weights: Path | None = None) -> None:
    """Without a folder of pretrained weights they are random. The tokens are random in any case."""
    import transformers

    torch.manual_seed(0)
    random = partial(transformers.BertModel, transformers.BertConfig(**MINILM))
    model, budget = (transformers.AutoModel.from_pretrained(weights) if weights else random()).eval(), 5e-3
    shape = options.size((64, 128), (2, 16))
    *known, fresh = (torch.randint(model.config.vocab_size, shape) for _ in range(5))
    tuned = motune.tune(model, [(ids,) for ids in known], budget, target="cuda")
    peer, ids = copy.deepcopy(model).to(PEER), fresh.to(PEER)
    runs = {
        "eager FP32": partial(peer, ids),
        "autocast": partial(_under_autocast, peer, ids),
        "tuned": partial(tuned, _ours(fresh.numpy())),
    }
    seconds, reference = _race(runs), peer(ids)["last_hidden_state"]
    errors = {name: _error([run()["last_hidden_state"]], [reference]) for name, run in runs.items()}
    rows = [
        [
            _plan(tuned) if name == "tuned" else name,
            f"{1e3 * seconds[name]:.2f}",
            _speedup(seconds["autocast"] / seconds[name], options.target(1 if name == "tuned" else None)),
            f"{errors[name]:.1e} {at_most(errors[name], budget if name == 'tuned' else None)}",
        ]
        for name in runs
    ]
    title = f"MiniLM with {'pretrained' if weights else 'random'} weights, {shape[0]}×{shape[1]} tokens"
    show(title, ["Plan", "ms", "Against autocast", "Fresh error"], rows)


def _under_autocast(program: Callable[..., Any], *arguments: torch.Tensor) -> Any:
    with torch.autocast(PEER, torch.float16):
        return program(*arguments)


def _race(runs: Mapping[Any, Callable[[], object]], reset: Callable[[], None] = lambda: None) -> dict[Any, float]:
    """Each one's best time, from an idle device to its results."""
    best, wait = dict.fromkeys(runs, float("inf")), torch.get_device_module(PEER).synchronize
    for name, run in [*runs.items()] * ROUNDS:
        reset()
        wait()
        start = time.perf_counter()
        run()
        wait()
        best[name] = min(best[name], time.perf_counter() - start)
    return best


def _ours(array: np.ndarray) -> Any:
    return Gpu().resident(array)


def _theirs(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array, device=PEER)


def _error(found: Sequence[Any], reference: Sequence[torch.Tensor]) -> float:
    tensors = (x if isinstance(x, torch.Tensor) else _theirs(Gpu().device.to_host(x)) for x in found)
    return max(float((x.double() - y).norm() / y.norm()) for x, y in zip(tensors, reference, strict=True))


def _speedup(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f}× {at_least(ratio, target)}"


def _plan(tuned: motune.Tuned) -> str:
    levels = Counter(site.level for site in tuned.report.sites).most_common()
    return ", ".join([*(f"{count} {level}" for level, count in levels), f"{tuned.fallbacks} fallbacks"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--only", nargs="+", choices=["micro", "cholesky", "minilm"], help="the benchmarks to run")
    parser.add_argument("--quick", action="store_true", help="run at small sizes")
    parser.add_argument(
        "--minilm", type=Path, metavar="FOLDER", help="a copy of sentence-transformers/all-MiniLM-L6-v2"
    )
    arguments = parser.parse_args()
    benchmarks = {"micro": micro, "cholesky": cholesky, "minilm": partial(minilm, weights=arguments.minilm)}
    print(f"GPU: {Gpu().device.description}. Peer: PyTorch {torch.__version__}\n")
    torch.backends.cuda.preferred_linalg_library("cusolver")
    with torch.no_grad():
        for name in arguments.only or benchmarks:
            benchmarks[name](Options(arguments.quick))


if __name__ == "__main__":
    main()

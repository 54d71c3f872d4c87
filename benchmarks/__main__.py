"""`python -m benchmarks` runs every benchmark, and `--only` picks some."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import scipy
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import (
    chat,
    commands,
    decoding,
    example_solvers,
    footprint,
    guard,
    integers,
    learning,
    loops,
    low_bit,
    micro,
    models,
    products,
    programs,
    report,
    serving,
    shipping,
    solvers,
    tuning,
    vision,
)
from benchmarks.options import Options
from motune.backends.cpu import Target, peak
from motune.levels import LEVELS

#: These have one size.
BASICS = {
    "products": products.speeds,
    "avx2": products.without_vnni,
    "strassen": products.strassen,
    "scaling": products.scaling,
    "errors": products.errors,
    "chain": programs.tuned_chain,
    "amplified": programs.amplified_site,
    "overhead": programs.overhead,
    "export": shipping.exported_speed,
    "load": shipping.loading,
    "report": report.large_pages,
    "examples": example_solvers.examples,
    "factorisations": example_solvers.factorisations,
}
#: The moTuner paper's evaluation, and what tuning itself takes. All run at one thread.
EVALUATION = {
    "micro": micro.searches,
    "micro9": micro.large,
    "applications": solvers.searches,
    "scalar-loops": loops.scalar,
    "schedule": loops.schedule,
    "refinement": loops.refinement,
    "complex": loops.complex_product,
    "cholesky": solvers.cholesky,
    "hpl": solvers.hpl_ai,
    "trace": footprint.long_trace,
    "memory": footprint.memory,
}
#: The run-time guard, at one thread.
GUARD = {"guard": guard.budgets, "guard-cost": guard.cost, "guard-top1": guard.top1}
#: The levels of a few bits, at one thread.
LOW_BIT = {
    "low-bit": low_bit.products,
    "low-bit-kernels": low_bit.kernels,
    "decoding": decoding.distilgpt2,
    "sgd": learning.epoch,
    "sgd-bias": learning.bias,
    "mnist": learning.mnist,
}
#: Integer-only programs, at one thread.
INTEGERS = {"integer-errors": integers.errors, "integer-speed": integers.speed}
#: Executables under the preloaded library, at one thread. They need a C compiler and OpenBLAS's headers.
COMMANDS = {"commands": commands.compiled, "scikit-learn": commands.scikit_learn, "preload-cost": commands.overhead}
ONE_THREAD = EVALUATION | GUARD | LOW_BIT | INTEGERS | COMMANDS
#: Pretrained ONNX models. They set their own threads.
MODELS = {
    "minilm": models.minilm,
    "minilm-short": models.short_texts,
    "tuning": tuning.minilm,
    "serving": serving.requests,
    "vision": vision.classifiers,
}
#: Only when they are asked for.
EXTRA = {"chat": chat.smollm2}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "--only",
    nargs="+",
    choices=[*BASICS, *ONE_THREAD, *MODELS, *EXTRA, "evaluation"],
    help="the benchmarks to run",
)
parser.add_argument("--quick", action="store_true", help="run the evaluation at small sizes")
parser.add_argument("--plots", type=Path, metavar="FOLDER", help="write plots there")
parser.add_argument("--models", type=Path, default=Options.models, metavar="FOLDER", help="export_models.py's output")
arguments = parser.parse_args()
options = Options(arguments.quick, arguments.plots, arguments.models)
chosen = arguments.only or (
    ["evaluation"] if options.quick else [*BASICS, "evaluation", *GUARD, *LOW_BIT, *INTEGERS, *COMMANDS, *MODELS]
)
names = [name for each in chosen for name in (EVALUATION if each == "evaluation" else [each])]

cpu = Target.named(None)
gains = (peak(cpu, LEVELS[name]) / peak(cpu, LEVELS["fp32"]) for name in ("int16", "int8"))
blas = (f"{x['internal_api']} {x['version']}, {x.get('architecture')} kernels" for x in threadpool_info())
print(f"CPU: {cpu.name} ({cpu.isa.name})")
print("Its int16 and int8 peaks are {:.1f}× and {:.1f}× FP32's. The targets assume 2× and 4×.".format(*gains))
print(f"Peers: NumPy {np.__version__} and SciPy {scipy.__version__} on {'; '.join(blas)}; ", end="")
print(f"ONNX Runtime {onnxruntime.__version__}\n")
for name in names:
    start = time.perf_counter()
    with threadpool_limits(1 if name in ONE_THREAD else None):
        (BASICS.get(name) or partial((ONE_THREAD | MODELS | EXTRA)[name], options))()
    print(f"({name} took {time.perf_counter() - start:.0f} s)\n", flush=True)

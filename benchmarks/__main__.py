"""`python -m benchmarks` runs every benchmark, and `--only` picks some."""

import argparse

import numpy as np
import onnxruntime
from threadpoolctl import threadpool_info

from benchmarks import products, programs, shipping
from motune.backends.cpu import Target

BENCHMARKS = {
    "products": products.speeds,
    "scaling": products.scaling,
    "errors": products.errors,
    "chain": programs.tuned_chain,
    "amplified": programs.amplified_site,
    "overhead": programs.overhead,
    "export": shipping.exported_speed,
    "load": shipping.loading,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
names = parser.parse_args().only

cpu = Target.named(None)
blas = (f"{x['internal_api']} {x['version']}, {x.get('architecture')} kernels" for x in threadpool_info())
print(f"CPU: {cpu.name} ({cpu.isa.name})")
print(f"Peers: NumPy {np.__version__} on {'; '.join(blas)}; ONNX Runtime {onnxruntime.__version__}\n")
for name in names:
    BENCHMARKS[name]()

"""The AArch64 kernels, exported with a cross compiler and run under qemu."""

import itertools
import math

import numpy as np
import onnxruntime
import pytest
import scipy.linalg

import motune
from motune.backends.cpu import Target
from motune.backends.cpu.exported import Call, ExportContents
from motune.export import export
from motune.ir.graph import Builder
from motune.ir.interpreter import interpret
from motune.ir.ops.core import Constant, MatMul, Transpose
from motune.ir.types import TensorType
from motune.levels import LEVELS
from tests.backends.harness import relative_error
from tests.export.harness import needs, on_x86, run, run_on_arm, save_all
from tests.frontends.onnx.harness import save

pytestmark = [pytest.mark.slow, on_x86, needs("qemu-aarch64"), needs("aarch64-linux-gnu-gcc")]

RANDOM = np.random.default_rng(0)
#: For each instruction set, a CPU that has no more, and the levels whose instructions an earlier row lacks.
NEW_LEVELS = {
    "cortex-a53": ["fp64", "fp32", "int16", "fp16", "bf16", "int8", "w4", "w3", "w2", "w1", "sr8"],
    "neoverse-n1": ["int8", "int8r", "int7", "w4", "sr8"],
    "apple-m1": ["fp16"],
    "neoverse-v1": ["int8", "int8r", "int7r", "bf16"],
}
QEMU_CPUS = {"cortex-a53": "cortex-a53", "neoverse-n1": "neoverse-n1"}


def normal(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def operands(dtype):
    """Ragged tiles over several blocks of K, an exact fit, one row, and sums at full scale."""
    return [
        (normal(13, 1100, dtype=dtype), normal(1100, 39, dtype=dtype)),
        (normal(2, 6, 3, dtype=dtype), normal(3, 16, dtype=dtype)),
        (normal(1, 67, dtype=dtype), normal(67, 23, dtype=dtype)),
        (np.ones((7, 2100), dtype), -np.ones((2100, 7), dtype)),
    ]


@pytest.mark.parametrize("cpu", NEW_LEVELS)
def test_every_level_matches_its_definition(tmp_path, cpu):
    builder, arguments, products = Builder("products"), [], []

    def argument(array, is_transposed=False):
        arguments.append(np.ascontiguousarray(array.mT) if is_transposed else array)
        value = builder.input(f"x{len(arguments)}", TensorType.of(arguments[-1]))
        return (
            builder.add(Transpose((*range(array.ndim - 2), array.ndim - 1, array.ndim - 2)), value)
            if is_transposed
            else value
        )

    for level in NEW_LEVELS[cpu]:
        forms = ("plain", "transposed", "constant") if level in LEVELS else ("constant",)
        for (a, b), form in itertools.product(operands("f8" if level == "fp64" else "f4"), forms):
            right = builder.add(Constant(b)) if form == "constant" else argument(b, form == "transposed")
            # The guard must agree that each result is right, or the export would fall back.
            limits = (math.inf, math.inf, 0.05 if level in LEVELS else 2.0, math.inf)
            products.append(builder.add(MatMul(level=level, limits=limits), argument(a, form == "transposed"), right))
    graph = builder.finish(products)
    executable = export(
        "products", ExportContents([Call((graph,), {})]), tmp_path / "products", "exe", Target.named(cpu), threads=2
    )
    results = run_on_arm(executable, arguments, QEMU_CPUS.get(cpu, "max"))
    for product, result, expected in zip(products, results, interpret(graph, arguments), strict=True):
        assert relative_error(result, expected) < (1e-13 if result.dtype == np.float64 else 2e-5), product


def test_loops_bands_and_solvers(tmp_path):
    def program(q, ids, a):
        scores = q @ q.mT / 8
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights / weights.sum(-1, keepdims=True) @ q
        return np.tanh(mixed)[:, ids].cumsum(0), scipy.linalg.cholesky(a @ a.T + np.eye(37)), np.linalg.solve(a, a[0])

    arguments = normal(4, 131, 21), np.array([3, -1, 50]), normal(37, 37, dtype="f8")
    executable = motune.compile(program, arguments).export(tmp_path / "program", target="cortex-a53")
    for result, expected in zip(run_on_arm(executable, arguments, "cortex-a53"), program(*arguments), strict=True):
        assert relative_error(result, expected) < 1e-5


def test_depthwise_and_full_convolutions(tmp_path):
    text = "g (float[1, 13, 12, 21] x) => (float[] y) { c = Conv<group = 13>(x, d) r = Relu(c) y = Conv(r, w) }"
    path, x = save(tmp_path / "m.onnx", text, d=normal(13, 1, 3, 3), w=normal(19, 13, 3, 3)), normal(1, 13, 12, 21)
    executable = motune.compile(path, (x,)).export(tmp_path / "program", target="cortex-a53")
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert relative_error(run_on_arm(executable, [x], "cortex-a53")[0], expected) < 1e-6


def test_an_export_names_what_an_older_cpu_lacks(tmp_path):
    x = normal(4)
    executable = motune.compile(np.negative, (x,)).export(tmp_path / "program", target="neoverse-v1")
    command = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1", executable
    result = run(*command, *save_all(tmp_path, [x]), "-o", tmp_path / "out")
    assert result.returncode == 1
    assert "lacks fp16fml i8mm bf16; export it again with a weaker target, such as cortex-a53" in result.stderr

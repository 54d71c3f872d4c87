"""An integer-only program gives the same bytes wherever it runs."""

import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import motune
from examples import encoder
from motune.driver.pipeline import run_passes
from motune.export.core import core_of
from motune.ir.interpreter import interpret
from tests.export.harness import assert_same_bytes, needs, on_x86, run, run_on_arm, save_all
from tests.passes.test_integers import PROGRAMS, integer_only

HERE = Path(__file__).parent
#: Reads the input from standard input, runs the core, writes the output, and exits with the status.
START = """
    .syntax unified
    .thumb
    .comm input, {0}, 8
    .comm output, {1}, 8
    .globl _start
    .thumb_func
_start:
    movs r0, 0; ldr r1, =input; ldr r2, ={0}; movs r7, 3; svc 0
    ldr r0, =input; ldr r1, =output; bl core_run; mov r4, r0
    movs r0, 1; ldr r1, =output; ldr r2, ={1}; movs r7, 4; svc 0
    mov r0, r4; movs r7, 1; svc 0
"""
CALLER = """
#include <stdio.h>
#include "core.h"
int main(void) {
    static int8_t x[CORE_IN0_SIZE], y[CORE_OUT0_SIZE];
    if (fread(x, 1, sizeof x, stdin) != sizeof x) return 9;
    int status = core_run(x, y);
    for (int i = 0; i < CORE_OUT0_SIZE; i++) printf("%.17g\\n", CORE_OUT0_SCALE * (y[i] - CORE_OUT0_ZERO_POINT));
    return status;
}
"""


def on_cortex_m4(tuned, x, folder, target="cortex-m4"):
    """The status and the bytes that the core gives, and the bytes that the interpreter does."""
    core, (quantise, _) = core_of(run_passes("apply-ranges", tuned.graph, tuned._first.compiler.plan))
    stored = quantise.evaluate(x)
    unchecked = core.rewrite(lambda _, op, operands: operands[0] if op.operator.has_effect else None)
    (expected,) = interpret(unchecked, [stored])
    tuned.export(folder / "core.o", "core", target)
    (folder / "start.s").write_text(START.format(stored.nbytes, expected.nbytes))
    # With no library at all, so a helper of any kind would be undefined.
    for command in ("as -mcpu=cortex-m4 start.s -o start.o", "ld start.o core.o -o firmware"):
        subprocess.run(f"arm-none-eabi-{command}".split(), cwd=folder, check=True)
    result = subprocess.run(["qemu-arm", folder / "firmware"], input=stored.tobytes(), capture_output=True, timeout=60)
    return result.returncode, result.stdout, expected.tobytes()


@pytest.fixture(scope="module", params=encoder.ATTENTIONS, ids=lambda attention: attention.__name__)
def block(request):
    weights, samples = encoder.published()
    return integer_only(partial(encoder.block, request.param, weights), samples), samples[3][0]


@on_x86
@needs("qemu-aarch64")
@needs("aarch64-linux-gnu-gcc")
@pytest.mark.slow
def test_the_interpreter_the_jit_and_both_exports_agree(block, tmp_path):
    tuned, x = block
    (expected,) = interpret(tuned._first.finalized, [x])
    assert tuned(x).tobytes() == expected.tobytes()
    assert run(tuned.export(tmp_path / "x86"), *save_all(tmp_path, [x]), "-o", tmp_path / "out").returncode == 0
    assert_same_bytes(tmp_path / "out", [expected])
    for cpu in ("cortex-a53", "neoverse-n1", "neoverse-v1")[: 3 if "take" in str(tuned._first.finalized) else 1]:
        assert run_on_arm(tuned.export(tmp_path / cpu, target=cpu), [x])[0].tobytes() == expected.tobytes()
    assert tuned.fallbacks == 0


@on_x86
@needs("arm-none-eabi-ld")
@needs("qemu-arm")
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m4f"])
def test_the_cortex_m4_core_needs_no_floats_and_no_library(block, tmp_path, target):
    status, found, expected = on_cortex_m4(*block, tmp_path, target)
    assert (status, found) == (0, expected)
    assert run("arm-none-eabi-nm", "-u", tmp_path / "core.o").stdout == ""
    mnemonics = re.findall(
        r"^ +\w+:\t[^\t]+\t(\S+)", run("arm-none-eabi-objdump", "-d", tmp_path / "core.o").stdout, re.M
    )
    assert "smull" in mnemonics or "smlal" in mnemonics
    assert not [each for each in mnemonics if each.startswith("v")]


@on_x86
@needs("arm-none-eabi-ld")
@needs("qemu-arm")
@pytest.mark.parametrize("name", ["gelu", "causal", "embedding", "pooling"])
@pytest.mark.parametrize("level", ["int8", "int16"])
def test_every_operator_runs_on_a_cortex_m4(tmp_path, name, level):
    function, samples = PROGRAMS[name]
    tuned = integer_only(function, samples, levels=[level])
    if name == "embedding":
        tuned.export(tmp_path / "core.o", "obj", "cortex-m4")
        assert "const int64_t *in0" in (tmp_path / "core.h").read_text()
        assert run("arm-none-eabi-nm", "-u", tmp_path / "core.o").stdout == ""
    else:
        status, found, expected = on_cortex_m4(tuned, samples[0][0], tmp_path)
        assert (status, found) == (0, expected)


def test_a_c_program_converts_by_the_header_and_hears_of_saturation(block, tmp_path):
    tuned, x = block
    tuned.export(tmp_path / "core.o", "core")
    (tmp_path / "caller.c").write_text(CALLER)
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", "caller.c", "core.o", "-o", "caller"], cwd=tmp_path, check=True
    )
    header = (tmp_path / "core.h").read_text()
    scale, zero = (float(re.search(rf"CORE_IN0_{name} \(?([^)\n]+)", header)[1]) for name in ("SCALE", "ZERO_POINT"))

    def call(real):
        stored = (np.rint(real / scale) + zero).clip(-128, 127).astype(np.int8)
        return subprocess.run(tmp_path / "caller", input=stored.tobytes(), capture_output=True)

    result = call(x)
    assert result.returncode == 0
    np.testing.assert_allclose(np.array(result.stdout.split(), float), tuned(x).ravel(), rtol=1e-6)
    assert call(10 * x).returncode == 1


def test_the_golden_stream():
    """The saved block, on its eight published samples. No release may change a byte."""
    tuned, (_, samples) = motune.load(HERE / "golden" / "encoder.motune"), encoder.published()
    *_, dequantise = core_of(run_passes("apply-ranges", tuned.graph, tuned._first.compiler.plan))[1]
    stream = [np.rint(tuned(*sample) / dequantise.scale) + dequantise.zero for sample in samples]
    assert np.array(stream, np.int8).tobytes() == bytes.fromhex((HERE / "golden" / "encoder.hex").read_text())


def test_only_an_integer_program_has_a_core(block, tmp_path):
    with pytest.raises(motune.MotuneError, match="no integer core to export; tune it with integer_only=True"):
        motune.compile(np.negative, (block[1],)).export(tmp_path / "f.o", "obj", "cortex-m4")
    with pytest.raises(motune.MotuneError, match=r"no operating system .* kind 'core'"):
        block[0].export(tmp_path / "f", target="cortex-m4")

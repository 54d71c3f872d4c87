"""The names under which compiled kernels are found again."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

import motune
from motune.backends.cpu import isa as sets
from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.tile import VectorTile
from motune.backends.cpu.instructions import BFMMLA, SMMLA, VPDPWSSD
from motune.backends.llvm import jit
from motune.backends.llvm.fingerprints import emitter_version, fingerprint
from motune.backends.llvm.values import F32, I8, I16
from motune.levels import LEVELS
from tests.backends.harness import HOST

WITHOUT_EMITTING = """
import sys, numpy, motune
from motune.backends.llvm import jit
if sys.argv[2] == "warm":
    del jit.source
print(motune.load(sys.argv[1])(numpy.ones((64, 64), numpy.float32)).sum())
"""


def tile(isa, level="int16"):
    return VectorTile(isa, Format(isa, LEVELS[level], F32), *isa.tile, False)


def with_dot(isa, dtype, **changes):
    return replace(isa, dots=isa.dots | {dtype: replace(isa.dots[dtype], **changes)})


def test_each_level_on_each_instruction_set_has_its_own():
    names = [fingerprint(tile(isa, level)) for isa in sets.INSTRUCTION_SETS for level in LEVELS]
    assert None not in names
    assert len(set(names)) == len(names)


def test_a_copy_has_the_same():
    assert fingerprint(tile(replace(sets.AVX2))) == fingerprint(tile(sets.AVX2))


@pytest.mark.parametrize(
    ("isa", "changed"),
    [
        (sets.AVX2, replace(sets.AVX2, converts_fp16=False)),
        (sets.AVX2, replace(sets.AVX2, machine=sets.AVX512.machine)),
        (sets.AVX2, with_dot(sets.AVX2, I16, emit=VPDPWSSD.emit)),
        (with_dot(sets.NEON, I8, emit=SMMLA.emit), with_dot(sets.NEON, I8, emit=BFMMLA.emit)),
    ],
    ids=["flag", "machine", "function", "closure"],
)
def test_what_repr_hides_counts(isa, changed):
    assert repr(tile(isa)) == repr(tile(changed))
    assert len({None, fingerprint(tile(isa)), fingerprint(tile(changed))}) == 3


def test_a_kernel_with_foreign_code_has_none_and_still_loads():
    @dataclass(frozen=True)
    class Foreign(VectorTile):
        pass

    kernel = Foreign(**vars(tile(HOST.isa)))
    assert fingerprint(kernel) is None
    assert fingerprint(tile(with_dot(sets.AVX2, I16, emit=lambda sums, a, b: sums))) is None
    assert jit.load(kernel).address


def test_the_version_follows_the_source(tmp_path):
    versions = [emitter_version(tmp_path)]
    (tmp_path / "deep").mkdir()
    for text in ("A = 1", "A = 2", "A = 1"):
        (tmp_path / "deep" / "kernel.py").write_text(text)
        versions.append(emitter_version(tmp_path))
    assert versions[0] is None
    assert versions[1] == versions[3] != versions[2]


def test_another_process_loads_a_program_without_emitting_it(tmp_path):
    motune.compile(lambda x: np.abs(x @ x), (np.ones((64, 64), np.float32),), "int8").save(tmp_path / "a.motune")
    for seed, state in enumerate(("empty", "warm")):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", WITHOUT_EMITTING, tmp_path / "a.motune", state]
        assert float(subprocess.check_output(command, env=environment)) == pytest.approx(64**3, rel=1e-5)

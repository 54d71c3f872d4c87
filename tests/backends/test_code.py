"""The generated code itself, also for targets that this CPU cannot run."""

import math
import pickle
import re

import numpy as np
import pytest

from motune.backends.cpu import Target, peak
from motune.backends.cpu import isa as sets
from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.packers import PackColumns, PackRows
from motune.backends.cpu.gemm.tile import VectorTile
from motune.backends.cpu.loops import Access, Loop, Stride
from motune.backends.cpu.runtime import Entry
from motune.backends.llvm import jit
from motune.backends.llvm.module import assembly
from motune.backends.work import Formula
from motune.errors import TargetError
from motune.ir.ops.core import Elementwise
from motune.levels import LEVELS
from tests.backends.harness import HOST

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)


def ids(isa):
    return f"{isa.machine.architecture}-{isa.name}"


def formats(isa):
    return [Format(isa, level, F64 if level.name == "fp64" else F32) for level in LEVELS.values()]


def called_symbols(kernel):
    return set(re.findall(r"^\s+(?:callq?|jmp|bl|b)\s+_?([a-zA-Z_]\w+)", assembly(jit.source(kernel)), re.MULTILINE))


@pytest.mark.parametrize("isa", [isa for isa in sets.INSTRUCTION_SETS if isa.name != "portable"], ids=ids)
def test_the_inner_loop_has_its_instruction_and_no_spills(isa):
    for format in formats(isa):
        tile = format.tile_rows, isa.tile[1]
        blocks = re.split(r"^\.?LBB.*", assembly(jit.source(VectorTile(isa, format, *tile, False))), flags=re.MULTILINE)
        loop = max(blocks, key=lambda block: block.count(format.dot.instruction))
        assert loop.count(format.dot.instruction) == math.prod(tile) * format.dot.unroll * format.dot.steps * (
            1 + format.dot.is_planar
        )
        assert not re.search(r"mm\d.*%rsp|%rsp.*mm\d|\s[qds]\d.*\[sp", loop), format.level.name
        assert ("%zmm" in loop) == (isa.vector_bytes == 64)


@pytest.mark.parametrize("isa", [sets.AVX512_BF16, sets.AVX2, sets.X86_64, sets.NEON_I8MM], ids=ids)
def test_kernels_call_no_library(isa):
    kernels = [kind(isa, format) for format in formats(isa) for kind in (PackRows, PackColumns)]
    kernels += [VectorTile(isa, format, 1, 1, True) for format in formats(isa)]
    names = ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "rint", "floor"]
    formula = Formula(tuple((Elementwise(name), (index,)) for index, name in enumerate(names)))
    kernels += [Loop(isa, formula, (Access(dtype, Stride.UNIT),) * 2) for dtype in (F32, F64)]
    assert not set().union(*map(called_symbols, kernels))


@pytest.mark.parametrize("isa", [sets.X86_64, sets.NEON], ids=ids)
def test_the_entry_needs_only_posix(isa):
    others = {name for name in called_symbols(Entry(isa.machine)) if not name.startswith("pthread_")}
    assert others == {"getpid", "sched_yield", "clock_gettime", "work", "run_steps"}


def test_targets():
    assert Target.named("haswell").instruction(LEVELS["int8"]) == "vpmaddwd"
    assert [name for name, level in LEVELS.items() if not Target.named("znver5").is_native(level)] == ["fp16"]
    assert pickle.loads(pickle.dumps(HOST)) is HOST
    assert peak(HOST, LEVELS["int8"]) > 0
    with pytest.raises(TargetError, match=r"no target 'hasswell'.*haswell"):
        Target.named("hasswell")
    foreign = "neoverse-v1" if HOST.isa.machine.architecture == "x86_64" else "haswell"
    with pytest.raises(TargetError, match=f"{foreign} cannot run here.*instruction set"):
        Target.named(foreign).require_runnable()

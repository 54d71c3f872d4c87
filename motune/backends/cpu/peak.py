"""Measures one core's peak arithmetic rate for matrix products at a given precision *level*, such as int8.

It times a loop of the level's multiply-accumulate instruction that touches no memory. `motune doctor` and the
benchmarks report the result.
"""

from __future__ import annotations

import ctypes
import timeit
from dataclasses import dataclass

import numpy as np

from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.target import Target
from motune.backends.cpu.tasks import CpuKernel
from motune.backends.llvm import jit
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import F64
from motune.levels import BlockedLevel

ITERATIONS = 200_000
REPEATS = 15


@dataclass(frozen=True)
class _Spin(CpuKernel):
    """The timed kernel, `spin(data, iterations)`. It updates as many independent sums as a micro-kernel's tile has.

    Each update is `sum += sum * factor`, with `factor` in a register, so the loop loads nothing.
    """

    parameters = 2
    level: BlockedLevel

    def emit(self, e: Emitter) -> None:
        address, iterations = e.parameters
        data, lanes = address.pointer(self.level.sums), self.isa.lanes(self.level.sums)
        (rows, vectors), dot = self.isa.tile, self.isa.dot(self.level)
        # One instruction updates `dot.rows` rows of the tile, and takes `dot.steps` vectors of each operand.
        width = dot.rows * lanes
        sums = [e.variable((data + n * width).load(width)) for n in range(rows * vectors // dot.rows)]
        factor = (data + len(sums) * width).load(width * dot.steps)
        with e.range(0, iterations):
            for total in sums:
                total.value = dot.emit(total.value, total.value.shuffle([*range(lanes)] * dot.steps), factor)
        for n, total in enumerate(sums):
            data[n * width] = total.value


def peak(target: Target, level: BlockedLevel) -> float:
    """Returns billions of operations a second on one thread, counting a multiplication and an addition as two."""
    target.require_runnable()
    isa, format = target.isa, Format(target.isa, level, F64)
    code = jit.load(_Spin(isa, level))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    data = np.zeros((isa.tile[0] * isa.tile[1] + 2) * isa.vector_bytes, np.uint8)
    seconds = min(timeit.repeat(lambda: spin(data.ctypes.data, ITERATIONS), number=1, repeat=REPEATS))
    # An iteration updates a tile of `isa.tile[0]` rows by `panel` columns, with `word * steps` products for each entry.
    return 2 * isa.tile[0] * format.panel * format.word * format.dot.steps * ITERATIONS / seconds / 1e9

"""What the back end's tests share: targets, one-operator programs, and arrays that punish a stray access."""

import ctypes
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from motune.backends.cpu import Target
from motune.backends.cpu import isa as sets
from motune.driver.pipeline import finalize
from motune.errors import TargetError
from motune.ir.graph import Builder
from motune.ir.ops import Constant, MatMul, Reshape, Slice, Transpose, Windows
from motune.ir.plan import Plan
from motune.ir.types import TensorType
from motune.passes import band
from motune.passes.manager import Context

HOST = Target.named(None)


def _runs(target):
    try:
        target.require_runnable()
    except TargetError:
        return False
    return True


def _target(isa):
    if isa is sets.AVX2_VNNI and not _runs(Target(isa.name, isa)):
        # AVX-512 VNNI has the same 256-bit instructions in another encoding, so it can run the same LLVM IR.
        isa = replace(isa, machine=sets.AVX512_VNNI.machine)
    target = Target(isa.name, isa)
    absent = pytest.mark.skipif(not _runs(target), reason=f"this CPU cannot run {isa.name}")
    return pytest.param(target, id=isa.name, marks=absent)


_NATIVE = [isa for isa in sets.INSTRUCTION_SETS if isa.machine.architecture == HOST.isa.machine.architecture]
every_target = pytest.mark.parametrize("target", [_target(isa) for isa in _NATIVE])
every_vector_width = pytest.mark.parametrize(
    "target", [_target(isa) for isa in {isa.vector_bytes: isa for isa in _NATIVE}.values()]
)


def build(graph, target=HOST, threads=1, plan=None, **options):
    """The graph's executable, through the `finalize` pass with these options."""
    return Context(target, threads).compile(graph, plan or Plan(), **options)[0]


def finalized(graph, plan=None, target=HOST):
    """The graph that the back end would get."""
    return finalize(graph, plan or Plan(), Context(target), codegen=False)


def compile_operator(operator, *arrays, constant=(), target=HOST, threads=1):
    """An executable of one operator, and its arguments. `constant` lists the operands to build in."""
    builder = Builder("test")
    operands = [
        builder.add(Constant(array)) if index in constant else builder.input(f"x{index}", TensorType.of(array))
        for index, array in enumerate(arrays)
    ]
    executable = build(builder.finish([builder.add(operator, *operands)]), target, threads)
    return executable, [array for index, array in enumerate(arrays) if index not in constant]


def run_operator(operator, *arrays, **options):
    executable, arguments = compile_operator(operator, *arrays, **options)
    return executable(arguments)[0]


def multiply(a, b, level, **options):
    return run_operator(MatMul(level=level), a, b, **options)


def convolution(x, w, taps, stride=1, dilation=1, product=None):
    """The graph that multiplies the square windows of images, whose channels are last, by the matrix `w`."""
    builder = Builder("convolution")
    windows = builder.input("x", TensorType.of(x))
    for axis in (1, 2):
        windows = builder.add(Windows(axis, (taps - 1) * dilation + 1), windows)
    steps = 1, stride, stride, 1, dilation, dilation
    sizes = tuple(-(-extent // step) for extent, step in zip(windows.type.shape, steps, strict=True))
    windows = builder.add(Transpose((0, 1, 2, 4, 5, 3)), builder.add(Slice((0,) * 6, sizes, steps), windows))
    rows = builder.add(Reshape((windows.type.size // len(w), len(w))), windows)
    return builder.finish([builder.add(product or MatMul(), rows, builder.add(Constant(w)))])


def tiny_bands():
    """A context in which even small values form bands, of a few rows to a tile."""
    return mock.patch.multiple(band, MIN_BYTES=0, LOOP_TILE_BYTES=150, PRODUCT_TILE_BYTES=300, MIN_PRODUCT_ROWS=2)


def relative_error(result, reference):
    scale = np.abs(reference).max()
    return np.linalg.norm(result.astype(float) / scale - reference / scale) / np.linalg.norm(reference / scale)


def at_page_end(array):
    """A copy, in the same memory order, whose last byte is followed by a page that faults."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
    copy = memory[pages - array.nbytes : pages].view(array.dtype)
    copy = copy.reshape(array.shape, order="F" if np.isfortran(array) else "C")
    copy[...] = array
    return copy


def _spaced(array):
    wide = at_page_end(np.zeros((*array.shape[:-1], 3 * array.shape[-1]), array.dtype))[..., 2::3]
    wide[...] = array
    return wide


#: Ways to hold the same values.
LAYOUTS = {
    "c": at_page_end,
    "fortran": lambda array: at_page_end(np.asfortranarray(array)),
    "reversed": lambda array: np.flip(at_page_end(np.flip(array).copy())),
    "spaced": _spaced,
}

"""The low-bit kernels against their definitions in NumPy."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from motune.backends.cpu import Target
from motune.backends.cpu import isa as sets
from motune.backends.cpu.low_bit.kernels import MultiplyCodes, Prepare
from motune.backends.cpu.low_bit.plan import METHODS
from motune.backends.llvm import jit
from motune.backends.llvm.module import assembly
from motune.backends.llvm.values import F32, I8, I32, U8
from motune.ir.ops.core import MatMul
from motune.ir.readings import Squares
from motune.levels import LOW_BIT_LEVELS, level_named
from tests.backends.harness import HOST, LAYOUTS, build, compile_operator, every_target, relative_error
from tests.backends.test_code import called_symbols, ids

SPELLINGS = [*LOW_BIT_LEVELS, "w4{kernel=lookup}", "w2{kernel=dot}", "w1{kernel=dot}"]
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def check(level, a, b, weights="b", **options):
    product = MatMul(key="site", level=level, weights=weights)
    executable, arguments = compile_operator(product, a, b, constant=["ab".index(weights)], **options)
    (result,) = executable(arguments)
    assert relative_error(result, product.evaluate(a, b)) < 2e-5
    return executable.kernel("")


@every_target
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_level_on_every_target(target, spelling):
    level, isa = level_named(spelling), target.isa
    instruction = METHODS[level.kernel](isa, level.bits).instruction
    kernel = check(spelling, normal(2, 300), normal(300, 331), target=target)
    assert re.fullmatch(rf"{level.kernel}-\d+\.{level.name}\.{isa.name}\.{re.escape(instruction)}", kernel)


def _four_products(sums, a, b):
    products = a.view(U8).cast(I32) * b.view(I8).cast(I32)
    return sum((products.shuffle(range(first, products.lanes, 4)) for first in range(4)), sums)


@pytest.mark.parametrize("has_byte_dot", [False, True])
def test_the_layouts_of_the_widest_vectors_in_plain_code(has_byte_dot):
    """So that a CPU without AVX-512 or VNNI checks all but their instructions."""
    plain = sets.portable(HOST.isa.machine)
    bytewise = replace(plain.bytewise, dot=sets.Dot("four", I8, _four_products) if has_byte_dot else None)
    target = Target("wide", replace(plain, vector_bytes=64, bytewise=bytewise))
    for spelling in ("sr8", "w4", "w2{kernel=dot}") if has_byte_dot else ("w4", "w3"):
        check(spelling, normal(2, 200), normal(200, 331), target=target)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_shape_layout_side_and_dtype(data):
    rows, depth, columns = (data.draw(st.sampled_from([1, 2, 7, 63, 64, 129, 257])) for _ in range(3))
    weights, dtype = data.draw(st.sampled_from("ab")), data.draw(st.sampled_from(["f4", "f8"]))
    batch, unit = data.draw(st.sampled_from([(), (3,), (2, 1)])), data.draw(st.sampled_from([(), (1,)]))
    batches = (unit, batch) if weights == "a" else (batch, unit)
    a, b = normal(*batches[0], rows, depth, dtype=dtype), normal(*batches[1], depth, columns, dtype=dtype)
    a, b = (LAYOUTS[data.draw(st.sampled_from([*LAYOUTS]))](x) for x in (a, b))
    check(data.draw(st.sampled_from(["w4", "w3", "sr1{indexes=2}"])), a, b, weights, threads=2)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_operands_at_full_scale_overflow_nothing(spelling):
    top = np.ones((2048, 3), "f4")
    top[::128, 1], top[1::128, 2] = 0, 2
    check(spelling, np.array([[1], [-1]], "f4").repeat(2048, axis=1), top)


@pytest.mark.parametrize("spelling", ["w4", "w2", "sr2"])
def test_rows_keep_to_themselves(spelling):
    x, w = normal(6, 256), normal(256, 40)
    x[0], x[1, 5], x[2, 200], x[3], x[4], w[:, 7] = 0, np.nan, np.inf, x[5] * 2.0**100, x[5] * 2.0**-100, 0
    executable, arguments = compile_operator(MatMul(level=spelling), x, w, constant=[1])
    (y,) = executable(arguments)
    assert not y[0].any()
    assert not y[3:, 7].any()
    assert np.isnan(y[1:3]).all()
    np.testing.assert_array_equal(y[3:5], [y[5] * 2.0**100, y[5] * 2.0**-100])


def test_calls_take_the_indexes_in_turn():
    x, w, level = normal(1, 200), normal(200, 70), level_named("sr2{indexes=3}")
    executable, arguments = compile_operator(MatMul(key="site", level=str(level)), x, w, constant=[1])
    for call in range(7):
        assert relative_error(executable(arguments)[0], level.product(x, w.T, "site", call % 3)) < 2e-5


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("is_on_grid", [False, True])
def test_the_guard_estimates_the_error(spelling, scale, is_on_grid):
    x, w = normal(3, 1000) * RANDOM.exponential(scale, 1000).astype("f4"), normal(1000, 300)
    w = np.sign(w) if is_on_grid else w
    product = MatMul(id="1_1", level=spelling, cell=0)
    executable, heard = build(compile_operator(product, x, w, constant=[1])[0].graph, HOST, 1), []
    y = executable([x], heard.append, always=True)[0].astype(float)
    readings, error = Squares(*np.sqrt(heard[0].cells / y.size)), y - x.astype(float) @ w
    assert readings.size == pytest.approx(np.sqrt(np.mean(y**2)), rel=1e-4, abs=0)
    # The planes of binary weights are all alike, so their errors add up more than independent ones would.
    assert 0.6 < readings.error / np.sqrt(np.mean(error**2)) < 1.5


@pytest.mark.parametrize("isa", sets.INSTRUCTION_SETS, ids=ids)
def test_the_code_has_its_instruction_and_calls_no_library(isa):
    for level in map(level_named, ("sr8", "w2")):
        method = METHODS[level.kernel](isa, level.bits)
        kernel = MultiplyCodes(isa, method, F32)
        assert not called_symbols(kernel) | called_symbols(Prepare(isa, method, F32, True))
        if isa.name != "portable":
            blocks = re.split(r"^\.?LBB.*", assembly(jit.source(kernel)), flags=re.MULTILINE)
            loop = max(blocks, key=lambda block: block.count(method.instruction))
            assert loop.count(method.instruction) >= 8
            assert not re.search(r"mm\d+, .*\(%rsp\)|st[rp]\s+q.*\[sp", loop)
            assert ("%zmm" in loop) == (isa.vector_bytes == 64)

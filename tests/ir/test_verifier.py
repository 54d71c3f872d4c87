from dataclasses import replace

import numpy as np
import pytest

from motune.errors import IRError
from motune.ir.graph import Op
from motune.ir.ops.core import Constant
from motune.ir.text.parser import parse
from motune.ir.verifier import verify

GRAPH = parse("""moir 1
graph f(%x: f32[2], %y: f32[2]) {
  %a = exp %x @ "f.py":1
  %b = less %a, %y @ "f.py":2
  write %x = %a
  write %y = %x
  return %b
}""")
(X, Y), (A, B) = GRAPH.inputs, GRAPH.ops
UNALIGNED = Op(Constant(np.zeros(9, np.uint8)[1:].view(np.float32)), (), X.type)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ops": (B, A)}, r"f\.py:2: an operand is not defined before this op\n  %0 = less %1, %y"),
        ({"ops": (B,)}, r"less %\?, %y"),
        ({"ops": (A, A, B)}, "appears twice"),
        ({"ops": (A, replace(B, type=A.type))}, r"gives bool\[2\], not f32\[2\]"),
        ({"ops": (A, replace(B, operands=(A,)))}, "expected 2 operands"),
        ({"ops": (replace(X), A, B)}, "an input belongs among"),
        ({"ops": (UNALIGNED, A, B)}, "must be aligned"),
        ({"ops": (A,)}, "an output is not defined"),
        ({"inputs": (X, Y, replace(X))}, "two inputs are named 'x'"),
        ({"inputs": (X, Y, A)}, "not made by Builder.input"),
        ({"writes": GRAPH.writes[::-1]}, "in the inputs' order"),
        ({"writes": ((X, A), (X, A))}, "distinct inputs"),
        ({"writes": ((A, X),)}, "distinct inputs"),
        ({"writes": ((X, B),)}, "cannot hold"),
    ],
)
def test_each_broken_rule_is_named(changes, message):
    verify(GRAPH)
    with pytest.raises(IRError, match=message):
        verify(replace(GRAPH, **changes))

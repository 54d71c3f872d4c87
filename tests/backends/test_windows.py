import numpy as np
import pytest

import motune
from motune.ir.interpreter import interpret

X = np.random.default_rng(0).standard_normal((6, 5), np.float32)
#: Each body starts from overlapping windows of a temporary, which the compiler is otherwise free to overwrite.
BODIES = {
    "copy": "%r = transpose %w axes=[0,2,1]",
    "reduce": "%r = reduce %w function=maximum axes=[2]",
    "update": "%one = constant value=f32[1,5,3](1)\n%r = update %w, %one starts=[1,0,0] steps=[1,1,1]",
    "pointwise": "%part = slice %w starts=[0,0,0] sizes=[3,5,2] steps=[1,1,1]\n%r = add %part, %part",
}


def program(body):
    return f"moir 1\ngraph g(%x: f32[6,5]) {{\n%t = negative %x\n%w = windows %t axis=0 size=3\n{body}\nreturn %r\n}}\n"


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_nothing_writes_through_overlapping_windows(body):
    graph = motune.parse(program(body))
    np.testing.assert_array_equal(motune.compile(graph, (X,))(X), interpret(graph, [X])[0])


def test_a_window_must_fit_its_axis():
    with pytest.raises(motune.MotuneError, match="a window of 7 does not fit axis 0"):
        motune.parse(program(BODIES["copy"]).replace("size=3", "size=7"))

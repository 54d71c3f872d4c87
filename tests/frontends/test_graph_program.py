import pickle

import numpy as np
import pytest

from motune.errors import ArgumentError, IRError
from motune.frontends import open_program
from motune.ir.text.parser import parse

TEXT = """moir 1
graph scale(%x: f32[2], %by: f32[]) {
  %y = multiply %x, %by
  write %x = %y
  return RESULTS
}
"""
X = np.array([1, 2], np.float32)


def program(results="%x"):
    return open_program(parse(TEXT.replace("RESULTS", results)))


def test_the_original_applies_writes_after_reading_results():
    x = X.copy()
    assert program().original(by=3.0, x=x).tolist() == [1, 2]
    assert x.tolist() == [3, 6]


def test_results_are_none_one_array_or_a_tuple():
    kinds = [type(program(results).original(X.copy(), 2)) for results in ("", "%y", "%y, %by")]
    assert kinds == [type(None), np.ndarray, tuple]


def test_the_reference_leaves_the_arguments_alone():
    copy = pickle.loads(pickle.dumps(program()))
    call = copy.bind((X.astype(">f4"),), {"by": np.float32(2)})
    assert [output.tolist() for output in copy.check(copy.capture(call), call)] == [[1, 2], [2, 4]]
    assert call.arrays[0].tolist() == [1, 2]
    assert not np.shares_memory(copy.copy(call).arrays[0], call.arrays[0])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"takes the inputs \(x, by\), and got 1 by position"),
        ((X, 1.0), {"x": X}, "got 2 by position, 'x'"),
        ((X.astype(float), 1.0), {}, r"argument x is f64\[2\], and the graph takes only f32\[2\]"),
        ((X, X), {}, r"argument by is f32\[2\]"),
        ((X, np.float64(1)), {}, r"argument by is f64\[\]"),
        (([1, 2], 1.0), {}, "argument x is of type list"),
        ((np.ma.array(X), 1.0), {}, "argument x is a MaskedArray"),
    ],
)
def test_wrong_arguments_are_named(args, kwargs, message):
    with pytest.raises(ArgumentError, match=message):
        program().bind(args, kwargs)


def test_the_ops_of_a_file_are_located_in_it(tmp_path):
    path = tmp_path / "scale.moir"
    path.write_text(TEXT.replace("RESULTS", "%y"))
    for spelling in (path, str(path)):
        (op,) = open_program(spelling).graph.ops
        assert (str(op.location), op.location.code) == (f"{path}:3", "%y = multiply %x, %by")


def test_what_is_no_program_is_refused(tmp_path):
    cases = [("m.txt", ".onnx or .moir"), (TEXT, "motune.parse"), (tmp_path / "no.moir", "cannot read"), (3, "int")]
    for value, message in cases:
        with pytest.raises(ArgumentError, match=message):
            open_program(value)
    (tmp_path / "bad.moir").write_bytes(b"\x93NUMPY\x01")
    with pytest.raises(IRError, match=r"bad\.moir:1: this is not motune IR"):
        open_program(tmp_path / "bad.moir")

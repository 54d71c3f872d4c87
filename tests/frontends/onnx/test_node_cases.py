"""The `onnx` package's own test cases, compiled, for every operator in the table and every type that the IR has."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import motune
from motune.frontends.onnx.model import ELEMENT_TYPES
from motune.frontends.onnx.rules.table import RULES

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[3] / "docs" / "onnx.md"
#: These are tested against scikit-learn.
WITHOUT_CASES = {"Imputer", "LinearClassifier", "LinearRegressor", "Normalizer", "Scaler"}
#: Their cases have sequences for ports. `test_sequences.py` has them in pairs.
WITHOUT_CASES |= {"SequenceAt", "SplitToSequence"}


def is_claimed(case):
    graph = case.model.graph
    types = [port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)]
    # The longer graphs spell out the same cases again, in terms of other operators.
    return len(graph.node) == 1 and graph.node[0].op_type in RULES and all(each in ELEMENT_TYPES for each in types)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def refusal(case):
    """The error for a case that the manual lists as a limit."""
    (node,) = case.model.graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if node.op_type == "Dropout" and len(node.input) == 3 and all(map(as_array, case.data_sets[0][0][1:])):
        return "training mode"
    if attributes.get("training_mode"):
        return "training mode"
    if node.op_type == "ScatterND" and attributes.get("reduction", b"none") != b"none":
        return "the reduction .* is not supported"
    if node.op_type == "MaxPool" and len(node.output) > 1:
        return "only its first 1 outputs"
    if case.name.endswith("count_include_pad_is_1_ceil_mode_is_True"):
        return "disagree"
    if re.fullmatch("test_resize_downsample_scales_(linear|cubic)_align_corners", case.name):
        return "disagree"
    return "as of opset 8" if case.name == "test_scan_sum" else None


@pytest.fixture(scope="module")
def cases():
    # Some generators draw from NumPy's global state, and others overflow on purpose.
    with warnings.catch_warnings(action="ignore"):
        np.random.seed(0)
        return list(filter(is_claimed, collect_testcases()))


def run(case, path):
    """The cases pass shapes and axes as inputs, where an exporter writes constants."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,), ((inputs, expected), *_) = model.graph.node, case.data_sets
    feed = {port.name: as_array(value) for port, value in zip(model.graph.input, inputs, strict=True)}
    # The count and the condition of a `Loop` decide the length of its stacks.
    static = (0, 1) if node.op_type == "Loop" else RULES[node.op_type].static
    for position, name in enumerate(node.input):
        if name and position in static:
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
    onnx.save(model, path)
    results = motune.compile(path, feed, threads=1)(**feed)
    assert list(results) == [port.name for port in model.graph.output]
    for result, wanted in zip(results.values(), map(as_array, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("operator", sorted(RULES.keys() - WITHOUT_CASES))
def test_operator(operator, cases, tmp_path, subtests):
    own = [case for case in cases if case.model.graph.node[0].op_type == operator]
    assert not all(map(refusal, own))
    for case in own:
        with subtests.test(case.name):
            if message := refusal(case):
                with pytest.raises(motune.MotuneError, match=message):
                    run(case, tmp_path / "case.onnx")
            else:
                run(case, tmp_path / "case.onnx")


def test_the_manual_lists_the_operators():
    count, listed = re.search(r"These (\d+) operators.*?\n\n(.*?)\n\n", MANUAL.read_text(), re.DOTALL).groups()
    assert re.findall(r"`(\w+)`", listed) == sorted(RULES)
    assert int(count) == len(RULES)


def test_the_manual_counts_the_cases(cases):
    version, passed, refused = re.search(r"onnx (\S+) has (\d+) .*? (\d+) more", MANUAL.read_text(), re.DOTALL).groups()
    if version != onnx.__version__:
        pytest.skip(f"the count is that of onnx {version}")
    limits = sum(refusal(case) is not None for case in cases)
    assert (int(passed), int(refused)) == (len(cases) - limits, limits)

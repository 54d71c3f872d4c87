"""`tune` checks a model's import against another runtime."""

import importlib.util
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest

import motune
from motune.frontends.onnx.reference import Reference
from motune.frontends.onnx.rules.table import RULES

SAMPLES = [(np.random.default_rng(seed).standard_normal((8, 8), np.float32),) for seed in range(2)]


@pytest.fixture
def path(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 20]>
    net (float[8,8] x) => (float[8,8] y) { a = MatMul(x, x)  b = Softsign(a)  y = MatMul(b, x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.fixture(params=["onnxruntime", "onnx.reference"])
def runtime(request, monkeypatch):
    if request.param == "onnxruntime":
        pytest.importorskip("onnxruntime")
    else:
        find = importlib.util.find_spec
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda x, *more: None if x == "onnxruntime" else find(x, *more)
        )
    return request.param


def test_the_report_names_the_reference_and_a_real_rival(path, runtime):
    report = motune.tune(path, SAMPLES, 1e-3, threads=1).report
    assert report.reference == runtime
    assert report.speedup_over == ("onnxruntime" if runtime == "onnxruntime" else "full precision")
    assert report.speedup > 0
    assert "the import agrees with" in str(report)


def test_a_wrong_rule_stops_tuning_at_its_node(path, runtime, monkeypatch):
    monkeypatch.setitem(RULES, "Softsign", replace(RULES["Softsign"], function=lambda e, x: x.apply("tanh")))
    with pytest.raises(motune.MotuneError, match=rf"net.onnx:2 \(Softsign\): .* disagrees with {runtime}"):
        motune.tune(path, SAMPLES, 1e-3, threads=1)


@pytest.mark.parametrize(("time_limit", "checked"), [(None, [4, 4, 8, 8]), (60, [4, 8])])
def test_a_time_limit_checks_only_the_first_sample_of_each_shape(tmp_path, monkeypatch, time_limit, checked):
    text = '<ir_version: 10, opset_import: ["": 20]> net (float[n,n] x) => (float[n,n] y) { y = MatMul(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    sizes, check = [], Reference.check

    def counted(self, graph, inputs, computed):
        sizes.append(len(inputs[0]))
        check(self, graph, inputs, computed)

    monkeypatch.setattr(Reference, "check", counted)
    samples = [(x[:n, :n].copy(),) for n in (4, 8) for (x,) in SAMPLES]
    motune.tune(tmp_path / "net.onnx", samples, 1e-3, threads=1, time_limit=time_limit)
    assert sizes == checked


def test_a_graph_has_no_speedup_over_the_interpreter():
    report = motune.tune(motune.trace(lambda x: x @ x, SAMPLES[0]), SAMPLES, 1e-3, threads=1).report
    assert (report.reference, report.speedup_over) == ("interpreter", "full precision")
    assert report.speedup == report.precision_speedup

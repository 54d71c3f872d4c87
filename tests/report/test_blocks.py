"""How sites are named, grouped, folded and laid out."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import motune
from motune.report import layout, names, wording
from motune.report.blocks import outline
from tests.report.examples import REPORT, SITE, with_reads
from tests.report.programs import iteration, transformer


def with_code(*lines):
    return replace(REPORT, sites=tuple(replace(SITE, id=id, code=code) for id, code in enumerate(lines, 1)))


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("MatMul /encoder/layer.0/query/MatMul_1", ("encoder", "layer.0", "query")),
        ("MatMul encoder.layer.10.query", ("encoder", "layer.10", "query")),
        ("Conv", ()),
        ("C = A @ B", ()),
    ],
)
def test_module_paths(code, path):
    assert names.modules(code) == path


def test_a_batch_is_kept_apart_from_m_k_and_n():
    assert [wording.product(shape) for shape in [(2, 12, 8, 4, 6), (1, 8, 4, 6)]] == ["24 of 8×4×6", "8×4×6"]


def test_a_functions_layers_are_found_and_grouped_by_their_functions():
    def gate(x, w):
        return np.tanh(x @ w[0]) @ w[1]

    layers = [[np.full((4, 4), 1 / (9 + 3 * layer + n)) for n in range(3)] for layer in range(3)]

    def network(x):
        for w in layers:
            x = np.exp(gate(x, w)) @ w[2]
        return x

    report = motune.compile(network, (np.eye(4),)).report
    (repeat,) = outline(report).parts
    assert (repeat.times, repeat.folded.parts[0].name) == (3, "gate")
    assert list(repeat.folded_sites()) == [[1, 4, 7], [2, 5, 8], [3, 6, 9]]
    assert [site.operators for site in report.sites[:4]] == [(), ("tanh",), ("exp",), ()]


def test_a_kept_loop_is_a_sites_scope():
    assert {site.scope for site in iteration().sites} == {("loop at iterations.py:14",)}


def test_a_residual_stream_brings_no_old_operators():
    assert transformer().sites[-2].operators == ("Add",)


def test_repeats_fold_inside_repeats_and_other_shapes_do_not():
    report = with_code("first = 1", *(["a = 1"] * 4 + ["b = 1"]) * 2)
    assert list(outline(report).folded_sites()) == [[1], [2, 3, 4, 5, 7, 8, 9, 10], [6, 11]]
    unlike = replace(report, sites=[replace(site, shape=(site.id, 1, 1)) for site in report.sites])
    assert len(list(outline(unlike).folded_sites())) == 11


def test_no_block_has_many_parts_and_each_site_is_in_one():
    def leaves(block):
        assert len(block.parts) <= 16
        return [id for part in block.parts for id in leaves(part)] if block.parts else block.ids

    for report in (with_reads(*[[]] * 500), with_code(*["a = 1", "b = 1"] * 250)):
        assert leaves(outline(report)) == list(range(1, 501))


def test_a_wide_row_wraps_and_a_wire_runs_from_its_source():
    edges = (*((0, target) for target in range(1, 10)), (9, 0))
    drawing = layout.draw(((100, 40),) * 10, edges)
    assert max(len(list(row)) for _, row in itertools.groupby(sorted(box[1] for box in drawing.boxes))) == 3
    for wire in drawing.wires:
        for part, (x, y) in ((wire.source, wire.points[0]), (wire.target, wire.points[-1])):
            left, top, width, height = drawing.boxes[part]
            assert left - 1 <= x <= left + width + 1
            assert top - 1 <= y <= top + height + 1

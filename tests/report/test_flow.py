import itertools
import json
import re
from xml.etree import ElementTree

import networkx as nx
import pytest

from motune.report.flow import Flow, essential_reads
from motune.report.flow_formats import as_dot, as_json, as_svg, as_text
from tests.report.examples import MARKUP, saying, with_reads


def flow_of(*reads):
    return Flow.of_report(with_reads(*reads))


def random_flow(seed):
    graph = nx.relabel_nodes(nx.gnp_random_graph(40, 0.02 * (seed + 1), seed, directed=True), lambda n: n + 1)
    graph.add_edge(5, 5)
    return graph


@pytest.mark.parametrize("seed", range(8))
def test_leaving_edges_out_keeps_the_related_sites(seed):
    whole = random_flow(seed)
    thin = nx.DiGraph(essential_reads(whole)).reverse()
    assert set(thin.edges) <= set(whole.edges)
    assert thin.has_edge(5, 5)
    assert all(nx.ancestors(thin, id) == nx.ancestors(whole, id) for id in whole)


def test_a_residual_stream_keeps_few_edges_and_a_small_graph_all():
    reads = essential_reads(nx.DiGraph(itertools.combinations(range(1, 301), 2)))
    assert (reads[3], reads[300]) == ((1, 2), (299,))
    assert sum(map(len, reads.values())) < 310


@pytest.mark.parametrize("count", [20, 300])
def test_the_svg_has_every_node_and_each_below_its_source(count):
    svg = ElementTree.fromstring(as_svg(flow_of(*([id] if id else [] for id in range(count)))))
    heights = {text.text: float(text.get("y")) for text in svg.iter() if text.tag.endswith("text")}
    assert all(heights[f"{id} ×3"] < heights[f"{id + 1} ×3"] for id in range(1, count))


def test_a_site_is_shown_with_its_ancestors_alone():
    flow = flow_of([], [1], [], [2], [4]).around(4)
    assert [node.id for node in flow.nodes] == ["1", "2", "4"]


def test_dot_has_the_data_and_the_order():
    lines = [line.strip() for line in as_dot(flow_of([], [], [1, 2])).splitlines() if "->" in line]
    assert lines == ['"1" -> "3";', '"2" -> "3";', '"1" -> "2" [style=dotted, color=gray, constraint=false];']


def test_the_users_text_stays_text():
    flow = Flow.of_report(saying(MARKUP))
    assert json.loads(as_json(flow))["nodes"][0]["code"] == MARKUP
    assert as_text(flow).plain.count(MARKUP) == 3

    svg = ElementTree.fromstring(as_svg(flow))
    assert not [element for element in svg.iter() if element.tag.endswith(("script", "img"))]
    assert MARKUP in svg.itertext()

    string = r'"(?:[^"\\]|\\.)*"'
    assert re.sub(string, "", as_dot(flow)) == re.sub(string, "", as_dot(Flow.of_report(saying("plain"))))
    tooltip = re.search(f"tooltip=({string})", as_dot(flow))[1]
    assert json.loads(tooltip) == MARKUP.replace("&", "&amp;")


@pytest.mark.parametrize("write", [as_dot, as_json, as_svg, lambda flow: as_text(flow).plain])
def test_control_characters_and_lone_surrogates_are_spelt_out(write):
    assert not re.search(b"[\0\x1b]", write(Flow.of_report(saying("\0\x1b\udcff"))).encode())

import networkx as nx
import numpy as np

from motune.ir.analysis.sites import execution_ids, output_sites, related, related_executions, sites
from motune.ir.graph import Builder
from motune.ir.ops.core import Elementwise, MatMul, Slice, Update
from motune.ir.types import TensorType


def start(dtype=np.float32):
    builder = Builder("f")
    return builder, builder.input("x", TensorType(np.dtype(dtype), (4, 4)))


def loop_of_three(trips):
    """1 feeds 2 through an elementwise step, 2 feeds the next trip's 1, and 3 stands apart."""
    builder, x = start()
    state = x
    for _ in range(trips):
        first = builder.add(MatMul("one"), state, x)
        state = builder.add(MatMul("two"), builder.add(Elementwise("tanh"), first), x)
        apart = builder.add(MatMul("three"), x, x)
    return builder.finish([state, apart])


def tile(builder, base, row, column):
    return builder.add(Slice((2 * row, 2 * column), (2, 2), (1, 1)), base)


def square(builder, value):
    return builder.add(MatMul(), value, value)


def test_ids_go_by_site_and_execution():
    assert " ".join(execution_ids(loop_of_three(2)).values()) == "1_1 2_1 3_1 1_2 2_2 3_2"


def test_edges_between_executions():
    flow = related_executions(loop_of_three(2))
    assert set(flow.edges) == {("1_1", "2_1"), ("2_1", "1_2"), ("1_2", "2_2")}
    assert nx.ancestors(flow, "2_2") == {"1_1", "2_1", "1_2"}


def test_a_loop_makes_a_cycle_only_if_it_repeats():
    assert set(related(loop_of_three(2)).edges) == {(1, 2), (2, 1)}
    assert set(related(loop_of_three(1)).edges) == {(1, 2)}
    assert set(related(loop_of_three(1))) == {1, 2, 3}


def test_outputs_know_their_last_sites():
    assert output_sites(loop_of_three(2)) == [{2}, {3}]


def test_products_without_keys_are_sites_of_their_own():
    builder, x = start()
    graph = builder.finish([square(builder, x), builder.add(MatMul("#1"), x, x), square(builder, x)])
    assert [site.id for site in sites(graph)] == [1, 2, 3]
    assert len({site.key for site in sites(graph)}) == 3


def test_integer_products_are_no_sites():
    builder, x = start(np.int32)
    assert sites(builder.finish([square(builder, x)])) == ()


def test_a_tile_depends_only_on_what_was_written_to_it():
    builder, x = start()
    whole = square(builder, x)
    whole = builder.add(Update((0, 0), (1, 1)), whole, square(builder, tile(builder, x, 0, 0)))
    whole = builder.add(Update((2, 2), (1, 1)), whole, square(builder, tile(builder, x, 1, 1)))
    readers = [square(builder, tile(builder, whole, *place)) for place in [(0, 0), (1, 1), (0, 1)]]
    flow = related(builder.finish([*readers, square(builder, whole)]))
    assert [set(flow.predecessors(id)) for id in (4, 5, 6, 7)] == [{2}, {3}, {1}, {1, 2, 3}]


def test_a_strided_write_does_not_hide_what_lies_between():
    builder, x = start()
    base = square(builder, x)
    whole = builder.add(Update((2, 2), (-2, -2)), base, square(builder, tile(builder, x, 0, 0)))
    flow = related(builder.finish([square(builder, tile(builder, whole, 0, 0))]))
    assert set(flow.predecessors(3)) == {1, 2}


def test_an_overwritten_tile_is_forgotten():
    builder, x = start()
    whole = x
    for _ in range(2):
        whole = builder.add(Update((0, 0), (1, 1)), whole, square(builder, tile(builder, x, 0, 0)))
    assert set(related(builder.finish([square(builder, whole)])).edges) == {(2, 3)}


def test_no_write_is_lost_among_very_many():
    builder = Builder("f")
    whole = x = builder.input("x", TensorType(np.dtype(np.float32), (600, 2)))
    for row in range(300):
        whole = builder.add(Update((2 * row, 0), (1, 1)), whole, square(builder, tile(builder, x, row, 0)))
    assert related(builder.finish([square(builder, tile(builder, whole, 0, 0))])).has_edge(1, 301)


def test_twenty_thousand_operators():
    builder, x = start()
    for _ in range(10_000):
        x = builder.add(Elementwise("tanh"), square(builder, x))
    assert related(builder.finish([x])).number_of_edges() == 9_999

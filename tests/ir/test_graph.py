import pickle

import numpy as np

from motune.ir.graph import Builder
from motune.ir.interpreter import interpret
from motune.ir.ops.core import Elementwise
from motune.ir.types import DTYPES, TensorType
from motune.ir.verifier import verify


def chain(length):
    builder = Builder("chain")
    value = x = builder.input("x", TensorType(DTYPES["i64"], ()))
    for _ in range(length):
        value = builder.add(Elementwise("add"), value, x)
    return builder, value


def test_a_deep_graph_pickles():
    builder, value = chain(20_000)
    graph = pickle.loads(pickle.dumps(builder.finish([value])))
    verify(graph)
    assert interpret(graph, [np.array(2)]) == [40_002]


def test_pruning_keeps_what_results_and_writes_need():
    builder, _ = chain(4)
    graph = builder.finish([builder.ops[0]], [(builder.inputs[0], builder.ops[1])])
    assert graph.pruned().ops == graph.ops[:2]

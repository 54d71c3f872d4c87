import math

import numpy as np
import pytest

from motune.ir.ops.core import MatMul, Transpose
from tests.frontends.harness import assert_refused, graph_of, keys_of, normal


def products(graph):
    return [op for op in graph.ops if isinstance(op.operator, MatMul)]


def multiplications(graph):
    return sum(math.prod(op.type.shape) * op.operands[0].type.shape[-1] for op in products(graph))


@pytest.mark.parametrize(
    "chain", [lambda a, b, c: np.einsum("ij,jk,kl", a, b, c), lambda a, b, c: np.linalg.multi_dot([a, b, c])]
)
def test_a_chain_is_multiplied_from_its_narrow_end(chain):
    square = normal(20, 20)
    assert multiplications(graph_of(chain, square, square, normal(20, 2))) == 2 * 20 * 20 * 2
    assert multiplications(graph_of(chain, normal(2, 20), square, square)) == 2 * 20 * 20 * 2


def test_each_product_of_a_call_is_a_site_whose_key_holds_at_other_sizes():
    def transform(integrals, c):
        return np.einsum("pi,qa,pqrs,rj,sb->iajb", c, c, integrals, c, c)

    small, large = (graph_of(transform, normal(n, n, n, n), normal(n, n)) for n in (3, 6))
    assert len(set(keys_of(small))) == 4
    assert keys_of(small) == keys_of(large)
    assert multiplications(large) == 4 * 6**5


def test_a_power_squares():
    graph = graph_of(lambda a: np.linalg.matrix_power(a, 20), normal(3, 3))
    assert (len(keys_of(graph)), len(set(keys_of(graph)))) == (5, 2)


@pytest.mark.parametrize(
    "gram", [lambda x: x @ x.T, lambda x: np.einsum("ik,jk", x, x), np.cov, lambda x: np.inner(x, x)]
)
def test_a_gram_matrix_is_a_value_times_its_transpose(gram):
    (product,) = products(graph_of(gram, normal(3, 5)))
    left, right = product.operands
    assert (right.operator, right.operands) == (Transpose((1, 0)), (left,))


@pytest.mark.parametrize("subscripts", ["ij,jk", "ij,ij->k", "ijk,ij", "ij", "ij,ij->ii", "ii,ij"])
def test_subscripts_that_do_not_fit_are_refused(subscripts):
    assert_refused(lambda x: np.einsum(subscripts, x, x), normal(2, 3), match=r"np\.einsum fails")

"""The kernel of an `estimate` op, against the definitions of its terms."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from motune.ir.graph import Builder
from motune.ir.ops.ledger import ONE, Estimate, Term
from tests.backends.harness import HOST, build

CELLS = 4
sources = st.integers(ONE, CELLS - 1)
factors = st.sampled_from([0, 0.5, 3, np.inf, np.nan])


@np.errstate(all="ignore")
def last_target(terms):
    # Index `ONE` is the last.
    cells = np.array([0.0] * CELLS + [1])
    for kind, target, first, second, factor in terms:
        x, y = cells[first], cells[second]
        term = 0 if x == 0 else factor * (x / y if kind == Term.QUOTIENT else x * y)
        old = 0 if kind == Term.SET else cells[target]
        cells[target] = np.maximum(old, term) if kind == Term.MAXIMUM else old + term
    return cells[target]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(Term), st.integers(0, CELLS - 1), sources, sources, factors), min_size=1))
def test_terms_apply_in_order(terms):
    terms = [*((Term.SET, cell, ONE, ONE, cell) for cell in range(CELLS)), *terms]
    builder = Builder("estimate")
    (result,) = build(builder.finish([builder.add(Estimate(np.array(terms, float)))]), HOST, 1)([])
    np.testing.assert_array_equal(result, last_target(terms))

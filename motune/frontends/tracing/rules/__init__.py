"""NumPy's functions in terms of the IR's operators. Importing this package fills the table."""

from motune.frontends.tracing.rules import creation, elementwise, indexing, products, reductions, shapes
from motune.frontends.tracing.rules.table import RULES, Rule

__all__ = ["RULES", "Rule", "creation", "elementwise", "indexing", "products", "reductions", "shapes"]

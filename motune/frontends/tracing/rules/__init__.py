"""NumPy's functions in terms of the IR's operators. Importing this package fills the table."""

from motune.frontends.tracing.rules import (
    creation,
    elementwise,
    indexing,
    linalg,
    linalg_scipy,
    products,
    reductions,
    shapes,
    special,
)
from motune.frontends.tracing.rules.table import RULES, Rule, rule_for

__all__ = [
    "RULES",
    "Rule",
    "creation",
    "elementwise",
    "indexing",
    "linalg",
    "linalg_scipy",
    "products",
    "reductions",
    "rule_for",
    "shapes",
    "special",
]

"""Each ONNX operator, in terms of the IR. Importing a module here adds its rules to the table."""

from motune.frontends.onnx_models.rules import (
    activations,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
)
from motune.frontends.onnx_models.rules.table import RULES

__all__ = ["RULES", "activations", "elementwise", "indexing", "products", "reductions", "shapes"]

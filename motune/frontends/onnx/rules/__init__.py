"""Each ONNX operator, in terms of the IR. Importing a module here adds its rules to the table."""

from motune.frontends.onnx.rules import (
    activations,
    attention,
    convolution,
    elementwise,
    indexing,
    normalisation,
    products,
    reductions,
    shapes,
)
from motune.frontends.onnx.rules.table import RULES

__all__ = [
    "RULES",
    "activations",
    "attention",
    "convolution",
    "elementwise",
    "indexing",
    "normalisation",
    "products",
    "reductions",
    "shapes",
]

"""What a plug-in pass needs. `docs/passes.md` shows how to write one, and which attributes are public."""

from motune.ir.graph import Builder, Graph, Op
from motune.ir.operators import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    MatMul,
    Reduce,
    Reshape,
    Select,
    Slice,
    Transpose,
    Update,
    View,
)
from motune.passes.context import Context
from motune.passes.manager import Pass, register

__all__ = [
    "Broadcast",
    "Builder",
    "Cast",
    "Constant",
    "Context",
    "Elementwise",
    "Graph",
    "MatMul",
    "Op",
    "Pass",
    "Reduce",
    "Reshape",
    "Select",
    "Slice",
    "Transpose",
    "Update",
    "View",
    "register",
]
